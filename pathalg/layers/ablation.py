"""A model with some components taken out. Each writes zero, or something given, whatever it reads."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from pathalg.layers.contract import Cache, Layer, Linearised
from pathalg.layers.network import Memory, Network, Sublayer
from pathalg.layers.slots import Slots
from pathalg.layers.weights import Weights
from pathalg.model.nodes import Node
from pathalg.model.rules import Rule
from pathalg.model.shape import LayerShape

Means = Mapping[Node, Tensor]  # [position id, d] for each component. Later positions have the last entry.


def by_unit(cache: Cache, slots: Slots) -> Tensor:
    """[run, batch, pos, unit, d]: each head's z, or the whole output of any other layer."""
    return cache.tensors["z"] if cache.layer.shape.kind.role == "head" else slots.unpack(cache.out)[..., None, :]


class Without(Layer):
    """A layer whose removed units have `instead` [batch, pos, unit, d], or zero, in place of what `by_unit` gives.
    The bias of a layer of heads belongs to no head, and stays."""

    def __init__(self, whole: Layer, removed: Tensor, instead: Tensor | None) -> None:
        super().__init__(whole.shape)
        self.whole, self.removed, self.instead = whole, removed, instead
        self.of_heads = whole.shape.kind.role == "head"
        self.after_branch = whole.after_branch if self.of_heads else None

    def forward(self, x: Tensor, slots: Slots) -> Cache:
        cache = self.whole.forward(x, slots)
        z = self._replaced(by_unit(cache, slots))
        tensors = cache.tensors | {"z": z} if self.of_heads else cache.tensors
        return replace(cache, layer=self, out=slots.pack(self.write(z)), tensors=tensors)

    def read(self, x: Tensor, port: str, slots: Slots) -> Tensor:
        return self.whole.read(x, port, slots)

    def combine(self, inputs: dict[str, Tensor], slots: Slots, shared: dict[str, Tensor]) -> Tensor:
        z = self.whole.combine(inputs, slots, shared)
        return self._replaced(z if self.of_heads else self.whole.write(z)[..., None, :])

    def write(self, z: Tensor) -> Tensor:
        return self.whole.write(z) if self.of_heads else z[..., 0, :]

    def branch_each(self, z: Tensor) -> Tensor:
        return self.whole.branch_each(z) if self.of_heads else super().branch_each(z)

    def linearise(self, cache: Cache, slots: Slots, rule: Rule, sources: Collection[Node]) -> Linearised:
        """Only a baseline has such layers, and all maps are those of the prompt's model, so there are none here."""
        shared = self.whole.linearise(self.whole.forward(cache.x, slots), slots, rule, ()).shared
        return Linearised(self, slots, slots.tail(cache.x), slots.tail(cache.out), [], shared=shared)

    def attention_from(self, part: Linearised, position: int) -> Tensor | None:
        return self.whole.attention_from(part, position)

    def activations(self, cache: Cache) -> Tensor:
        return self.whole.activations(cache)

    def _replaced(self, z: Tensor) -> Tensor:
        return torch.where(self.removed[:, None], z.new_zeros(()) if self.instead is None else self.instead, z)


@dataclass(frozen=True)
class _SublayerWithout:
    whole: Sublayer
    removed: frozenset[Node]
    means: Sequence[Means] | None

    def shape(self, layer: int, d_model: int) -> LayerShape:
        return self.whole.shape(layer, d_model)

    def memory(self, d_model: int) -> Memory:
        return self.whole.memory(d_model)

    def build(self, shape: LayerShape, slots: Slots) -> Layer:
        removed = slots.present.new_tensor([node in self.removed for node in shape.nodes])
        instead = None
        if self.means is not None:
            stand_in = next(node for node in shape.nodes if node in self.removed)  # for units that keep their own
            tables = (torch.stack([m.get(node, m[stand_in]) for node in shape.nodes], 1) for m in self.means)
            pairs = zip(tables, slots.positions[-1].long().cpu(), strict=True)
            instead = torch.stack([table[at.clamp(max=len(table) - 1)] for table, at in pairs]).to(slots.positions)
        return Without(self.whole.build(shape, slots), removed, instead)


@dataclass(frozen=True, kw_only=True)
class _NetworkWithout(Network[Tensor]):
    whole: Network[Tensor]
    removed: frozenset[Node]
    means: Sequence[Means] | None

    def stages(self) -> list[list[tuple[LayerShape, Sublayer]]]:
        return [
            [
                (
                    shape,
                    own if self.removed.isdisjoint(shape.nodes) else _SublayerWithout(own, self.removed, self.means),
                )
                for shape, own in stage
            ]
            for stage in self.whole.stages()
        ]


def baseline_weights(weights: Weights, lengths: Sequence[int]) -> Weights:
    """The model that runs a batch of baselines, which have so many tokens before any answer."""
    if weights.baseline is None:
        return weights
    network, removed, by_length = weights.baseline.network, weights.baseline.removed, weights.baseline.means
    if removed:
        same = {field.name: getattr(network, field.name) for field in fields(Network)}
        means = None if by_length is None else [by_length[length] for length in lengths]
        network = _NetworkWithout(**same, whole=network, removed=removed, means=means)
    return replace(weights, network=network, baseline=None)
