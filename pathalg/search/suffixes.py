"""What the search holds: suffixes, the ways on from them, and the numbers by which they remember their steps.

A suffix is the end of a path, from some stage to the logits, and is held as the covector that reads the stream there.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from pathalg.engine.batch import Labels
from pathalg.engine.transitions import Transitions
from pathalg.layers.contract import LinearLayer, Sources
from pathalg.layers.patterns import joined
from pathalg.model.nodes import Node, Path, Step

SKIP = -1


@dataclass(frozen=True)
class Suffixes:
    """Some suffixes that all read the stream after one stage."""

    g: Tensor  # [n, batch, pos, d_model]
    states: Tensor  # [n]
    choices: Tensor  # [n, stage]: the number of the step taken, times the number of labels, plus its label; or SKIP

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: Tensor) -> Suffixes:
        """`index` is in increasing order, so one of full length chooses all."""
        if len(index) == len(self):
            return self
        return Suffixes(self.g.index_select(0, index), self.states[index], self.choices[index])


def in_chunks(parts: list[Suffixes], size: int) -> Iterator[Suffixes]:
    """The parts in order, joined into chunks of up to `size`. The list is emptied, so that memory is freed early."""
    parts[:] = filter(len, parts)
    while parts:
        chunk = [parts.pop(0)]
        while parts and sum(map(len, chunk)) + len(parts[0]) <= size:
            chunk.append(parts.pop(0))
        yield Suffixes(*(joined([getattr(part, name) for part in chunk], 0) for name in ("g", "states", "choices")))


@dataclass
class Candidates:
    """Some ways on from suffixes at one stage, with a bound for each. A later pass may take more of them."""

    live: Suffixes
    bounds: Tensor
    taken_above: float = field(default=math.inf, kw_only=True)  # ways whose bounds reach this have been followed


@dataclass
class Entries(Candidates):
    """Into a block, by any of its steps. Most suffixes go no further, so their steps are never bounded one by one."""

    block: LinearLayer
    first: int  # the number of the block's first step in its stage
    table: Tensor  # [port, state, label, unit]: the state below


@dataclass
class Steps(Candidates):
    """By each step of a block. `bounds` and `below` are [port, unit, n, label]."""

    entered: Entries
    gz: Tensor  # [n, batch, pos, unit, d]
    below: Tensor  # the state that each way leads to


@dataclass
class Frontier:
    """The ways on from one stage."""

    skips: list[Candidates] = field(default_factory=list)  # past it: `live` has the states below
    entries: list[Entries] = field(default_factory=list)
    steps: list[Steps] = field(default_factory=list)

    def extend(self, other: Frontier) -> None:
        self.skips += other.skips
        self.entries += other.entries
        self.steps += other.steps


def path_of(choices: list[int], transitions: Transitions, labels: Labels) -> Path:
    """A finished suffix's choices are those of its stages, and then the stage of its source."""
    maps, start = transitions.maps, choices[-1]
    taken = [(n, *divmod(code, len(labels.names))) for n, code in enumerate(choices[:-1]) if code != SKIP]
    source = _source(maps[start].sources, taken[0][1])
    steps = tuple(_step(maps[n].blocks, number) for n, number, _ in taken[1:])
    positions = tuple(name for *_, label in taken if (name := labels.names[label]) is not None)
    graph = transitions.lattice.graph
    return Path(source, steps, graph.rule.name, positions or None, graph.many_sources)


def _source(owners: list[Sources], number: int) -> Node:
    """A stage's sources are numbered over their owners, and within each over units."""
    owner, *others = owners
    if number >= len(owner.members):
        return _source(others, number - len(owner.members))
    return owner.members[number]


def _step(blocks: list[LinearLayer], number: int) -> Step:
    """Steps run over a stage's blocks, within each over units, and within each over ports."""
    block, *others = blocks
    unit, port = divmod(number, len(block.ports))
    if unit >= len(block.members):
        return _step(others, number - len(block.members) * len(block.ports))
    return Step(block.members[unit], block.ports[port])
