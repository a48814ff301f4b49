"""A claim that lists heads or other components."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from random import Random

from pathalg.analyses.verification.claim import Candidate, Claim, carries_anything
from pathalg.engine.nodes import NodeValues, node_sums
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding
from pathalg.errors import PathalgError, brief
from pathalg.model.graph import Graph
from pathalg.model.kinds import Kind
from pathalg.model.nodes import REST, Item, Node, node_of
from pathalg.paths.notation import parse
from pathalg.paths.selection import PathSet


@dataclass(frozen=True)
class Member:
    node: Node
    suffix: str = ""  # any port and position that it was named with

    def __str__(self) -> str:
        return f"{self.node}{self.suffix}"


class Components(Claim):
    """A list of heads, or of other components. It limits only the kinds that it names: with heads, any MLP may take
    part, as in published circuits. Neurons, experts and features limit only their own layers."""

    def __init__(self, run: Run, words: Mapping[str, str], grouped: bool) -> None:
        self.run = run
        self.groups = {group: _members(run, word) for group, word in words.items()}
        self.members = list(dict.fromkeys(member for some in self.groups.values() for member in some))
        if not grouped:
            self.groups = {str(member): [member] for member in self.members}
        nodes = list(dict.fromkeys(member.node for member in self.members))
        self.graph = run.select(_word(self.members)).graph
        self.kinds = list(dict.fromkeys(node.kind for node in nodes if not node.is_part))
        self.split = list(dict.fromkeys(node.whole for node in nodes if node.is_part))
        self.paths, self.through = self._keeping(self.members), run.select(f"through {_word(self.members)}")

        sizes: Counter[Kind] = Counter()
        for node in nodes:
            sizes[node.kind] += node.count
        listed = _listed([f"{size:,} {kind.noun if size == 1 else kind.plural}" for kind, size in sizes.items()], "and")
        parts = {node.whole: f"{node.kind.noun} of {node.whole}" for node in nodes if node.is_part}
        self.missed_noun = _listed([kind.noun for kind in sizes], "or")
        others = _listed([*(kind.noun for kind in self.kinds), *parts.values()], "or")
        free = dict.fromkeys(layer.kind.noun for layer in run.graph.shape.layers if layer.kind not in self.kinds)
        self.meaning = f"The claim is {listed}. It is taken to mean the paths that use no other {others}."
        if free:
            self.meaning += f" They may cross any {'other ' * bool(parts)}{_listed(list(free), 'or')}."
        if any(member.suffix for member in self.members):
            example = next(member for member in self.members if member.suffix)
            self.meaning += f" A member such as {example} may be crossed only by that port, or at that position."
        self.random_words = "drawn from the same layers, with as many from each"

    def without_each(self) -> dict[str, PathSet]:
        return {
            name: self._keeping([member for member in self.members if member not in group])
            for name, group in self.groups.items()
        }

    def random(self, draw: Random) -> PathSet | None:
        by_layer: dict[tuple[Kind, int], list[Node]] = defaultdict(list)
        for node in dict.fromkeys(member.node for member in self.members if member.node.index != REST):
            by_layer[node.kind, node.layer].append(node)
        moved: dict[Node, Node] = {}
        for nodes in by_layer.values():
            spare = _size_of_layer(self.graph, nodes[0]) - sum(node.count for node in nodes)
            moved |= _scattered(nodes, spare, draw) if spare else {}
        drawn = [replace(member, node=moved.get(member.node, member.node)) for member in self.members]
        return self._keeping(drawn) if moved else None

    def largest_missed(self, count: int) -> list[Candidate]:
        rest = self.run.select(None) - self.paths
        names = [replace(name, positions=None) for name in parse(_word(self.members)).names()]

        def left_out(item: Item) -> bool:
            limited = node_of(item).whole in self.split or node_of(item).whole.kind in self.kinds
            return limited and not any(name.matches(item, True) for name in names)

        outside = list(_through_each(self.run, rest, left_out).items())
        in_part = {member.node for member in self.members}  # which the claim has by other ports
        return [
            Candidate(f"{'all of ' * (node in in_part)}{node}", value, self._keeping([*self.members, Member(node)]))
            for node, value in outside[:count]
        ]

    def _keeping(self, members: Sequence[Member]) -> PathSet:
        """The paths that keep to these members, and to the layers that the claim does not limit."""
        free = []
        for kind in dict.fromkeys(layer.kind for layer in self.graph.shape.layers if layer.kind not in self.kinds):
            nodes = [node for layer in self.graph.shape.of(kind.key) for node in layer.nodes]
            whole = [str(node) for node in nodes if node not in self.split]
            any_one = {"": "head", "m": "mlp"}.get(kind.letter, f"{kind.letter}_")
            free += [any_one] if len(whole) == len(nodes) else whole
        # A pattern passes through a dictionary on the stream unless it says otherwise.
        barred = [gap for site in self.split if site.on_stream for gap in _gaps(self.graph, site, members)]
        allowed = ",".join([*map(str, members), *free])
        return self.run.select(
            (f"{allowed}*" if allowed else "avoiding _") + f" avoiding {','.join(barred)}" * bool(barred)
        )


def _through_each(run: Run, paths: PathSet, wanted: Callable[[Item], bool]) -> dict[Node, float]:
    """The sum of a set's paths through each node, over its wanted ports, with the largest first."""
    if not carries_anything(run, paths):
        return {}
    sums, _ = node_sums(run, Binding(paths, run.executor.templates), run.resolution(False, run.select(None)))
    values, by_node = NodeValues(sums.without_embeddings(), len(run.rows)), defaultdict[Node, float](float)
    for one in (values[i] for i in range(len(values))):
        if wanted(one.item):
            by_node[node_of(one.item)] += one.value
    return {node: value for node, value in sorted(by_node.items(), key=lambda pair: -abs(pair[1])) if value}


