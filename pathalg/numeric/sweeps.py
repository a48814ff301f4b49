"""The sweep with linear maps as its algebra, and its transpose."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pathalg.graph.nodes import Source
from pathalg.numeric.attention import AttentionMap
from pathalg.numeric.blocks import Block
from pathalg.numeric.wiring import Wiring, needed, route, skipped
from pathalg.paths.lattice import DEAD, Cell, sweep


class Carrier:
    """The vectors that each live state carries. Plainly that is one: the sum of its prefixes.

    Subclasses carry several, weigh the steps, or keep what passes.
    """

    rows = 1

    def source(self, vector: Tensor) -> Tensor:
        """[batch, pos, d_model] -> [rows, batch, pos, d_model]"""
        return vector[None]

    def step(self, block: Block, port: str, cells: Tensor, z: Tensor) -> Tensor:
        """z [cell, rows, batch, pos, unit, d] is the port's output on the given cells below."""
        return z

    def written(self, n: int, block: Block, cells: Tensor, z: Tensor) -> None:
        """z is what the given cells of stage n are about to write."""

    def arrived(self, streams: Tensor) -> None:
        """Called once for each stage, with [cell, rows, batch, pos, d_model]."""


class ByOrder(Carrier):
    """Row k holds the prefixes with k heads. With `by_layer`, further rows split order 1 by layer."""

    def __init__(self, n_layers: int, by_layer: bool = False) -> None:
        self.orders = n_layers + 1
        self.rows = self.orders + n_layers * by_layer

    def source(self, vector: Tensor) -> Tensor:
        return torch.cat([vector[None], vector.new_zeros(self.rows - 1, *vector.shape)])

    def step(self, block: Block, port: str, cells: Tensor, z: Tensor) -> Tensor:
        if not isinstance(block, AttentionMap):
            return z
        moved = torch.zeros_like(z)
        moved[:, 1 : self.orders] = z[:, : self.orders - 1]
        if self.rows > self.orders:
            moved[:, self.orders + block.index] = z[:, 0]
        return moved


def carry(wiring: Wiring, carrier: Carrier) -> Tensor:
    """[rows, batch, pos, d_model]: the set's share of the stream that its last stage reads."""
    trace = wiring.trace

    def stage(n: int, _: Sequence[Cell], below: Tensor) -> Tensor:
        streams = skipped(below, wiring.skips(n))
        for source, accepted in zip(wiring.lattice.graph.stages[n].sources, wiring.accepted(n), strict=True):
            streams += carrier.source(trace.sources[source]) * accepted[:, None, ..., None]
        for block, _first, table in wiring.blocks(n):
            writers = (table != DEAD).transpose(0, 1).flatten(1).any(1).nonzero()[:, 0]
            if len(writers):
                z = _steps(block, table[:, writers], below, wiring.classes, carrier)
                carrier.written(n, block, writers, z)
                streams.index_add_(0, writers, block.write(z.flatten(0, 1)).unflatten(0, z.shape[:2]))
        carrier.arrived(streams)
        return streams

    nothing = trace.covector.new_zeros(0, carrier.rows, *trace.covector.shape)
    last = sweep(wiring.lattice, stage, nothing, wiring.top)
    return skipped(last, wiring.skips(wiring.top)).sum(0)


def set_values(wiring: Wiring, streams: Tensor) -> Tensor:
    """[row, n]: what the logits read from `carry`'s streams. `bU`, if the set has it, joins the first."""
    trace = wiring.trace
    values = torch.einsum("nbtd,btd->nb", streams, trace.covector)
    values[0] += (trace.constant * wiring.accepted(wiring.top)).sum((0, 1, 3))
    return trace.by_row(values)


def _steps(block: Block, table: Tensor, below: Tensor, classes: Tensor, carrier: Carrier) -> Tensor:
    read, table = needed(table)
    normed = block.norm(below if len(read) == len(below) else below[read])
    parts = []
    for port, index in zip(block.ports, table, strict=True):
        cells, index = needed(index)
        if len(cells):
            x = normed if len(cells) == len(normed) else normed[cells]
            z = block.step(x.flatten(0, 1), port).unflatten(0, x.shape[:2])
            parts.append(route(carrier.step(block, port, read[cells], z), index[:, classes]))
    return sum(parts[1:], parts[0])


def carry_back(wiring: Wiring) -> Iterator[tuple[Source, Tensor]]:
    """For each source that the set uses, the value [batch, pos] of the paths that start there."""
    trace = wiring.trace
    g = trace.covector.expand(len(wiring.lattice.cells[-1]), -1, -1, -1)
    for n in reversed(range(wiring.top + 1)):
        for source, accepted in zip(wiring.lattice.graph.stages[n].sources, wiring.accepted(n), strict=True):
            if bool(accepted.any()):
                yield source, (trace.source_values(source, g) * accepted).sum(0)
        # One more cell, at the end, takes what goes to DEAD.
        size = len(wiring.lattice.cells[n - 1]) + 1 if n else 1
        below = g.new_zeros(size, *g.shape[1:]).index_add_(0, wiring.skips(n) % size, g)
        for block, _, table in wiring.blocks(n):
            gz = block.write_back(g)
            for port, index in zip(block.ports, table, strict=True):
                cells, index = needed(index)
                if len(cells):
                    where = (index[:, wiring.classes] % (len(cells) + 1))[..., None].expand_as(gz)
                    gathered = gz.new_zeros(len(cells) + 1, *gz.shape[1:]).scatter_add_(0, where, gz)
                    below.index_add_(0, cells, block.norm.back(block.step_back(gathered[:-1], port)))
        g = below[:-1]
