"""Products with a model's weights, as operators of a tape. They are nearly all of the work, so they go through
`times`, and their linear maps skip the vectors that are zero."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pathalg.layers.derived.tape import Op, Opaque, Tape, Values
from pathalg.layers.products import nonzero_rows, times


@dataclass(frozen=True, eq=False)
class Product(Opaque):
    """x @ weightᵀ. With `experts`, the weight is [expert, out, in], and row i of x meets that of `experts[i]`."""

    weight: Tensor
    experts: Tensor | None = None  # in increasing order
    name = "product"

    def run(self, arguments: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        xs = [x for (x,) in arguments]
        if len(xs) != 2 or self.experts is not None or xs[0].requires_grad:
            return list(self.of(torch.stack(xs)))
        # Up to their first difference, two runs have the same vectors.
        first, second = (x.reshape(-1, x.shape[-1]) for x in xs)
        differing = (first != second).any(-1).nonzero()[:, 0]
        ours, theirs = self.of(torch.cat([first, second[differing]])).split([len(first), len(differing)])
        return [y.view(self.result_shape(xs[0])) for y in (ours, ours.index_copy(0, differing, theirs))]

    def result_shape(self, *arguments: Tensor) -> tuple[int, ...]:
        return (*arguments[0].shape[:-1], self.weight.shape[-2])

    def tangent(self, op: Op, runs: Sequence[Values], tangents: Values, mean: Tensor) -> Tensor:
        return _InGraph.apply(tangents[op.inputs[0]], self, [mean])

    def of(self, x: Tensor) -> Tensor:
        if self.experts is None:
            return times(x, self.weight)
        by_row = x.movedim(-2, 0)
        return self._by_expert(by_row, self.experts).movedim(0, -2)

    def of_nonzero(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        used = nonzero_rows(flat)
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


def unfuse(tape: Tape) -> None:
    """Where a product is split into queries, keys and values, give each its own, so that a port pays only for one."""
    for split in [op for op in tape.ops if op.name in ("split", "split_with_sizes")]:
        whole, dimension = split.inputs[0], (*split.args, 0)[2]
        shape, source, bias = tape.shapes[whole], tape.maker.get(whole), None
        if source is not None and source.name == "reshape":
            source = tape.maker.get(source.inputs[0])
        if source is not None and source.name == "add" and source.inputs[-1] in tape.constants and not source.kwargs:
            bias = tape.constants[source.inputs[-1]]
            source = tape.maker.get(source.inputs[0])
        if source is None or dimension % len(shape) + 1 < len(shape):
            continue
        if not isinstance(product := source.function, Product):
            continue
        if len(product.weight) != shape[-1] or (bias is not None and bias.shape != shape[-1:]):
            continue
        first, rows = 0, tape.shapes[source.outputs[0]][:-1]
        for value in split.outputs:
            size = tape.shapes[value][-1]
            part = tape.append(Product(product.weight[first : first + size]), source.inputs, (*rows, size))
            if bias is not None:
                tape.constants[own := tape.new_value([size])] = bias[first : first + size]
                part = tape.append(torch.ops.aten.add.Tensor, (part, own), (*rows, size))
            shaped = (part, list(tape.shapes[value]))
            tape.add(replace(split, function=torch.ops.aten.reshape.default, args=shaped, outputs=(value,)))
            first += size


class _InGraph(torch.autograd.Function):
    """A product in an autograd graph, whose result is already known."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Product, result: list[Tensor]) -> Tensor:
        ctx.transposed = Product(product.weight.mT, product.experts)
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        product = ctx.transposed
        if torch.is_grad_enabled():  # only the graph is wanted, to be transposed again
            return _InGraph.apply(g, product, [g.new_zeros(product.result_shape(g))]), None, None
        many = torch._C._functorch.is_batchedtensor(g)  # noqa: SLF001
        return _OnMany.apply(g, product) if many else product.of_nonzero(g), None, None


class _OnMany(torch.autograd.Function):
    """Under `vmap`, this gives the product all the vectors at once, so that it can skip those that are zero."""

    @staticmethod
    def forward(x: Tensor, product: Product) -> Tensor:
        return product.of_nonzero(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None: ...

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, product: Product) -> tuple[Tensor, int]:
        return product.of_nonzero(x.movedim(in_dims[0], 0)), 0
