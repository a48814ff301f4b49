"""The sweep with linear maps as its algebra, forward from the sources and backward from the measure."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pathalg.engine.transitions import Transitions, needed, route, route_back, skipped
from pathalg.layers.contract import LinearLayer, Sources
from pathalg.paths.lattice import DEAD, State, sweep


class Vectors:
    """What a forward sweep carries for each live state. By default that is one vector: the sum of the state's
    prefixes.

    A subclass can carry several rows, give each step a weight, or record what passes.
    """

    rows = 1

    def source(self, sources: Sources, like: Tensor) -> Tensor:
        """Each row's weight on each unit: [rows, batch, pos, unit], or anything that broadcasts to it."""
        return like.new_ones(1, 1, 1, 1)

    def step(self, block: LinearLayer, port: str, below: Tensor, z: Tensor) -> Tensor:
        """z [state, rows, batch, pos, unit, d] is the port's output on the given states below."""
        return z

    def written(self, n: int, block: LinearLayer, states: Tensor, z: Tensor, out: Tensor) -> None:
        """Called after a block has run. The given states of stage n wrote z, which added `out` to their streams."""

    def arrived(self, streams: Tensor) -> None:
        """Called once for each stage, with [state, rows, batch, pos, d_model]."""


class ByOrder(Vectors):
    """Row k holds the prefixes with k heads. With `by_layer`, further rows split order 1 by layer."""

    def __init__(self, n_layers: int, by_layer: bool = False) -> None:
        self.orders = n_layers + 1
        self.rows = self.orders + n_layers * by_layer

    def source(self, sources: Sources, like: Tensor) -> Tensor:
        return like.new_tensor([1] + [0] * (self.rows - 1)).view(-1, 1, 1, 1)

    def step(self, block: LinearLayer, port: str, below: Tensor, z: Tensor) -> Tensor:
        if not block.counts_towards_order:
            return z
        moved = torch.zeros_like(z)
        moved[:, 1 : self.orders] = z[:, : self.orders - 1]
        if self.rows > self.orders:
            moved[:, self.orders + block.members[0].layer] = z[:, 0]
        return moved


def sweep_forward(transitions: Transitions, vectors: Vectors) -> Tensor:
    """[rows, batch, pos, d_model]: the set's share of the last stream."""
    return _last_streams(transitions, vectors).sum(0)


def sums_by_state(transitions: Transitions) -> Tensor:
    """[row, state]: the sums of several sets in one sweep. The lattice's last stage has one state for each set."""
    batch, streams = transitions.batch, _last_streams(transitions, Vectors())[:, 0]
    values = torch.einsum("sbtd,btd->bs", streams, batch.covector)
    for constant, accepted in transitions.tables[-1].sources:
        values += (constant.read(streams) * accepted).sum((2, 3)).T
    return batch.by_row(values)


def _last_streams(transitions: Transitions, vectors: Vectors) -> Tensor:
    batch = transitions.batch

    def stage(n: int, _: Sequence[State], below: Tensor) -> Tensor:
        table = transitions.tables[n]
        streams = table.carried(skipped(below, table.skips))
        for sources, accepted in table.sources:
            streams += sources.write(vectors.source(sources, below) * accepted[:, None])
        for block, index in table.blocks:
            live_by_state = (index != DEAD).transpose(0, 1).flatten(1)
            writers = live_by_state.any(1).nonzero()[:, 0]  # the states that take some step of this block
            if len(writers):
                z = _steps(block, index[:, writers], below, transitions.classes, vectors)
                out = block.write(z.flatten(0, 1)).unflatten(0, z.shape[:2])
                vectors.written(n, block, writers, z, out)
                streams.index_add_(0, writers, out)
        vectors.arrived(streams)
        return streams

    nothing = batch.last.new_zeros(0, vectors.rows, *batch.stream_shape)
    last = sweep(transitions.lattice, stage, nothing, transitions.top)
    return skipped(last, transitions.tables[-1].skips)


