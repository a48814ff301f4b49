"""The search that a ranking uses: one that turns to a beam when its bounds cannot tell suffixes apart.

In a deep model each of thirty MLPs may be taken or skipped, and an effect can be spread over millions of such chains.
A suffix's bound, the root of the sum of squares of all its paths, is then a hundred times its largest path, and the
number of suffixes above a threshold grows as the square of that.

The beam keeps a fixed number of suffixes at each stage, of two kinds. Some have the largest bounds, and find the paths
that begin in unexpected ways. The others make the largest paths with the leading prefixes, whatever their bounds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pathalg.model.nodes import Path
from pathalg.search.bounds import Bounds, count_cut
from pathalg.search.prefixes import LeadingPrefixes
from pathalg.search.search import Found, Search
from pathalg.search.suffixes import Chosen, Frontier, Suffixes

# Each of these is a number of suffixes, and so many more for each path that is asked for.
TOO_MANY = 50_000, 300  # over all stages. From here on, the beam is the cheaper
OVERRUN = 1.5  # of those, that a pass may take once it has begun, since what is left of it costs less than a beam
BY_BOUND = 288, 2  # at each stage
BY_PATH = 96, 2
GROWTH = 1.75  # in a deep model, a pass outgrows the last by the ratio of their thresholds to this power
USUAL_TOP = 30  # stands for the number of paths when all above a threshold are asked for
PREFIXES, FEWEST_PREFIXES = 48, 16  # at each stage; if the budget has no room for the fewest, there is no beam


class BeamSearch(Search):
    """The plain search, until that has taken too many suffixes or is about to. One pass of the beam then ends it."""

    def __init__(self, bounds: Bounds, roots: Tensor, memory: int, floor: float = 0.0) -> None:
        super().__init__(bounds, roots, memory, floor)
        self.n_prefixes = min(
            PREFIXES, 4 * self.capacity // (3 * self.top)
        )  # a stage holds about three vectors of each
        self.leading: LeadingPrefixes | None = None
        self.met: dict[Path, float] = {}  # by any pass
        self.reached = 0  # by this pass and those that it resumes: suffixes, counted at each stage

    def above(self, threshold: float, k: int | None = None) -> Found:
        expected = self.reached * (self.threshold / threshold) ** GROWTH if k is not None and k == self.k else 0
        if not self._too_many(expected):
            found = super().above(threshold, k)
            self.met |= found.values
            if not self._too_many(self.reached / OVERRUN):
                return replace(found, spread=self._too_many(self.reached))
        self.frontiers = None
        self.leading = LeadingPrefixes(self.transitions, self.labels, self.n_prefixes)
        self.largest_chunk = self.capacity  # the beam compares all of a stage's suffixes at once
        self.led = self.roots.states.new_ones(len(self.roots), dtype=torch.bool)  # those that were kept by their path
        found = super().above(threshold if k is None else self.floor, k)
        values = sorted((self.met | found.values).items(), key=lambda item: -abs(item[1]))
        return replace(found, values=dict(values), by_beam=True, spread=True)

    def _count(self, base_and_each: tuple[int, int]) -> int:
        return base_and_each[0] + base_and_each[1] * (self.k or USUAL_TOP)

    def _too_many(self, suffixes: float) -> bool:
        fits = self.n_prefixes >= FEWEST_PREFIXES and self._count(BY_BOUND) + self._count(BY_PATH) <= self.capacity
        return fits and self.leading is None and suffixes > self._count(TOO_MANY)

    def _spent(self) -> bool:
        return super()._spent() or self._too_many(self.reached / OVERRUN)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self.reached = 0
        if self.leading is not None:
            self.frontiers = None

    def _bound_candidates(self, n: int, live: Suffixes, frontier: Frontier) -> None:
        self.reached += len(live)
        super()._bound_candidates(n, live, frontier)

    def _onward(self, n: int, frontier: Frontier, size: int) -> Iterator[Chosen]:
        if self.leading is None or not frontier.skips:
            yield from super()._onward(n, frontier, size)
            return
        (skips,), low = frontier.skips, self.bounds.margin * self.threshold
        cut = max(low, count_cut([skips.bounds], self._count(BY_BOUND)))
        for entries in frontier.entries:
            if len(entering := ((entries.bounds > cut) | self.led).nonzero()[:, 0]):
                frontier.steps.append(self._steps(n, entries, entries.live[entering]))
        bounds = [skips.bounds, *(steps.bounds for steps in frontier.steps)]
        paths = [self.leading.of_suffixes(n - 1, skips.live.states, skips.live.g)]
        for steps in frontier.steps:
            paths.append(
                self.leading.of_children(n, steps.entered.block, steps.below.movedim(1, 3), steps.gz).movedim(3, 1)
            )
        if self.k is not None:  # each is a different path, so the k-th of all paths is no smaller
            self.threshold = max(self.threshold, self.bounds.near * count_cut(paths, self.k))
        cut = max(low, count_cut(bounds, self._count(BY_BOUND)))
        path_cut = max(self.floor / 2, count_cut(paths, self._count(BY_PATH)))
        kept = [(bound > cut) | (path > path_cut) for bound, path in zip(bounds, paths, strict=True)]
        self.led = torch.cat([path[chosen] > path_cut for path, chosen in zip(paths, kept, strict=True)])
        yield Chosen(skips.live, kept[0].nonzero()[:, 0])
        for steps, chosen in zip(frontier.steps, kept[1:], strict=True):
            if bool(chosen.any()):
                yield Chosen.all_of(self._children(n, steps, chosen.nonzero()))
