"""The one forward pass: tokens -> embeddings -> each stage's components -> logits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.layers.attention import Attention
from pathalg.layers.contract import Cache
from pathalg.layers.network import Network
from pathalg.layers.norm import normalise
from pathalg.layers.products import affine, rows_of, token_rows
from pathalg.layers.secants import soft_cap
from pathalg.layers.slots import Slots
from pathalg.layers.weights import Weights
from pathalg.model.examples import Tokens

Visitor = Callable[[list[Cache]], None]


class Embedded(NamedTuple):
    tok: Tensor  # [run, batch, pos, d_model]
    pos: Tensor  # the same, and zero in a model whose positions do not join the stream
    slots: Slots


def embed(
    weights: Weights, runs: Sequence[Sequence[Tokens]], before: Sequence[int], start: int = 0, flagged: bool = False
) -> Embedded:
    """`runs` is [run][batch], and sequence b has `before[b]` slots of padding ahead of it. Padding copies the
    token beside it, and nothing attends to it."""
    network, like = weights.network, torch.empty(0, dtype=weights.dtype, device=weights.device)
    length = max(pad + len(tokens) for pad, tokens in zip(before, runs[0], strict=True))

    def padded(values: tuple[int, ...], pad: int) -> tuple[int, ...]:
        return values[:1] * pad + values + values[-1:] * (length - pad - len(values))

    table = [
        [(padded(t.ids, pad), padded(t.positions, pad)) for t, pad in zip(run, before, strict=True)] for run in runs
    ]
    ids, positions = torch.tensor(table, device=weights.device).unbind(2)
    first, size = ids.new_tensor([(pad, len(tokens)) for pad, tokens in zip(before, runs[0], strict=True)]).T
    from_first = torch.arange(length, device=weights.device) - first[:, None]
    present = (from_first >= 0) & (from_first < size[:, None])

    positions = positions[:1] if torch.equal(positions[0], positions[-1]) else positions
    learned = None if network.pos is None else rows_of(network.pos, positions, like)
    slots = Slots(ids, positions.to(like), present, len(runs), start, flagged, learned if network.shortformer else None)
    if network.embedding is not None:
        return Embedded(*network.embedding(slots), slots)
    tok = token_rows(network.embed, ids, like)
    in_stream = tok.new_zeros(()) if learned is None or network.shortformer else learned
    return Embedded(tok * network.embed_scale, in_stream.expand_as(tok), slots)


def attention_in(network: Network[Tensor], layer: int) -> Attention:
    weights = network.layers[layer].attention
    return Attention(weights.shape(layer, network.d_model), weights)


def forward(
    network: Network[Tensor], embedded: Embedded, visit: Visitor = lambda caches: None, n_layers: int | None = None
) -> Tensor:
    """The residual stream after all layers, or the first `n_layers`, as a packed row. `visit` sees what each stage's
    components did."""
    x = embedded.slots.pack(embedded.tok + embedded.pos)
    for stage in network.stages():
        if n_layers is not None and stage[0][0].layer >= n_layers:
            break
        caches = [sublayer.build(shape, embedded.slots).forward(x, embedded.slots) for shape, sublayer in stage]
        visit(caches)
        x = caches[0].out if stage[0][0].carries else sum((cache.out for cache in caches), x)
    if not bool(x.square().sum(-1).isfinite().all()):
        raise PathalgError("the forward pass overflows on this input: check the weights, or use float64")
    return x


def final_stream(weights: Weights, sequences: Sequence[Sequence[int]], visit: Visitor = lambda caches: None) -> Tensor:
    """[batch, pos, d_model], for one run of ids. Sequences line up at their ends."""
    longest = max(map(len, sequences))
    embedded = embed(weights, [[Tokens.plain(tuple(ids)) for ids in sequences]], [longest - len(s) for s in sequences])
    return forward(weights.network, embedded, visit)


def logits(network: Network[Tensor], stream: Tensor) -> Tensor:
    """A last stream that `OutputChange` has widened says how much of the baseline's model's logits to take."""
    own = soft_cap(affine(network.unembed, normalise(network.norm, stream[..., : network.d_model])), network.cap)
    if network.other_output is None or stream.shape[-1] <= network.width + 1:
        return own
    return torch.lerp(own, logits(network.other_output, stream[..., -1 - network.d_model : -1]), stream[..., -1:])
