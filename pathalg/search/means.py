"""The paths whose means over all rows are largest, at a cost that grows only as the rows do.

The first batch is searched in full, and proposes candidates. One pass then evaluates those on every batch, and searches
each batch for anything else above a threshold τ a little under the k-th mean. A path's mean is at most what the batches
that found it report, plus τ for each of the others, so nearly all that turns up is dropped without being evaluated.
This is the threshold algorithm of distributed top-k. A proof is the same pass with proven bounds.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.executor import FIRST_BATCH
from pathalg.engine.follow import path_values
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding, Transitions
from pathalg.errors import PathalgError
from pathalg.memory import gigabytes
from pathalg.model.nodes import Path
from pathalg.paths.lattice import DEAD
from pathalg.paths.positions import Resolution
from pathalg.progress import counter
from pathalg.search.beam import BeamSearch
from pathalg.search.bounds import Bounds
from pathalg.search.proof import Proof
from pathalg.search.search import Found, Search
from pathalg.search.sketch import PROBES, Sketch

# A path that the first batch lacks must be far above the threshold in others, or a little above it in many, each with
# phases of its own. Either way a rough sketch finds it.
LATER_PROBES = 2
SHORT_OF_KTH = 0.9  # τ, as a share of the k-th mean
DOUBT = 0.3  # of τ: how far from its true value a trimmed search may have put a path


@dataclass
class Reports:
    """What the searches of some batches found. Each batch counts by its share of the rows."""

    sums: dict[Path, float] = field(default_factory=lambda: defaultdict(float))  # of the values reported
    covered: dict[Path, float] = field(default_factory=lambda: defaultdict(float))  # of τ, where it was reported
    thresholds: float = 0.0  # of τ in all: no path that was never reported has a larger mean
    complete: bool = True
    exact: bool = True
    by_beam: bool = False

    def add(self, found: Found, share: float) -> None:
        self.thresholds += share * found.threshold
        self.complete &= found.complete
        self.exact &= found.exact
        self.by_beam |= found.by_beam
        for path, value in found.values.items():
            self.sums[path] += share * value
            self.covered[path] += share * found.threshold

    def merge(self, other: "Reports") -> None:
        self.thresholds += other.thresholds
        self.complete &= other.complete
        self.exact &= other.exact
        self.by_beam |= other.by_beam
        for path, value in other.sums.items():
            self.sums[path] += value
            self.covered[path] += other.covered[path]

    def bound(self, path: Path) -> float:
        """An upper bound on the magnitude of a path's mean, for a path that at least one batch reported."""
        unreported = self.thresholds - self.covered[path]
        doubt = 0.0 if self.exact else DOUBT * self.covered[path]
        return abs(self.sums[path]) + unreported + doubt