def _steps(block: LinearLayer, table: Tensor, below: Tensor, classes: Tensor, vectors: Vectors) -> Tensor:
    """z [state, rows, batch, pos, unit, d], summed over ports. `table` [port, state, class, unit] indexes `below`.

    Each port runs once on each state below that it reads, however many states above draw on that.
    """
    read, table = needed(table)
    inputs = block.read(_some(below, read).flatten(0, 1)).unflatten(0, (len(read), -1))
    parts = []
    for port, index in zip(block.ports, table, strict=True):
        states, index = needed(index)
        if len(states):
            z = block.step(_some(inputs, states).flatten(0, 1), port).unflatten(0, (len(states), -1))
            parts.append(route(vectors.step(block, port, read[states], z), index[:, classes]))
    return sum(parts[1:], parts[0])


def _some(x: Tensor, states: Tensor) -> Tensor:
    return x if len(states) == len(x) else x[states]


def measured(transitions: Transitions, streams: Tensor) -> Tensor:
    """[row, n]: what the measure reads from each of a forward sweep's streams. Sources that never enter the stream,
    such as `chance`, are added to the first."""
    batch = transitions.batch
    values = torch.einsum("nbtd,btd->bn", streams, batch.covector)
    for sources, accepted in transitions.tables[-1].sources:
        values[:, 0] += (sources.read(streams[:1]) * accepted).sum((0, 2, 3))
    return batch.by_row(values)


class Covectors:
    """What a backward sweep carries for each live state. By default that is one covector: the sum of the state's
    suffixes.

    A subclass can carry several rows, move covectors between them, or record what passes.
    """

    def enter(self, n: int, g: Tensor) -> Tensor:
        """g [state, rows, batch, pos, d_model] reads the stream after stage n. Rows may be added."""
        return g

    def source(self, sources: Sources, values: Tensor) -> None:
        """values [rows, batch, pos, unit] are those of the set's paths that start here."""

    def step(self, n: int, block: LinearLayer, port: str, below: Tensor, gz: Tensor) -> Tensor:
        """gz [state, rows, batch, pos, unit, d] reads the port's output on the given states below."""
        return gz


def sweep_backward(transitions: Transitions, covectors: Covectors) -> None:
    """The transpose of `sweep_forward`. It returns nothing: `covectors` records whatever is wanted."""
    lattice = transitions.lattice
    g = transitions.batch.covector.expand(len(lattice.states[-1]), 1, -1, -1, -1)
    for n in reversed(range(lattice.top + 1)):
        if not len(g):
            return
        g, table = covectors.enter(n, g), transitions.tables[n]
        by_state, flat = g.shape[:2], g.flatten(0, 1)
        for sources, accepted in table.sources:
            if bool(accepted.any()):
                covectors.source(sources, (sources.read(flat).unflatten(0, by_state) * accepted[:, None]).sum(0))
        size = len(lattice.states[n - 1]) + 1 if n else 1  # one more state, at the end, takes what goes to DEAD
        below = g.new_zeros(size, *g.shape[1:]).index_add_(0, table.skips % size, table.carried(g, back=True))
        for block, index in table.blocks:
            read, index = needed(index)
            if len(read):
                gz = block.write_back(flat).unflatten(0, by_state)
                below.index_add_(0, read, _steps_back(n, block, index, read, gz, transitions.classes, covectors))
        g = below[:-1]


def _steps_back(
    n: int, block: LinearLayer, table: Tensor, read: Tensor, gz: Tensor, classes: Tensor, covectors: Covectors
) -> Tensor:
    """The transpose of `_steps`: a covector for each of the states `read`, which `table` indexes."""
    summed = None
    for port, index in zip(block.ports, table, strict=True):
        states, index = needed(index)
        if len(states):
            routed = covectors.step(n, block, port, read[states], route_back(gz, index[:, classes], len(states)))
            back = block.step_back(routed.flatten(0, 1), port).unflatten(0, routed.shape[:2])
            if summed is None:
                summed = back.new_zeros(len(read), *back.shape[1:])
            summed.index_add_(0, states, back)
    assert summed is not None
    return block.read.back(summed.flatten(0, 1)).unflatten(0, summed.shape[:2])
