"""What the search holds: suffixes, the ways on from them, and the numbers by which they remember their steps.

A suffix is the end of a path, from some stage to the logits, and is held as the covector that reads the stream there.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pathalg.engine.batch import Labels
from pathalg.engine.transitions import Transitions
from pathalg.layers.contract import LinearLayer, Sources
from pathalg.model.nodes import Node, Path, Step

SKIP = -1


@dataclass(frozen=True)
class Suffixes:
    """Some suffixes that have all come down to the same stage."""

    g: Tensor  # [n, batch, pos, d_model]
    states: Tensor  # [n]
    choices: Tensor  # [n, stage]: the number of the step taken, times the number of labels, plus its label; or SKIP

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: Tensor) -> Suffixes:
        """The suffixes with these indices, which must be distinct and in increasing order."""
        if len(index) == len(self):
            return self
        return Suffixes(self.g.index_select(0, index), self.states[index], self.choices[index])


class Chosen(NamedTuple):
    """Some of a group of suffixes. They are not copied until they are joined with others."""

    among: Suffixes
    indices: Tensor

    @staticmethod
    def all_of(suffixes: Suffixes) -> Chosen:
        return Chosen(suffixes, torch.arange(len(suffixes), device=suffixes.states.device))


def count(parts: list[Chosen]) -> int:
    return sum(len(part.indices) for part in parts)


def in_chunks(parts: list[Chosen], size: int) -> Iterator[Suffixes]:
    """The parts in order, joined into chunks of up to `size`. The list is emptied, so that memory is freed early."""
    parts[:] = [part for part in parts if len(part.indices)]
    while parts:
        chunk = [parts.pop(0)]
        while parts and count([*chunk, parts[0]]) <= size:
            chunk.append(parts.pop(0))
        yield _joined(chunk)


def _joined(parts: list[Chosen]) -> Suffixes:
    first = parts[0].among
    if len(parts) == 1:
        return first[parts[0].indices]
    g = first.g.new_empty(count(parts), *first.g.shape[1:])
    for (among, indices), out in zip(parts, g.split([len(part.indices) for part in parts]), strict=True):
        torch.index_select(among.g, 0, indices, out=out)
    states = torch.cat([among.states[indices] for among, indices in parts])
    return Suffixes(g, states, torch.cat([among.choices[indices] for among, indices in parts]))


@dataclass
class Candidates:
    """Possible extensions of some suffixes at one stage, each with a bound on the paths that it can lead to.

    Those whose bounds pass the threshold are followed. The others wait, in case a later pass lowers the threshold.
    """

    live: Suffixes
    bounds: Tensor
    taken_above: float = field(default=math.inf, kw_only=True)  # ways whose bounds reach this have been followed


@dataclass
class Entries(Candidates):
    """One candidate for each suffix, which stands for all its extensions by a step of one block.

    Most suffixes fail this one test, and so their steps never have to be bounded one by one.
    """

    block: LinearLayer
    first: int  # the number of the block's first step in its stage
    table: Tensor  # [port, state, label, unit]: the state below


@dataclass
class Steps(Candidates):
    """A candidate for each suffix and each step of one block. `bounds` and `below` are [port, unit, n, label]."""

    entered: Entries
    gz: Tensor  # [n, batch, pos, unit, d]
    below: Tensor  # the state that each way leads to


@dataclass
class Frontier:
    """All the candidates at one stage: to skip it, to enter one of its blocks, or to take a particular step."""

    skips: list[Candidates] = field(default_factory=list)  # past it: `live` has the states below
    entries: list[Entries] = field(default_factory=list)
    steps: list[Steps] = field(default_factory=list)

    def extend(self, other: Frontier) -> None:
        self.skips += other.skips
        self.entries += other.entries
        self.steps += other.steps


def path_of(choices: list[int], transitions: Transitions, labels: Labels) -> Path:
    """The path that a finished suffix stands for. `choices` has its choice at each stage, and then the number of the
    stage at which its source lies."""
    maps, start = transitions.maps, choices[-1]
    taken = [(n, *divmod(code, len(labels.names))) for n, code in enumerate(choices[:-1]) if code != SKIP]
    source = _source(maps[start].sources, taken[0][1])
    steps = tuple(_step(maps[n].blocks, number) for n, number, _ in taken[1:])
    positions = tuple(name for *_, label in taken if (name := labels.names[label]) is not None)
    graph = transitions.lattice.graph
    return Path(source, steps, graph.rule.name, positions or None, graph.many_sources)


def _source(owners: list[Sources], number: int) -> Node:
    """The source with this number. A stage's sources are numbered owner by owner, and within each unit by unit."""
    owner, *others = owners
    if number >= len(owner.members):
        return _source(others, number - len(owner.members))
    return owner.members[number]


def _step(blocks: list[LinearLayer], number: int) -> Step:
    """The step with this number. A stage's steps are numbered by block, then by unit, and then by port."""
    block, *others = blocks
    unit, port = divmod(number, len(block.ports))
    if unit >= len(block.members):
        return _step(others, number - len(block.members) * len(block.ports))
    return Step(block.members[unit], block.ports[port])
