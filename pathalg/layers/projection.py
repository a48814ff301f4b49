"""W_Q, W_K or W_V with any norm on its result: the real projection, and its linear map."""

from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from pathalg.layers.network import Linear, Norm
from pathalg.layers.norm import NormMap, normalise
from pathalg.layers.products import affine, times
from pathalg.layers.slots import Rotary
from pathalg.model.rules import Rule


@dataclass(frozen=True)
class Projection:
    linear: Linear[Tensor]  # with grouped heads, W_K and W_V have fewer heads than W_Q
    n_heads: int
    d_head: int
    norm: Norm[Tensor] | None = None
    norm_spans_heads: bool = False

    @property
    def group(self) -> int:
        """The query heads that share one of this matrix's."""
        return self.n_heads * self.d_head // len(self.linear.weight)

    @property
    def W(self) -> Tensor:
        """[head, d_head, d_model]"""
        heads = self.linear.weight.unflatten(0, (-1, self.d_head))
        return heads if self.group == 1 else heads.repeat_interleave(self.group, 0)

    def raw(self, x: Tensor) -> Tensor:
        """W x + b, before any norm on it."""
        return self.for_norm(affine(self.linear, x))

    def finish(self, raw: Tensor) -> Tensor:
        """[..., head, d_head]: the queries, keys or values, before they are given positions."""
        return self.by_head(normalise(self.norm, raw))

    def one_head(self, x: Tensor, head: int) -> Tensor:
        if self.norm_spans_heads:
            return self.finish(self.raw(x))[..., head, :]
        rows = slice(head // self.group * self.d_head, (head // self.group + 1) * self.d_head)
        bias = None if self.linear.bias is None else self.linear.bias[rows]
        return normalise(self.norm, affine(Linear(self.linear.weight[rows], bias), x))

    def each(self, x: Tensor) -> Tensor:
        """[1, batch, pos, head, d_head], where x [head, batch, pos, d_model] has an input for each head."""
        if self.norm_spans_heads:
            return self.finish(self.raw(x)).diagonal(dim1=0, dim2=3).movedim(-1, 2)[None]
        raw = torch.einsum("hbtm,hdm->bthd", x, self.W.to(x))
        if self.linear.bias is not None:
            raw = raw + self.by_head(self.linear.bias.to(x)[None])
        return normalise(self.norm, raw)[None]

    def for_norm(self, x: Tensor) -> Tensor:
        """[..., part, d]: a norm acts on each part, which is one of this matrix's heads or all of them."""
        return x[..., None, :] if self.norm_spans_heads else x.unflatten(-1, (-1, self.d_head))

    def by_head(self, x: Tensor) -> Tensor:
        """[..., part, d] -> [..., head, d_head]. Every query head gets its own copy of a shared key or value."""
        x = x.flatten(-2).unflatten(-1, (-1, self.d_head))
        return x if self.group == 1 else x.repeat_interleave(self.group, -2)


class ProjectionMap:
    """R̄ · norm map · W, where R̄ is the mean of the two runs' rotations."""

    def __init__(self, real: Projection, raw: Tensor, rotary: Rotary | None, rule: Rule) -> None:
        self.real, self.rotary = real, rotary
        self.norm = NormMap.at(real.norm, raw, rule)
        self.weight = real.linear.weight
        self.by_group = self.weight.unflatten(0, (-1, real.d_head))

    def __call__(self, x: Tensor) -> Tensor:
        return self._rotated(self.real.by_head(self.norm(self.real.for_norm(times(x, self.weight)))))

    def back(self, g: Tensor) -> Tensor:
        g = g if self.rotary is None else self.rotary.back(g)
        if self.real.group > 1:
            g = g.unflatten(-2, (-1, self.real.group)).sum(-2)
        return times(self.norm.back(self.real.for_norm(g.flatten(-2))).flatten(-2), self.weight.T)

    def constant(self, x: Tensor) -> Tensor:
        """The map with its biases."""
        return self._rotated(self.real.by_head(self.norm.affine(self.real.raw(x))))

    def each(self, x: Tensor, heads: Tensor) -> Tensor:
        """[n, batch, pos, d_model] -> [1, batch, pos, n, d_head], with vector i through head `heads[i]`."""
        if self.real.norm_spans_heads:
            return self(x)[torch.arange(len(x), device=x.device), :, :, heads].movedim(0, 2)[None]
        groups = heads // self.real.group
        projected = times_each(x, self.by_group, groups).movedim(0, 2)[None]
        return self._rotated(self.norm.of_heads(groups)(projected))

    def back_each(self, g: Tensor, heads: Tensor) -> Tensor:
        if self.real.norm_spans_heads:
            chosen = heads[:, None] == torch.arange(self.real.n_heads, device=g.device)
            return self.back(g[0].movedim(2, 0)[..., None, :] * chosen[:, None, None, :, None])
        groups = heads // self.real.group
        g = self.norm.of_heads(groups).back(g if self.rotary is None else self.rotary.back(g))
        return times_each(g[0].movedim(2, 0), self.by_group.mT, groups)

    def from_position(self, first: int) -> "ProjectionMap":
        later = copy(self)
        later.norm = self.norm.from_position(first)
        later.rotary = None if self.rotary is None else self.rotary.of(slice(None), first)
        return later

    def _rotated(self, x: Tensor) -> Tensor:
        return x if self.rotary is None else self.rotary(x)


def times_each(x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """x[i] @ weights[chosen[i]]ᵀ, with one product for each run of equal choices."""
    which, counts = (t.tolist() for t in chosen.unique_consecutive(return_counts=True))
    flat = x.flatten(1, -2).contiguous()
    if len(which) == len(weights) and len(set(counts)) == 1 and which == sorted(which):
        product = torch.bmm(flat.view(len(which), -1, x.shape[-1]), weights.to(x).mT)
        return product.view(*x.shape[:-1], -1)
    result = x.new_empty(*flat.shape[:2], weights.shape[1])
    for i, part, out in zip(which, flat.split(counts), result.split(counts), strict=True):
        torch.mm(part.flatten(0, 1), weights[i].to(x).T, out=out.flatten(0, 1))
    return result.view(*x.shape[:-1], -1)
