"""A model as stages of layers, and the weights of the kinds that the family files are written in. No torch here.

Each class is generic in what a weight is: a family file fills them with the names of tensors, and loading swaps each
name for its tensor. Matrices are [out, in].
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from pathalg.model.shape import LayerShape, Shape, heads_shape, mlp_shape

if TYPE_CHECKING:
    from pathalg.layers import contract
    from pathalg.layers.slots import Slots

W = TypeVar("W")


class Memory(NamedTuple):
    """About how many numbers a layer's linear map holds for one sequence."""

    per_query: int  # for each slot that paths can reach
    per_key: int = 0  # for each slot
    per_pair: int = 0  # for each pair of the two
    d_unit: int = 0  # the width of a unit's input once it is projected, or 0 for that of the stream


class Sublayer(Protocol):
    """The weights of anything that reads the residual stream and adds to it."""

    def shape(self, layer: int, d_model: int) -> LayerShape:
        """What the graph, the notation and the pictures need to know, for the sublayer in the given layer."""

    def memory(self, d_model: int) -> Memory: ...

    def build(self, shape: LayerShape, slots: Slots) -> contract.Layer:
        """Its forward pass and linear maps in one batch. This is called only once the weights are tensors."""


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

    def shape(self, layer: int, d_model: int) -> LayerShape:
        biased_ports = tuple(port for port, linear in (("q", self.q), ("k", self.k)) if _biased(self.norm, linear))
        return heads_shape(layer, self.n_heads, _biased(self.norm, self.v, self.o, self.out_norm), biased_ports)

    def memory(self, d_model: int) -> Memory:
        return Memory(13 * d_model, 6 * d_model, self.n_heads, self.d_head)  # Ā and L, each for half of the pairs

    def build(self: Attention[Any], shape: LayerShape, slots: Slots) -> contract.Layer:
        from pathalg.layers import attention  # which needs torch

        return attention.Attention(shape, self)


@dataclass(frozen=True)
class FeedForward(Generic[W]):
    """down(φ(up x)), or down(φ(gate x) · up x)."""

    norm: Norm[W] | None
    up: Linear[W]
    down: Linear[W]
    activation: str
    gate: Linear[W] | None = None
    out_norm: Norm[W] | None = None

    def shape(self, layer: int, d_model: int) -> LayerShape:
        return mlp_shape(layer, self._d_mlp(d_model), _biased(self.norm, self.up, self.down, self.out_norm))

    def memory(self, d_model: int) -> Memory:
        return Memory(8 * d_model + 2 * self._d_mlp(d_model))

    def _d_mlp(self: FeedForward[Any], d_model: int) -> int:
        return math.prod(self.down.weight.shape) // d_model  # whichever way round the matrix is stored

    def build(self: FeedForward[Any], shape: LayerShape, slots: Slots) -> contract.Layer:
        from pathalg.layers import mlp  # which needs torch

        return mlp.Mlp(shape, self)


@dataclass(frozen=True)
class DecoderLayer(Generic[W]):
    """The sublayers that share a number. Layers need not be alike."""

    attention: Attention[W]
    mlp: FeedForward[W] | None

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return (self.attention,) if self.mlp is None else (self.attention, self.mlp)


@dataclass(frozen=True)
class Network(Generic[W]):
    embed: W  # [d_vocab, d_model]
    layers: tuple[DecoderLayer[W], ...]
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
    # These are for a model that is more than embeddings and a sum of sublayers.
    more_channels: int = 0  # of the stream, beside the d_model that the unembedding reads
    embedding: Callable[[Slots], tuple[W, W]] | None = None  # gives the first stream, as its `tok` and `pos` parts
    one_length: bool = False  # a sequence's output depends on the length of its batch
    other_output: Network[W] | None = None  # a baseline's model whose output differs, as `OutputChange` describes

    @property
    def is_derived(self) -> bool:
        """Whether its stages come from the model's own code, so that it has no `layers` of named weights."""
        return self.embedding is not None

    @property
    def width(self) -> int:
        return self.d_model + self.more_channels

    def memory(self) -> list[Memory]:
        return [sublayer.memory(self.d_model) for stage in self.stages() for _, sublayer in stage]

    def stages(self) -> list[list[tuple[LayerShape, Sublayer]]]:
        """The one description of the model: the sublayers that read the stream at each point, with their shapes."""
        stages = []
        for number, layer in enumerate(self.layers):
            described = [(sublayer.shape(number, self.d_model), sublayer) for sublayer in layer.sublayers]
            stages += [described] if self.parallel else [[one] for one in described]
        return stages

    def shape(self, name: str) -> Shape:
        stages = tuple(tuple(shape for shape, _ in stage) for stage in self.stages())
        pos = self.pos is not None and not self.shortformer
        return Shape(name, stages, pos, self.shortformer, _biased(self.norm, self.unembed))


def _biased(*parts: Linear[W] | Norm[W] | None) -> bool:
    return any(part is not None and part.bias is not None for part in parts)
