"""Choosing an explanation's groups by their values, and keeping those that the real model needs.

Where a layer is far from linear between the two runs, its nodes can get large values that later nodes only undo. Their
sums are exact, but patching them does next to nothing, so they would fill the account and explain none of it.

That is most often so in the first layers, at the token that was changed, which some models rewrite there. No grouping
of those layers' nodes then agrees with its patch, though the layers after them do. So they are counted as a part of the
token's embedding, and the account starts after them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase

from pathalg.analyses.explanation.groups import LAST, LEAST_SHARE, NodeGroup, candidate_groups, group_of
from pathalg.analyses.explanation.patches import group_patches
from pathalg.analyses.explanation.verdict import DOUBTED, FOLD, disagree
from pathalg.engine.nodes import NodeValue
from pathalg.engine.run import Run
from pathalg.model.nodes import node_of

WORTH_A_PASS = 0.1  # the share of the effect for which a group is tested in the place of one that was set aside
EARLY = 3  # the first layers are at most one in so many
OPPOSED = 0.4  # the share of the effect that their nodes must set against it, for them to be in doubt


@dataclass(frozen=True)
class Choice:
    groups: list[NodeGroup]
    set_aside: list[NodeGroup] = field(default_factory=list)  # if any layers are the embedding's, their nodes are first
    embedding_layers: int = 0


class Patcher:
    """Patches groups, and none twice."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.known: dict[str, tuple[float, float]] = {}

    def __call__(self, groups: Sequence[NodeGroup]) -> list[NodeGroup]:
        new = [group.pattern for group in groups if group.pattern not in self.known]
        self.known |= zip(new, group_patches(self.run, new), strict=True)
        return [replace(group, patches=self.known[group.pattern]) for group in groups]


def tested_groups(run: Run, nodes: Sequence[NodeValue], count: int, total: float | None) -> Choice:
    """The heaviest groups of some large nodes that matter, lettered from input to output. `total` is the effect, or
    None if that is near zero, and then none is set aside."""
    patched, rule = Patcher(run), run.graph.rule.name
    if total is None:
        return Choice(_lettered(patched(candidate_groups(nodes, rule)[:count])))
    candidates, cancelling, layers = candidate_groups(nodes, rule), [], 0
    early = run.graph.shape.n_layers // EARLY
    opposed = [node for node in nodes if in_embedding(node, early) and node.value * total < 0]
    if sum(node.value for node in opposed) / total <= -OPPOSED:
        reach = 1 + max(node_of(node.item).layer for node in opposed)
        later = candidate_groups([node for node in nodes if not in_embedding(node, reach)], rule)
        doubted, *_ = patched([group_of(opposed, rule), *later[:count]])  # in one pass, since the doubt is mostly right
        if disagree(doubted.claim, doubted.patched):
            candidates, cancelling, layers = later, [doubted], reach
    tested = patched(candidates[:count])
    spare = [group for group in candidates[count:] if abs(group.claim) >= WORTH_A_PASS * abs(total)]
    tested += patched(spare[: sum(is_idle(group, total) for group in tested)])
    kept = [group for group in tested if not is_idle(group, total)]
    return Choice(_lettered(kept), cancelling + [group for group in tested if is_idle(group, total)], layers)


def in_embedding(node: NodeValue, layers: int) -> bool:
    """Whether a node is in the first layers, at a token that was changed."""
    return node.position == "changed" and node_of(node.item).layer < layers


def is_idle(group: NodeGroup, total: float) -> bool:
    """Whether both its patches are small, and far smaller than its nodes' values. A group that moves the model by
    much is always kept, so that the verdict sees it."""
    moved = max(map(abs, group.patches)) / abs(total)
    return moved < min(DOUBTED, max(LEAST_SHARE / 2, abs(group.claim / total) / FOLD))


def _lettered(groups: Sequence[NodeGroup]) -> list[NodeGroup]:
    in_order = sorted(groups, key=lambda group: (group.nodes[0].position in LAST, group.depth))
    return [replace(group, name=letter) for letter, group in zip(ascii_uppercase, in_order, strict=False)]
