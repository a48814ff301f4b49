"""Products with a model's weights, as operators of a tape. They are nearly all of the work, so they go through
`times`, and their linear maps skip the vectors that are zero."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pathalg.layers.derived.tape import Op, Opaque, Values
from pathalg.layers.products import times


@dataclass(frozen=True, eq=False)
class Product(Opaque):
    """x @ weightᵀ. With `experts`, the weight is [expert, out, in], and row i of x meets that of `experts[i]`."""

    weight: Tensor
    experts: Tensor | None = None  # in increasing order
    name = "product"

    def run(self, arguments: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return list(self.of(torch.stack([x for (x,) in arguments])))

    def result_shape(self, *arguments: Tensor) -> tuple[int, ...]:
        return (*arguments[0].shape[:-1], self.weight.shape[-2])

    def tangent(self, op: Op, runs: Sequence[Values], tangents: Values, mean: Tensor) -> Tensor:
        return _Multiplied.apply(tangents[op.inputs[0]], self, [mean])

    def of(self, x: Tensor) -> Tensor:
        if self.experts is None:
            return times(x, self.weight)
        by_row = x.movedim(-2, 0)
        return self._by_expert(by_row, self.experts).movedim(0, -2)

    def of_nonzero(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        used = (flat.amax(-1).bool() | flat.amin(-1).bool()).nonzero()[:, 0]
        if len(used) == len(flat):
            return self.of(x)
        result = flat.new_zeros(len(flat), self.weight.shape[-2])
        if len(used) and self.experts is None:
            result.index_copy_(0, used, times(flat.index_select(0, used), self.weight))
        elif len(used) and self.experts is not None:
            experts, order = self.experts[used % len(self.experts)].sort()
            result.index_copy_(0, used[order], self._by_expert(flat.index_select(0, used[order]), experts))
        return result.view(*x.shape[:-1], -1)

    def _by_expert(self, rows: Tensor, experts: Tensor) -> Tensor:
        which, counts = (t.tolist() for t in experts.unique_consecutive(return_counts=True))
        parts = [times(part.contiguous(), self.weight[e]) for e, part in zip(which, rows.split(counts), strict=True)]
        return torch.cat(parts) if parts else rows.new_zeros(*rows.shape[:-1], self.weight.shape[-2])


class _Multiplied(torch.autograd.Function):
    """A product in an autograd graph, for any number of vectors at once. `known` may hold its result."""

    @staticmethod
    def forward(x: Tensor, product: Product, known: list[Tensor]) -> Tensor:
        return known[0].detach() if known else product.of_nonzero(x.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Product, list[Tensor]], output: Tensor) -> None:
        ctx.product = inputs[1]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        return _Multiplied.apply(g, replace(ctx.product, weight=ctx.product.weight.mT), []), None, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, product: Product, known: list[Tensor]) -> tuple[Tensor, int]:
        return product.of_nonzero(x.movedim(in_dims[0], 0)), 0
