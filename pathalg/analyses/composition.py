"""Q-, K- and V-composition: ‖W_OV^{h1} W‖ / (‖W_OV^{h1}‖ ‖W‖), for W the later head's W_QK, W_QKᵀ or W_OV."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations, product
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from pathalg.analyses.result import ModelResult
from pathalg.analyses.weights import Folded
from pathalg.arguments import whole_number
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.layers.products import times
from pathalg.loading.load import ModelLike, load
from pathalg.model.graph import lower
from pathalg.model.nodes import Node
from pathalg.model.rules import CONTRAST, PORTS
from pathalg.model.shape import Shape
from pathalg.paths.names import parse_one_head
from pathalg.progress import track
from pathalg.records import Holds
from pathalg.rendering.flow import Flow, Link
from pathalg.rendering.names import group_names
from pathalg.rendering.table import Table
from pathalg.rendering.views import CircuitDiagram
from pathalg.text import counted, number
from pathalg.types import Record

MAX_PAIRS = 5_000_000
Pair = Annotated[Record, Holds({"from": str, "to": str, "port": str, "score": float})]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Composition(ModelResult):
    """How strongly each head's output is read by the ports of later heads.

    Attributes:
        baseline: What random matrices would score.
        pairs: A dict for each pair of heads and port, with its `from`, `to`, `port` and `score`, highest first. The
            baseline is not subtracted.
        top: How many pairs are printed and drawn.
        model_shape: The model's layers, which the diagram needs.

    Example:
        >>> len(pa.composition("two-layer").pairs)
        192
    """

    kind: ClassVar = "composition"

    baseline: float
    pairs: list[Pair]
    top: int
    model_shape: Shape

    def records(self) -> list[Record]:
        """One dict for each pair of heads and port."""
        return self.pairs

    def table(self) -> Table:
        rows = [pair | {"above baseline": pair["score"] - self.baseline} for pair in self.pairs[: self.top]]
        below = [
            f"the top {len(rows)} of {len(self.pairs):,} pairs; the random baseline is {number(self.baseline, '')}"
        ]
        return Table(self.notes, rows, below)

    def _diagram(self, names: object) -> Flow:
        def place(name: str) -> tuple[Node, None]:
            return parse_one_head(name, self.model_shape), None

        graph = lower(self.model_shape, CONTRAST)
        pairs = [pair for pair in self.pairs[: self.top] if pair["score"] > self.baseline]
        edges: dict[Link, float] = {
            (place(p["from"]), place(p["to"]), p["port"]): p["score"] - self.baseline for p in pairs
        }
        lines = [
            f"{self.model}: the top {len(pairs)} composition scores",
            f"less the random baseline of {self.baseline:.3f}",
        ]
        return Flow(graph, edges, lines, group_names(graph, names), signed=False)

    views: ClassVar = {"composition": CircuitDiagram(_diagram)}


@plain_torch()
def composition(model: ModelLike, *, top: int = 20, offset: int = 0) -> Composition:
    """Score how strongly each head's output is read by each later head's query, key and value, from the weights.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        top: How many pairs are printed and drawn. The result holds all of them.
        offset: For a model with rotary positions, how many tokens the key is behind the query.

    Returns:
        A `Composition`, with the highest score first.

    Example:
        >>> [pair["port"] for pair in pa.composition("two-layer").pairs[:4]]
        ['q', 'k', 'k', 'k']
    """
    model = load(model)
    shape = model.shape
    top = whole_number("top", top, 1, MAX_PAIRS)
    layers = shape.of("head")
    if len(layers) < 2:
        raise PathalgError(f"composition needs two layers of heads, and {shape.name} has {len(layers)}: try two-layer")
    if (count := len(PORTS) * sum(a.n_units * b.n_units for a, b in combinations(layers, 2))) > MAX_PAIRS:
        raise PathalgError(f"{counted(count, 'pair')} are over the limit of {MAX_PAIRS:,}: use the matrix command")
    weights = Folded(model, offset)
    earlier: list[Tensor] = []
    pairs: list[Record] = []
    for layer in track(layers, "composition"):
        (q, k, v), o = (weights.readers(layer.layer, port) for port in PORTS), weights.writers(layer.layer)
        later = torch.cat([_thin(k, q.mT), _thin(q, k.mT), _thin(o.mT, v.mT)])  # [port · head, d_head, d_model]
        for first, written in zip(layers, earlier, strict=False):
            inner = times(written.flatten(0, 1), later.flatten(0, 1)).view(*written.shape[:2], *later.shape[:2])
            scores = inner.square_().sum(3).sum(1).sqrt().flatten().tolist()
            names = product(map(str, first.nodes), PORTS, map(str, layer.nodes))
            pairs += [
                {"from": a, "to": b, "port": port, "score": score}
                for (a, port, b), score in zip(names, scores, strict=True)
            ]
        earlier.append(_thin(v, o))
    pairs.sort(key=lambda pair: -pair["score"])
    # For independent isotropic matrices the mean square of the score is 1 / d_model.
    return Composition(
        model=model.name,
        revision=model.revision,
        notes=[f"{shape.name}: composition", *weights.notes()],
        baseline=weights.network.d_model**-0.5,
        pairs=pairs,
        top=top,
        model_shape=shape,
    )


def _thin(outer: Tensor, inner: Tensor) -> Tensor:
    """R @ inner at unit norm, where outer = QR. Dropping Q changes the norm of no product on the other side."""
    thin: Tensor = torch.linalg.qr(outer, mode="r").R @ inner
    return (thin / thin.norm(dim=(1, 2), keepdim=True)).nan_to_num(0.0)
