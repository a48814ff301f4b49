"""A lattice's paths one at a time: by order, then by steps from the input on, then by source."""

from collections import defaultdict
from collections.abc import Iterator

from pathalg.graph.nodes import Path, Source, Step
from pathalg.paths.lattice import DEAD, Lattice

Alive = set[tuple[Source, int]]  # (source, cell) for each way to have taken the steps so far


class Listing:
    """The lattice reads backward, so its arrows are reversed here. A step is taken only if a path of
    the wanted order lies beyond it, which makes the first paths of a huge set cheap."""

    def __init__(self, lattice: Lattice) -> None:
        self.lattice = lattice
        self.graph = lattice.graph
        self.skips: list[dict[int, list[int]]] = [defaultdict(list) for _ in lattice.cells]
        self.steps: list[dict[tuple[int, int], list[int]]] = [defaultdict(list) for _ in lattice.cells]
        # Bit k of ahead[n][cell] says that the logits can be reached through exactly k more heads.
        self.ahead = [[0] * len(cells) for cells in lattice.cells]
        self.ahead[-1] = [1] * len(lattice.cells[-1])
        for n in reversed(range(1, len(lattice.cells))):
            for above, cell in enumerate(lattice.cells[n]):
                if cell.skip != DEAD:
                    self.skips[n][cell.skip].append(above)
                    self.ahead[n - 1][cell.skip] |= self.ahead[n][above]
                for i, below in enumerate(cell.steps):
                    if below != DEAD:
                        self.steps[n][i, below].append(above)
                        step = self.graph.stages[n].steps[i // lattice.n_classes]
                        self.ahead[n - 1][below] |= self.ahead[n][above] << step.is_head

    def orders(self) -> list[int]:
        """The numbers of heads that the paths have."""
        starts = [
            bits
            for cells, ahead in zip(self.lattice.cells, self.ahead, strict=True)
            for cell, bits in zip(cells, ahead, strict=True)
            if any(cell.sources)
        ]
        return [k for k in range(self.graph.shape.n_layers + 1) if any(bits >> k & 1 for bits in starts)]

    def __iter__(self) -> Iterator[Path]:
        for order in self.orders():
            yield from self._walk(0, set(), (), order)

    def _walk(self, first: int, alive: Alive, taken: tuple[Step, ...], heads_left: int) -> Iterator[Path]:
        entering = []
        for n in range(first, len(self.graph.stages)):
            entering.append((n, alive))
            alive = {(source, above) for source, cell in alive for above in self.skips[n].get(cell, ())}
            if not taken:
                alive |= self._born(n)
            alive = self._promising(alive, n, heads_left)
        for source in sorted((source for source, _ in alive), key=self._source_rank):
            yield Path(source, taken, self.graph.rule)
        for n, below in entering:
            for i, step in enumerate(self.graph.stages[n].steps if below else ()):
                left = heads_left - step.is_head
                moved = {(source, above) for source, cell in below for above in self.steps[n].get((i, cell), ())}
                if left >= 0 and (moved := self._promising(moved, n, left)):
                    yield from self._walk(n + 1, moved, (*taken, step), left)

    def _born(self, n: int) -> Alive:
        sources = self.graph.stages[n].sources
        return {
            (source, i)
            for i, cell in enumerate(self.lattice.cells[n])
            for source, accepted in zip(sources, cell.sources, strict=True)
            if accepted
        }

    def _promising(self, alive: Alive, n: int, heads_left: int) -> Alive:
        return {(source, cell) for source, cell in alive if self.ahead[n][cell] >> heads_left & 1}

    def _source_rank(self, source: Source) -> tuple[int, int]:
        n = self.graph.stage_of[source]
        return n, self.graph.stages[n].sources.index(source)
