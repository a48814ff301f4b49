"""The leading prefixes: at each stage, the few beginnings of paths from which the largest paths are likely to go on.

They are found by the search's mirror image. Random probes go backward from the measure, which estimates for any prefix
the root of the sum of squares of all paths that begin with it. A beam then goes forward from the sources, and keeps the
prefixes for which that is largest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.engine.batch import Labels
from pathalg.engine.sweeps import Covectors, sweep_backward
from pathalg.engine.transitions import StageTable, Transitions
from pathalg.layers.contract import LinearLayer, Sources
from pathalg.paths.lattice import DEAD
from pathalg.search.bounds import Bounds, count_cut
from pathalg.search.sketch import Probes

BACKWARD_PROBES = 4


class _BackwardSketch(Probes, Covectors):
    """The sketch of all suffixes. Its rows are the probes' real parts, and then their imaginary parts."""

    def __init__(self, transitions: Transitions, labels: Labels) -> None:
        super().__init__(transitions, labels, BACKWARD_PROBES, seed=1)
        self.streams = [{} for _ in transitions.tables]
        self.starts: dict[Sources, Tensor] = {}  # [label, unit]: the estimate for each source
        sweep_backward(transitions, self)

    def of_prefixes(self, rows: dict[int, Tensor], x: Tensor, held_by: Tensor) -> Tensor:
        """[n, label, unit], for x [n, batch, pos, unit, d]. `held_by` [n, state] says which states hold each."""
        arranged, squares = self._arrange(x), x.new_zeros(len(x), len(self.labels.names), x.shape[3])
        for state, own in rows.items():
            states = torch.where(held_by[:, state, None, None], state, DEAD)
            squares += self._measure({state: own}, arranged, states).square()
        return squares.sqrt()

    def enter(self, n: int, g: Tensor) -> Tensor:
        if n == self.transitions.top:
            g = torch.cat([g] * self.n_probes + [torch.zeros_like(g)] * self.n_probes, 1)
        self.streams[n] = self.keep(range(len(g)), g[..., None, :])
        return g

    def source(self, sources: Sources, values: Tensor) -> None:
        products = self.by_label(values.flatten(1, 2).transpose(0, 2))  # [unit, label, row]
        self.starts[sources] = torch.linalg.vector_norm(products, dim=-1).T / self.n_probes**0.5 / self.batch.n_rows

    def step(self, n: int, block: LinearLayer, port: str, below: Tensor, gz: Tensor) -> Tensor:
        self.outputs[block, port] = self.keep(below.tolist(), gz)
        return torch.cat(self.turned(block, gz), 1)


class _Prefixes(NamedTuple):
    vectors: Tensor  # [n, batch, pos, d_model]
    held_by: Tensor  # [n, state]: a prefix is in every state whose suffixes finish it as a path of the set


class _Offer(NamedTuple):
    """Some prefixes that a stage could keep. They are built only once they are chosen."""

    sizes: Tensor
    build: Callable[..., _Prefixes]  # from an index into each dimension of `sizes`


class LeadingPrefixes(Bounds):
    """For a suffix this gives the largest path that it makes with a leading prefix, which is a bound from below."""

    def __init__(self, transitions: Transitions, labels: Labels, count: int) -> None:
        super().__init__(transitions, labels)
        self.ahead = _BackwardSketch(transitions, labels)
        like = self.batch.last
        kept = _Prefixes(like.new_zeros(0, *self.batch.stream_shape), like.new_zeros(0, 0, dtype=torch.bool))
        for n, table in enumerate(transitions.tables[:-1]):
            offers = self._offers(n, table, kept)
            cut = count_cut([offer.sizes for offer in offers], count)
            picks = [(offer, (offer.sizes > cut).nonzero()) for offer in offers]
            if chosen := [offer.build(*indices.T) for offer, indices in picks if len(indices)]:
                kept = _Prefixes(*map(torch.cat, zip(*chosen, strict=True)))
            else:
                kept = _Prefixes(kept.vectors[:0], kept.held_by.new_zeros(0, len(table.skips)))
            self.streams.append(self._by_state(kept.vectors[..., None, :], kept.held_by))

    @property
    def by_slot(self) -> bool:
        return self.ahead.by_slot

    def size(self, products: Tensor) -> Tensor:
        return (self.by_label(products) if self.by_slot else products).abs().amax(-1)

    def _offers(self, n: int, table: StageTable, below: _Prefixes) -> list[_Offer]:
        offers = [self._started(*entry) for entry in table.sources if entry[0] in self.ahead.starts]
        if not len(below.vectors):
            return offers
        held_below = F.pad(below.held_by, (0, 1))  # the last state is DEAD, which holds nothing
        x, held_by = table.carried(below.vectors), held_below[:, table.skips]
        sizes = self.ahead.of_prefixes(self.ahead.streams[n], x[..., None, :], held_by).amax((1, 2))
        offers.append(_Offer(sizes, lambda rows: _Prefixes(x[rows], held_by[rows])))
        for block, index in table.blocks:
            read = block.read(below.vectors)
            for port, states_below in zip(block.ports, index, strict=True):
                if (block, port) in self.ahead.outputs:
                    offers.append(self._stepped(block, port, block.step(read, port), held_below, states_below))
        return offers

    def _started(self, sources: Sources, accepted: Tensor) -> _Offer:
        def build(label: Tensor, unit: Tensor) -> _Prefixes:
            masks = self._masks(label)
            held_by = (accepted[..., unit] * masks[..., 0].movedim(0, -1)).flatten(1, 2).any(1).T
            return _Prefixes(sources.each(unit) * masks, held_by)

        return _Offer(self.ahead.starts[sources], build)

    def _stepped(self, block: LinearLayer, port: str, z: Tensor, held_below: Tensor, states_below: Tensor) -> _Offer:
        """`states_below` is [state, class, unit]."""

        def build(row: Tensor, label: Tensor, unit: Tensor) -> _Prefixes:
            held_by = held_below[row, states_below[:, self.class_of_label[label], unit]].T
            return _Prefixes(block.write_each(z[row, :, :, unit], unit) * self._masks(label), held_by)

        self.outputs[block, port] = self._by_state(z, held_below)
        return _Offer(self.ahead.of_prefixes(self.ahead.outputs[block, port], z, held_below), build)

    def _by_state(self, x: Tensor, held_by: Tensor) -> dict[int, Tensor]:
        states = held_by.any(0).nonzero()[:, 0].tolist()
        return self.keep(states, [x[held_by[:, state]] for state in states])

    def _masks(self, labels: Tensor) -> Tensor:
        """[n, batch, pos, 1]: the slots with each label."""
        return (self.labels.index == labels[:, None, None])[..., None] * self.batch.active
