"""A lattice's paths one at a time: by order, then by steps from the input on, then by source."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from pathalg.model.nodes import Node, Path, Step, singles
from pathalg.paths.lattice import DEAD, Lattice

Alive = set[tuple[Node, int]]  # (source, state) for each way to have taken the steps so far


class Listing:
    """A depth-first walk from the input to the logits, against the direction of the lattice's arrows.

    A step is taken only if a path of the wanted order lies beyond it, so the first paths of a huge set are cheap.
    """

    def __init__(self, lattice: Lattice) -> None:
        self.lattice = lattice
        self.graph = lattice.graph
        self.skips: list[dict[int, list[int]]] = [defaultdict(list) for _ in lattice.states]
        self.steps: list[dict[tuple[int, int], list[int]]] = [defaultdict(list) for _ in lattice.states]
        # Bit k of ahead[n][state] says that the logits can be reached through exactly k more heads.
        self.ahead = [[0] * len(states) for states in lattice.states]
        self.ahead[-1] = [1] * len(lattice.states[-1])
        for n in reversed(range(1, len(lattice.states))):
            for above, state in enumerate(lattice.states[n]):
                if state.skip != DEAD:
                    self.skips[n][state.skip].append(above)
                    self.ahead[n - 1][state.skip] |= self.ahead[n][above]
                for i, below in enumerate(state.steps):
                    if below != DEAD:
                        self.steps[n][i, below].append(above)
                        step = self.lattice.stages[n].steps[i // lattice.n_classes]
                        self.ahead[n - 1][below] |= self.ahead[n][above] << step.is_head

    def orders(self) -> list[int]:
        """The numbers of heads that the paths have."""
        starts = [
            bits
            for states, ahead in zip(self.lattice.states, self.ahead, strict=True)
            for state, bits in zip(states, ahead, strict=True)
            if any(state.sources)
        ]
        return [k for k in range(self.graph.shape.n_layers + 1) if any(bits >> k & 1 for bits in starts)]

    def __iter__(self) -> Iterator[Path]:
        for order in self.orders():
            yield from self._walk(0, set(), (), order)

    def _walk(self, first: int, alive: Alive, taken: tuple[Step, ...], heads_left: int) -> Iterator[Path]:
        entering = []
        for n in range(first, len(self.lattice.stages)):
            entering.append((n, alive))
            alive = {(source, above) for source, state in alive for above in self.skips[n].get(state, ())}
            if not taken:
                alive |= self._born(n)
            alive = self._promising(alive, n, heads_left)
        for sources in sorted((source for source, _ in alive), key=self._source_rank):
            for source in singles(sources):
                yield Path(source, taken, self.graph.rule.name, applied=self.graph.many_sources)
        for n, below in entering:
            for nodes, steps in groupby(enumerate(self.lattice.stages[n].steps if below else ()), lambda s: s[1].node):
                left = heads_left - nodes.is_head
                if left < 0:
                    continue
                by_port = {step.port: self._promising(self._crossed(below, n, i), n, left) for i, step in steps}
                ports = [port for port, moved in by_port.items() if moved]
                for node in singles(nodes) if ports else ():
                    for port in ports:
                        yield from self._walk(n + 1, by_port[port], (*taken, Step(node, port)), left)

    def _crossed(self, alive: Alive, n: int, step: int) -> Alive:
        return {(source, above) for source, state in alive for above in self.steps[n].get((step, state), ())}

    def _born(self, n: int) -> Alive:
        sources = self.lattice.stages[n].sources
        return {
            (source, i)
            for i, state in enumerate(self.lattice.states[n])
            for source, accepted in zip(sources, state.sources, strict=True)
            if accepted
        }

    def _promising(self, alive: Alive, n: int, heads_left: int) -> Alive:
        return {(source, state) for source, state in alive if self.ahead[n][state] >> heads_left & 1}

    def _source_rank(self, source: Node) -> tuple[int, int]:
        n = self.graph.stage_of[source.whole]
        return n, self.lattice.stages[n].sources.index(source)
