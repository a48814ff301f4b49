"""The search for the largest paths: from the logits backward, a stage at a time, all suffixes at once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pathalg.graph.nodes import Path
from pathalg.numeric.blocks import Block
from pathalg.numeric.bounds import Bounds
from pathalg.paths.lattice import DEAD
from pathalg.progress import counter

MAX_SUFFIX_STEPS = 20_000_000  # in one pass
MAX_FOUND = 200_000
CPU_LOT_BYTES = 24 * 2**20  # larger tensors get fresh pages from the system each time, which halves the speed
SKIP = -1


@dataclass(frozen=True)
class Suffixes:
    g: Tensor  # [n, batch, pos, d_model]
    cells: Tensor  # [n]
    routes: Tensor  # [n, stage]: step · slots + slot, or SKIP

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: Tensor) -> Suffixes:
        return Suffixes(self.g.index_select(0, index), self.cells[index], self.routes[index])

    @staticmethod
    def join(parts: list[Suffixes]) -> Suffixes:
        if len(parts) == 1:
            return parts[0]
        return Suffixes(*(torch.cat([getattr(p, name) for p in parts]) for name in ("g", "cells", "routes")))


@dataclass
class Fork:
    """Suffixes at one stage, with the bound of every way on from them. A later pass may take more of those."""

    live: Suffixes
    skips: Tensor  # [n]: the cell below
    skip_bounds: Tensor
    steps: list[tuple[Block, int, Tensor, Tensor, Tensor]]  # a block, its first step, gz, the cells below, the bounds
    taken_above: float = math.inf


@dataclass(frozen=True)
class Found:
    values: dict[Path, float]  # largest first; positions count from the end
    threshold: float  # no other path is larger
    floor: float  # rounding level, if the bounds are tight
    complete: bool


class Search:
    def __init__(self, bounds: Bounds, roots: Tensor, memory: int) -> None:
        """`roots` [n, batch, pos, d_model] are the covectors that read the last stream."""
        self.bounds, self.wiring, self.trace = bounds, bounds.wiring, bounds.wiring.trace
        self.slots = self.trace.width if bounds.resolved else 1
        each = roots[0].numel() * roots.element_size()
        self.capacity = max(4, memory // (8 * each))
        self.largest_lot = max(4, CPU_LOT_BYTES // each) if roots.is_cpu else self.capacity
        routes = self.wiring.classes.new_full((len(roots), self.wiring.top + 1), SKIP)
        self.roots = Suffixes(roots, routes.new_zeros(len(roots)), routes)
        # Positions that are resolved share their classes across the batch: its longest sequence has them all.
        self.longest = max(range(len(self.wiring.classes)), key=lambda b: len(self.trace.feeds[b].ids))
        skips = self.wiring.skips(self.wiring.top).expand(len(roots))
        self.k: int | None = None
        self.forks: list[list[Fork]] | None = None  # by stage, while they fit
        self.size = float(bounds.of_suffixes(self.wiring.top - 1, skips, roots).max())
        self.floor = max(4 * torch.finfo(roots.dtype).eps * self.size, math.sqrt(torch.finfo(roots.dtype).tiny))

    def largest(self, k: int) -> Found:
        """Lower the threshold until k paths lie above it, or it reaches rounding level."""
        threshold = 0.3 * self.size / math.sqrt(k)
        while True:
            threshold = max(threshold, self.floor)
            found = self.above(threshold, k)
            sizes = [abs(value) for value in found.values.values()]
            kth = sizes[-1] if len(sizes) == k else 0.0
            if kth >= threshold or threshold <= self.floor or not found.complete:
                return found
            # A pass meets nearly every path above its margin. The k-th is guessed from their number, on the
            # high side since work grows as the square, unless the next pass has to start afresh.
            met = self.bounds.margin * threshold
            guess = met * (sum(size >= met for size in sizes) / k) ** 0.4 * (0.9 if self.forks is None else 1)
            threshold = max(kth, min(max(guess, 0.3 * threshold), float(self.missed)))

    def above(self, threshold: float, k: int | None = None) -> Found:
        """Every path above the threshold. Given k, the k largest met so far, above it or not."""
        resumed = self.forks is not None and k is not None and k == self.k
        self.threshold, self.k, self.work = threshold, k, 0
        if not resumed:
            self.forks, self.kept = None if k is None else [[] for _ in range(self.wiring.top + 1)], 0
            self.values = self.roots.g.new_zeros(0)
            self.routes = self.roots.routes.new_zeros(0, self.wiring.top + 2)  # with the source's stage last
        self.missed = self.roots.g.new_zeros(())  # the highest threshold at which something was dropped
        self.waiting = [list(forks) for forks in self.forks or ()] if resumed else []
        with counter("searching") as self.advance:
            self._descend(self.wiring.top, [] if resumed else [self.roots], self.capacity)
        order = self.values.abs().argsort(descending=True, stable=True)
        values: dict[Path, float] = {}
        for route, value in zip(self.routes[order].tolist(), self.values[order].tolist(), strict=True):
            values.setdefault(self._path(route), value)
        return Found(values, self.threshold, self.floor, not self._spent())

    def _spent(self) -> bool:
        return self.work > MAX_SUFFIX_STEPS or len(self.values) > MAX_FOUND

    def _descend(self, top: int, lot: list[Suffixes], capacity: int) -> None:
        """Suffixes that do not fit together go down one lot after another, each lot smaller than its parent."""
        size = min(capacity, self.largest_lot)
        for n in range(top, -1, -1):
            forks: list[Fork] = []
            if self.waiting:
                forks, self.waiting[n] = self.waiting[n], []
            if any(map(len, lot)) and not self._spent():
                live = Suffixes.join(lot)
                self.work += len(live)
                self.advance(len(live))
                self._collect(n, live)
                forks += [self._fork(n, live)] if n else []
            lot = []
            for part in self._onward(n, forks, size):
                if sum(map(len, lot)) + len(part) > size:
                    full, lot = lot, []
                    self._descend(n - 1, full, max(4, capacity * 3 // 4))
                lot.append(part)

    def _fork(self, n: int, live: Suffixes) -> Fork:
        skips = self.wiring.skips(n)[live.cells]
        fork = Fork(live, skips, self.bounds.of_suffixes(n - 1, skips, live.g), [])
        for block, first, table in self.wiring.blocks(n):
            if bool((table != DEAD).any()):
                below = table[:, live.cells][:, :, self.wiring.classes[self.longest]]  # [port, n, slot, unit]
                gz = block.write_back(live.g)
                bounds = self.bounds.of_children(block, below, gz)
                fork.steps.append((block, first, gz, below.expand_as(bounds), bounds))
        self.kept += len(live)
        if self.forks is not None:
            self.forks[n].append(fork)
            self.forks = self.forks if self.kept <= 2 * self.capacity else None
        return fork

    def _onward(self, n: int, forks: list[Fork], size: int) -> Iterator[Suffixes]:
        """What passes the threshold now, and did not before."""
        for fork in forks:
            band = self.bounds.margin * self.threshold, fork.taken_above
            fork.taken_above = min(band)
            staying = self._passing(fork.skip_bounds, fork.skips, *band)[:, 0]
            yield Suffixes(fork.live.g, fork.skips, fork.live.routes)[staying]
            for block, first, gz, below, bounds in fork.steps:
                picks = self._passing(bounds.permute(3, 0, 1, 2), below.permute(3, 0, 1, 2), *band)
                for some in picks.split(size) if len(picks) and not self._spent() else ():
                    yield self._children(n, fork.live, block, first, gz, below, some)

    def _passing(self, bounds: Tensor, cells: Tensor, low: float, high: float) -> Tensor:
        self.missed = self.missed.maximum(bounds.masked_fill(bounds >= low, 0).max() / self.bounds.margin)
        return ((bounds >= low) & (bounds < high) & (cells != DEAD)).nonzero()

    def _children(
        self, n: int, live: Suffixes, block: Block, first: int, gz: Tensor, below: Tensor, picks: Tensor
    ) -> Suffixes:
        unit, port, parent, slot = picks.T
        chosen = gz[parent, :, :, unit][..., None, :]
        if self.bounds.resolved:
            chosen *= (torch.arange(self.slots, device=slot.device) == slot[:, None])[:, None, :, None, None]
        step = unit * len(block.ports) + port
        steps, counts = (t.tolist() for t in step.unique_consecutive(return_counts=True))
        parts = zip(steps, chosen.split(counts), strict=True)
        g = torch.cat([block.step_back(part, *block.port_and_unit(s)) for s, part in parts])
        routes = live.routes[parent]
        routes[:, n] = (first + step) * self.slots + slot
        return Suffixes(block.norm.back(g).mul_(self.trace.active), below[port, parent, slot, unit], routes)

    def _collect(self, n: int, live: Suffixes) -> None:
        """Finish each suffix with each source of stage n that its state accepts."""
        sources = self.wiring.lattice.graph.stages[n].sources
        for i, (source, accepted) in enumerate(zip(sources, self.wiring.accepted(n), strict=True)):
            values = (self.trace.source_values(source, live.g) * accepted[live.cells]).sum(1) / self.trace.n_rows
            values = values if self.bounds.resolved else values.sum(1, keepdim=True)
            parent, slot = (values.abs() >= (self.floor if self.k else self.threshold)).nonzero().T
            routes = torch.cat([live.routes[parent], torch.full_like(parent[:, None], n)], 1)
            routes[:, n] = i * self.slots + slot
            self.values = torch.cat([self.values, values[parent, slot]])
            self.routes = torch.cat([self.routes, routes])
        if self.k and len(self.values) > self.k:
            best = self.values.abs().argsort(descending=True, stable=True)[: self.k]
            self.values, self.routes = self.values[best], self.routes[best]
            self.threshold = max(self.threshold, abs(float(self.values[-1])))

    def _path(self, route: list[int]) -> Path:
        graph = self.wiring.lattice.graph
        taken = [(graph.stages[n], *divmod(code, self.slots)) for n, code in enumerate(route[:-1]) if code != SKIP]
        positions = tuple(slot - self.slots for *_, slot in taken) if self.bounds.resolved else None
        steps = tuple(stage.steps[i] for stage, i, _ in taken[1:])
        return Path(taken[0][0].sources[taken[0][1]], steps, graph.rule, positions)
