"""How much of the effect circuits of growing size keep, by real patching."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from pathalg.analyses.patching.experiments import conduct, keeping_edges
from pathalg.analyses.result import RunResult
from pathalg.engine.edges import EdgeTable
from pathalg.engine.replacements import Replacement
from pathalg.engine.run import Run
from pathalg.rendering import charts
from pathalg.rendering.style import FAINT, MUTED, UNSIGNED
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # of all edges, as in MIB


@dataclass(frozen=True)
class Point:
    share: float  # of all edges, before dead ends are removed
    edges: int  # after
    faithfulness: float
    random: float  # of as many edges drawn at random
    signed: float  # of as many edges taken by signed score, and not by magnitude


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Faithfulness(RunResult):
    """(circuit − baseline) / (clean − baseline) by real patching, for circuits of growing size.

    Attributes:
        points: For each size, its `share` of all edges, its `edges` less dead ends, and the faithfulness f with
            edges taken by magnitude (`faithfulness`), at `random`, and by `signed` score.
        cpr: MIB's circuit performance ratio, the area under f with edges taken by signed score. Higher is better.
        cmd: MIB's circuit-model distance, the area under |1 − f| with edges taken by magnitude. Lower is better.
        refined: Whether the edges were taken by refined scores.
        rejected: If plain and refined scores were both tried, the `cmd` of those that were not kept.
        random_cpr: The same as `cpr`, for edges drawn at random.
        random_cmd: Likewise.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> round(pa.circuit(run).curve().cmd, 2)
        0.04
    """

    kind: ClassVar = "faithfulness"
    derived: ClassVar = ("cpr", "cmd", "random_cpr", "random_cmd")

    points: tuple[Point, ...]
    refined: bool = False
    rejected: float | None = None

    @property
    def cpr(self) -> float:
        return self._area([p.signed for p in self.points])

    @property
    def cmd(self) -> float:
        return self._area([abs(1 - p.faithfulness) for p in self.points])

    @property
    def random_cpr(self) -> float:
        return self._area([p.random for p in self.points])

    @property
    def random_cmd(self) -> float:
        return self._area([abs(1 - p.random) for p in self.points])

    def records(self) -> list[Record]:
        """One dict for each size."""
        return [asdict(point) for point in self.points]

    def _area(self, heights: list[float]) -> float:
        """By the trapezoid rule, over the share of edges."""
        corners = zip((p.share for p in self.points), heights, strict=True)
        return sum((x1 - x0) * (y0 + y1) / 2 for (x0, y0), (x1, y1) in pairwise(corners))

    def table(self) -> Table:
        below = [
            "f is the share of the effect that a circuit keeps.",
            "Edges are taken by magnitude, at random, or by signed score.",
            f"CMD, the area under |1 - f|: {self.cmd:.3f} (random: {self.random_cmd:.3f})",
            f"CPR, the area under f by signed score: {self.cpr:.3f} (random: {self.random_cpr:.3f})",
        ]
        if self.rejected is not None:
            kept, other = ("refined", "plain") if self.refined else ("plain", "refined")
            below.append(f"The {kept} scores were kept: the {other} ones gave a CMD of {self.rejected:.3f}.")
        rows = [record | {"share": f"{record['share']:.1%}"} for record in self.records()]
        return Table(self.question.lines(), rows, below)

    def _curve(self) -> Figure:
        figure, axes = charts.new_figure(3, "Faithfulness by real patching")
        shares = [100 * point.share for point in self.points]
        axes.axhline(1, color=FAINT, linewidth=1)
        axes.plot(shares, [p.faithfulness for p in self.points], "o-", color=UNSIGNED, label="top edges")
        axes.plot(shares, [p.random for p in self.points], "s--", color=MUTED, label="random edges", markersize=4)
        axes.set(xscale="log", xlabel="edges kept (%)", ylabel="share of the change recovered")
        axes.set_xticks(shares, [f"{share:g}" for share in shares])
        axes.minorticks_off()
        axes.legend(frameon=False)
        return figure

    views: ClassVar = {"curve": Plot(_curve)}


def faithfulness_curve(run: Run, table: EdgeTable, scores: Tensor) -> Faithfulness:
    """Edges are taken by the magnitude of their scores, at random, and by the scores themselves, highest first."""
    chance = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0))
    counts = [int(share * int(table.exists.sum())) for share in SHARES]
    orders = (scores.abs(), chance, scores)
    masks = [table.highest(order, count) for order in orders for count in counts]
    experiments = [keeping_edges(run, table, mask, restore=True) for mask in masks]
    outcome = conduct(run, experiments, run.measure, Replacement())
    restored = (outcome.patched - outcome.replaced).mean(1) / (outcome.clean - outcome.replaced).mean()
    by_share = restored.view(len(orders), len(SHARES)).T
    points = (Point(share, int(masks[i].sum()), *by_share[i].tolist()) for i, share in enumerate(SHARES))
    return Faithfulness(question=run.question, points=tuple(points))
