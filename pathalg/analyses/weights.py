"""Weights with the norms folded in, as TransformerLens folds them, and the circuits made of them."""

from __future__ import annotations

from functools import cached_property, reduce
from operator import matmul

from torch import Tensor

from pathalg.analyses.factored import FactoredMatrix
from pathalg.arguments import whole_number
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.layers.network import Attention, FeedForward, Norm
from pathalg.layers.norm import centred
from pathalg.layers.slots import rotary_at
from pathalg.layers.transformer import attention_in
from pathalg.loading.load import ModelLike, load
from pathalg.loading.model import Model
from pathalg.model.graph import lower
from pathalg.model.kinds import MLP
from pathalg.model.nodes import Node
from pathalg.model.rules import CONTRAST, FROZEN
from pathalg.paths.names import parse_heads, parse_one_head, parse_path, single_names
from pathalg.questions.reader import Reader

CHUNK = 2**24  # entries of a vocabulary-squared matrix held at once
FOLDING = (
    "Norm gains are folded into readers, LayerNorm's centring into the weights, and W_U is centred over the vocabulary."
)


class Folded:
    """`offset` is how far the key stands behind the query, which matters under rotary positions."""

    def __init__(self, model: Model, offset: int = 0) -> None:
        model.need_named_weights("this analysis")
        self.model = model
        self.raw = self.model.weights()
        self.network = self.raw.network
        self.offset = whole_number("the offset", offset, 0, self.network.n_ctx - 1)
        self.sublayers = {(s.kind.key, s.layer): sublayer for stage in self.network.stages() for s, sublayer in stage}
        self.attentions = [sublayer for sublayer in self.sublayers.values() if isinstance(sublayer, Attention)]
        norms = [self.network.norm, *(layer.norm for layer in self.attentions)]
        self.centre = any(norm is not None and norm.centre for norm in norms)

    def notes(self, qk: bool = True) -> list[str]:
        notes = [FOLDING]
        if qk and any(layer.rotary for layer in self.attentions):
            notes.append(
                f"Positions are rotary, so W_QK is taken with the key {self.offset} behind the query (--offset)."
            )
        if qk and any(layer.q_norm for layer in self.attentions):
            notes.append("The gains of the Q and K norms are in W_QK; their scales depend on the input, and are not.")
        return notes

    def layer(self, index: int) -> Attention[Tensor]:
        if not isinstance(found := self.sublayers.get(("head", index)), Attention):
            raise self._no_matrices(f"layer {index}'s heads")
        return found

    def mlp(self, index: int) -> FeedForward[Tensor]:
        if not isinstance(found := self.sublayers.get(("m", index)), FeedForward):
            raise self._no_matrices(f"m{index}")
        return found

    def _no_matrices(self, what: str) -> PathalgError:
        return PathalgError(
            f"this reads weight matrices, and pathalg has no fixed ones for {what} in {self.model.name}: "
            "analyse a prompt instead, with explain, nodes or rank"
        )

    def own(self, weight: Tensor) -> Tensor:
        return weight.to(self.raw.device, self.raw.dtype)

    @cached_property
    def W_E(self) -> Tensor:
        return self.writer(self.network.embed).mul_(self.network.embed_scale)

    @cached_property
    def W_U(self) -> Tensor:
        weight = self.reader(self.network.unembed.weight.T, self.network.norm)
        return weight.sub_(weight.mean(1, keepdim=True))

    def reader(self, weight: Tensor, norm: Norm[Tensor] | None) -> Tensor:
        """A fresh [..., d_model, out]."""
        weight = self.own(weight) * (1 if norm is None or norm.gain is None else self.own(norm.gain)[:, None])
        return weight.sub_(weight.mean(-2, keepdim=True)) if norm is not None and norm.centre else weight

    def writer(self, weight: Tensor, out_norm: Norm[Tensor] | None = None) -> Tensor:
        """A fresh [..., in, d_model]."""
        weight = centred(self.own(weight)) if self.centre else self.own(weight).clone()
        return weight if out_norm is None or out_norm.gain is None else weight.mul_(self.own(out_norm.gain))

    def readers(self, index: int, port: str) -> Tensor:
        """W_Q, W_K or W_V for a layer: [head, d_model, d_head]."""
        layer = self.layer(index)
        projection = attention_in(self.network, index).projections[port]
        weight, norm = self.reader(projection.W.mT, layer.norm), projection.norm
        if norm is not None and norm.gain is not None:
            gain = self.own(norm.gain)
            weight = weight * (projection.by_head(gain[None])[:, None] if projection.norm_spans_heads else gain)
        return self.placed(index, port, weight)

    def writers(self, index: int) -> Tensor:
        """W_O for a layer: [head, d_head, d_model]."""
        layer = self.layer(index)
        return self.writer(attention_in(self.network, index).W_O.mT, layer.out_norm)

    def placed(self, index: int, port: str, x: Tensor) -> Tensor:
        """Queries or keys [..., d_head], turned as they are when the key is `offset` behind."""
        rotary = self.layer(index).rotary
        return (
            x
            if rotary is None or port == "v"
            else rotary_at(rotary, x.new_tensor(self.offset if port == "q" else 0))(x)
        )

    def ov(self, heads: tuple[Node, ...]) -> FactoredMatrix:
        """W_OV of a head, or of a virtual head from input to output."""
        each = (FactoredMatrix(self.readers(h.layer, "v")[h.index], self.writers(h.layer)[h.index]) for h in heads)
        return reduce(matmul, each)

    def qk(self, head: Node) -> FactoredMatrix:
        return FactoredMatrix(self.readers(head.layer, "q")[head.index], self.readers(head.layer, "k")[head.index].T)


