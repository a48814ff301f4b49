"""The proof: an upper bound for each suffix, from a matrix that dominates the second moment of all prefixes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pathalg.engine.batch import Labels
from pathalg.engine.transitions import Transitions, needed, route, skipped
from pathalg.errors import PathalgError
from pathalg.layers.contract import LinearLayer
from pathalg.layers.products import dot_products
from pathalg.paths.lattice import DEAD, State, sweep
from pathalg.progress import counter
from pathalg.search.bounds import Bounds, unbounded

GRAM_BLOCK = 256  # columns; a Gram matrix is symmetric, so only the blocks on and below its diagonal are multiplied
# The last stages have so few suffixes that it is cheaper to follow them all than to bound them, in a wide model.
FEW_SUFFIXES, WIDE = 256, 256


class Proof(Bounds):
    """Carries D_t ⪰ Σ_prefixes v_t v_tᵀ for each position t. A map J acts on the rows of D's Cholesky
    factor, which gives Jᵀ D J. The bound is Σ_t sqrt(g_t D_t g_tᵀ), and sequences add theirs."""

    margin = 0.999  # for rounding
    by_slot = True

    def __init__(self, transitions: Transitions, labels: Labels) -> None:
        super().__init__(transitions, labels)
        shape, like = self.batch.stream_shape, self.batch.last
        self.factors = like.new_zeros(0, shape[-1], *shape)  # [state, row, batch, pos, d_model], of the latest stage
        # Where no example has a label twice, each position is a path of its own.
        counts = like.new_zeros(shape[0], len(labels.names)).scatter_add_(1, labels.index, self.batch.active[..., 0])
        self.slots_apart = bool((counts <= 1).all())
        self.bounded = self._stages_to_bound()  # past these, every suffix is followed
        with counter("proving", self.bounded) as self.advance:
            sweep(transitions.lattice, self._stage, like.new_zeros(0, *shape, shape[-1]), self.bounded)

    def of_suffixes(self, n: int, states: Tensor, g: Tensor) -> Tensor:
        return super().of_suffixes(n, states, g) if n < self.bounded else unbounded(states, g)

    def of_children(self, n: int, block: LinearLayer, below: Tensor, gz: Tensor) -> Tensor:
        return super().of_children(n, block, below, gz) if n < self.bounded else unbounded(below, gz)

    def _stages_to_bound(self) -> int:
        """How many stages, from the input on, get a bound. In the others every suffix is followed."""
        stages, suffixes = self.transitions.top, 1
        while stages > 1 and self.batch.stream_shape[-1] > WIDE:
            blocks = self.transitions.maps[stages - 1].blocks
            suffixes *= 1 + len(self.labels.names) * sum(len(block.members) * len(block.ports) for block in blocks)
            if suffixes > FEW_SUFFIXES:
                break
            stages -= 1
        return stages

    def size(self, products: Tensor) -> Tensor:
        return self.by_label(torch.linalg.vector_norm(products, dim=-1))

    def _stage(self, n: int, states: Sequence[State], below: Tensor) -> Tensor:
        """The moments [state, batch, pos, d_model, d_model] after stage n."""
        table, classes = self.transitions.tables[n], self.transitions.classes
        in_place = len(below) == len(states) == 1 and states[0].skip == 0
        moments = below if in_place else skipped(below, table.skips)
        if table.carry is not None and len(states):
            moments = _gram(table.carried(skipped(self.factors, table.skips)).transpose(0, 1))
        for sources, accepted in table.sources:
            vectors = sources.each(torch.arange(len(sources.members), device=classes.device))
            for state in range(len(states)):
                moments[state] += _gram(vectors * accepted[state].movedim(-1, 0)[..., None])
        for block, index in table.blocks:
            self._add_steps(moments, block, index)
        if n == 0:  # the few sources are their own factor
            starts = [sources.write(accepted.to(moments)) for sources, accepted in table.sources]
            self.factors = torch.stack(starts, 1) if starts else self.factors
        else:
            self.factors = _factor(moments).transpose(0, 1)
        self.streams.append(self.keep(range(len(states)), self.factors[..., None, :]))
        self.advance()
        return moments

    def _add_steps(self, moments: Tensor, block: LinearLayer, index: Tensor) -> None:
        """Add the moments of the prefixes that end in this block. `index` is [port, state, class, unit]."""
        inputs = {state: block.read(self.factors[state].contiguous()) for state in needed(index)[0].tolist()}
        by_port = []
        for port, port_index in zip(block.ports, index, strict=True):
            read, port_index = needed(port_index)
            if len(read):
                z = _joined([self._step(block, port, inputs[state])[None] for state in read.tolist()])
                self.outputs[block, port] = self.keep(read.tolist(), z)
                by_port.append(route(z, port_index[:, self.transitions.classes]))
        # Paths by different ports or units are different paths, so their rows are stacked and never added.
        for state in range(len(moments)):
            if bool((index[:, state] != DEAD).any()):
                z = _fewest(_joined([rows[state] for rows in by_port]))  # [row, batch, pos, unit, d]
                units = torch.arange(z.shape[3], device=z.device).repeat_interleave(len(z))
                moments[state] += _gram(block.write_each(z.movedim(3, 0).flatten(0, 1), units))

    def _step(self, block: LinearLayer, port: str, rows: Tensor) -> Tensor:
        """Rows that bound a port's output, for each position and unit."""
        rows = _fewest(block.project(rows, port))
        if not block.moves(port):
            return block.mix(rows, port)
        # A sum over positions Σ y_s is bounded by (Σ n_s) Σ Cov(y_s) / n_s for any positive weights n_s.
        # Where each s is a path of its own, the covariances simply add.
        metric = None if self.slots_apart else block.write_metric()
        total, weight_sum = rows.new_zeros(()), rows.new_zeros(())
        for at in torch.eye(rows.shape[2], dtype=rows.dtype, device=rows.device):
            moment = _gram(block.mix(rows * at[:, None, None], port))
            if not self.slots_apart:
                weighed = moment.diagonal(dim1=-2, dim2=-1)[..., None] if metric is None else moment * metric
                weight = weighed.sum((-1, -2), keepdim=True).clamp(min=0).sqrt()
                weight = weight.clamp(min=torch.finfo(weight.dtype).tiny ** 0.5)
                moment, weight_sum = moment / weight, weight_sum + weight
            total = total + moment
        return _factor(total if self.slots_apart else total * weight_sum)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _fewest(rows: Tensor) -> Tensor:
    """Replace many rows by only as many as they have dimensions, whose Gram matrix dominates theirs."""
    return rows if len(rows) <= rows.shape[-1] else _factor(_gram(rows))


def _gram(rows: Tensor) -> Tensor:
    """The Gram matrix Σ r rᵀ of some rows: [row, ..., d] -> [..., d, d]."""
    rows, d = rows.movedim(0, -2), rows.shape[-1]
    if d <= GRAM_BLOCK or rows.shape[-2] < GRAM_BLOCK:
        return rows.mT @ rows
    gram = rows.new_empty(*rows.shape[:-2], d, d)
    for part, out in zip(rows.flatten(0, -3), gram.view(-1, d, d), strict=True):
        columns = part.T.contiguous()
        for start in range(0, d, GRAM_BLOCK):
            stop = min(d, start + GRAM_BLOCK)
            out[start:stop, :stop] = dot_products(columns[start:stop], columns[:stop])
            out[:start, start:stop] = out[start:stop, :start].T
    return gram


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
