"""What each head does: copying from its weights, and where it looks on repeated random tokens."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.analyses.attention import head_patterns, virtual_pattern
from pathalg.analyses.factored import eigvals, positivity
from pathalg.analyses.result import ModelResult
from pathalg.analyses.weights import Folded
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.layers.contract import Cache
from pathalg.layers.transformer import final_stream, logits
from pathalg.layers.weights import Weights
from pathalg.loading.load import ModelLike, load
from pathalg.loading.model import Model
from pathalg.model.nodes import Node
from pathalg.paths.names import parse_heads
from pathalg.progress import track
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.style import FAINT, MUTED, NEGATIVE, POSITIVE
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SEQUENCES, PERIOD = 8, 50
QUICK_PERIOD, LEAST_PERIOD = 16, 6
LOOKS = ("previous_token", "duplicate_token", "induction")
LEAST_LOOK = 0.4  # the mean attention to that token that earns a head its name
LEAST_COPYING = 0.9  # and the copying score that does
MAX_PANELS, MAX_LABELS = 200, 12
COINCIDENT = 0.04  # heads this close in the scatter share a label
HeadRecord = Annotated[
    Record,
    Holds(
        {
            "head": str,
            "copying": float,
            "previous_token": float,
            "duplicate_token": float,
            "induction": float,
            "induction_qk": float | None,
            "via": str | None,
        }
    ),
]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Heads(ModelResult):
    """Scores that say what kind of head each is.

    Attributes:
        heads: A dict for each `head`. `copying` is Σλ / Σ|λ| over the eigenvalues of its OV circuit, which is 1 for a
            head that copies. `previous_token`, `duplicate_token` and `induction` are its mean attention to the token
            before, to an earlier copy, and to the token after that copy. `induction_qk` is Σλ / Σ|λ| of the QK term
            whose key comes `via` the best earlier previous-token head.
        first_loss: The model's loss on the random tokens.
        repeat_loss: Its loss on their repeat.
        cells: Each head's layer and index, or for a virtual head those of its last.
        eigenvalues: For each head, the real and the imaginary parts of its OV circuit's eigenvalues.

    Example:
        >>> [row["head"] for row in pa.heads("induction").records() if row["induction"] > 0.6]
        ['1.0']
    """

    kind: ClassVar = "heads"

    heads: list[HeadRecord]
    first_loss: float
    repeat_loss: float
    cells: list[charts.Cell]
    eigenvalues: list[tuple[list[float], list[float]]]

    def records(self) -> list[Record]:
        """One dict for each head."""
        return self.heads

    def table(self) -> Table:
        names = {"previous_token": "previous", "duplicate_token": "duplicate", "induction_qk": "QK term"}
        rows = [{names.get(key, key): value for key, value in head.items()} for head in self.heads]
        below = [
            "copying: Σλ / Σ|λ| of the OV circuit. previous, duplicate, induction: mean attention to that token.",
            *["QK term: Σλ / Σ|λ| of the term whose key comes via the best earlier previous-token head."]
            * any(head["via"] for head in self.heads),
            "An induction head has an induction score of about 0.6 or more.",
            f"loss on random tokens {self.first_loss:.2f}, and on their repeat {self.repeat_loss:.2f}",
        ]
        return Table(self.notes, rows, below)

    def labels(self) -> dict[str, str]:
        """The name that each head earns by its scores, such as "induction", for those that earn one."""
        earned = {h["head"]: role_of(h) or ("copying" if h["copying"] >= LEAST_COPYING else None) for h in self.heads}
        return {head: label for head, label in earned.items() if label}

    def _maps(self) -> Figure:
        figure = charts.empty_figure(charts.WIDTH * 1.35, 5.2)
        keys = ("copying", "previous_token", "duplicate_token", "induction")
        for axes, key in zip(figure.subplots(2, 2).flat, keys, strict=True):
            axes.set_title(key.replace("_", " "))
            scored = zip(self.cells, self.heads, strict=True)
            charts.draw_layer_by_head(figure, axes, {cell: scores[key] for cell, scores in scored}, 1.0)
        return figure

    def _scatter(self) -> Figure:
        heads = [head for head in self.heads if head["induction_qk"] is not None]
        if not heads:
            raise PathalgError("this plot is of heads that have an earlier layer: use the view eigenvalues or maps")
        figure, axes = charts.new_figure(4, "Induction heads match tokens and copy them")
        for line in (axes.axhline, axes.axvline):
            line(0, color=FAINT, linewidth=1, zorder=0)
        heads.sort(key=lambda head: head["induction"])  # so that the strongest are drawn on top
        x, y, strength = ([head[key] for head in heads] for key in ("induction_qk", "copying", "induction"))
        points = axes.scatter(
            x,
            y,
            c=strength,
            cmap=charts.colour_map(signed=False),
            vmin=0,
            vmax=1,
            edgecolors=MUTED,
            linewidths=0.6,
            s=42,
        )
        left, bottom = (min(0, *values) - 0.1 for values in (x, y))
        axes.set(xlabel="QK term through the previous-token head, Σλ / Σ|λ|", ylabel="OV circuit, Σλ / Σ|λ|")
        axes.set(xticks=[-1, -0.5, 0, 0.5, 1], xlim=(left, 1 + 0.5 * (1 - left)), ylim=(bottom, 1.1))
        line_height, floor = 0.055 * (1.1 - bottom), 1.1
        for group in _coincident(heads[-MAX_LABELS:]):  # labels stack down the right margin
            lines = textwrap.wrap(", ".join(head["head"] for head in group), 14)
            lines += [f"({len(group)} coincide)"] * (len(group) > 1)
            point = (group[0]["induction_qk"], group[0]["copying"])
            top = min(point[1] + line_height / 2, floor)
            floor = top - line_height * (len(lines) + 0.3)
            leader = {
                "arrowstyle": "-",
                "color": MUTED,
                "linewidth": 0.5,
                "relpos": (0, 1 - 0.5 / len(lines)),
                "shrinkB": 4,
            }
            axes.annotate("\n".join(lines), point, (1.1, top), va="top", arrowprops=leader)
        figure.colorbar(points, label="induction score", shrink=0.8)
        return figure

    def _eigenvalues(self) -> Figure:
        count = len(self.heads)
        if count > MAX_PANELS:
            raise PathalgError(
                f"{count} heads are over the {MAX_PANELS} that can be read: name a head, or use the view maps"
            )
        across = min(count, 4 if count <= 32 else 12)
        down, side = math.ceil(count / across), 1.2 if count > 1 else 3
        figure = charts.empty_figure(across * side, down * (side + 0.1) + 0.45)
        figure.suptitle("OV eigenvalues, and Σλ / Σ|λ|\nTo the right of the axis they copy.", fontsize=10)
        for i, (head, (real, imaginary)) in enumerate(zip(self.heads, self.eigenvalues, strict=True)):
            axes = figure.add_subplot(down, across, i + 1)
            reach = 1.1 * max(map(math.hypot, real, imaginary), default=0.0) or 1.0
            for line in (axes.axhline, axes.axvline):
                line(0, color=FAINT, linewidth=0.8, zorder=0)
            colours = [POSITIVE if part > 0 else NEGATIVE for part in real]
            axes.scatter(real, imaginary, s=7, c=colours, linewidths=0)
            axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
            axes.set_title(f"{head['head']}: {head['copying']:+.2f}", fontsize=9)
            axes.axis("off")
        return figure

    views: ClassVar = {"maps": Plot(_maps), "scatter": Plot(_scatter), "eigenvalues": Plot(_eigenvalues)}


def _coincident(heads: list[Record]) -> list[list[Record]]:
    """The heads, gathered where their points would hide each other, from the top of the scatter down."""
    groups: dict[tuple[float, float], list[Record]] = {}
    for head in sorted(heads, key=lambda head: -head["copying"]):
        point = (head["induction_qk"], head["copying"])
        near = next((other for other in groups if math.dist(point, other) < COINCIDENT), point)
        groups.setdefault(near, []).append(head)
    return [sorted(group, key=lambda head: (len(head["head"]), head["head"])) for group in groups.values()]


def role_of(scores: Mapping[str, float]) -> str | None:
    look = max(LOOKS, key=scores.__getitem__)
    return look.replace("_", " ") if scores[look] >= LEAST_LOOK else None


@plain_torch()
def heads(model: ModelLike, head: str | None = None, *, offset: int = 0) -> Heads:
    """Score heads for copying, from their weights, and for where they attend on repeated random tokens.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        head: One head such as "1.3", or a virtual head such as "0.1 1.3". The default is every head.
        offset: For a model with rotary positions, how many tokens the key is behind the query.

    Returns:
        A `Heads`, which can also be given to `render` as `names`.

    Example:
        >>> round(pa.heads("two-layer", "1.0").heads[0]["induction"], 1)
        0.9
    """
    model = load(model)
    weights = Folded(model, offset)
    shape = weights.model.shape
    if not shape.heads:
        raise PathalgError(f"{shape.name} has no heads: try the bigrams command, or one-layer")
    chosen = None if head is None else parse_heads(head, shape)
    ids, period = _repeats(model, SEQUENCES, PERIOD)
    if period < 2:
        raise PathalgError(f"{model.name}'s context or vocabulary is too small to repeat two tokens")
    looks, streams = _looks_by_head(weights.raw, ids, period)
    pairs = zip(streams, ids.to(streams.device), strict=True)
    losses = torch.stack([F.cross_entropy(logits(weights.network, x[:-1]), i[1:], reduction="none") for x, i in pairs])
    round_trip, overlap = weights.W_U @ weights.W_E, weights.W_E.T @ weights.W_E
    records, eigenvalues = [], {}

    def add(
        virtual: tuple[Node, ...], values: Tensor, look: list[float], match: float | None, via: Node | None
    ) -> None:
        name, eigenvalues[virtual] = " ".join(map(str, virtual)), values.cpu()
        scores = {"copying": float(positivity(values)), **dict(zip(LOOKS, look, strict=True))}
        records.append({"head": name, **scores, "induction_qk": match, "via": via and str(via)})

    if chosen is not None and len(chosen) > 1:
        ov, pattern = (
            weights.ov(chosen),
            virtual_pattern(head_patterns(weights.raw, ids.tolist(), chosen)[0], chosen),
        )
        values = eigvals(ov.right @ round_trip @ ov.left)
        add(chosen, values, _looks(pattern[:, None], period)[0].tolist(), None, None)
    for described in track(shape.of("head"), "heads") if not records else ():
        layer = described.layer
        copies = eigvals(weights.writers(layer) @ round_trip @ weights.readers(layer, "v"))
        via, matches = None, [None] * described.n_units
        if earlier := [node for node in looks if node.layer < layer]:
            # The induction term is W_E W_QK (W_E W_OV^via)ᵀ: does a query match the token before its key?
            via = max(earlier, key=lambda node: looks[node][0])
            keys = weights.ov((via,)).dense() @ weights.readers(layer, "k")
            matches = positivity(eigvals(keys.mT @ overlap @ weights.readers(layer, "q"))).tolist()
        for node in described.nodes:
            if chosen in (None, (node,)):
                add((node,), copies[node.index], looks[node], matches[node.index], via)
    about = [f"{shape.name}: heads, on {SEQUENCES} sequences of {period} random tokens, repeated", *weights.notes()]
    first, again = losses[:, :-period], losses[:, -period + 1 :]
    return Heads(
        model=model.name,
        revision=model.revision,
        notes=about,
        heads=records,
        first_loss=float(first.mean()),
        repeat_loss=float(again.mean()),
        cells=[charts.cell_of(virtual[-1]) for virtual in eigenvalues],
        eigenvalues=[(values.real.tolist(), values.imag.tolist()) for values in eigenvalues.values()],
    )


def quick_roles(model: Model, weights: Weights) -> dict[Node, str]:
    """The heads whose attention earns them a name, on one short sequence. The model remembers them."""
    if model.head_roles is None:
        ids, period = _repeats(model, 1, QUICK_PERIOD)
        looks = _looks_by_head(weights, ids, period)[0] if period >= LEAST_PERIOD else {}
        model.head_roles = {
            head: role for head, scores in looks.items() if (role := role_of(dict(zip(LOOKS, scores, strict=True))))
        }
    return model.head_roles


def _looks_by_head(weights: Weights, ids: Tensor, period: int) -> tuple[dict[Node, list[float]], Tensor]:
    """Each head's scores, as LOOKS names them, and the last residual stream."""
    looks: dict[Node, list[float]] = {}

    def keep(caches: list[Cache]) -> None:
        for cache in caches:
            if (pattern := cache.pattern()) is not None:
                looks.update(zip(cache.layer.shape.nodes, _looks(pattern[0], period).tolist(), strict=True))

    return looks, final_stream(weights, ids.tolist(), keep)


def _repeats(model: Model, sequences: int, period: int) -> tuple[Tensor, int]:
    """Any start token, then distinct random tokens twice over."""
    bos, network = model.bos(), model.network
    pool = torch.arange(network.d_vocab)
    pool = pool if bos is None else pool[pool != bos]
    period = min(period, (network.n_ctx - 1) // 2, len(pool))
    random = torch.Generator().manual_seed(0)
    ids = torch.stack([pool[torch.randperm(len(pool), generator=random)[:period]] for _ in range(sequences)]).repeat(
        1, 2
    )
    return ids if bos is None else F.pad(ids, (1, 0), value=bos), period


def _looks(pattern: Tensor, period: int) -> Tensor:
    """[head, 3], from [batch, head, query, key]. The last two are taken over the repeat."""
    back = [pattern.diagonal(-distance, 2, 3) for distance in (1, period, period - 1)]
    return torch.stack([back[0].mean((0, 2)), *(x[..., -period:].mean((0, 2)) for x in back[1:])], 1)