def single_token(model: Model, token: str | int) -> int:
    reader = Reader(model, None)
    ids = reader.tokens(token, "token")
    if len(ids) > 1:
        raise PathalgError(f"a table has a row for each token, and this is {reader.spell(ids, ' then ')}: give one")
    return ids[0]


@plain_torch()
def matrix(
    model: ModelLike,
    *,
    ov: str | None = None,
    qk: str | None = None,
    term: str | None = None,
    writer: str | None = None,
    reader: str | None = None,
    offset: int = 0,
) -> FactoredMatrix:
    """One of the paper's matrices, from the weights alone. Give `ov`, `qk` or `term`, or `writer` with `reader`.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        ov: A head such as "1.3", or a virtual head such as "0.1 1.3", for its OV circuit [source token, output token].
        qk: A head, for its QK circuit [query token, key token].
        term: A path that crosses only heads, such as "tok 0.1 1.3", for the matrix of its term.
        writer: Where a virtual weight starts: "tok", "pos", a head or an MLP.
        reader: Where it ends: a later head's port such as "1.3:k", an MLP, or "logits".
        offset: For a model with rotary positions, how many tokens the key is behind the query.

    Returns:
        A `FactoredMatrix`, which is kept as two thin factors and acts on row vectors.

    Example:
        >>> pa.matrix("two-layer", writer="0.7", reader="1.0:k").shape
        (32, 32)
    """
    model = load(model)
    if sum(x is not None for x in (ov, qk, term, writer)) != 1 or (writer is None) != (reader is None):
        raise PathalgError("name one matrix: --ov HEAD, --qk HEAD, --term PATH, or --writer NAME with --reader NAME")
    weights = Folded(model, offset)
    notes = weights.notes(qk is not None)
    if writer is not None and reader is not None:
        (found, notes), name = _virtual(weights, writer, reader), f"virtual weight from {writer} to {reader}"
    elif qk is not None:
        head = parse_one_head(qk, weights.model.shape)
        found, name = weights.W_E @ weights.qk(head) @ weights.W_E.T, f"QK circuit of {qk}"
    elif ov is not None:
        found = weights.W_E @ weights.ov(parse_heads(ov, weights.model.shape)) @ weights.W_U
        name = f"OV circuit of {ov}"
    else:
        path = parse_path(str(term), lower(weights.model.shape, FROZEN))
        if path.source.is_part:
            raise PathalgError(f"a term with a matrix starts at tok, pos or a whole MLP, not at {path.source}")
        heads = tuple(step.node for step in path.steps if step.node.is_head)
        start = _written(weights, str(path.source))[1]
        found = start @ weights.ov(heads) @ weights.W_U if heads else FactoredMatrix(start, weights.W_U)
        name = f"matrix of the term {path}"
    return FactoredMatrix(
        found.left, found.right, model.name, model.revision, (f"{weights.model.name}: {name}", *notes)
    )


def _written(weights: Folded, name: str) -> tuple[int, Tensor]:
    """The stage that a writer is in, and its output matrix."""
    graph, network = lower(weights.model.shape, FROZEN), weights.network
    first, *others = single_names(name, graph)
    if others or first.port or first.positions or first.units or first.kind not in ("tok", "pos", "head", "m"):
        raise first.excerpt.error("a writer with a matrix is tok, pos, a head or an MLP, with no port or position")
    if head := first.head():
        return graph.stage_of[head], weights.writers(head.layer)[head.index]
    if first.layers:
        mlp = weights.mlp(first.layers[0])
        return graph.stage_of[Node(MLP, first.layers[0])], weights.writer(mlp.down.weight.T, mlp.out_norm)
    return 0, weights.writer(network.pos) if first.kind == "pos" and network.pos is not None else weights.W_E


def _virtual(weights: Folded, writer: str, reader: str) -> tuple[FactoredMatrix, list[str]]:
    """With its notes."""
    stage, written = _written(weights, writer)
    if reader == "logits":
        return FactoredMatrix(written, weights.W_U), weights.notes(qk=False)
    graph = lower(weights.model.shape, CONTRAST)
    name, *others = single_names(reader, graph)
    head, layer = name.head(), name.layers[0] if name.layers else 0
    if others or name.positions or name.units or not ((head and name.port) or name.kind == "m"):
        raise name.excerpt.error("a reader is a head's port, such as 1.3:k, an MLP, or logits")
    if graph.stage_of[head or Node(MLP, layer)] <= stage:
        raise name.excerpt.error(f"this cannot read {writer}: name a later reader")
    notes = weights.notes(qk=name.port in ("q", "k"))
    if head is None:
        mlp = weights.mlp(layer)
        if mlp.gate is not None:
            notes.append(f"m{layer} is gated. This is the weight into W_up only, and leaves out what W_gate reads.")
        return FactoredMatrix(written, weights.reader(mlp.up.weight.T, mlp.norm)), notes
    return FactoredMatrix(written, weights.readers(layer, str(name.port))[head.index]), notes
