"""Bounds on the paths that end with a suffix: no |⟨g, v⟩| exceeds sqrt(Σ_prefixes ⟨g, v⟩²).

Both kinds keep, for each live state, rows whose products with g give that sum of squares. The sketch
estimates it from a few random rows. The proof bounds it from above with d_model rows for each position.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.numeric.attention import AttentionMap
from pathalg.numeric.blocks import Block
from pathalg.numeric.forward import head_writers
from pathalg.numeric.products import LEAST_FOR_ONEDNN, times
from pathalg.numeric.sweeps import Carrier, carry
from pathalg.numeric.wiring import Wiring, needed, route, skipped
from pathalg.paths.lattice import DEAD, Cell, sweep
from pathalg.progress import counter

PROBES = 8  # complex, so twice as many real rows


class Bounds(ABC):
    margin: float  # a suffix is kept while its bound is at least this share of the threshold

    def __init__(self, wiring: Wiring, resolved: bool) -> None:
        self.wiring, self.resolved = wiring, resolved
        self.streams: list[dict[int, Tensor]] = []  # arranged rows, by stage and cell
        self.outputs: dict[tuple[Block, str], dict[int, Tensor]] = {}  # the same for z, by the cell below

    @abstractmethod
    def arrange(self, x: Tensor) -> Tensor:
        """[n, batch, pos, unit, d] -> [unit, group, n, d']. A product sums over d', and not over groups."""

    @abstractmethod
    def size(self, products: Tensor) -> Tensor:
        """[unit, group, n, row] -> [n, slot, unit]. A slot is a position, or all of them summed."""

    def of_suffixes(self, n: int, cells: Tensor, g: Tensor) -> Tensor:
        """[n]: for covectors on the stream after stage n."""
        return self._measure(self.streams[n], self.arrange(g[..., None, :]), cells[:, None, None]).amax((1, 2))

    def of_children(self, block: Block, below: Tensor, gz: Tensor) -> Tensor:
        """[port, n, slot, unit]: for each way to extend each suffix, before any is built."""
        arranged = self.arrange(gz)
        rows = (self.outputs.get((block, port), {}) for port in block.ports)
        return torch.stack([self._measure(r, arranged, cells) for r, cells in zip(rows, below, strict=True)])

    def _measure(self, rows: dict[int, Tensor], g: Tensor, cells: Tensor) -> Tensor:
        sizes = g.new_zeros(g.shape[2], self.wiring.trace.width if self.resolved else 1, g.shape[0])
        for cell in rows if len(rows) < 2 else needed(cells)[0].tolist():
            here = cells == cell
            some = slice(None) if len(rows) < 2 else here.flatten(1).any(1).nonzero()[:, 0]
            sizes[some] += self.size(g[:, :, some] @ rows[cell].mT) * here[some]
        return sizes / self.wiring.trace.n_rows  # values are means over rows

    def _keep(self, cells: Sequence[int], rows: Tensor) -> dict[int, Tensor]:
        return {cell: self.arrange(x) for cell, x in zip(cells, rows, strict=True)}


class Sketch(Bounds, Carrier):
    """Every source and step multiplies each probe by a random phase of its own. Distinct paths then have
    uncorrelated phases, and the mean of |⟨g, probe⟩|² estimates the sum of their squares."""

    margin = 0.6
    rows = 2 * PROBES

    def __init__(self, wiring: Wiring, resolved: bool, seed: int = 0) -> None:
        super().__init__(wiring, resolved)
        self.random = torch.Generator().manual_seed(seed)  # on the CPU, so that every device draws the same
        self.probes = carry(wiring, self)

    def source(self, vector: Tensor) -> Tensor:
        return torch.cat(self._phases(1, vector))[..., 0] * vector

    def step(self, block: Block, port: str, cells: Tensor, z: Tensor) -> Tensor:
        self.outputs[block, port] = self._keep(cells.tolist(), z)
        cos, sin = self._phases(len(block.nodes), z)
        real, imaginary = z.chunk(2, 1)
        return torch.cat([(real * cos).addcmul_(imaginary, -sin), (real * sin).addcmul_(imaginary, cos)], 1)

    def arrived(self, streams: Tensor) -> None:
        self.streams.append(self._keep(range(len(streams)), streams[..., None, :]))

    def arrange(self, x: Tensor) -> Tensor:
        if self.resolved:
            return x.permute(3, 2, 0, 1, 4).flatten(3).contiguous()
        return x.permute(3, 0, 1, 2, 4).flatten(2).contiguous()[:, None]

    def size(self, products: Tensor) -> Tensor:
        return torch.linalg.vector_norm(products, dim=-1).permute(2, 1, 0) / math.sqrt(PROBES)

    def _phases(self, units: int, like: Tensor) -> tuple[Tensor, Tensor]:
        slots = self.wiring.trace.width if self.resolved else 1
        angles = torch.rand(PROBES, 1, slots, units, 1, generator=self.random, device="cpu").to(like) * math.tau
        return angles.cos(), angles.sin()


class Proof(Bounds):
    """Carries D_t ⪰ Σ_prefixes v_t v_tᵀ for each position t. A map J acts on the rows of D's Cholesky
    factor, which gives Jᵀ D J. The bound is Σ_t sqrt(g_t D_t g_tᵀ), and sequences add theirs."""

    margin = 0.999  # for rounding

    def __init__(self, wiring: Wiring, resolved: bool) -> None:
        super().__init__(wiring, resolved)
        g = wiring.trace.covector
        self.factors = g.new_zeros(0, g.shape[-1], *g.shape)
        with counter("proving", wiring.top) as self.advance:
            sweep(wiring.lattice, self._stage, g.new_zeros(0, *g.shape, g.shape[-1]), wiring.top)

    def arrange(self, x: Tensor) -> Tensor:
        return x.permute(3, 1, 2, 0, 4).flatten(1, 2).contiguous()

    def size(self, products: Tensor) -> Tensor:
        sizes = torch.linalg.vector_norm(products, dim=-1).unflatten(1, (-1, self.wiring.trace.width)).sum(1)
        return (sizes if self.resolved else sizes.sum(1, keepdim=True)).permute(2, 1, 0)

    def _stage(self, n: int, cells: Sequence[Cell], below: Tensor) -> Tensor:
        """The moments [cell, batch, pos, d_model, d_model] after stage n."""
        wiring = self.wiring
        moments = skipped(below, wiring.skips(n))
        for source, accepted in zip(wiring.lattice.graph.stages[n].sources, wiring.accepted(n), strict=True):
            vectors = wiring.trace.sources[source] * accepted[..., None]
            moments.addcmul_(vectors[..., None], vectors[..., None, :])
        for block, _, table in wiring.blocks(n):
            routed, normed = [], {cell: block.norm(self.factors[cell]) for cell in needed(table)[0].tolist()}
            for port, index in zip(block.ports, table, strict=True):
                read, index = needed(index)
                if len(read):
                    z = torch.stack([self._step(block, port, normed[cell]) for cell in read.tolist()])
                    self.outputs[block, port] = self._keep(read.tolist(), z)
                    routed.append(route(z, index[:, wiring.classes]))
            for cell in range(len(cells)):
                if bool((table[:, cell] != DEAD).any()):
                    z = torch.cat([rows[cell] for rows in routed])
                    z = z if len(routed) == 1 else _factor(_gram(z))
                    moments[cell] += _gram(block.write_each(z))
        self.factors = _factor(moments).transpose(0, 1).contiguous()
        self.streams.append(self._keep(range(len(cells)), self.factors[..., None, :]))
        self.advance(1)
        return moments

    def _step(self, block: Block, port: str, rows: Tensor) -> Tensor:
        """Rows that bound a port's output, for each position and unit."""
        rows = block.project(rows, port)
        if not isinstance(block, AttentionMap):
            return rows
        rows = _factor(_gram(rows))
        if port == "q":  # it reads the position that it writes
            return block.mix(rows, port)
        # A sum over positions Σ y_s is bounded by (Σ n_s) Σ Cov(y_s) / n_s for any positive weights n_s.
        # With positions resolved each s is a path of its own, and the covariances simply add.
        metric = _gram(head_writers(block.layer).to(rows))
        total, weight_sum = rows.new_zeros(()), rows.new_zeros(())
        for at in torch.eye(rows.shape[2], dtype=rows.dtype, device=rows.device):
            moment = _gram(block.mix(rows * at[:, None, None], port))
            if not self.resolved:
                weight = (moment * metric).sum((-1, -2), keepdim=True).clamp(min=0).sqrt()
                weight = weight.clamp(min=torch.finfo(weight.dtype).tiny ** 0.5)
                moment, weight_sum = moment / weight, weight_sum + weight
            total = total + moment
        return _factor(total if self.resolved else total * weight_sum)


def _gram(rows: Tensor) -> Tensor:
    """[row, ..., d] -> [..., d, d]"""
    rows = rows.movedim(0, -2)
    if rows.shape[-1] ** 2 < LEAST_FOR_ONEDNN // 4:
        return rows.mT @ rows
    each = (part.T.contiguous() for part in rows.flatten(0, -3))
    return torch.stack([times(part, part) for part in each]).view(*rows.shape[:-2], rows.shape[-1], -1)


def _factor(moment: Tensor) -> Tensor:
    """Rows [d, ..., d] whose Gram matrix is no less than the moment, with room for its rounding."""
    info, variance = torch.finfo(moment.dtype), moment.diagonal(dim1=-2, dim2=-1)
    divisor = (variance + info.tiny / info.eps).sqrt()  # squares that have underflowed have lost their digits
    scale, room = divisor * (variance != 0), 8 * math.sqrt(moment.shape[-1]) * info.eps
    while room < 1:
        correlation = (moment / divisor[..., None]).div_(divisor[..., None, :])
        correlation.diagonal(dim1=-2, dim2=-1).fill_(1 + room)
        lower, failed = torch.linalg.cholesky_ex(correlation.mT)
        if bool(scale.isfinite().all() & (failed == 0).all()):
            factor: Tensor = lower.mT.mul_(scale[..., None, :]).movedim(-2, 0)
            return factor
        room *= 16
    raise PathalgError("the proof's bound overflows on this model: use float64, or rank without a proof")
