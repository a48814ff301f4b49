"""A set of paths bound to token positions, and its lattice as index tensors."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from pathalg.numeric.blocks import Block
from pathalg.numeric.readout import Feed
from pathalg.numeric.trace import Trace
from pathalg.paths.lattice import DEAD, Cell, sweep
from pathalg.paths.notation import Held, Span
from pathalg.paths.pathset import PathSet


class Binding:
    """The positions of sequences of the given lengths, sorted into the classes that a set tells apart."""

    def __init__(self, paths: PathSet, lengths: Collection[int]) -> None:
        longest = max(lengths)
        for name in paths._automaton.names():
            if name.positions and not all(-longest <= end < longest for end in name.positions):
                raise name.place.error(
                    f"no such position: the prompt has {longest} tokens, @0 to @{longest - 1} or @-{longest} to @-1"
                )
        classes: dict[Held, int] = {}
        self.class_of = {
            length: [classes.setdefault(_held(paths._spans, at, length), len(classes)) for at in range(length)]
            for length in sorted(lengths)
        }
        self.lattice = paths._lattice(tuple(classes))

    def reaches(self, feed: Feed) -> bool:
        """Whether some path of the set leads from a token that differs to a position that is read.

        The sweep carries sets of positions, as bits.
        """
        length, n_classes = len(feed.ids), self.lattice.n_classes
        in_class = [0] * n_classes
        for at, c in enumerate(self.class_of[length]):
            in_class[c] |= 1 << at
        differing = -1
        if self.lattice.graph.rule == "contrast" and feed.baseline is not None:
            differing = sum((a != b) << at for at, (a, b) in enumerate(zip(feed.ids, feed.baseline, strict=True)))

        def stage(n: int, cells: Sequence[Cell], below: list[int]) -> list[int]:
            steps = self.lattice.graph.stages[n].steps
            kinds = [(step.port in ("k", "v"), c) for step in steps for c in range(n_classes)]
            reached = []
            for cell in cells:
                bits = below[cell.skip]
                for i, accepted in enumerate(cell.sources):
                    bits |= differing & in_class[i % n_classes] if accepted else 0
                for (moves, c), i in set(zip(kinds, cell.steps, strict=True)):
                    # Negating the lowest set bit gives that position and every later one.
                    bits |= (-(below[i] & -below[i]) if moves else below[i]) & in_class[c]
                reached.append(bits)
            return [*reached, 0]  # the last entry is DEAD's

        last = sweep(self.lattice, stage, [0])[0]
        return any(last >> (length + read.position) & 1 for read in feed.reads)


def _held(spans: frozenset[Span], at: int, length: int) -> Held:
    return frozenset(s for s in spans if s[0] + length * (s[0] < 0) <= at <= s[1] + length * (s[1] < 0))


class Wiring:
    """For one batch: which cell below each cell draws on, by each step and at each position."""

    def __init__(self, binding: Binding, trace: Trace) -> None:
        self.trace, self.lattice = trace, binding.lattice
        self.top = len(self.lattice.cells) - 1  # the unembedding's stage
        rows = [binding.class_of[len(feed.ids)] for feed in trace.feeds]
        classes = trace.row.new_tensor([([0] * trace.width + row)[-trace.width :] for row in rows])
        self.classes = classes if self.lattice.n_classes > 1 else classes[:1, :1]  # [batch, pos], or [1, 1]

    def skips(self, n: int) -> Tensor:
        return self.classes.new_tensor([cell.skip for cell in self.lattice.cells[n]])

    def accepted(self, n: int) -> Tensor:
        """[source, cell, batch, pos]"""
        cells, sources = self.lattice.cells[n], self.lattice.graph.stages[n].sources
        table = self.classes.new_tensor([cell.sources for cell in cells], dtype=torch.bool)
        return table.view(len(cells), len(sources), self.lattice.n_classes)[:, :, self.classes].transpose(0, 1)

    def blocks(self, n: int) -> Iterator[tuple[Block, int, Tensor]]:
        """Each block, the index of its first step in the stage, and its cells below: [port, cell, class, unit]."""
        cells, first = self.lattice.cells[n], 0
        if n == self.top or not cells:
            return
        table = self.classes.new_tensor([cell.steps for cell in cells]).view(len(cells), -1, self.lattice.n_classes)
        for block in self.trace.blocks[n]:
            size = len(block.nodes) * len(block.ports)
            yield block, first, table[:, first : first + size].unflatten(1, (len(block.nodes), -1)).permute(2, 0, 3, 1)
            first += size


def needed(below: Tensor) -> tuple[Tensor, Tensor]:
    """The live cells that an index names, and the index renumbered over them."""
    cells = below.unique()
    cells = cells[cells != DEAD]
    return cells, torch.where(below == DEAD, DEAD, torch.searchsorted(cells, below.contiguous()))


def route(z: Tensor, index: Tensor) -> Tensor:
    """From z [below, n, batch, pos, unit, d], what index [cell, batch, pos, unit] names. DEAD names zero."""
    index = index[:, None, ..., None]
    dead = index == DEAD
    if len(z) > 1:
        z = z.gather(0, index.clamp(min=0).expand(-1, *z.shape[1:]))
    return z.masked_fill(dead, 0) if bool(dead.any()) else z.expand(len(index), *z.shape[1:])


def skipped(streams: Tensor, skips: Tensor) -> Tensor:
    """A fresh copy of the streams that the cells keep."""
    if not len(streams):
        return streams.new_zeros(len(skips), *streams.shape[1:])
    return streams.index_select(0, skips.clamp(min=0)).index_fill_(0, (skips == DEAD).nonzero()[:, 0], 0)
