"""A group in words, each of them measured: where it works, where its heads look, and which tokens it raises."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from torch import Tensor

from pathalg.analyses.explanation.groups import NodeGroup, like_kind, side_port
from pathalg.analyses.explanation.looks import Gaze, mean_weight
from pathalg.analyses.explanation.result import Group
from pathalg.analyses.explanation.routes import FirstRow
from pathalg.analyses.heads import LOOKS, quick_roles
from pathalg.engine.nodes import NodeValue
from pathalg.engine.run import Run
from pathalg.errors import PathalgError
from pathalg.model.nodes import Node, node_of
from pathalg.text import quoted, token_labels, unbroken
from pathalg.types import Record

T = TypeVar("T", bound=Hashable)

MAIN_SHARE = 0.6  # of what passes a group, for one port or class of positions to be the group's own
MOST_SLOTS, LEAST_SLOT = 3, 0.25  # tokens named as a group's place, and the least size of one beside the largest
PLAUSIBLE = 10  # each run's likeliest tokens, among which a group is said to raise or lower some
TOKENS, LEAST_CHANGE = 3, 0.4  # how many of those are listed, and the least change beside the largest
PORTS = {"q": "queries", "k": "keys", "v": "values", "g": "output gates", "r": "routers"}
RUNS = ("prompt", "baseline")


class Describer:
    """Tokens and attention are those of the first row."""

    def __init__(self, run: Run, groups: Sequence[NodeGroup], first_row: FirstRow) -> None:
        self.run, self.groups, self.first_row = run, groups, first_row
        self.example = run.rows[0].examples[0]
        self.tokens = [token_labels(run.question.tokens), token_labels(run.question.baseline_tokens or [])]

    def predictions(self) -> dict[str, Record]:
        best = self.first_row.logits.softmax(-1).max(-1)
        pairs = zip(RUNS, self.run.model.tokens(best.indices.tolist()), best.values.tolist(), strict=True)
        return {run: {"token": token, "probability": p} for run, token, p in pairs}

    def slots(self, j: int) -> list[int]:
        """Where much passes group j, most first."""
        sizes = self.first_row.by_slot[j]
        order = sizes.argsort(descending=True, stable=True).tolist()
        return [slot for slot in order if sizes[slot] > LEAST_SLOT * sizes.max()]

    def group(self, j: int, value: float, helps: bool | None, with_tokens: bool) -> Group:
        """`helps` says whether it adds to the effect, or is None if there is no effect to add to."""
        found, slots = self.groups[j], self.slots(j)
        members = members_of(found, value)
        port = _main(_sizes(found.nodes, lambda node: side_port(node.item)))
        position = _main(_sizes(found.nodes, lambda node: node.position))

        description = kind_of(members) + self._place(sorted(slots))
        if port:
            inputs = PORTS.get(port, f"port {port}")
            description += f", reached through {'their' if len(members) > 1 else 'its'} {inputs}"
        if helps is False:
            description += ", against the effect"
        looks = self._looks(j, port)
        roles: dict[str, list[str]] = {}
        for look in looks:
            if look["role"]:
                roles.setdefault(look["role"], []).extend(look["heads"])
        raises, lowers = self._raised_and_lowered(j) if with_tokens else (None, None)
        shared_roles = [role for role, heads in roles.items() if len(heads) == len(members)]
        return Group(
            name=found.name,
            pattern=found.pattern,
            members=list(map(str, members)),
            description=description,
            value=value,
            patch_effect=found.patches[0],
            restore_effect=found.patches[1],
            patched=found.patched,
            kind=like_kind(members[0]).plural if members else "",
            port=port or None,
            position=position,
            tokens=[self.run.question.tokens[slot] for slot in sorted(slots)],
            attends={run: looks[0][run] for run in RUNS} if looks else None,
            raises=raises,
            lowers=lowers,
            roles=roles,
            looks=looks,
            slot=slots[0] if slots else None,
            depth=found.depth,
            label=" ".join([*shared_roles, kind_of(members)]),
            has_heads=any(member.is_head for member in members),
        )

    def _place(self, slots: list[int]) -> str:
        named = [unbroken(f"{slot}:{quoted(self.tokens[0][slot])}") for slot in slots]
        if len(named) > MOST_SLOTS:
            return f" at {len(named)} tokens from {named[0]} to {named[-1]}"
        return f" at {' '.join(named)}" if named else ""

    def _looks(self, j: int, port: str | None) -> list[Record]:
        """Group j's heads, gathered by role and by where they look from and to in each run, heaviest first."""
        sizes = _sizes(self.groups[j].nodes, lambda node: node_of(node.item))
        earliest = self.example.first_difference if port == "v" else 0  # before it no value differs
        gazes: dict[Node, list[Gaze]] = {}
        alike: dict[tuple[str | None, int, tuple[int, ...], tuple[bool, ...]], list[Node]] = defaultdict(list)
        for head in sizes:
            if (j, head) in self.first_row.attention:
                slot, weights = self.first_row.attention[j, head]
                gazes[head] = self._gazes(weights, slot)
                favourites = tuple(gaze.favourite(earliest) for gaze in gazes[head])
                # A mean of much attention and of little would describe neither head.
                much = tuple(gaze.dwells_on(token) for gaze, token in zip(gazes[head], favourites, strict=True))
                alike[self._role(head, gazes[head], earliest), slot, favourites, much].append(head)
        looks = []
        for key in sorted(alike, key=lambda key: -sum(sizes[head] for head in alike[key])):
            (role, slot, favourites, _), heads = key, alike[key]
            look: Record = {"heads": list(map(str, heads)), "role": role, "from": slot}
            for r, token in enumerate(favourites):
                in_run = [gazes[head][r] for head in heads]
                at = in_run[0].slots[token]
                look[RUNS[r]] = {
                    "token": self.tokens[r][at],
                    "position": at,
                    "weight": mean_weight(in_run, token),
                    "itself": token == len(in_run[0].ids) - 1,
                }
            looks.append(look)
        return looks

    def _gazes(self, weights: Tensor, slot: int) -> list[Gaze]:
        runs = (self.example.prompt, self.example.baseline or self.example.prompt)
        bos = self.run.model.bos()
        return [Gaze.of(each, run, slot, bos) for each, run in zip(weights, runs, strict=True)]

    def _role(self, head: Node, gazes: list[Gaze], earliest: int) -> str | None:
        """A name that the head earns on repeated random tokens, if it does the same here in either run."""
        roles = (look.replace("_", " ") for look in LOOKS)
        fitting = [role for role in roles if any(gaze.fits(role, earliest) for gaze in gazes)]
        earned = self._earned_roles.get(head) if fitting else None
        return earned if earned in fitting else None

    @cached_property
    def _earned_roles(self) -> dict[Node, str]:
        """A model that cannot run the probe is explained all the same."""
        try:
            return quick_roles(self.run.model, self.run.executor.weights)
        except PathalgError:
            return {}

    def _raised_and_lowered(self, j: int) -> tuple[list[str], list[str]]:
        """Among plausible tokens, and beside their mean. Over the whole vocabulary the extremes are rare tokens
        that the model would never say."""
        ids = self._plausible
        change = self.first_row.written[j, ids]
        change = change - change.mean()
        least = LEAST_CHANGE * float(change.abs().max())

        def largest(values: Tensor) -> list[str]:
            order = values.argsort(descending=True, stable=True)[:TOKENS].tolist()
            return self.run.model.tokens([ids[i] for i in order if values[i] > least])

        return largest(change), largest(-change)

    @cached_property
    def _plausible(self) -> list[int]:
        """Each run's likeliest tokens, and the likeliest of the targets and of their rivals."""
        logits = self.first_row.logits
        ids = set(logits.topk(min(PLAUSIBLE, logits.shape[1])).indices.flatten().tolist())
        for example in self.run.rows[0].examples:
            for prediction in example.predictions:
                if prediction.slot == example.prompt_length - 1 and prediction.tokens:
                    ids.add(max(prediction.tokens, key=lambda token: float(logits[:, token].max())))
        return sorted(ids)


def _sizes(nodes: Sequence[NodeValue], key: Callable[[NodeValue], T]) -> dict[T, float]:
    """How much passes the nodes with each key, largest first."""
    sizes: dict[T, float] = defaultdict(float)
    for node in nodes:
        sizes[key(node)] += abs(node.value)
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def members_of(group: NodeGroup, value: float) -> list[Node]:
    """Largest first, but those that go against the group's value come last. An early MLP may have the largest value of
    all, only for later ones to undo it."""
    net: dict[Node, float] = defaultdict(float)
    for node in group.nodes:
        net[node_of(node.item)] += node.value
    return sorted(_sizes(group.nodes, lambda node: node_of(node.item)), key=lambda member: net[member] * value < 0)


def _main(sizes: Mapping[T, float]) -> T | None:
    return next((key for key, size in sizes.items() if size >= MAIN_SHARE * sum(sizes.values())), None)


def kind_of(members: Sequence[Node]) -> str:
    kinds = dict.fromkeys((member if member.is_numbered_part else member.whole).kind for member in members)
    words = (kind.noun if len(set(members)) == 1 else kind.plural for kind in kinds)
    return " and ".join(words) or "nothing that a path crosses"
