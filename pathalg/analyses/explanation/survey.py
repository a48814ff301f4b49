"""An explanation's first pass over the model: what passes each node, and what each head writes to the logits itself."""

import torch
from torch import Tensor

from pathalg.engine.batch import Batch, Labels
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.nodes import AllPrefixes, NodeSums, NodeValues, gathered, keep_by_label
from pathalg.engine.run import Run
from pathalg.engine.sweeps import Covectors, sweep_backward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.layers.contract import LinearLayer, Sources
from pathalg.model.kinds import MIXTURE
from pathalg.paths.positions import Resolution
from pathalg.paths.selection import PathSet

LAST_POSITIONS = 64  # at which the prefixes' sums are kept. Routes seldom need them at earlier ones


class AllPaths(Covectors):
    """One batch's sums over all prefixes and all suffixes, at every step, from one backward sweep.

    Attributes:
        suffixes: For each block, gz [batch, pos, unit, d], which is the same for all of its ports.
        through: For each block and port, [batch, pos, unit]: the sum of the paths that take each step.
        writes: The same for heads, of the paths that take no further step.
        covectors: [1, batch, pos, d_model], which reads the stream after each mixture's stage.
        starts: Each stage's sources, with [batch, pos, unit]: the sum of the paths that start there.
        first_read: The first position that the measure reads.
    """

    def __init__(self, transitions: Transitions) -> None:
        batch = transitions.batch
        self.suffixes: dict[LinearLayer, Tensor] = {}
        self.through: dict[tuple[LinearLayer, str], Tensor] = {}
        self.writes: dict[tuple[LinearLayer, str], Tensor] = {}
        self.covectors: dict[int, Tensor] = {}
        self.starts: list[tuple[Sources, Tensor]] = []
        self.first_read = int(batch.readout(batch.measure).slot.min())
        self._prefixes = AllPrefixes(transitions)
        self._stages, self._maps = transitions.lattice.stages, transitions.maps
        self._kept: dict[tuple[LinearLayer, str], Tensor] = {}
        self._first_kept = max(0, min(self.first_read, batch.width - LAST_POSITIONS))
        self._direct = batch.covector[None]  # as the skips alone bring it down
        sweep_backward(transitions, self)

    def z(self, block: LinearLayer, port: str, first: int) -> Tensor:
        """[batch, pos, unit, d]: the sum of the prefixes that end with each step, from one position on."""
        if first < self._first_kept:
            return self._prefixes[block, port][0, 0, :, first:]
        return self._kept[block, port][:, first - self._first_kept :]

    def enter(self, n: int, g: Tensor) -> Tensor:
        if any(step.node.kind == MIXTURE for step in self._stages[n].steps):
            self.covectors[n] = g[0]
        if (carry := self._maps[n].carry) is not None:  # such a stage has no steps
            self._direct = carry.back(self._direct)
        heads = (block for block in self._maps[n].blocks if block.counts_towards_order)
        self._direct_gz = {block: block.write_back(self._direct)[0] for block in heads}
        return g

    def source(self, sources: Sources, values: Tensor) -> None:
        self.starts.append((sources, values[0]))

    def step(self, n: int, block: LinearLayer, port: str, below: Tensor, gz: Tensor) -> Tensor:
        z = self._prefixes[block, port][0, 0]
        self.suffixes[block], self._kept[block, port] = gz[0, 0], z[:, self._first_kept :].clone()
        self.through[block, port] = torch.linalg.vecdot(gz[0, 0], z)
        if block in self._direct_gz:
            self.writes[block, port] = torch.linalg.vecdot(self._direct_gz[block], z)
        return gz


class Survey:
    """Of the set of all paths.

    Attributes:
        nodes: The sum through each node of the model, largest first.
        writes: For each head and port, the sum of the paths that take no further step.
        totals: The effect in each row.
    """

    def __init__(self, run: Run, everything: PathSet, resolution: Resolution) -> None:
        self.everything, self._executor = everything, run.executor
        self._kept: dict[Batch, AllPaths] = {}
        self._through, self._writes = NodeSums(), NodeSums()
        binding, graph = Binding(everything, resolution.templates), everything.graph
        self.vectors = (12 if graph.split else 3) * len(graph.stages)  # that `all_paths` holds at each position

        def work(batch: Batch) -> Tensor:
            return self._add(Transitions(binding, batch), batch.labels(resolution))

        self.totals = run.executor.by_row(work, sweep_vectors(graph, 1) + self.vectors)
        self.nodes = NodeValues(gathered(run, self._through).without_embeddings(changes=False), len(run.rows))
        self.writes = NodeValues(gathered(run, self._writes), len(run.rows))

    def all_paths(self, transitions: Transitions) -> AllPaths:
        """Kept only for the batches that the executor keeps, since the others would pass the memory budget."""
        found = self._kept.get(transitions.batch) or AllPaths(transitions)
        if self._executor.keeps(transitions.batch):
            self._kept[transitions.batch] = found
        return found

    def _add(self, transitions: Transitions, labels: Labels) -> Tensor:
        batch, found = transitions.batch, self.all_paths(transitions)

        def keep(sums: NodeSums, owner: LinearLayer | Sources, port: str | None, values: Tensor) -> None:
            keep_by_label(sums, batch, labels, owner.members, port, values, torch.ones_like(values))

        for sources, values in found.starts:
            keep(self._through, sources, None, values)
        for sums, by_step in ((self._through, found.through), (self._writes, found.writes)):
            for (block, port), values in by_step.items():
                keep(sums, block, port, values)
        return batch.by_row(torch.stack([values.sum((1, 2)) for _, values in found.starts]).sum(0))
