"""Every route's value and every flow, from two sweeps that meet at one position.

A set of groups is an integer, whose bit j says whether group j is in it. A sweep needs a vector for each set of the
groups that it has met, so one sweep across six groups carries 64. But no path moves to an earlier position. So the
positions are cut in two: prefixes are swept forward through the groups before the cut, and suffixes backward through
those after it, with about eight vectors each. Every path passes the cut once, and is counted there.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from itertools import accumulate
from operator import or_

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.analyses.explanation.survey import AllPaths
from pathalg.engine.transitions import Transitions
from pathalg.layers.contract import LinearLayer, on_later_positions

GroupPort = tuple[int, str]  # a group, and a port that it is entered by
Marks = dict[tuple[LinearLayer, str], Tensor]  # [batch, pos, unit]: each step's set of groups, for ports that have any
ROUNDING = 64  # times a type's precision, within which a difference of two sums is taken for zero
SWEEP = 16  # what a sweep costs however little it carries, since it reads the weights: so many vectors at one position


def vectors_by_cut(sets: Sequence[int]) -> list[tuple[int, int]]:
    """For each cut from 0 on, the most vectors that each sweep carries, given the groups at each position."""
    before, after = ([0, *accumulate(side, or_)] for side in (sets, reversed(sets)))
    sizes = [[2 ** bits.bit_count() + bits.bit_count() for bits in side] for side in (before, after[::-1])]
    return list(zip(*sizes, strict=True))


def cheapest_cut(sets: Sequence[int]) -> int:
    """The forward sweep covers all positions, and the backward one only those from the cut on."""
    width, vectors = len(sets), vectors_by_cut(sets)
    costs = [(SWEEP + width * ahead) * bool(cut) + (width - cut) * back for cut, (ahead, back) in enumerate(vectors)]
    return costs.index(min(costs[:-1]))


class _Rows:
    """What the rows of a sweep hold. Each partial path is in two rows: that of the set of groups that it has crossed,
    and that of its `end`, which is the group that the sweep met last. Row 0 has crossed none, and is both.

    The end `unkept` has no row, which saves one: its sums are what the other ends leave."""

    def __init__(self, unkept: int | None = None) -> None:
        self.unkept = unkept
        self.sets: dict[int, int] = {0: 0}
        self.ends: dict[Hashable, int] = {None: 0}

    def __len__(self) -> int:
        return len(self.sets) + len(self.ends) - 1

    def padded(self, x: Tensor) -> Tensor:
        return x if len(x) == len(self) else F.pad(x, (0, 0) * (x.ndim - 1) + (0, len(self) - len(x)))

    def added(self, x: Tensor, y: Tensor) -> Tensor:
        return self.padded(x) + self.padded(y)

    def after(self, z: Tensor, marks: Tensor, end: Callable[[int], Hashable]) -> Tensor:
        """z [row, batch, pos, unit, d], with what takes a group's step moved to its new rows. A row is added only
        when something comes to it. `end` names the end for a group."""
        moved = z * (marks == 0)[..., None]
        for bits in filter(None, marks.unique().tolist()):
            part = z * (marks == bits)[..., None]
            live = set(part.flatten(1).any(1).nonzero()[:, 0].tolist())
            by_set = [(met, row) for met, row in self.sets.items() if row in live]
            moves = [(row, self._row(self.sets, met | bits)) for met, row in by_set]
            if first(bits) != self.unkept:
                moves += [(row, self._row(self.ends, end(first(bits)))) for _, row in by_set]
            if moves:
                old, new = marks.new_tensor(moves).T
                moved = self.padded(moved).index_add_(0, new, part[old])
        return moved

    def _row(self, rows: dict, key: Hashable) -> int:  # type: ignore[type-arg]
        return int(rows.setdefault(key, len(self)))


def first(bits: int) -> int:
    """In the flows, a step that is in several groups counts for the first of them."""
    return (bits & -bits).bit_length() - 1


class Meeting:
    """For one batch.

    Attributes:
        values: [example, set of groups]: each route's value.
        flows: [each group and then the input, the logits and then each entry]: the sum from the one to the other.
    """

    def __init__(
        self,
        transitions: Transitions,
        total: AllPaths,
        marks: Marks,
        n_groups: int,
        entries: list[GroupPort],
        cut: int,
    ) -> None:
        self.batch, self.total, self.marks, self.cut = transitions.batch, total, marks, cut
        self.stages = list(zip(transitions.lattice.stages, transitions.maps, strict=True))[:-1]
        self.column: dict[Hashable, int] = {entry: i for i, entry in enumerate([None, *entries])}
        self.values = self.batch.last.new_zeros(len(self.batch.examples), 2**n_groups)
        self.flows = self.batch.last.new_zeros(n_groups + 1, len(self.column))
        early = (first(bits) for sets in marks.values() for bits in sets[:, :cut].unique().tolist() if bits)
        self.ahead, self.back = _Rows(next(early, None)), _Rows()
        self.inflow: dict[tuple[LinearLayer, str], Tensor] = {}  # z from the cut on, made of what lies before it
        before_cut = {block for block, port in marks if self._marks(block, port, slice(cut)) is not None}
        total.suffixes = {block: total.suffixes[block] for block in before_cut}  # the sweep needs the others' room
        covector = self.batch.covector[None]
        for sources in transitions.maps[-1].sources:  # their paths cross nothing
            self._count(sources.read(covector).sum((2, 3)).T[..., None])
        if cut:
            self._meet(self._forward()[:, :, :cut], covector[:, :, :cut])
        self._backward(covector[:, :, cut:])
        if self.ahead.unkept is not None:
            self._complete_flows(self.ahead.unkept)

    def _complete_flows(self, group: int) -> None:
        """One group's flow to each entry is all that comes to the entry, less what comes from elsewhere."""
        arriving = torch.zeros_like(self.flows[0])
        arriving[0] = self.values.sum()
        for (block, port), marks in self.marks.items():
            for reader, sums in _by_first_group(self.total.through[block, port][None], marks):
                arriving[self.column[reader, port]] += sums[0]
        self.flows[group] = 0
        rest = arriving - self.flows.sum(0)
        rounding = ROUNDING * torch.finfo(rest.dtype).eps * self.flows.abs().sum()
        self.flows[group] = torch.where(rest.abs() > rounding, rest, 0)

    def _forward(self) -> Tensor:
        """The prefixes that stay before the cut. What crosses it is taken out, and kept as `inflow`."""
        stream = self.batch.last.new_zeros(1, *self.batch.stream_shape)
        is_read = bool(self.batch.covector[:, : self.cut].any())
        for n, (stage, maps) in enumerate(self.stages):
            if not is_read and not any(b.moves(port) for _, m in self.stages[n:] for b in m.blocks for port in b.ports):
                break  # nothing more can reach the output
            inputs = [block.read(stream) for block in maps.blocks]
            stream = stream.clone() if maps.carry is None else maps.carry(stream).clone()
            if stage.site is not None:
                stream.zero_()
            for sources in maps.sources:
                stream[:1] += sources.write(stream.new_ones(1, 1, 1, 1))
            for block, x in zip(maps.blocks, inputs, strict=True):
                z = reduce(self.ahead.added, (self._step_forward(block, p, block.step(x, p)) for p in block.ports))
                stream = self.ahead.padded(stream).add_(block.write(self.ahead.padded(z)))
            stream[:, :, self.cut :] = 0
        return stream

    def _step_forward(self, block: LinearLayer, port: str, z: Tensor) -> Tensor:
        if block.moves(port):
            self.inflow[block, port] = z[:, :, self.cut :].clone()
        if (marks := self._marks(block, port, slice(self.cut))) is None:
            return z
        onward = torch.linalg.vecdot(z[:, :, : self.cut], self.total.suffixes[block][:, : self.cut])
        for group, sums in _by_first_group(onward, marks):
            rows, senders = self._senders(len(z))
            self.flows[senders, self.column[group, port]] += sums[rows]
        return self.ahead.after(z, F.pad(marks, (0, 0, 0, z.shape[2] - self.cut)), lambda group: group)

    def _backward(self, g: Tensor) -> None:
        """The suffixes that lie wholly from the cut on, which meet the inflow and the sources there."""
        for stage, maps in reversed(self.stages):
            above = g
            for sources in maps.sources:
                self._meet(sources.write(g.new_ones(1, 1, 1, 1))[:, :, self.cut :], above)
            if maps.carry is not None:
                g = on_later_positions(maps.carry.back, self.cut)(above)
            elif stage.site is not None:
                g = torch.zeros_like(above)
            for block in maps.blocks:
                later = block.from_position(self.cut) if self.cut else block
                gz = later.write_back(above)
                gxs = (later.step_back(self._step_backward(block, port, gz), port) for port in block.ports)
                g = self.back.added(later.read.back(reduce(self.back.added, gxs)), g)

    def _step_backward(self, block: LinearLayer, port: str, gz: Tensor) -> Tensor:
        if (marks := self._marks(block, port, slice(self.cut, None))) is not None:
            onward = torch.linalg.vecdot(gz, self.total.z(block, port, self.cut))
            for group, sums in _by_first_group(onward, marks):
                rows, readers = self._readers(len(gz))
                self.flows[group, readers] += sums[rows]
            gz = self.back.after(gz, marks, lambda group: (group, port))
        if (block, port) in self.inflow:
            self._meet(self.inflow.pop((block, port)), gz)
        return gz

    def _marks(self, block: LinearLayer, port: str, positions: slice) -> Tensor | None:
        marks = self.marks.get((block, port))
        return marks[:, positions] if marks is not None and bool(marks[:, positions].any()) else None

    def _meet(self, vectors: Tensor, covectors: Tensor) -> None:
        """Join every row of prefixes to every row of suffixes. Both are [row, batch, ...]."""
        self._count(torch.einsum("fbx,gbx->bfg", vectors.flatten(2), covectors.flatten(2)))

    def _count(self, sums: Tensor) -> None:
        """sums [example, forward row, backward row] are of whole paths."""
        index = self.batch.row.new_tensor
        (early, rows), (late, columns) = (
            index([pair for pair in side.sets.items() if pair[1] < size]).T
            for side, size in zip((self.ahead, self.back), sums.shape[1:], strict=True)
        )
        self.values.index_add_(1, (early[:, None] | late).flatten(), sums[:, rows[:, None], columns].flatten(1))
        (ahead, senders), (back, readers) = self._senders(sums.shape[1]), self._readers(sums.shape[2])
        self.flows[index(senders)[:, None], readers] += sums.sum(0)[index(ahead)[:, None], back]

    def _senders(self, n_rows: int) -> tuple[list[int], list[int]]:
        """Those of the first forward rows that are by end, and each one's row of the flows."""
        ends = {row: end for end, row in self.ahead.ends.items() if row < n_rows}
        return list(ends), [end if isinstance(end, int) else -1 for end in ends.values()]

    def _readers(self, n_rows: int) -> tuple[list[int], list[int]]:
        """The same for backward rows, with each one's column."""
        ends = {row: end for end, row in self.back.ends.items() if row < n_rows}
        return list(ends), [self.column[end] for end in ends.values()]


def _by_first_group(values: Tensor, marks: Tensor) -> list[tuple[int, Tensor]]:
    """values [row, batch, pos, unit], summed over the steps of each set of groups."""
    return [(first(bits), values[:, marks == bits].sum(1)) for bits in marks.unique().tolist() if bits]