class LargestMeans:
    """Finds the k paths with the largest means over a run's rows.

    `search` leaves its results in the attributes. All ranks must call it together, and all come to hold the same
    ones.
    """

    def __init__(self, run: Run, binding: Binding, resolution: Resolution, k: int) -> None:
        self.executor, self.binding, self.resolution, self.k = run.executor, binding, resolution, k
        self.graph, self.n_rows, self.memory = binding.lattice.graph, len(run.rows), run.executor.memory // 2
        self.by_row: dict[Path, Tensor] = {}  # of the paths that have been evaluated, unless there is one row
        self.means: dict[Path, float] = {}
        self.totals = torch.zeros(self.n_rows, dtype=torch.float64)  # of the whole set
        self.floor = 0.0  # rounding level
        self.threshold = 0.0  # no path outside `means` is larger
        self.complete = True
        self.by_beam = False  # in some batch, only the most promising suffixes were followed
        self.spread = False  # as in `Found`, of the only batch

    def best(self) -> list[Path]:
        """The paths found, largest first. Ties are broken by the text, so that the order never depends on the
        batches. A value at rounding level may be a true zero, so it is left out."""
        listed = (path for path, value in self.means.items() if abs(value) >= self.floor)
        return sorted(listed, key=lambda path: (-abs(self.means[path]), str(path)))

    def search(self, prove: bool) -> None:
        sketch_vectors = self._vectors_kept(1 + 2 * PROBES)
        proof_vectors = self._proof_vectors() if prove else 0
        shares = self.executor.shares(sketch_vectors)
        alone = len(shares) == self.executor.ranks.size == 1
        with counter("ranking", (1 if alone else 2) + prove) as advance:
            if alone:
                self._search_only_batch(self.executor.batch(shares[0]))
            else:
                candidates = self._proposed(shares)
                advance()
                self._settle(candidates, sketch_vectors, prove=False)
            if prove:
                advance()
                self._settle([], proof_vectors, prove=True)

    def _search(self, bounds: Bounds) -> Search:
        """A proof never turns to a beam."""
        roots = bounds.batch.covector[None]
        if isinstance(bounds, Sketch):
            return BeamSearch(bounds, roots, self.memory, bounds.rounding_level())
        return Search(bounds, roots, self.memory)

    def _search_only_batch(self, batch: Batch) -> None:
        sketch = Sketch(Transitions(self.binding, batch), batch.labels(self.resolution))
        found = self._search(sketch).largest(self.k)
        self.totals, self.floor = sketch.totals.cpu().double(), found.floor
        self.threshold, self.complete, self.by_beam = found.threshold, found.complete, found.by_beam
        self.spread = found.spread
        self._evaluate(found.values, found.exact)

    def _proposed(self, shares: list[range]) -> list[Path]:
        """Candidates from the first batch. There are somewhat more than k, since a sample's order is not quite that
        of all rows."""
        proposed: list[Found] = []
        for rows in shares:
            batch = self.executor.batch(rows)
            sketch = Sketch(Transitions(self.binding, batch), batch.labels(self.resolution))
            proposed.append(self._search(sketch).largest(self.k + self.k // 2 + 2))
            if len({path for found in proposed for path in found.values}) >= self.k:
                break
        proposed = self.executor.ranks.gather(proposed)
        self.floor = max(found.floor for found in proposed)  # the sketch's, since a proof's bounds may be far too high
        return list(dict.fromkeys(path for found in proposed for path in found.values))

    def _settle(self, candidates: list[Path], vectors: int, prove: bool) -> None:
        """Search all batches until no path that has not been evaluated can be among the k largest.

        A second pass is the last: its τ is at most the k-th mean, which never falls.
        """
        while True:
            reports = self._pass(candidates, vectors, prove)
            candidates, self.complete, self.by_beam = [], reports.complete, reports.by_beam
            fresh = sorted((p for p in reports.sums if p not in self.means), key=lambda p: -abs(reports.sums[p]))
            if not self._rules_out_the_rest(reports):  # the best of the fresh paths may raise the k-th mean enough
                self._evaluate({path: reports.sums[path] for path in fresh[: 2 * self.k]}, reports.exact)
            if self._rules_out_the_rest(reports) or not self.complete:
                kth = self._kth()
                possible = (path for path in fresh if path not in self.means and reports.bound(path) >= kth)
                self._evaluate({path: reports.sums[path] for path in possible}, reports.exact)
                self.threshold = self._kth()
                return

    def _rules_out_the_rest(self, reports: Reports) -> bool:
        """Whether a path that no batch reported must be under the k-th mean, but for the rounding of the sum of τ."""
        return reports.thresholds <= self._kth() * (1 + 1e-9)

    def _pass(self, candidates: list[Path], vectors: int, prove: bool) -> Reports:
        """Evaluate the candidates on every batch, and search each batch down to τ."""
        reports, values, totals = Reports(), [], []
        mine = len(self.executor.ranks.share(self.n_rows))
        running, done = torch.zeros(len(candidates), dtype=torch.float64), 0
        for batch in self.executor.batches(vectors):
            transitions, labels = Transitions(self.binding, batch), batch.labels(self.resolution)
            if candidates:
                values.append(path_values(batch, self.graph, labels, candidates, self.memory).cpu().double())
                running += values[-1].sum(0)
                spent = reports.thresholds * self.n_rows
                threshold = self._running_threshold(running / (done + batch.n_rows), spent, mine, mine - done)
            else:
                threshold = self._kth() * (1 if batch.n_rows == self.n_rows else SHORT_OF_KTH)
            done += batch.n_rows
            bounds = Proof(transitions, labels) if prove else Sketch(transitions, labels, self._probes(), seed=done)
            if isinstance(bounds, Sketch):
                totals.append(bounds.totals.cpu().double())
            found = self._search(bounds).above(max(threshold, self.floor))
            reports.add(found, batch.n_rows / self.n_rows)
        gather, merged = self.executor.ranks.gather, Reports()
        for part in gather([reports]):
            merged.merge(part)
        if not prove:
            self.totals = torch.cat(gather(totals))
        if candidates:
            self._record(candidates, torch.cat(gather(values)))
        return merged

    def _running_threshold(self, means: Tensor, spent: float, rows: int, rows_left: int) -> float:
        """The threshold τ for the next batch, while the candidates' means are known only from the rows so far.

        It aims a little under their k-th mean, and goes lower if earlier batches were searched with too high a τ.
        `spent` is the sum of τ over those of this rank's rows that have been searched.
        """
        sizes = means.abs().sort(descending=True).values
        aim = SHORT_OF_KTH * float(sizes[self.k - 1]) if len(sizes) >= self.k else 0.0
        making_up = (aim * rows - spent) / rows_left
        return min(max(making_up, 0.7 * aim), aim)

    def _probes(self) -> int:
        return LATER_PROBES if self.n_rows > 2 * FIRST_BATCH else PROBES

    def _kth(self) -> float:
        sizes = sorted(map(abs, self.means.values()), reverse=True)
        return max(self.floor, sizes[self.k - 1] if len(sizes) >= self.k else 0.0)

    def _evaluate(self, found: dict[Path, float], exact: bool) -> None:
        """Record these paths' exact values in every row. With one row, an exact search has given them already."""
        paths = list(found)
        if self.n_rows == 1 and exact:
            self.means |= found
        elif paths:

            def work(batch: Batch) -> Tensor:
                return path_values(batch, self.graph, batch.labels(self.resolution), paths, self.memory)

            self._record(paths, self.executor.by_row(work))

    def _record(self, paths: list[Path], values: Tensor) -> None:
        self.by_row |= zip(paths, values.T, strict=True)
        self.means |= zip(paths, values.mean(0).tolist(), strict=True)

    def _vectors_kept(self, rows: int, proof: bool = False) -> int:
        """How many vectors the bounds hold at each position: `rows` for each state of each stage, and as many for
        each port and each state that it reads.

        A proof gives a head no more rows than it has dimensions, and a neuron or a feature only one.
        """
        lattice, network = self.binding.lattice, self.executor.weights.network
        if proof:
            for_heads, for_others = max((m.d_unit or rows for m in network.memory() if m.per_pair), default=rows), rows
        else:
            for_heads, for_others = rows, rows * (5 if lattice.graph.split else 1)  # a split layer's z is wide
        in_passing = 4 * lattice.width + (8 if proof else 0)
        vectors = rows * (sum(map(len, lattice.states)) + in_passing)
        for stage, states in zip(lattice.stages, lattice.states, strict=True):
            ports = [step.port for step in stage.steps for _ in range(lattice.n_classes)]
            read = {pair for state in states for pair in zip(ports, state.steps, strict=True)}
            vectors += sum(for_heads if port else for_others for port, below in read if below != DEAD)
        return vectors

    def _proof_vectors(self) -> int:
        vectors = self._vectors_kept(self.executor.weights.network.width, proof=True)
        need, budget = self.executor.largest_row(vectors), self.executor.memory
        if need > budget:
            raise PathalgError(
                f"a proof needs about {gigabytes(need)} here, over the budget of {gigabytes(budget)}: raise "
                "the budget (--memory), use a shorter prompt or a pattern with fewer states, or rank without a proof"
            )
        return vectors
