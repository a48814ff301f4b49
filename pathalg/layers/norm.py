"""Norms: the real thing, and its linear map."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.layers.network import Norm
from pathalg.model.rules import Rule


def centred(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True)


def normalise(norm: Norm[Tensor] | None, x: Tensor) -> Tensor:
    """x / σ · gain + bias, where σ² = mean x² + ε, after centring for LayerNorm."""
    if norm is None:
        return x
    gain = None if norm.gain is None else norm.gain.to(x)
    if norm.centre:
        x = F.layer_norm(x, x.shape[-1:], gain, None, norm.eps)
    else:
        x = F.rms_norm(x, x.shape[-1:], gain, norm.eps)
    return x if norm.bias is None else x + norm.bias.to(x)


@dataclass(frozen=True)
class NormMap:
    """r̄ Δx − x̄ · 2 mean(x̄ Δx) / (σ σ' (σ + σ')), after any centring, and then the gain.

    With no baseline the scale r = 1/σ is held fixed, and the second term is absent. With no norm it is the identity.
    """

    centre: bool = False
    scale: Tensor | None = None  # r̄
    gain: Tensor | None = None
    bias: Tensor | None = None
    mean: Tensor | None = None  # x̄
    pull: Tensor | None = None  # 2 / (d σ σ' (σ + σ'))

    @staticmethod
    def at(norm: Norm[Tensor] | None, x: Tensor, rule: Rule) -> NormMap:
        """The map of a norm whose input was x [run, ..., d]."""
        if norm is None:
            return NormMap()
        x = centred(x) if norm.centre else x
        sigma = (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
        gain, bias = (None if w is None else w.to(x) for w in (norm.gain, norm.bias))
        held_fixed = NormMap(norm.centre, sigma.reciprocal().mean(0), gain, bias)
        if not rule.uses_baseline:
            return held_fixed
        mean = torch.lerp(x[0], x[-1], 0.5)
        return replace(held_fixed, mean=mean, pull=2 / x.shape[-1] / sigma.prod(0) / sigma.sum(0))

    def __call__(self, x: Tensor) -> Tensor:
        x = self._symmetric_part(centred(x), own=True) if self.centre else self._symmetric_part(x)
        return x if self.gain is None else x.mul_(self.gain)

    def back(self, g: Tensor) -> Tensor:
        g = self._symmetric_part(g) if self.gain is None else self._symmetric_part(g * self.gain, own=True)
        return g.sub_(g.mean(-1, keepdim=True)) if self.centre else g

    def affine(self, x: Tensor) -> Tensor:
        """The map with the norm's bias, for constants."""
        return self(x) if self.bias is None else self(x) + self.bias

    def of_heads(self, heads: Tensor) -> NormMap:
        """For a norm over [..., head, d_head], the map of some heads."""
        scale, mean, pull = (None if t is None else t[..., heads, :] for t in (self.scale, self.mean, self.pull))
        return replace(self, scale=scale, mean=mean, pull=pull)

    def from_position(self, first: int) -> NormMap:
        scale, mean, pull = (None if t is None else t[:, first:] for t in (self.scale, self.mean, self.pull))
        return replace(self, scale=scale, mean=mean, pull=pull)

    def _symmetric_part(self, x: Tensor, own: bool = False) -> Tensor:
        """The result is a new tensor whenever there is a norm, so its gain and centring can be applied in place.
        `own` says that x is new already, and may be overwritten."""
        if self.scale is None:
            return x
        if self.mean is None or self.pull is None:
            return x * self.scale
        along = torch.linalg.vecdot(x, self.mean)[..., None] * self.pull
        return (x.mul_(self.scale) if own else x * self.scale).addcmul_(self.mean, along, value=-1)
