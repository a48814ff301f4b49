"""An explanation's first pass over the model: what passes each node, and what each head writes to the logits itself."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pathalg.engine.batch import Batch, Labels
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.nodes import NodeSums, NodeValues, Prefixes, all_prefixes, gathered, keep_by_label
from pathalg.engine.run import Run
from pathalg.engine.sweeps import Covectors, sweep_backward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.layers.contract import LinearLayer, Sources
from pathalg.model.kinds import MIXTURE
from pathalg.paths.positions import Resolution
from pathalg.paths.selection import PathSet


@dataclass(frozen=True)
class AllPaths:
    """One batch's sums over all prefixes and all suffixes, at every step."""

    prefixes: Prefixes
    suffixes: dict[LinearLayer, Tensor]  # gz [batch, pos, unit, d], which is the same for all of a block's ports
    covectors: dict[int, Tensor]  # [1, batch, pos, d_model], which reads the stream after each mixture's stage
    starts: list[tuple[Sources, Tensor]]  # with [batch, pos, unit]: the sum of the paths that start there

    def z(self, block: LinearLayer, port: str) -> Tensor:
        """[batch, pos, unit, d]"""
        return self.prefixes[block, port][0, 0]

    def through(self, block: LinearLayer, port: str) -> Tensor:
        """[batch, pos, unit]: the sum of the paths that take each step."""
        return torch.linalg.vecdot(self.suffixes[block], self.z(block, port))


class _Suffixes(Covectors):
    def __init__(self, transitions: Transitions) -> None:
        self.found, self.stages = AllPaths(all_prefixes(transitions), {}, {}, []), transitions.lattice.stages
        sweep_backward(transitions, self)

    def enter(self, n: int, g: Tensor) -> Tensor:
        if any(step.node.kind == MIXTURE for step in self.stages[n].steps):
            self.found.covectors[n] = g[0]
        return g

    def source(self, sources: Sources, values: Tensor) -> None:
        self.found.starts.append((sources, values[0]))

    def step(self, n: int, block: LinearLayer, port: str, below: Tensor, gz: Tensor) -> Tensor:
        self.found.suffixes[block] = gz[0, 0]
        return gz


class Survey:
    """Of the set of all paths.

    Attributes:
        nodes: The sum through each node of the model, largest first.
        writes: For each head and port, the sum of the paths that take no further step.
        totals: The effect in each row.
    """

    def __init__(self, run: Run, everything: PathSet, resolution: Resolution) -> None:
        self.everything = everything
        self._kept: WeakKeyDictionary[Batch, AllPaths] = WeakKeyDictionary()
        self._through, self._writes = NodeSums(), NodeSums()
        binding, graph = Binding(everything, resolution.templates), everything.graph
        self.vectors = (12 if graph.split else 3) * len(graph.stages)  # that `all_paths` holds at each position

        def work(batch: Batch) -> Tensor:
            return self._add(Transitions(binding, batch), batch.labels(resolution))

        self.totals = run.executor.by_row(work, sweep_vectors(graph, 1) + self.vectors)
        self.nodes = NodeValues(gathered(run, self._through).without_embeddings(changes=False), len(run.rows))
        self.writes = NodeValues(gathered(run, self._writes), len(run.rows))

    def all_paths(self, transitions: Transitions) -> AllPaths:
        """Kept for as long as the batch is."""
        if transitions.batch not in self._kept:
            self._kept[transitions.batch] = _Suffixes(transitions).found
        return self._kept[transitions.batch]

    def _add(self, transitions: Transitions, labels: Labels) -> Tensor:
        batch, found = transitions.batch, self.all_paths(transitions)

        def keep(sums: NodeSums, owner: LinearLayer | Sources, port: str | None, values: Tensor) -> None:
            keep_by_label(sums, batch, labels, owner.members, port, values, torch.ones_like(values))

        for sources, values in found.starts:
            keep(self._through, sources, None, values)
        g = batch.covector[None]  # as the skips alone bring it down
        for stage in reversed(transitions.maps):
            for block in stage.blocks:
                gz = block.write_back(g)[0] if block.counts_towards_order else None
                for port in block.ports:
                    z = found.z(block, port)
                    keep(self._through, block, port, torch.linalg.vecdot(found.suffixes[block], z))
                    if gz is not None:
                        keep(self._writes, block, port, torch.linalg.vecdot(gz, z))
            g = g if stage.carry is None else stage.carry.back(g)
        return batch.by_row(torch.stack([values.sum((1, 2)) for _, values in found.starts]).sum(0))
