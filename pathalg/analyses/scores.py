"""One head's attention score, expanded into pairs of a query path and a key path."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import islice, product
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch
from torch import Tensor

from pathalg.analyses.result import ModelResult
from pathalg.arguments import whole_number
from pathalg.engine.follow import follow
from pathalg.engine.run import Run
from pathalg.engine.sweeps import ByOrder, sweep_forward
from pathalg.engine.tracing import plain_run
from pathalg.engine.transitions import Binding, Transitions
from pathalg.errors import PathalgError, brief, warn
from pathalg.isolation import plain_torch
from pathalg.layers.attention import AttentionMap
from pathalg.layers.rebuilt import RebuiltMap
from pathalg.loading.load import ModelLike, load
from pathalg.loading.model import Model
from pathalg.memory import DEFAULT_BUDGET, budget
from pathalg.model.nodes import Node, Path
from pathalg.paths.names import parse_one_head
from pathalg.paths.positions import UNRESOLVED
from pathalg.paths.selection import select
from pathalg.questions.reader import single_prompt
from pathalg.questions.tables.cells import is_id
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.search.search import Found, Search
from pathalg.search.sketch import PROBES, Sketch
from pathalg.symbolic.printers import LATEX, TEXT
from pathalg.symbolic.scores import FAMILIES, Side, below, extras, pair_term
from pathalg.text import as_typed, counted, number, quoted, token_line
from pathalg.types import Ids, Prompt, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_TOP = 2000
# A pair of size θ has a side whose product with some probe of the other side is about this share of θ or more.
PROBE_SHARE = 0.4
FamilyRecord = Annotated[Record, Holds({"family": str, "count": int, "value": float | None})]
PairRecord = Annotated[Record, Holds({"query": str, "key": str, "term": str, "value": float | None})]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scores(ModelResult):
    """One head's attention score, as a sum over pairs of a query path and a key path.

    Without a prompt it has only terms, and its values and positions are None.

    Attributes:
        head: Its name.
        families: A dict for each `family` (no composition, Q, K, or both), with its `count` of pairs and their `value`.
        pairs: A dict for each listed pair, with its `query` and `key` paths, its `term` as text and `latex`, and its
            `value`.
        tokens: The prompt's tokens.
        query: The position that attends.
        key: The position that is attended to.
        score: The head's score in the forward pass, before any cap.
        total: The sum of all pairs.

    Example:
        >>> [family["count"] for family in pa.scores("2x2", "1.0").families]
        [1, 2, 2, 4]
    """

    kind: ClassVar = "scores"
    derived: ClassVar = ("remainder",)

    head: str
    families: list[FamilyRecord]
    pairs: list[PairRecord]
    tokens: list[str] = field(default_factory=list)
    query: int | None = None
    key: int | None = None
    score: float | None = None
    total: float | None = None

    @property
    def remainder(self) -> float | None:
        """The total less the listed pairs."""
        return None if self.total is None else self.total - sum(pair["value"] for pair in self.pairs)

    def records(self) -> list[Record]:
        """One dict for each listed pair."""
        return self.pairs

    def table(self) -> Table:
        columns = ("query", "key", "term") if self.total is None else ("value", "query", "key")
        lines = [
            f"{f['family']}: {counted(f['count'], 'pair')}" + ("" if f["value"] is None else f", {number(f['value'])}")
            for f in self.families
        ]
        if self.total is not None and self.score is not None:
            lines.append(f"total {number(self.total)}; the head's own score is {number(self.score)}")
        return Table(self.notes, [{name: pair[name] for name in columns} for pair in self.pairs], lines)

    def _waterfall(self) -> Figure:
        if self.total is None or self.remainder is None:
            counts = [math.log10(family["count"]) for family in self.families]
            return charts.bars(
                [family["family"] for family in self.families], counts, "log10 of the number of terms", self.head
            )
        labels = [*(f"{pair['query']}  ·  {pair['key']}" for pair in self.pairs), "all other pairs", "total"]
        values = [*(pair["value"] for pair in self.pairs), self.remainder, self.total]
        axis = f"score of {self.head} from token {self.query} to {self.key} of {quoted(as_typed(self.tokens))}"
        return charts.bars(labels, values, axis, "query path · key path", True)

    views: ClassVar = {"waterfall": Plot(_waterfall)}


@plain_torch()
def scores(
    model: ModelLike,
    head: str,
    prompt: Prompt | None = None,
    *,
    ids: Ids | None = None,
    query: int | None = None,
    key: int | None = None,
    top: int = 20,
    bos: bool | None = None,
) -> Scores:
    """Expand one head's attention score into pairs of a path into its query and a path into its key.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        head: A head such as "1.3".
        prompt: Text, token ids or a chat. With none, the pairs are symbolic terms with no values.
        ids: The prompt as token ids, which are taken as given.
        query: The position that attends. The default is the last.
        key: The position that is attended to. The default is the one that scores highest.
        top: How many pairs to list.
        bos: True puts the start token before text, and False leaves it out. The default is what the model expects.

    Returns:
        A `Scores`.

    Example:
        >>> best = pa.scores("two-layer", "1.5", "The ship left the cold shore. The ship left the cold").pairs[0]
        >>> best["query"], best["key"]
        ('tok', 'tok 0.7')
    """
    model = load(model)
    top = whole_number("top", top, 1, MAX_TOP)
    one = parse_one_head(head, model.shape)
    graph = below(model.shape, one)
    direct: list[list[Side]] = [[*select(graph, "order 0"), *extras(model.shape, port)] for port in "qk"]
    through = select(graph, f"order 1-{max(1, one.layer)}")
    counts = [(len(side), through.count()) for side in direct]
    families = [
        {"family": name, "count": counts[0][i % 2] * counts[1][i // 2], "value": None}
        for i, name in enumerate(FAMILIES)
    ]
    title = f"{model.name}: the attention score of {one}, as pairs of a query path and a key path"
    if prompt is not None or ids is not None:
        tokens = single_prompt(model, prompt, ids, bos)
        return _ranked(model, one, plain_run(model, [tokens], budget(DEFAULT_BUDGET)), query, key, top, families, title)
    if query is not None or key is not None:
        raise PathalgError("positions need a prompt: give one (--prompt)")
    sides = [(side, list(islice(through, top))) for side in direct]
    each = max(1, top // sum(f["count"] != 0 for f in families))
    listed = [pair for i in range(4) for pair in islice(product(sides[0][i % 2], sides[1][i // 2]), each)]
    about = [title, "A term A_q ⊗ A_k ⊗ W stands for A_q t W tᵀ A_kᵀ."]
    if model.has_weights and any(layer.attention.rotary for layer in model.network.layers):
        about.append("Positions are rotary, so W_QK depends on how far the key is behind the query.")
    return Scores(
        model=model.name,
        revision=model.revision,
        notes=about,
        head=str(one),
        families=[f for f in families if f["count"]],
        pairs=[_pair(one, q, k, None) for q, k in listed],
    )


class _Side:
    """All that reaches one port of the head at one position, as vectors [n, d_head]."""

    def __init__(self, run: Run, transitions: Transitions, block: AttentionMap, head: Node, port: str, at: int) -> None:
        self.transitions, self.block, self.port, self.at, self.memory = (
            transitions,
            block,
            port,
            at,
            run.executor.memory // 2,
        )
        self.unit, self.projection = head.index, block.projections[port]
        self.extras: dict[Side, Tensor] = {}
        for extra in extras(run.graph.shape, port):
            if extra.name == "pos" and block.slots.shortformer is not None:
                self.extras[extra] = self.projection(block.slots.shortformer)[0, 0, at, head.index]
            else:
                self.extras[extra] = block.port_constant(port)[0, at, head.index]

    def read(self, streams: Tensor) -> Tensor:
        return self.projection.each(self.block.read(streams), self._units(len(streams)))[0, 0, self.at]

    def _units(self, count: int) -> Tensor:
        return self.transitions.classes.new_full((count,), self.unit)

    def with_extras(self, vectors: Tensor) -> Tensor:
        return torch.cat([vectors, *(vector[None] for vector in self.extras.values())])

    def search(self, sketch: Sketch, against: Tensor) -> Search:
        g = against.new_zeros(1, 1, self.transitions.batch.width, *against.shape)
        g[0, 0, self.at] = against * self.block.real.weights.scale
        return Search(
            sketch, self.block.read.back(self.projection.back_each(g, self._units(len(against)))), self.memory
        )

    def vectors(self, paths: list[Path]) -> Tensor:
        batch = self.transitions.batch
        parts = [self.read(x) for x in follow(batch, batch.graph, batch.labels(UNRESOLVED), paths, self.memory)]
        return self.with_extras(torch.cat([self.block.mixing.v.new_zeros(0, self.block.real.weights.d_head), *parts]))


def _ranked(
    model: Model,
    head: Node,
    run: Run,
    query: int | None,
    key: int | None,
    top: int,
    families: list[Record],
    title: str,
) -> Scores:
    batch, tokens = run.executor.batch(range(1)), run.question.tokens
    blocks = batch.stages(run.graph)[run.graph.stage_of[head]].blocks
    block = next(block for block in blocks if block.members.unit_of(head) is not None)
    block = block.whole() if isinstance(block, RebuiltMap) else block
    if not isinstance(block, AttentionMap):
        raise PathalgError(f"pathalg has no fixed W_QK for {head}, so its score has no terms: try nodes or explain")
    query = _position("query", -1 if query is None else query, len(tokens))
    seen = block.slots.score_offsets(block.real.weights.window)[0, 0, 0, query].isfinite()
    scores = block.mixing.scores
    real = scores.k[0, 0, :, head.index] @ scores.q[0, 0, query, head.index] * scores.scale
    key = int(real.masked_fill(~seen, -torch.inf).argmax()) if key is None else _position("key", key, len(tokens))
    if not seen[key]:
        raise PathalgError(f"the query at {query} cannot see the key at {key}: choose one at or just before it")

    transitions = Transitions(Binding(select(below(model.shape, head), None), run.executor.templates), batch)
    sides = [_Side(run, transitions, block, head, "q", query), _Side(run, transitions, block, head, "k", key)]
    by_order, sums = sweep_forward(transitions, ByOrder(head.layer)), []
    for side in sides:
        vectors = side.read(by_order)
        sums.append(torch.stack([side.with_extras(vectors[:1]).sum(0), vectors[1:].sum(0)]))
    values = (sums[1] @ sums[0].T * block.real.weights.scale).flatten().tolist()
    if abs(sum(values) - float(real[key])) > 1e-3 * max(1, abs(float(real[key])) / 100):
        warn(f"precision falls short: the pairs add up to {sum(values):.6g}, not {float(real[key]):.6g}: use float64")

    # Each side is searched against the other's probes, which stand for all of that side's paths at once.
    sketch = Sketch(transitions, batch.labels(UNRESOLVED))
    searches = [a.search(sketch, b.with_extras(b.read(sketch.probes))) for a, b in (sides, sides[::-1])]
    best = _best(sides, [search.largest(2 * PROBES * top) for search in searches], top)
    threshold = PROBE_SHARE * abs(best[-1][2]) if len(best) == top else 0.0
    best = _best(sides, [search.above(max(threshold, search.floor)) for search in searches], top)
    about = [
        title,
        f"prompt: {token_line(tokens)}",
        f"query {query}:{quoted(tokens[query])}, key {key}:{quoted(tokens[key])}",
        *["Pairs add up to the score before the model's cap."] * (block.real.weights.cap is not None),
    ]
    valued = [f | {"value": value} for f, value in zip(families, values, strict=True) if f["count"]]
    pairs = [_pair(head, *pair) for pair in best]
    return Scores(
        model=model.name,
        revision=model.revision,
        notes=about,
        head=str(head),
        families=valued,
        pairs=pairs,
        tokens=tokens,
        query=query,
        key=key,
        score=float(real[key]),
        total=sum(values),
    )


def _best(sides: list[_Side], found: list[Found], top: int) -> list[tuple[Side, Side, float]]:
    if not all(f.complete for f in found):
        warn("the search stopped early, so larger pairs may be missing: ask for fewer")
    names: list[list[Side]] = [[*f.values, *side.extras] for side, f in zip(sides, found, strict=True)]
    queries, keys = (side.vectors(list(f.values)) for side, f in zip(sides, found, strict=True))
    best: list[tuple[Side, Side, float]] = []
    for start in range(0, len(queries), 256):
        values = (queries[start : start + 256] @ keys.T * sides[0].block.real.weights.scale).flatten()
        largest = values.abs().topk(min(top, len(values))).indices
        for i, value in zip(largest.tolist(), values[largest].tolist(), strict=True):
            best.append((names[0][start + i // len(keys)], names[1][i % len(keys)], value))
    return sorted((pair for pair in best if pair[2]), key=lambda pair: -abs(pair[2]))[:top]


def _pair(head: Node, query: Side, key: Side, value: float | None) -> Record:
    term = pair_term(head, query, key)
    return {"query": str(query), "key": str(key), "term": TEXT(term), "latex": LATEX(term), "value": value}


def _position(what: str, at: int, length: int) -> int:
    if not is_id(at) or not -length <= at < length:
        raise PathalgError(f"no {what} position {brief(at)}: the prompt has positions 0 to {length - 1}")
    return int(at) % length
