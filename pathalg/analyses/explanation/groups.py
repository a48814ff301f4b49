"""The groups of an explanation: found from the sums through each node, or named by the user."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from pathalg.engine.nodes import NodeValue, NodeValues
from pathalg.engine.run import Run
from pathalg.errors import PathalgError, brief
from pathalg.model.kinds import MLP, Kind
from pathalg.model.nodes import Item, Node, Step, node_of, word
from pathalg.paths.names import group_word
from pathalg.paths.notation import Word, parse_word
from pathalg.paths.positions import Resolution, label_order

MAX_GROUPS = 10
LEAST_SHARE = 0.04  # of the effect, for a node to join a group
MAX_MEMBERS = 16
LAST = (-1, "end")  # what the last token is called. No path goes from there to an earlier one
EXPERTS_INPUT, ROUTER = "x", "r"  # a mixture's ports


@dataclass(frozen=True)
class NodeGroup:
    name: str
    pattern: str
    word: Word
    nodes: list[NodeValue]  # largest first
    patches: tuple[float, float] = (0.0, 0.0)  # the effects of taking it out and of putting it back, once measured

    @property
    def claim(self) -> float:
        """The sum of its nodes' values, in which a path counts once for each of them that it crosses."""
        return sum(node.value for node in self.nodes)

    @property
    def patched(self) -> float:
        return (self.patches[1] - self.patches[0]) / 2

    @property
    def depth(self) -> float:
        """The mean layer, weighted by what passes."""
        if not self.nodes:
            return 0.0
        sizes = [abs(node.value) + 1e-30 for node in self.nodes]
        return sum(size * _depth(node) for size, node in zip(sizes, self.nodes, strict=True)) / sum(sizes)


def _depth(node: NodeValue) -> float:
    """An MLP comes after its layer's heads."""
    component = node_of(node.item)
    return component.layer + (0.0 if component.is_head else 0.5)


def large_nodes(values: NodeValues, least: float) -> list[NodeValue]:
    """Nearly every path takes a dictionary's `rest`, so it tells none apart and is left out."""
    large = (values[i] for i, value in enumerate(values.values) if value and abs(value) >= least)
    return [node for node in large if not _is_rest_of_stream(node)]


def _is_rest_of_stream(node: NodeValue) -> bool:
    return node_of(node.item).on_stream and not node_of(node.item).is_numbered_part


def by_what_they_write(nodes: Sequence[NodeValue], writes: Sequence[NodeValue]) -> list[NodeValue]:
    """Large nodes, largest first, where a head has the value of its own output if that is larger than its total or of
    the other sign. Later heads may undo what a head writes, and it still belongs with those that write the same."""
    chosen = {(node.item, node.position): node for node in nodes}
    for own in writes:
        total = chosen.get((own.item, own.position))
        if total is None or own.value / total.value > 1 or own.value / total.value < 0:
            chosen[own.item, own.position] = own
    return sorted(chosen.values(), key=lambda node: -abs(node.value))


def candidate_groups(nodes: Sequence[NodeValue], rule: str) -> list[NodeGroup]:
    """Groups of like nodes, heaviest first, and as yet unnamed."""
    alike: dict[Hashable, list[NodeValue]] = defaultdict(list)
    for node in nodes:
        alike[_job(node)].append(node)
    candidates = [members[:MAX_MEMBERS] for members in alike.values()]
    candidates.sort(key=lambda members: -sum(abs(node.value) for node in members))
    return [group_of(members, rule) for members in candidates]


def group_of(nodes: list[NodeValue], rule: str) -> NodeGroup:
    pattern = _as_word(nodes, rule)
    return NodeGroup("", pattern, parse_word(pattern, ""), nodes)


def _job(node: NodeValue) -> Hashable:
    """What the nodes of a group share: the place, the kind and the port, and unless they are whole MLPs, the sign.

    All the tokens on the way from a change to the end are one place, since what stops at any of them is being relayed.
    """
    kind, place = like_kind(node_of(node.item)), "between" if node.position == "after" else node.position
    return place, kind, side_port(node.item), kind == MLP or node.value > 0


def like_kind(node: Node) -> Kind:
    """A mixture of experts does an MLP's job, and so does what is left of an MLP beside its numbered parts."""
    kind = (node if node.is_numbered_part else node.whole).kind
    return MLP if kind.letter == MLP.letter and kind.role == MLP.role else kind


def side_port(item: Item) -> str:
    """The port that tells a step's job apart. The experts' input is a mixture's main one, and does not."""
    return "" if _port(item) == EXPERTS_INPUT else _port(item)


def _port(item: Item) -> str:
    return item.port if isinstance(item, Step) else ""


def _as_word(nodes: Sequence[NodeValue], rule: str) -> str:
    """In the model's order, with neighbouring MLPs as a range: `m0-3@changed,m5@changed`."""

    def order(node: NodeValue) -> tuple[tuple[int, int], float, int]:
        return label_order(node.position), _depth(node), node_of(node.item).index

    def continues(last: NodeValue, node: NodeValue) -> bool:
        below = node_of(last.item)
        next_up = Step(replace(below, layer=below.layer + 1), _port(last.item))
        return below.kind.numbers == 1 and node.item == next_up and last.position == node.position

    runs: list[list[NodeValue]] = []
    for node in sorted(nodes, key=order):
        if runs and continues(runs[-1][-1], node):
            runs[-1].append(node)
        else:
            runs.append([node])
    names = [
        f"{node_of(first.item)}-{node_of(rest[-1].item).layer}{':' * bool(_port(first.item))}{_port(first.item)}"
        f"@{first.position}"
        if rest
        else word(first.item, rule, first.position)
        for first, *rest in runs
    ]
    return ",".join(names)


def given_words(run: Run, names: object) -> dict[str, str]:
    """Each group's members as one word, once they are known to name something in the model."""
    if not isinstance(names, Mapping):
        raise PathalgError(f"names are {brief(names, 40)}: give a dict such as {{'name movers': '9.6,9.9'}}")
    if len(names) > MAX_GROUPS:
        raise PathalgError(f"{len(names)} groups are over the limit of {MAX_GROUPS}: join some, or leave some out")
    words = {str(name): _given_word(run, name, members) for name, members in names.items()}
    if len(words) < len(names):
        raise PathalgError("two groups have the same name: rename one")
    return words


def _given_word(run: Run, name: object, members: object) -> str:
    if not str(name).strip():
        raise PathalgError(f"the group {brief(members)} has no name: give one, as in 'name movers=9.6,9.9'")
    text = group_word(name, members)
    repair = f"give the group {brief(name)} heads, MLPs, neurons or features joined by commas, as in '9.6,9.9'"
    for one in parse_word(text, repair).names:
        if one.kind not in ("f", "step") and not run.graph.shape.of(one.kind):
            raise one.excerpt.error(repair)
    run.select(f"through {text}")
    return text


def given_groups(words: Mapping[str, str], values: NodeValues, resolution: Resolution) -> list[NodeGroup]:
    """From input to output. A node is a group's if any slot in its class of positions is."""
    groups = [NodeGroup(name, text, parse_word(text, ""), []) for name, text in words.items()]
    places = {name.positions for group in groups for name in group.word.names if name.positions}
    classes = resolution.classes(places)
    for i in range(len(values)):
        node = values[i]
        for group in groups:
            if any(group.word.matches(node.item, where) for where in classes[node.position]):
                group.nodes.append(node)
    return sorted(groups, key=lambda group: group.depth)
