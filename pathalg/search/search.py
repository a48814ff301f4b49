"""The search for the largest paths: from the logits backward, a stage at a time, all suffixes at once.

A source finishes a suffix as a path. A step or the skip extends it, if the bound on that way on passes the threshold.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.model.nodes import Path
from pathalg.paths.lattice import DEAD
from pathalg.progress import counter
from pathalg.search.bounds import Bounds
from pathalg.search.suffixes import (
    SKIP,
    Candidates,
    Chosen,
    Entries,
    Frontier,
    Steps,
    Suffixes,
    count,
    in_chunks,
    path_of,
)

MAX_SUFFIX_STEPS = 20_000_000  # in one pass
MAX_FOUND = 200_000
CPU_CHUNK_BYTES = 24 * 2**20  # larger tensors get fresh pages from the system each time, which halves the speed
FIRST_GUESS = 0.3  # of the root of all squared values over k; on the high side, since a pass that is too low costs more


@dataclass(frozen=True)
class Found:
    """The paths that one search found, and how far they can be trusted."""

    values: dict[Path, float]  # largest first
    threshold: float  # no other path is larger
    floor: float  # rounding level, if the bounds are tight
    complete: bool  # if not, the search ran into one of its limits
    exact: bool  # if not, suffixes were trimmed: values are only close, and some spare paths are listed
    by_beam: bool = False  # only the most promising suffixes were followed
    spread: bool = False  # very many suffixes had to be followed, or would have had to but for a beam


class Search:
    """A branch-and-bound search for the largest paths of one set in one batch."""

    def __init__(self, bounds: Bounds, roots: Tensor, memory: int, floor: float = 0.0) -> None:
        """`roots` [n, batch, pos, d_model] are covectors on the last stream. No path under `floor` is sought."""
        self.bounds, self.transitions, self.batch, self.labels = bounds, bounds.transitions, bounds.batch, bounds.labels
        self.top, self.n_labels = self.transitions.top, len(self.labels.names)
        units = max((len(block.members) for stage in self.transitions.maps for block in stage.blocks), default=0)
        # A suffix holds its covector, and a share of each unit's z and bounds.
        for_units = units * (roots[0, ..., 0].numel() + 4 * self.n_labels) // 2
        suffix_bytes = roots.element_size() * (roots[0].numel() + for_units)
        self.capacity = max(4, memory // (8 * suffix_bytes))  # in suffixes
        self.largest_chunk = max(4, CPU_CHUNK_BYTES // suffix_bytes) if roots.is_cpu else self.capacity
        choices = self.labels.index.new_full((len(roots), self.top + 1), SKIP)
        self.roots = Suffixes(roots, choices.new_zeros(len(roots)), choices)
        self.k: int | None = None
        self.frontiers: dict[int, Frontier] | None = None  # by stage, while they fit
        skips = self.transitions.tables[-1].skips.expand(len(roots))
        self.size = float(bounds.of_suffixes(self.top - 1, skips, roots).max())  # bounds every path
        info = torch.finfo(roots.dtype)
        self.floor = max(floor, 4 * info.eps * self.size, math.sqrt(info.tiny))
        self._check_scale(threshold=math.inf)

    def largest(self, k: int) -> Found:
        """Lower the threshold until k paths lie above it, or it reaches rounding level."""
        self._check_scale(threshold=0)
        threshold = FIRST_GUESS * self.size / math.sqrt(k)
        with counter("searching", 3) as advance:  # passes, as a rule
            while True:
                threshold = max(threshold, self.floor)
                found = self.above(threshold, k)
                sizes = [abs(value) for value in found.values.values()]
                kth = sizes[k - 1] if len(sizes) >= k else 0.0
                # Several roots can meet one path, so a pass may raise its threshold with fewer than k that differ.
                enough = kth >= self.bounds.near * threshold or found.threshold > threshold
                if enough or threshold <= self.floor or not found.complete or found.by_beam:
                    return found
                threshold = max(kth, self._next_threshold(threshold, sizes, k))
                advance()

    def _next_threshold(self, threshold: float, sizes: list[float], k: int) -> float:
        """A guess at the size of the k-th path, from how many paths the last pass met above its margin.

        The guess errs on the high side, because work grows as the inverse square of the threshold. It errs less if
        the next pass has to start afresh, since a wasted pass then costs more.
        """
        margin = self.bounds.margin * threshold
        met = sum(size >= margin for size in sizes)
        guess = margin * (met / k) ** 0.4 * (0.9 if self.frontiers is None else 0.95)
        # Spare paths can put the guess above the threshold, and rounding can put `missed` at it.
        guess = min(max(guess, 0.3 * threshold), 0.9 * threshold)
        return min(guess, float(self.missed))  # any higher, and the next pass would find nothing new

    def above(self, threshold: float, k: int | None = None) -> Found:
        """One pass, which finds every path above the threshold. Given k, it returns the k largest paths that it met,
        even if some are under the threshold."""
        self._check_scale(threshold)
        resumed = self.frontiers is not None and k is not None and k == self.k
        self.threshold, self.k, self.work = threshold, k, 0
        self.listed = k or 0  # how many of the paths met are held
        if k is not None and self.bounds.trims:
            self.listed = 2 * k + 4  # with spares, since their values are only close
        if not resumed:
            self._start_afresh()
        self.missed = self.roots.g.new_zeros(())  # the highest threshold at which something was dropped
        # The frontiers of earlier passes, by stage, until this one reaches them.
        self.waiting = self.frontiers or {}
        self.frontiers = None if self.frontiers is None else defaultdict(Frontier)
        with counter("searching", self.top + 1) as self.advance:
            self._descend(self.top, [] if resumed else [Chosen.all_of(self.roots)], self.capacity)
        order = self.values.abs().argsort(descending=True, stable=True)
        values: dict[Path, float] = {}
        for choices, value in zip(self.choices[order].tolist(), self.values[order].tolist(), strict=True):
            values.setdefault(path_of(choices, self.transitions, self.labels), value)
        return Found(values, self.threshold, self.floor, not self._spent(), not self.bounds.trims)

    def _start_afresh(self) -> None:
        # Only `largest` comes back with a lower threshold, and what was trimmed for one would not do for that.
        resumable = self.k is not None and not self.bounds.trims
        self.frontiers = {} if resumable else None
        self.kept = 0  # suffixes, in the frontiers
        self.values = self.roots.g.new_zeros(0)  # of the paths met
        self.choices = self.roots.choices.new_zeros(0, self.top + 2)  # theirs, with the source's stage last

    def _check_scale(self, threshold: float) -> None:
        """Refuse a model whose numbers would overflow or underflow when they are squared, as every bound needs.

        Products that underflow are harmless as long as the `threshold` is far above them.
        """
        least = torch.finfo(self.roots.g.dtype).tiny ** 0.25
        stream, g = float(self.batch.last.abs().max()), float(self.roots.g.abs().max())
        tok = float(self.batch.tok.abs().max())
        small_streams = 0 < min(stream, tok) < least
        small_products = 0 < g * stream < least and threshold < least**1.5
        within_range = max(stream, g, g * stream) < 1 / least and math.isfinite(self.size)
        if small_streams or small_products or not within_range:
            raise PathalgError("this model's numbers are too large or too small to be searched safely: use float64")

    def _spent(self) -> bool:
        return self.work > MAX_SUFFIX_STEPS or len(self.values) > MAX_FOUND

    def _descend(self, top: int, parts: list[Chosen], capacity: int) -> None:
        """Take suffixes from the stage `top` to the sources. When more than `capacity` come to one stage, those go
        down first by themselves, with less room, and the others follow."""
        size = min(capacity, self.largest_chunk)
        for n in range(top, -1, -1):
            frontier = self.waiting.pop(n, Frontier())
            for live in in_chunks(parts, size):
                if not self._spent():
                    self.work += len(live)
                    self._collect(n, live)
                    if n:
                        self._bound_candidates(n, live, frontier)
            for part in self._onward(n, frontier, size):
                if count([*parts, part]) > capacity:
                    self._descend(n - 1, parts, max(4, capacity * 2 // 3))
                parts.append(part)
            if self.frontiers is not None:
                self.frontiers[n].extend(frontier)
            if top == self.top:
                self.advance()

    def _bound_candidates(self, n: int, live: Suffixes, frontier: Frontier) -> None:
        """Add to the frontier each suffix's candidates for skipping stage n, and for entering its blocks."""
        table, first = self.transitions.tables[n], 0
        skipped = Suffixes(table.carried(live.g, back=True), table.skips[live.states], live.choices)
        frontier.skips.append(Candidates(skipped, self.bounds.of_suffixes(n - 1, skipped.states, skipped.g)))
        for block, index in table.blocks:
            if bool((index != DEAD).any()):
                bounds = self.bounds.of_block(block, live.states, live.g)
                frontier.entries.append(Entries(live, bounds, block, first, index[:, :, self.bounds.class_of_label]))
            first += len(block.members) * len(block.ports)
        self.kept += len(live)
        if self.kept > 2 * self.capacity:
            self.frontiers = None

    def _onward(self, n: int, frontier: Frontier, size: int) -> Iterator[Chosen]:
        """The suffixes that go on below stage n: the candidates that pass the threshold now, and did not in an
        earlier pass."""
        for skips in frontier.skips:
            yield Chosen(skips.live, self._passing(skips)[:, 0])
        for entries in frontier.entries:
            if len(entering := self._passing(entries)[:, 0]):
                frontier.steps.append(self._steps(n, entries, entries.live[entering]))
        for steps in frontier.steps:
            picks = self._passing(steps)
            for some in picks.split(size) if len(picks) and not self._spent() else ():
                yield Chosen.all_of(self._children(n, steps, some))

    def _steps(self, n: int, entered: Entries, live: Suffixes) -> Steps:
        """Bound each step of a block, for the suffixes that have entered it."""
        table, gz = entered.table, entered.block.write_back(live.g)
        below = table.expand(-1, len(live), -1, -1) if table.shape[1] == 1 else table[:, live.states]
        bounds = self.bounds.of_children(n, entered.block, below, gz)
        return Steps(live, bounds.movedim(3, 1), entered, gz, below.movedim(3, 1))

    def _passing(self, candidates: Candidates) -> Tensor:
        """The indices of the candidates that newly pass the threshold. They are marked as followed.

        A candidate that would leave the set has the bound 0, and so never passes.
        """
        bounds, low, high = candidates.bounds, self.bounds.margin * self.threshold, candidates.taken_above
        above, candidates.taken_above = bounds >= low, min(low, high)
        self.missed = self.missed.maximum(bounds.masked_fill(above, 0).max() / self.bounds.margin)
        return (above if high == math.inf else above & (bounds < high)).nonzero()

    def _children(self, n: int, candidates: Steps, picks: Tensor) -> Suffixes:
        """Extend suffixes by a step. Each row of `picks` names a port, a unit, the suffix to extend, and a label."""
        block, (port, unit, parent, label) = candidates.entered.block, picks.T
        gz = candidates.gz[parent, :, :, unit]
        if self.n_labels > 1:
            gz *= (self.labels.index == label[:, None, None])[..., None]
        ports, counts = (t.tolist() for t in port.unique_consecutive(return_counts=True))
        parts = zip(ports, gz.split(counts), unit.split(counts), strict=True)
        backs = [block.step_back_each(part, block.ports[p], units) for p, part, units in parts]
        g = block.read.back(backs[0] if len(backs) == 1 else torch.cat(backs))  # new, since gz is a copy
        choices = candidates.live.choices[parent]
        choices[:, n] = (candidates.entered.first + unit * len(block.ports) + port) * self.n_labels + label
        states = candidates.below[port, unit, parent, label]
        return Suffixes(self.bounds.trimmed(n - 1, states, g.mul_(self.batch.active), self.threshold), states, choices)

    def _collect(self, n: int, live: Suffixes) -> None:
        """Finish each suffix with each source of stage n that its state accepts."""
        first = 0
        for sources, accepted in self.transitions.tables[n].sources:
            by_slot = (sources.read(live.g) * accepted[live.states]).flatten(1, 2) / self.batch.n_rows
            values = self.bounds.by_label(by_slot)  # [n, label, unit]
            parent, label, unit = (values.abs() >= self._least_kept()).nonzero().T
            choices = torch.cat([live.choices[parent], torch.full_like(parent[:, None], n)], 1)
            choices[:, n] = (first + unit) * self.n_labels + label
            self.values = torch.cat([self.values, values[parent, label, unit]])
            self.choices = torch.cat([self.choices, choices])
            first += len(sources.members)
        if self.k and len(self.values) >= self.k:
            best = self.values.abs().argsort(descending=True, stable=True)[: self.listed]
            self.values, self.choices = self.values[best], self.choices[best]
            self.threshold = max(self.threshold, abs(float(self.values[self.k - 1])))

    def _least_kept(self) -> float:
        """The magnitude under which a finished path is of no use."""
        if self.k is None:
            return self.threshold * (self.bounds.margin if self.bounds.trims else 1)
        return max(self.floor, float(self.values.abs().min())) if len(self.values) >= self.listed else self.floor
