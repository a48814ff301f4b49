"""Graph × automaton, and the one sweep over it.

    stream(n, q) = stream(n − 1, q) + the sources of stage n that q accepts
                   + Σ_step step(stream(n − 1, δ(q, step, position written)))

Integers make this a count, sympy a formula, linear maps a value, and the real components a patch.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pathalg.errors import PathalgError
from pathalg.graph.lower import Graph, Stage
from pathalg.graph.nodes import Source, Step
from pathalg.paths.automaton import Automaton, State
from pathalg.paths.notation import Held

MAX_STATES = 4096  # at one junction
MAX_TRANSITIONS = 10_000_000  # in all
DEAD = -1

Streams = TypeVar("Streams")


@dataclass(frozen=True)
class Cell:
    """One live state just after a stage. Its numbers index the cells of the stage before, or are DEAD.

    Positions that a pattern cannot tell apart form a class. `sources` and `steps` run over the
    stage's own, and within each over the classes.
    """

    skip: int
    sources: tuple[bool, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Lattice:
    """The live states of each stage, with equal ones merged. The last stage has one, or none."""

    graph: Graph
    cells: tuple[tuple[Cell, ...], ...]
    n_classes: int

    @property
    def empty(self) -> bool:
        return not self.cells[-1]

    @property
    def width(self) -> int:
        return max(map(len, self.cells))


def sweep(
    lattice: Lattice,
    algebra: Callable[[int, Sequence[Cell], Streams], Streams],
    streams: Streams,
    stop: int | None = None,
) -> Streams:
    """Carry one value per live state from the input through the stages before `stop`."""
    for n, cells in enumerate(lattice.cells[:stop]):
        streams = algebra(n, cells, streams)
    return streams


def count(lattice: Lattice) -> int:
    def add(_: int, cells: Sequence[Cell], below: list[int]) -> list[int]:
        return [sum(c.sources) + sum(below[i] for i in (c.skip, *c.steps) if i != DEAD) for c in cells]

    nothing: list[int] = []
    return sum(sweep(lattice, add, nothing))


def build(graph: Graph, automaton: Automaton, classes: Sequence[Held]) -> Lattice:
    """Find the states that the logits reach, then keep those that reach a source."""
    reached: list[list[Cell]] = []
    states: list[State] = [automaton.start]
    transitions = 0
    for stage in reversed(graph.stages):
        transitions += len(states) * len(stage.steps) * len(classes)
        if transitions > MAX_TRANSITIONS:
            raise _too_large(f"{MAX_TRANSITIONS:,} transitions")
        cells, states = _descend(stage, automaton, classes, states)
        reached.append(cells)

    layers = []
    merged = [DEAD] * len(states)
    for cells in reversed(reached):
        merged.append(DEAD)  # so that merged[DEAD] is DEAD
        distinct: dict[Cell, int] = {}
        renamed = [Cell(merged[c.skip], c.sources, tuple(merged[i] for i in c.steps)) for c in cells]
        merged = [
            distinct.setdefault(c, len(distinct)) if any(c.sources) or max((c.skip, *c.steps)) != DEAD else DEAD
            for c in renamed
        ]
        layers.append(tuple(distinct))
    return Lattice(graph, tuple(layers), len(classes))


def _descend(
    stage: Stage, automaton: Automaton, classes: Sequence[Held], states: list[State]
) -> tuple[list[Cell], list[State]]:
    """The cells of one stage, and the states below it. Skipping a stage keeps a state and its number."""

    def symbols(items: Sequence[Source | Step]) -> list[Hashable]:
        return [automaton.symbol(item, held) for item in items for held in classes]

    sources = symbols(stage.sources)
    alphabet: dict[Hashable, int] = {}
    letters = [alphabet.setdefault(symbol, len(alphabet)) for symbol in symbols(stage.steps)]
    below = {state: i for i, state in enumerate(states)}
    cells = []
    for i, state in enumerate(states):
        moved = (automaton.move(state, symbol) for symbol in alphabet)
        targets = [DEAD if to is None else below.setdefault(to, len(below)) for to in moved]
        if len(below) > MAX_STATES:
            raise _too_large(f"{MAX_STATES:,} states")
        accepted = tuple(automaton.accepts(state, source) for source in sources)
        cells.append(Cell(i, accepted, tuple(targets[letter] for letter in letters)))
    return cells, list(below)


def _too_large(limit: str) -> PathalgError:
    return PathalgError(
        f"this set's automaton is over the limit of {limit}: use fewer 'through' clauses, fewer _ before "
        "a named step or a narrower order, or split the set and add up the parts"
    )
