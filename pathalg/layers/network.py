"""The few kinds of layer that every model family is mapped onto.

Each is generic in what a weight is: a family file fills them with the names of tensors, and loading
swaps each name for its tensor. Matrices are [out, in].
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from pathalg.model.shape import Shape

W = TypeVar("W")


@dataclass(frozen=True)
class Linear(Generic[W]):
    weight: W
    bias: W | None = None


@dataclass(frozen=True)
class Norm(Generic[W]):
    """x / sqrt(mean x² + eps) · gain + bias, after centring for LayerNorm."""

    eps: float
    centre: bool
    gain: W | None = None
    bias: W | None = None


@dataclass(frozen=True)
class RotarySettings:
    frequencies: tuple[float, ...]  # radians per position, one for each rotated pair of dimensions
    adjacent: bool = False  # pairs are neighbours, rather than one from each half
    amplitude: float = 1.0


@dataclass(frozen=True)
class Attention(Generic[W]):
    norm: Norm[W] | None
    q: Linear[W]
    k: Linear[W]  # with grouped heads, k and v have fewer rows than q
    v: Linear[W]
    o: Linear[W]
    n_heads: int
    d_head: int
    scale: float
    rotary: RotarySettings | None = None
    window: int | None = None  # keys that a query sees, its own included
    cap: float | None = None
    q_norm: Norm[W] | None = None
    k_norm: Norm[W] | None = None
    out_norm: Norm[W] | None = None
    norms_span_heads: bool = False  # q_norm and k_norm act on all heads together, rather than on each


@dataclass(frozen=True)
class FeedForward(Generic[W]):
    """down(φ(up x)), or down(φ(gate x) · up x)."""

    norm: Norm[W] | None
    up: Linear[W]
    down: Linear[W]
    activation: str
    gate: Linear[W] | None = None
    out_norm: Norm[W] | None = None


@dataclass(frozen=True)
class Layer(Generic[W]):
    attention: Attention[W]
    mlp: FeedForward[W] | None


@dataclass(frozen=True)
class Network(Generic[W]):
    embed: W  # [d_vocab, d_model]
    layers: tuple[Layer[W], ...]
    norm: Norm[W] | None
    unembed: Linear[W]
    d_model: int
    d_vocab: int
    n_ctx: int
    pos: W | None = None  # [n_ctx, d_model]
    shortformer: bool = False
    parallel: bool = False
    embed_scale: float = 1.0
    cap: float | None = None

    def shape(self, name: str) -> Shape:
        attentions = [layer.attention for layer in self.layers]
        mlps = [layer.mlp for layer in self.layers if layer.mlp]
        return Shape(
            name,
            n_layers=len(attentions),
            n_heads=attentions[0].n_heads if attentions else 0,
            mlp=bool(mlps),
            parallel=self.parallel,
            pos=self.pos is not None and not self.shortformer,
            shortformer=self.shortformer,
            attention_bias=any(_biased(a.norm, a.v, a.o, a.out_norm) for a in attentions),
            query_bias=any(_biased(a.norm, a.q) for a in attentions),
            key_bias=any(_biased(a.norm, a.k) for a in attentions),
            mlp_bias=any(_biased(m.norm, m.up, m.down, m.out_norm) for m in mlps),
            output_bias=_biased(self.norm, self.unembed),
        )


def _biased(*parts: Linear[W] | Norm[W] | None) -> bool:
    return any(part is not None and part.bias is not None for part in parts)
