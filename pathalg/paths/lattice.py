"""Graph × automaton, and the one sweep over it.

    stream(n, q) = stream(n − 1, q) + the sources of stage n that q accepts
                   + Σ_step step(stream(n − 1, δ(q, step, position written)))

Integers make this a count, sympy a formula, linear maps a value, and the real components a patch.
"""

from bisect import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import TypeVar

from pathalg.errors import PathalgError
from pathalg.model.graph import Graph, Stage
from pathalg.model.nodes import Item, Node, Step, node_of
from pathalg.paths import automaton as automata
from pathalg.paths.notation import Name, PositionClass

MAX_STATES = 4096  # at one junction
MAX_TRANSITIONS = 10_000_000  # in all
DEAD = -1

Streams = TypeVar("Streams")


@dataclass(frozen=True)
class State:
    """One live state just after a stage.

    `skip` and `steps` give the state before the stage that each reads from, or DEAD, and `sources` says which sources
    are accepted. There is an entry for each source or step at each class of positions.
    """

    skip: int
    sources: tuple[bool, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Lattice:
    """The live states of each stage, with equal ones merged. The last stage has one, or none."""

    graph: Graph
    stages: tuple[Stage, ...]  # the graph's, with each range of units cut wherever a name begins or ends
    states: tuple[tuple[State, ...], ...]
    n_classes: int

    @property
    def empty(self) -> bool:
        return not self.states[-1]

    @property
    def width(self) -> int:
        return max(map(len, self.states))

    @property
    def top(self) -> int:
        """The unembedding's stage."""
        return len(self.states) - 1


def sweep(
    lattice: Lattice,
    algebra: Callable[[int, Sequence[State], Streams], Streams],
    streams: Streams,
    stop: int | None = None,
) -> Streams:
    """Carry one value per live state from the input through the stages before `stop`."""
    for n, states in enumerate(lattice.states[:stop]):
        streams = algebra(n, states, streams)
    return streams


def count(lattice: Lattice) -> int:
    def add(n: int, states: Sequence[State], below: list[int]) -> list[int]:
        stage, below = lattice.stages[n], [*below, 0]  # the last entry is DEAD's
        source_sizes, step_sizes = (
            [node_of(item).count for item in items for _ in range(lattice.n_classes)]
            for items in (stage.sources, stage.steps)
        )
        return [
            below[state.skip]
            + sum(size for size, accepted in zip(source_sizes, state.sources, strict=True) if accepted)
            + sum(size * below[i] for size, i in zip(step_sizes, state.steps, strict=True))
            for state in states
        ]

    nothing: list[int] = []
    return sum(sweep(lattice, add, nothing))


def build(
    graph: Graph,
    automaton: automata.Automaton,
    classes: Sequence[PositionClass],
    also: Sequence[Name] = (),
    join_heads: bool = False,
) -> Lattice:
    """Find the states that the logits reach, then keep those that reach a source.

    `also` has further names whose units are to be told apart. With `join_heads`, heads in a row that the automaton
    treats alike are one range, as neurons are, so the work does not grow with the number of heads.
    """
    inside = [name for name in (*automaton.names(), *also) if name.units]
    stages = tuple(_cut(stage, inside) for stage in graph.stages) if inside else graph.stages
    if join_heads and automaton.goes_by_names:
        numbered = [name for name in automaton.names() if name.heads]
        stages = tuple(_join_heads(stage, numbered) for stage in stages)
    reached: list[list[State]] = []
    current: list[automata.State] = [automaton.start]
    transitions = 0
    for stage in reversed(stages):
        transitions += len(current) * len(stage.steps) * len(classes)
        if transitions > MAX_TRANSITIONS:
            raise _too_large(f"{MAX_TRANSITIONS:,} transitions")
        states, current = _descend(stage, automaton, classes, current)
        reached.append(states)

    layers = []
    merged = [DEAD] * len(current)
    for states in reversed(reached):
        merged.append(DEAD)  # so that merged[DEAD] is DEAD
        distinct: dict[State, int] = {}
        renamed = [State(merged[s.skip], s.sources, tuple(merged[i] for i in s.steps)) for s in states]
        merged = [
            distinct.setdefault(s, len(distinct)) if any(s.sources) or max((s.skip, *s.steps)) != DEAD else DEAD
            for s in renamed
        ]
        layers.append(tuple(distinct))
    return Lattice(graph, stages, tuple(layers), len(classes))


def with_all_paths(lattice: Lattice) -> Lattice:
    """The lattice with one more state at its last stage, for the set of all paths. The two share what they can."""
    layers, below = [], DEAD
    for n, (stage, states) in enumerate(zip(lattice.stages, lattice.states, strict=True)):
        sources, steps = (len(items) * lattice.n_classes for items in (stage.sources, stage.steps))
        everything = State(below if stage.site is None else DEAD, (True,) * sources, (below,) * steps)
        layers.append(states if everything in states and n < lattice.top else (*states, everything))
        below = layers[-1].index(everything)
    return replace(lattice, states=tuple(layers))


def side_by_side(lattices: Sequence[Lattice]) -> Lattice:
    """One lattice whose last stage has a state for each of several sets, in order. They must have the same stages and
    classes, and share the states that are equal."""
    first, layers = lattices[0], []
    renamed: list[list[int]] = [[DEAD] for _ in lattices]  # each one's states below; the last entry is DEAD's
    for n in range(first.top + 1):
        distinct: dict[State, int] = {}
        own = [
            [State(below[s.skip], s.sources, tuple(below[i] for i in s.steps)) for s in lattice.states[n]]
            for lattice, below in zip(lattices, renamed, strict=True)
        ]
        renamed = [[*(distinct.setdefault(state, len(distinct)) for state in states), DEAD] for states in own]
        layers.append(tuple(distinct))
    nothing = State(DEAD, (False,) * len(first.stages[-1].sources) * first.n_classes, ())
    layers[-1] = tuple(states[0] if states else nothing for states in own)
    return replace(first, states=tuple(layers))


def _cut(stage: Stage, names: Sequence[Name]) -> Stage:
    def pieces(node: Node) -> Iterator[Node]:
        if not node.is_part:
            yield node
            return
        start, stop = node.index, node.index + node.count
        here = (
            n.units
            for n in names
            if n.kind == node.kind.key and (not n.layers or n.layers[0] <= node.layer <= n.layers[1])
        )
        ends = {end for span in here if span for end in (span[0], span[1] + 1) if start < end < stop}
        for low, high in pairwise(sorted({start, stop, *ends})):
            yield replace(node, index=low, count=high - low)

    sources = tuple(piece for source in stage.sources for piece in pieces(source))
    return Stage(sources, tuple(Step(piece, step.port) for step in stage.steps for piece in pieces(step.node)))


def _join_heads(stage: Stage, names: Sequence[Name]) -> Stage:
    steps: list[Step] = []
    for (kind, layer), own in groupby(stage.steps, lambda step: (step.node.kind, step.node.layer)):
        if kind.role != "head":
            steps += own
            continue
        spans = [name.heads for name in names if name.heads and name.reaches(layer)]
        ends = sorted({end for low, high in spans for end in (low, high + 1)})
        runs: dict[int, list[Step]] = {}
        for step in own:
            runs.setdefault(bisect(ends, step.node.index), []).append(step)
        for run in runs.values():
            first = run[0].node
            heads = replace(first, count=run[-1].node.index - first.index + 1)
            steps += [Step(heads, port) for port in dict.fromkeys(step.port for step in run)]
    return Stage(stage.sources, tuple(steps))


def _descend(
    stage: Stage, automaton: automata.Automaton, classes: Sequence[PositionClass], current: list[automata.State]
) -> tuple[list[State], list[automata.State]]:
    """Go back across one stage, from the automaton's `current` states.

    Returns the lattice's states at this stage, and the automaton's states before it. Those start with `current`, in
    order, since a path that skips the stage stays in its state.
    """

    # Only a name with a position can make a step's symbol differ between the classes of positions.
    layers = {node.layer for node in (*stage.sources, *(step.node for step in stage.steps))}
    names = automaton.names() if automaton.goes_by_names and len(classes) > 1 else ()
    placed = [name for name in names if name.positions is not None and any(map(name.reaches, layers))]

    def symbols(items: Sequence[Item]) -> list[Hashable]:
        found: list[Hashable] = []
        for item in items:
            alike = automaton.goes_by_names and not any(name.matches(item, True) for name in placed)
            found += (
                [automaton.symbol(item, classes[0])] * len(classes)
                if alike
                else [automaton.symbol(item, where) for where in classes]
            )
        return found

    sources = symbols(stage.sources)
    alphabet: dict[Hashable, int] = {}
    letters = [alphabet.setdefault(symbol, len(alphabet)) for symbol in symbols(stage.steps)]
    skippable = stage.site is None
    below = {state: i for i, state in enumerate(current)} if skippable else {}
    states = []
    for i, state in enumerate(current):
        moved = (automaton.move(state, symbol) for symbol in alphabet)
        targets = [DEAD if to is None else below.setdefault(to, len(below)) for to in moved]
        if len(below) > MAX_STATES:
            raise _too_large(f"{MAX_STATES:,} states")
        accepted = tuple(automaton.accepts(state, source) for source in sources)
        states.append(State(i if skippable else DEAD, accepted, tuple(targets[letter] for letter in letters)))
    return states, list(below)


def _too_large(limit: str) -> PathalgError:
    return PathalgError(
        f"this set's automaton is over the limit of {limit}: use fewer 'through' clauses, fewer _ before "
        "a named step or a narrower order, or split the set and add up the parts"
    )
