"""Heads as tables of skip-trigrams, read from the weights a few rows at a time."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch
from torch import Tensor

from pathalg.analyses.corpus import LEAST_COUNT, Counts
from pathalg.analyses.result import ModelResult
from pathalg.analyses.weights import CHUNK, Folded, single_token
from pathalg.arguments import flag, whole_number
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.layers.norm import normalise
from pathalg.layers.transformer import attention_in
from pathalg.loading.load import ModelLike, load
from pathalg.model.nodes import Node
from pathalg.paths.names import parse_one_head
from pathalg.progress import track
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.text import listed_tokens, quoted
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = 5  # destinations and outputs in a row
MAX_ENTRIES = 10**11
CANDIDATES = 60  # a head's strongest rows, among which the most readable are chosen
PRIOR_POWER = 0.1  # the paper weighs a token by this power of its frequency, so that rare ones do not fill the tables
BUGS_SHOWN = 2  # in a printed row
TrigramRow = Annotated[
    Record, Holds({"head": str, "source": str, "score": float, "destinations": list[str], "outputs": list[str]})
]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trigrams(ModelResult):
    """Skip-trigrams: after a source token, a later destination token attends to it and raises an output token.

    Attributes:
        rows: A dict for each `head` and `source`, with its `score`, the `destinations` and their `qk` entries, and the
            `outputs` and their `ov` entries. For a model with corpus counts, `bugs` lists the pairs of a destination
            and an output that never occur, and `crossed` has the two real pairs that each mixes.
        shows_bugs: Whether the table lists the bugs in place of the rows.

    Example:
        >>> pa.trigrams("one-layer", "0.2", source=" do").rows[0]["destinations"][0]
        ' not'
    """

    kind: ClassVar = "trigrams"

    rows: list[TrigramRow]
    shows_bugs: bool

    def records(self) -> list[Record]:
        """One dict for each head and source."""
        return self.rows

    def table(self) -> Table:
        rows = []
        for row in self.rows:
            lines = [{"destinations": listed_tokens(row["destinations"]), "outputs": listed_tokens(row["outputs"])}]
            if self.shows_bugs:
                columns = ("one real trigram", "another", "crossed: never seen")
                lines = [
                    dict(zip(columns, map(listed_tokens, [*real, bug]), strict=True))
                    for real, bug in zip(row["crossed"][:BUGS_SHOWN], row["bugs"], strict=False)
                ]
            rows += [{"head": row["head"], "source": quoted(row["source"]), **cells} for cells in lines]
        return Table(self.notes, rows)

    def _bars(self) -> Figure:
        labels = [
            f"{r['head']}: {quoted(r['source'])} … {quoted(r['destinations'][0])} → {quoted(r['outputs'][0])}"
            for r in self.rows
        ]
        return charts.bars(labels, [row["score"] for row in self.rows], "max QK · max OV · p^0.1", "")

    views: ClassVar = {"bars": Plot(_bars)}


@plain_torch()
def trigrams(
    model: ModelLike,
    head: str | None = None,
    *,
    source: str | int | None = None,
    top: int = 10,
    bugs: bool = False,
    offset: int = 0,
) -> Trigrams:
    """Read heads as tables of skip-trigrams, [source] … [destination] → [output], from their QK and OV circuits.

    With no head and no source, a model that comes with corpus counts gives each head's most readable rows in turn.
    Otherwise the strongest rows are given.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        head: A head such as "0.3". The default is all of them.
        source: One source token to look up, as text or an id.
        top: How many rows to list.
        bugs: Whether to show where a head crosses two real trigrams into one that the corpus never has.
        offset: For a model with rotary positions, how many tokens the key is behind the query.

    Returns:
        A `Trigrams`, with a row for each head and source.

    Example:
        >>> pa.trigrams("one-layer", "0.4", source=" try").rows[0]["outputs"][:2]
        [' except', ' finally']
    """
    model = load(model)
    weights, bugs = Folded(model, offset), flag("bugs", bugs)
    top = whole_number("top", top, 1, 10_000)
    shape, size, counts = weights.model.shape, weights.network.d_vocab, Counts.of(weights)
    if not shape.heads:
        raise PathalgError(f"{shape.name} has no heads, so no skip-trigrams: try the bigrams command")
    if bugs and counts is None:
        raise PathalgError(f"bugs are found against corpus counts, and {shape.name} has none: try one-layer")
    heads = shape.heads if head is None else [parse_one_head(head, shape)]
    sources = torch.arange(size) if source is None else torch.tensor([single_token(model, source)])
    if len(heads) > 1 and len(heads) * len(sources) * size > MAX_ENTRIES:
        raise PathalgError(f"all of {shape.name}'s tables are too large to scan: name a head, or a source (--source)")
    words = None
    if counts is not None and head is None and source is None:
        words = counts.whole_words(weights.model.tokens(list(range(size)))).cpu()
        words = words if words.any() else None
    by_head = []
    for one in track(heads, "heads"):
        tables = _Tables(weights, one, counts)
        parts = sources.to(weights.raw.device).split(max(1, CHUNK // size))
        scores = torch.cat([tables.scores(part) for part in track(parts, "skip-trigrams")]).cpu()
        best = scores.argsort(descending=True, stable=True)
        if words is None:
            best = best[: top * (20 if bugs else 1)]
        else:
            strong = best[words[best]][: max(top, CANDIDATES)]
            best = torch.tensor(sorted(strong.tolist(), key=lambda i: -tables.readability(i, words)))
        found = [tables.row(i, score) for i, score in zip(sources[best].tolist(), scores[best].tolist(), strict=True)]
        by_head.append([row for row in found if row["bugs"] or not bugs])
    if words is None:
        rows = sorted(chain(*by_head), key=lambda row: -row["score"])[:top]
    else:
        rows = [row for turn in zip_longest(*by_head) for row in turn if row][:top]
    about = [
        f"{shape.name}: skip-trigrams, [source] … [destination] → [output]. Positions are left out.",
        *weights.notes(),
    ]
    if words is not None:
        about.append(
            "Each head's most readable rows, in turn: those with the most whole words, and the most destinations "
            "and outputs that the corpus has together. Name a head for its strongest rows."
        )
    if counts is None:
        about.append("There are no token frequencies to weigh by.")
    return Trigrams(model=model.name, revision=model.revision, notes=about, rows=rows, shows_bugs=bugs)


class _Tables:
    """One head's QK and OV tables. Embeddings pass through the head's norm. A query's score for the start
    token is taken off QK, and OV is centred over the outputs."""

    def __init__(self, weights: Folded, head: Node, counts: Counts | None) -> None:
        self.weights, self.head, self.counts = weights, head, counts
        layer, network = weights.layer(head.layer), weights.network
        vectors: dict[str, list[Tensor]] = {"q": [], "k": [], "v": []}
        projections = attention_in(network, head.layer).projections
        for embed in network.embed.split(8192):
            normed = normalise(layer.norm, weights.own(embed) * network.embed_scale)
            for port, parts in vectors.items():
                x = projections[port].one_head(normed, head.index)
                if port == "v":  # what the biases add to a value is the same for every source
                    x = x - projections[port].one_head(normalise(layer.norm, normed[:1] * 0), head.index)
                parts.append(weights.placed(head.layer, port, x))
        self.q, self.k, self.v = (torch.cat(parts) for parts in vectors.values())
        bos = weights.model.bos()
        self.k = (self.k - (self.k.mean(0) if bos is None else self.k[bos])) * layer.scale
        self.out = weights.writers(head.layer)[head.index] @ weights.W_U
        if counts is not None:  # a token that the corpus hardly has was never learnt as an output
            self.out *= counts.tokens >= LEAST_COUNT
        self.prior = (
            self.q.new_ones(len(self.q))
            if counts is None
            else (counts.tokens / counts.tokens.sum()).to(self.q) ** PRIOR_POWER
        )

    def scores(self, sources: Tensor) -> Tensor:
        return (self.k[sources] @ self.q.T).amax(1) * (self.v[sources] @ self.out).amax(1) * self.prior[sources]

    def largest(self, source: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A source's rows of the QK and OV tables, and the destinations and outputs that are shown of them."""
        qk, ov, shown = self.q @ self.k[source], self.v[source] @ self.out, min(SHOWN, len(self.q))
        return qk, ov, (qk * self.prior).topk(shown).indices, ov.topk(shown).indices

    def readability(self, source: int, words: Tensor) -> int:
        """A point for each destination or output that is a whole word, and one for each that is in an attested pair."""
        assert self.counts is not None
        _, _, destinations, outputs = self.largest(source)
        real = self.counts.between(destinations, outputs) >= LEAST_COUNT
        return int(words[torch.cat([destinations, outputs]).cpu()].sum()) + int(real.any(0).sum() + real.any(1).sum())

    def row(self, source: int, score: float) -> Record:
        names = self.weights.model.tokens
        qk, ov, destinations, outputs = self.largest(source)

        def pair(d: int | Tensor, o: int | Tensor) -> list[str]:
            return names([int(destinations[d]), int(outputs[o])])

        bugs = crossed = None
        if self.counts is not None:
            # A bug crosses two real trigrams: its destination and its output are each attested, but not together.
            seen = self.counts.between(destinations, outputs)
            real = seen >= LEAST_COUNT
            unseen = ((seen == 0) & real.any(1, keepdim=True) & real.any(0)).nonzero().tolist()
            bugs = [pair(d, o) for d, o in unseen]
            crossed = [[pair(d, seen[d].argmax()), pair(seen[:, o].argmax(), o)] for d, o in unseen]
        return {
            "head": str(self.head),
            "source": names([source])[0],
            "score": score,
            "destinations": names(destinations.tolist()),
            "qk": qk[destinations].tolist(),
            "outputs": names(outputs.tolist()),
            "ov": ov[outputs].tolist(),
            "bugs": bugs,
            "crossed": crossed,
        }
