"""`compare`: two runs' largest paths, each valued in both, or where that has no meaning, their groups."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

from torch import Tensor

from pathalg.analyses.explanation.account import explain
from pathalg.analyses.explanation.matching import GroupComparison, side_by_side
from pathalg.analyses.explanation.result import Explanation
from pathalg.analyses.ranking import rank
from pathalg.analyses.result import PairResult
from pathalg.engine.batch import Batch
from pathalg.engine.follow import path_values
from pathalg.engine.run import Run, checked_run
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.model.graph import Graph
from pathalg.model.nodes import Path
from pathalg.paths.notation import EVERYTHING
from pathalg.paths.positions import Resolution
from pathalg.paths.selection import Paths
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.text import counted, number
from pathalg.types import Record, Splits

if TYPE_CHECKING:
    from matplotlib.figure import Figure


ComparedPath = Annotated[
    Record, Holds({"path": str, "first": float, "second": float, "first_rank": int | None, "second_rank": int | None})
]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(PairResult):
    """The largest paths of two runs, each valued exactly in both.

    Attributes:
        paths: A dict for each, with its `path`, its value in the `first` run and the `second`, their `difference`
            (second less first), and its `first_rank` and `second_rank`, or None where it is not in the top.
        totals: The sum of the whole set in each run.
        shared: How many paths are in the top of both.
        pattern: The set.
        first: The first run's question.
        second: The second's.
        model: The name of the first run's model.
        revision: Its commit on the hub, or None.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> other = pa.trace("induction", "E D C E", target="D", versus="C", baseline="B D C E")
        >>> pa.compare(run, other, top=1).shared
        1
    """

    kind: ClassVar = "comparison"
    derived: ClassVar = ("model", "revision", "shared")

    paths: list[ComparedPath]
    totals: tuple[float, float]
    pattern: str

    @property
    def shared(self) -> int:
        return sum(bool(row["first_rank"] and row["second_rank"]) for row in self.paths)

    def records(self) -> list[Record]:
        """One dict for each path."""
        return self.paths

    def table(self) -> Table:
        names = {"first": "first", "first_rank": "#", "second": "second", "second_rank": "# ", "path": "path"}
        first, second = (question.lines() for question in (self.first, self.second))
        above = [f"first: {first[0]}", *first[1:], "", f"second: {second[0]}", *second[1:]]
        below = [
            f"totals {number(self.totals[0])} and {number(self.totals[1])}; "
            f"in the top of both: {counted(self.shared, 'path')}"
        ]
        return Table(above, [{title: row[key] for key, title in names.items()} for row in self.paths], below)

    def _bars(self) -> Figure:
        first, second = self.first, self.second
        names = ("first", "second")
        if first.model != second.model:
            names = (first.model, second.model)
        elif first.target != second.target:
            names = (f"first: {first.target}", f"second: {second.target}")
        title = "The largest paths of two runs" + ("" if self.pattern == EVERYTHING else f"\n{self.pattern[:60]}")
        columns = ([row[key] for row in self.paths] for key in ("path", "first", "second"))
        return charts.paired_bars(next(columns), next(columns), next(columns), names, "value", title)

    views: ClassVar = {"bars": Plot(_bars)}


@plain_torch()
def compare(
    first: Run | Explanation,
    second: Run | Explanation,
    paths: Paths | None = None,
    top: int = 20,
    *,
    positions: bool | str = False,
    prove: bool = False,
    split: Splits | None = None,
) -> Comparison | GroupComparison:
    """Rank the paths of two runs, and value each listed path in both.

    Models of different shapes share no paths. Each is then explained, and their groups are matched by place, port and
    sign. So are those of two explanations.

    Args:
        first: A run, or an explanation.
        second: Another. To compare paths, it must be a run under the same rule, of a model of the same shape.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        top: How many paths to take from each run.
        positions: True tells apart the token positions that each step writes to. They are "numbered", or in rows of
            mixed lengths "named" by where the baseline differs (@changed, @after and so on). Either word chooses.
        prove: Whether to guarantee that no larger path was missed, which takes about ten times as long.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        A `Comparison`, whose `paths` each have a `first` and a `second` value, or a `GroupComparison`.

    Example:
        >>> ship = pa.trace("two-layer", "a green ship, a green", " ship", baseline="a small ship, a green")
        >>> house = pa.trace("two-layer", "a green house, a green", " house", baseline="a small house, a green")
        >>> [round(total, 1) for total in pa.compare(ship, house, top=3).totals]
        [2.2, 0.6]
    """
    given = [one if isinstance(one, Explanation) else checked_run(one) for one in (first, second)]
    if isinstance(first, Run) and isinstance(second, Run) and first.graph.shape == second.graph.shape:
        return _by_paths(first, second, paths, top, positions, prove, split)
    if paths not in (None, EVERYTHING) or positions or prove:
        raise PathalgError(
            "explanations, and models that differ in shape, are compared by their groups and not by paths: "
            "leave out the pattern, --positions and --prove"
        )
    return side_by_side(*(one if isinstance(one, Explanation) else explain(one, split=split) for one in given))


def _by_paths(
    first: Run, second: Run, paths: Paths | None, top: int, positions: bool | str, prove: bool, split: Splits | None
) -> Comparison:
    runs = first, second
    if first.graph.rule != second.graph.rule:
        raise PathalgError(f"the runs have the rules {first.graph.rule} and {second.graph.rule}: trace both under one")
    sets = [run.select(paths, split) for run in runs]
    for kind, layer in sorted(sets[0].graph.split):
        _check_same_units(first, second, kind, layer)
    resolutions = [run.resolution(positions, chosen) for run, chosen in zip(runs, sets, strict=True)]
    lengths = [{end for end, _ in run.executor.templates} for run in runs]
    numbered_apart = resolutions[0].by == "number" and lengths[0] != lengths[1] and min(map(len, lengths)) == 1
    if resolutions[0].by != resolutions[1].by or numbered_apart:
        raise PathalgError(
            "the two runs differ in length, so their positions have other numbers: use --named-positions"
        )
    rankings = [rank(run, paths, top, positions=positions, prove=prove, split=split) for run in runs]
    places = [{row.path: i for i, row in enumerate(ranking, 1)} for ranking in rankings]
    listed: list[Path] = list(places[0] | places[1])
    values = [_means(run, s.graph, r, listed) for run, s, r in zip(runs, sets, resolutions, strict=True)]
    rows = [
        {"path": str(path), "first": a, "second": b, "difference": b - a}
        | {"first_rank": places[0].get(path), "second_rank": places[1].get(path)}
        for path, a, b in sorted(zip(listed, *values, strict=True), key=lambda row: -max(map(abs, row[1:])))
    ]
    return Comparison(
        first=first.question,
        second=second.question,
        paths=rows,
        totals=(rankings[0].total, rankings[1].total),
        pattern=sets[0].pattern,
    )


def _check_same_units(first: Run, second: Run, kind: str, layer: int) -> None:
    """Neurons and features are matched by number."""
    if kind != "f":
        ours, theirs = (
            one.n_parts for run in (first, second) for one in run.graph.shape.of(kind) if one.layer == layer
        )
        if ours != theirs:
            raise PathalgError(
                f"m{layer} has {ours:,} neurons in one model and {theirs:,} in the other, so their numbers do not "
                "match: compare whole MLPs"
            )
        return
    one, other = (d for run in (first, second) for d in run.model.dictionaries if d.layer == layer)
    if one.site != other.site or not one.W_dec.equal(other.W_dec):
        raise PathalgError(
            f"the runs have different dictionaries as f{layer}, so their features' numbers do not match: load the "
            "same one in both, or compare without features"
        )


def _means(run: Run, graph: Graph, resolution: Resolution, paths: list[Path]) -> list[float]:
    """A path from `pos` is zero in a run with no unequal pair, which has no such source."""
    present = [path for path in paths if all(node.whole in graph.stage_of for node in path.nodes)]

    def work(batch: Batch) -> Tensor:
        return path_values(batch, graph, batch.labels(resolution), present, run.executor.memory // 2)

    means = dict(zip(present, run.executor.by_row(work).mean(0).tolist(), strict=True))
    return [means.get(path, 0.0) for path in paths]
