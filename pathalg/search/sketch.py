"""The sketch: an estimate of each suffix's bound, from a few random probes that go forward through the set."""

import math

import torch
from torch import Tensor

from pathalg.engine.batch import Labels
from pathalg.engine.sweeps import Vectors, measured, sweep_forward
from pathalg.engine.transitions import Transitions
from pathalg.layers.contract import LinearLayer, Sources
from pathalg.search.bounds import Bounds

PROBES = 8  # complex, so twice as many real rows
LONG_TAIL = 24  # positions, from which a suffix's weak ones are dropped
TRIMMED = 0.1  # of the threshold: the bound on all that is dropped from one suffix at once


class Probes(Bounds):
    """Every source and step multiplies each probe by a random phase of its own. Distinct paths then have
    uncorrelated phases, and the mean of |⟨g, probe⟩|² estimates the sum of their squares."""

    def __init__(self, transitions: Transitions, labels: Labels, probes: int, seed: int) -> None:
        super().__init__(transitions, labels)
        self.n_probes = probes
        self.random = torch.Generator().manual_seed(seed)  # on the CPU, so that every device draws the same

    @property
    def by_slot(self) -> bool:
        return len(self.labels.names) > 1

    def size(self, products: Tensor) -> Tensor:
        products = self.by_label(products) if self.by_slot else products
        return torch.linalg.vector_norm(products, dim=-1) / math.sqrt(self.n_probes)

    def turned(self, block: LinearLayer, z: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's probes times its phases. The rows of z [state, row, ...] are real parts, then imaginary ones."""
        cos, sin = (phase[..., None] for phase in self._phases(len(block.members), z))
        real, imaginary = z.chunk(2, 1)
        return (real * cos).addcmul_(imaginary, sin, value=-1), (real * sin).addcmul_(imaginary, cos)

    def _phases(self, units: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """[probe, batch, pos, unit], with one phase for each label."""
        angles = torch.rand(self.n_probes, len(self.labels.names), units, generator=self.random, device="cpu").to(like)
        angles = (angles[:, self.labels.index] if self.by_slot else angles[:, None]) * math.tau
        return angles.cos(), angles.sin()


class Sketch(Probes, Vectors):
    """Probes that go forward. Row 0 has no phases, and so is the set's sum. Then come the probes' real parts, and
    their imaginary parts."""

    margin, near = 0.6, 0.9

    def __init__(self, transitions: Transitions, labels: Labels, probes: int = PROBES, seed: int = 0) -> None:
        super().__init__(transitions, labels, probes, seed)
        self.rows = 1 + 2 * probes
        self.trims = not self.by_slot and self.batch.width >= LONG_TAIL
        last = sweep_forward(transitions, self)
        self.probes, self.totals = last[1:], measured(transitions, last[:1])[:, 0]

    def rounding_level(self) -> float:
        """The size under which a path's value may be nothing but rounding error.

        It is relative to the set's paths before rows cancel one another. If all of those are lost in the rounding of
        the measure itself, it is relative to that, so that none of them is listed.
        """
        batch, width = self.batch, self.batch.network.width
        by_slot = torch.linalg.vecdot(self.probes, batch.covector).abs().sum((1, 2))
        paths = float(torch.linalg.vector_norm(by_slot)) / math.sqrt(self.n_probes)
        explained = batch.last[0] - batch.last[1] if len(batch.last) == 2 else batch.last[0]
        measure = float((explained[..., :width] * batch.covector[..., :width]).abs().sum())
        rounding = 4 * torch.finfo(batch.last.dtype).eps
        return rounding * (paths if paths > rounding * measure else measure) / batch.n_rows

    def trimmed(self, n: int, states: Tensor, g: Tensor, threshold: float) -> Tensor:
        """On a long prompt a suffix is strong at a few positions, and costs as much at all the others. The weakest
        are dropped for as long as the probes say that together they matter little to any one path."""
        if not self.trims:
            return g
        by_slot = g.flatten(1, 2).transpose(0, 1)  # [slot, n, d_model]
        products = g.new_empty(len(g), len(by_slot), 2 * self.n_probes)  # [n, slot, probe]
        different = states.unique().tolist()
        for state in different:
            mine = states == state if len(different) > 1 else slice(None)
            probes = self.streams[n][state].view(2 * self.n_probes, len(by_slot), -1)
            products[mine] = (by_slot[:, mine] @ probes.permute(1, 2, 0)).transpose(0, 1)
        weakest_first = torch.linalg.vector_norm(products, dim=-1).argsort(1)
        together = products.take_along_dim(weakest_first[..., None], 1).cumsum(1)
        bounds = torch.linalg.vector_norm(together, dim=-1) / math.sqrt(self.n_probes) / self.batch.n_rows
        kept = bounds.cummax(1).values > TRIMMED * threshold
        return g.mul_(torch.empty_like(kept).scatter_(1, weakest_first, kept).view(*g.shape[:3], 1).to(g))

    def source(self, sources: Sources, like: Tensor) -> Tensor:
        cos, sin = self._phases(len(sources.members), like)
        return torch.cat([torch.ones_like(cos[:1]), cos, sin])

    def step(self, block: LinearLayer, port: str, below: Tensor, z: Tensor) -> Tensor:
        self.outputs[block, port] = self.keep(below.tolist(), z[:, 1:])
        return torch.cat([z[:, :1], *self.turned(block, z[:, 1:])], 1)

    def written(self, n: int, block: LinearLayer, states: Tensor, z: Tensor, out: Tensor) -> None:
        if len(block.members) * len(block.ports) > 1:  # with one step, `of_children` has the same bound
            self.by_block[block] = self.keep(states.tolist(), out[:, 1:, ..., None, :])

    def arrived(self, streams: Tensor) -> None:
        self.streams.append(self.keep(range(len(streams)), streams[:, 1:, ..., None, :]))
