"""What the direct path predicts after a token, read from the weights a few rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch
from torch import Tensor

from pathalg.analyses.corpus import LEAST_COUNT, Counts
from pathalg.analyses.result import ModelResult
from pathalg.analyses.weights import CHUNK, Folded, single_token
from pathalg.arguments import whole_number
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.layers.transformer import logits
from pathalg.loading.load import ModelLike, load
from pathalg.progress import track
from pathalg.questions.tables.cells import plain
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.text import listed_tokens, quoted
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = 5  # outputs in a row
COMMON = (" the", " of", " I", " New", " United", " very", " could", " Mr", ",", ".")
BigramRow = Annotated[
    Record, Holds({"token": str, "outputs": list[str], "probabilities": list[float], "corpus": list[str] | None})
]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Bigrams(ModelResult):
    """What the direct path predicts after some tokens.

    Attributes:
        rows: A dict for each `token`, with the likeliest `outputs`, their `probabilities`, and the tokens that follow
            it most often in the `corpus`, for a model that comes with counts.
        correlation: Of the direct path's log-probabilities with the corpus's, or None if there are no counts.

    Example:
        >>> round(pa.bigrams("zero-layer").correlation, 2)
        0.95
    """

    kind: ClassVar = "bigrams"

    rows: list[BigramRow]
    correlation: float | None

    def records(self) -> list[Record]:
        """One dict for each token."""
        return self.rows

    def table(self) -> Table:
        rows = [
            {
                "token": quoted(r["token"]),
                "direct path": listed_tokens(r["outputs"]),
                "corpus": r["corpus"] and listed_tokens(r["corpus"]),
            }
            for r in self.rows
        ]
        below = []
        if self.correlation is not None:
            seen = f"over bigrams seen {LEAST_COUNT} times or more"
            below = [f"correlation with the corpus's log-probabilities, {seen}: {self.correlation:.3f}"]
        return Table(self.notes, rows, below)

    def _bars(self) -> Figure:
        pairs = [
            (r["token"], *pair) for r in self.rows for pair in zip(r["outputs"][:2], r["probabilities"], strict=False)
        ]
        return charts.bars(
            [f"{quoted(a)} → {quoted(b)}" for a, b, _ in pairs],
            [p for *_, p in pairs],
            "probability by the direct path",
            "",
        )

    views: ClassVar = {"bars": Plot(_bars)}


@plain_torch()
def bigrams(model: ModelLike, token: str | int | Sequence[str | int] | None = None, *, top: int = 10) -> Bigrams:
    """List the next tokens that the direct path, from the embedding straight to the logits, predicts.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        token: The token to look up, as text or an id, or a list of them. The default is some common ones.
        top: How many common tokens to look up, if none is given.

    Returns:
        A `Bigrams`, with a row for each token.

    Example:
        >>> pa.bigrams("zero-layer", " United").rows[0]["outputs"][:2]
        [' States', ' Nations']
    """
    model = load(model)
    weights = Folded(model)
    top = whole_number("top", top, 1, 10_000)
    model, network, counts = weights.model, weights.network, Counts.of(weights)

    def table(ids: Tensor) -> Tensor:
        embedded = weights.own(network.embed[ids.to(network.embed.device)]) * network.embed_scale
        return logits(network, embedded).log_softmax(-1)

    if (tokens := plain(token)) is not None:
        ids = [single_token(model, given) for given in (tokens if isinstance(tokens, list) else [tokens])]
    elif counts is not None:
        ids = counts.tokens.argsort(descending=True, stable=True)[:top].tolist()
    else:
        ids = _common(weights)[:top]
    rows = []
    for i in track(ids, "bigrams"):
        best = table(torch.tensor([i]))[0].topk(min(SHOWN, network.d_vocab))
        seen = None if counts is None else counts.after(i).topk(len(best.indices))
        rows.append(
            {
                "token": model.tokens([i])[0],
                "outputs": model.tokens(best.indices.tolist()),
                "probabilities": best.values.exp().tolist(),
                "corpus": seen and model.tokens(seen.indices[seen.values > 0].tolist()),
            }
        )
    correlation = None
    if counts is not None and int((attested := counts.bigram_counts >= LEAST_COUNT).sum()) > 2:
        first, second = counts.bigrams[attested] // network.d_vocab, counts.bigrams[attested] % network.d_vocab
        size = max(1, CHUNK // network.d_vocab)
        ours = []
        for a, b in track(list(zip(first.split(size), second.split(size), strict=True)), "bigrams"):
            distinct, row = a.unique(return_inverse=True)
            ours.append(table(distinct)[row, b])
        theirs = (counts.bigram_counts[attested] / counts.tokens[first]).log()
        correlation = float(torch.corrcoef(torch.stack([torch.cat(ours), theirs]))[0, 1].nan_to_num())
    title = f"{model.name}: the likeliest next tokens by the direct path, W_U W_E, with the final norm"
    return Bigrams(model=model.name, revision=model.revision, notes=[title], rows=rows, correlation=correlation)


def _common(weights: Folded) -> list[int]:
    try:
        return [weights.model.need_tokenizer().continuation(word)[0] for word in COMMON]
    except (PathalgError, IndexError):
        return list(range(weights.network.d_vocab))