def names_components(word: str, graph: Graph) -> bool:
    """Whether text is one word that names only heads, MLPs and the like, such as 9.6,9.9,m0."""
    if len(word.split()) != 1:
        return False
    (parsed,) = parse(word).words
    return parsed.is_plain and all(name.kind == "f" or graph.shape.of(name.kind) for name in parsed.names)


def _members(run: Run, word: str) -> list[Member]:
    """Each head of a range is a member, but a range of neurons is one."""
    if not names_components(word, run.graph):
        raise PathalgError(f"the group {brief(word)} names more than components: give heads or MLPs, as in '9.9,m0'")
    chosen = run.select(word)
    steps = [step for stage in chosen.lattice().stages for step in stage.steps]
    return [
        Member(step.node if name.units else step.node.whole, str(name.excerpt).removeprefix(name.bare))
        for name in chosen.names
        for step in steps
        if name.matches(step, True)
    ]


def _word(members: Iterable[Member]) -> str:
    return ",".join(map(str, members))


def _size_of_layer(graph: Graph, node: Node) -> int:
    """How many heads, neurons or features there are where this one is."""
    steps = graph.stages[graph.stage_of[node.whole]].steps
    return sum(one.count for one in {step.node for step in steps} if one.kind == node.kind and one.index != REST)


def _scattered(nodes: list[Node], spare: int, draw: Random) -> dict[Node, Node]:
    """New places for some ranges of a layer's units, at random and without overlap. `spare` units are in no range."""
    nodes = draw.sample(nodes, len(nodes))
    places = sorted(draw.sample(range(spare + len(nodes)), len(nodes)))
    shifts = accumulate((node.count - 1 for node in nodes), initial=0)
    return {node: replace(node, index=at + shift) for node, at, shift in zip(nodes, places, shifts, strict=False)}


def _gaps(graph: Graph, site: Node, members: Sequence[Member]) -> Iterator[str]:
    """Names for all the parts of a dictionary that are not among the members."""
    every, rest = (step.node for step in graph.stages[graph.stage_of[site]].steps)
    kept = sorted((member.node for member in members if member.node.holder == site), key=lambda node: node.index)
    if rest not in kept:
        yield str(rest)
    start = 0
    for node in [*kept, replace(every, index=every.count)]:
        if node.index > start:
            yield str(replace(every, index=start, count=node.index - start))
        start = node.index + node.count


def _listed(words: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
