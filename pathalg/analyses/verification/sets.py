"""A claim that is a set of paths already: a pattern, some paths, or a circuit of edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from random import Random

from pathalg.analyses.circuits.edges import score_edges
from pathalg.analyses.circuits.summary import ends
from pathalg.analyses.ranking import rank
from pathalg.analyses.verification.claim import Candidate, Claim, carries_anything
from pathalg.analyses.verification.components import names_components
from pathalg.engine.run import Run
from pathalg.errors import brief
from pathalg.model.graph import Graph
from pathalg.model.nodes import Item, Logits, Node, Step
from pathalg.paths.automaton import Automaton, EdgeAutomaton, Reader, State, Symbol
from pathalg.paths.lattice import DEAD
from pathalg.paths.notation import Name, PositionClass
from pathalg.paths.selection import PathSet
from pathalg.text import counted


class GivenPaths(Claim):
    """A pattern, or any other set of paths, taken as it is."""

    missed_noun = "path"
    random_words = "the same paths, with each layer's heads shuffled"

    def __init__(self, run: Run, paths: PathSet) -> None:
        self.run, self.paths = run, paths
        self.meaning = f"The claim is taken to mean just the paths of {brief(paths.pattern, 200)}."
        pattern = paths.parsed
        if pattern and not pattern.has_clauses and all(names_components(w, run.graph) for w in pattern.text.split()):
            self.meaning += " They cross these in turn, and nothing else. For a list of heads, join them with commas."

    def without_each(self) -> dict[str, PathSet]:
        return {str(node): self.paths & f"avoiding {node}" for node in self._members()}

    def _members(self) -> list[Node]:
        """The components that it names by number, and that its paths cross."""
        lattice, named = self.paths.lattice(), [replace(n, port=None) for n in self.paths.names if n.layers]
        crossed = (
            step.node
            for stage, states in zip(lattice.stages, lattice.states, strict=True)
            for i, step in enumerate(stage.steps)
            if any(state.steps[i] != DEAD for state in states)
        )
        nodes = (node if name.units else node.whole for node in crossed for name in named if name.matches(node, True))
        return list(dict.fromkeys(nodes))

    def random(self, draw: Random) -> PathSet | None:
        if not any(name.heads for name in self.paths.names):
            return None
        shuffled = Shuffled(self.paths.automaton, _shuffled_heads(self.paths.graph, draw))
        return PathSet(self.paths.graph, shuffled, self.random_words)

    def largest_missed(self, count: int) -> list[Candidate]:
        rest = self.run.select(None) - self.paths
        if not carries_anything(self.run, rest):
            return []
        return [Candidate(str(row.path), row.value, self.paths | row.path) for row in rank(self.run, rest, count)]


class Edges(Claim):
    """A circuit. Its variants are circuits too, so that each is patched in one pass."""

    missed_noun = "edge"
    random_words = "the same edges, with each layer's heads shuffled"

    def __init__(self, run: Run, paths: PathSet, automaton: EdgeAutomaton) -> None:
        self.run, self.paths = run, paths
        self.edges = [(sender, reader) for reader, senders in automaton.senders.items() for sender in senders]
        size = counted(len(self.edges), "edge")
        self.meaning = f"The claim is a circuit of {size}. It is taken to mean the paths that use no other edge."

    def without_each(self) -> dict[str, PathSet]:
        senders = {sender for sender, _ in self.edges if sender.is_component}
        members = (node for node in self.run.graph.stage_of if node in senders)
        return {str(node): self._of(edge for edge in self.edges if edge[0] != node) for node in members}

    def random(self, draw: Random) -> PathSet | None:
        if not any(sender.is_head for sender, _ in self.edges):
            return None
        heads = _shuffled_heads(self.run.graph, draw)
        return self._of(
            (heads.get(sender, sender), reader if isinstance(reader, Logits) else _moved_step(reader, heads))
            for sender, reader in self.edges
        )

    def largest_missed(self, count: int) -> list[Candidate]:
        table, scores = score_edges(self.run)
        assert self.paths.edge_automaton is not None
        outside = scores.masked_fill(table.mask(self.paths.edge_automaton), 0).flatten()
        candidates = []
        for at in outside.abs().argsort(descending=True, stable=True)[:count].tolist():
            sender, reader = table.senders[at // scores.shape[1]], table.readers[at % scores.shape[1]]
            name = f"{sender} → {':'.join(filter(None, ends(reader)))}"
            candidates.append(Candidate(name, float(outside[at]), self._of([*self.edges, (sender, reader)])))
        return [candidate for candidate in candidates if candidate.value]

    def _of(self, edges: Iterable[tuple[Node, Reader]]) -> PathSet:
        senders: dict[Reader, frozenset[Node]] = defaultdict(frozenset)
        for sender, reader in edges:
            senders[reader] |= {sender}
        return PathSet(self.run.graph, EdgeAutomaton(dict(senders)), self.random_words)


@dataclass(frozen=True)
class Shuffled:
    """An automaton that takes each head for another of its layer."""

    inner: Automaton
    heads: Mapping[Node, Node]
    goes_by_names = False

    @property
    def start(self) -> State:
        return self.inner.start

    def names(self) -> Iterator[Name]:
        return self.inner.names()

    def symbol(self, item: Item, where: PositionClass) -> Hashable:
        return self.inner.symbol(_moved_step(item, self.heads) if isinstance(item, Step) else item, where)

    def move(self, state: State, step: Symbol) -> State | None:
        return self.inner.move(state, step)

    def accepts(self, state: State, source: Symbol) -> bool:
        return self.inner.accepts(state, source)


def _shuffled_heads(graph: Graph, draw: Random) -> dict[Node, Node]:
    layers = (layer.nodes for layer in graph.shape.of("head"))
    return {old: new for heads in layers for old, new in zip(heads, draw.sample(heads, len(heads)), strict=True)}


def _moved_step(step: Step, heads: Mapping[Node, Node]) -> Step:
    return Step(heads.get(step.node, step.node), step.port)
