"""The largest paths of a set, as a ranking."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, ClassVar, overload

from pathalg.analyses.patching.experiments import both_ways, patchable
from pathalg.analyses.ranking_formats import shape_in_brief
from pathalg.analyses.result import RunResult
from pathalg.analyses.saved import read
from pathalg.arguments import flag, whole_number
from pathalg.engine.run import Run, checked_run, standard_error
from pathalg.errors import PathalgError, brief, warn
from pathalg.isolation import plain_torch
from pathalg.model.graph import Graph, lower
from pathalg.model.nodes import CHANCE, POS, Node, Path
from pathalg.model.rules import RULES
from pathalg.model.shape import Shape
from pathalg.paths.lattice import count
from pathalg.paths.names import parse_path, parse_split
from pathalg.paths.notation import EVERYTHING
from pathalg.paths.selection import Paths, changes_between_runs
from pathalg.progress import counter
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.captions import question_caption, share_caption, short_number
from pathalg.rendering.flow import Flow, of_one_path, of_paths
from pathalg.rendering.table import Table
from pathalg.rendering.views import CircuitDiagram, Plot
from pathalg.search.means import LargestMeans
from pathalg.text import counted, number, visible
from pathalg.types import File, Record, Splits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_TOP = 100_000
CANCELLING = 5  # times the total, in listed magnitudes
ALL_ZERO = "Every path of the set is 0, but for rounding error, so none is listed."
BY_BEAM = (
    "The total is spread over very many small paths, so the search followed only the most promising. "
    "Sums over sets say more here than single paths: try explain or nodes."
)


PathRecord = Annotated[
    Record,
    Holds(
        {
            "path": str,
            "value": float,
            "standard_error": float | None,
            "patch_effect": float | None,
            "restore_effect": float | None,
        }
    ),
]


@dataclass(frozen=True)
class Ranked:
    """One row of a ranking. It is accepted wherever a set of paths is.

    Attributes:
        path: The path.
        value: Its exact share of the output: the mean over rows, if there are several.
        standard_error: Of that mean, or None for one row.
        patch_effect: With `check`, the effect of giving the path the baseline's input.
        restore_effect: With `check`, the effect of giving it the prompt's input in the baseline's run.
        views: Its picture.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> str(pa.rank(run)[0].path)
        'tok 0.0:v 1.0:k'
    """

    path: Path
    value: float
    standard_error: float | None = None
    patch_effect: float | None = None
    restore_effect: float | None = None

    def __paths__(self) -> Path:
        return self.path

    def _circuit(self, names: object) -> Flow:
        return of_one_path(self.path, self.value, names)

    views: ClassVar = {"circuit": CircuitDiagram(_circuit)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ranking(RunResult):
    """The largest paths of a set, largest magnitude first. Index it or iterate over it for the rows.

    A slice of a ranking is a ranking, whose remainder holds the paths that were left out.

    Attributes:
        rows: Each has a `path`, a `value` and a `standard_error`, and with `check` two effects.
        paths: The same, as dicts.
        by_row: A dict for each row of the question, with the value of each listed path there. It is empty for
            a ranking of several rows that release 0.1.0 saved, which kept only their means.
        total: The sum of the whole set.
        remainder: The total less the listed values.
        output: What all the model's paths add up to, from the forward pass.
        proven: Whether it is certain that no larger path was missed.
        bound: When proven, a size that no unlisted path exceeds.
        complete: False if the search stopped early.
        spread: Whether the total is spread over so many small paths that a search is slow.
        pattern: The set.
        set_size: Its number of paths, not counting positions.
        rule: The rule's name.
        tokens: The first row's prompt.
        shape: The model's layers and heads, as a dict.
        places: For a slice that is not the top of its ranking, each row's place there, from 1. Otherwise None.
        split: The layers whose neurons or features are told apart.
        unequal: Whether a prompt and its baseline differ in length.
        extras: The sources that the question adds to the model's own.
        model_shape: The model's layers in full, which its paths are read and drawn by.
        graph: The graph that its paths run through.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> pa.rank(run, top=1, prove=True).save("ranking.json")
        >>> pa.Ranking.load("ranking.json").proven
        True
    """

    kind: ClassVar = "ranking"
    derived: ClassVar = ("remainder", "proven", "unequal", "shape")
    format: ClassVar = 3

    pattern: str
    set_size: int
    output: float
    total: float
    bound: float | None
    complete: bool
    spread: bool = False
    paths: list[PathRecord]
    by_row: list[dict[str, int | float]]
    places: list[int] | None = None
    split: list[str]
    extras: list[Node]
    model_shape: Shape

    @cached_property
    def graph(self) -> Graph:
        graph = lower(self.model_shape, RULES[self.rule], self.extras)
        return graph.splitting(parse_split(self.split, graph))

    @cached_property
    def rows(self) -> tuple[Ranked, ...]:
        parsed: list[Record] = [record | {"path": parse_path(record["path"], self.graph)} for record in self.paths]
        rows = tuple(Ranked(**record) for record in parsed)
        if len({row.path.positions is None for row in rows}) > 1:
            raise PathalgError("only some of its paths have positions")
        return rows

    @property
    def remainder(self) -> float:
        return self.total - math.fsum(record["value"] for record in self.paths)

    @property
    def proven(self) -> bool:
        return self.bound is not None

    @property
    def rule(self) -> str:
        return self.question.rule

    @property
    def tokens(self) -> list[str]:
        return list(self.question.tokens)

    @property
    def unequal(self) -> bool:
        return POS in self.extras

    @property
    def shape(self) -> Record:
        return shape_in_brief(self.model_shape)

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[Ranked]:
        return iter(self.rows)

    @overload
    def __getitem__(self, index: int) -> Ranked: ...

    @overload
    def __getitem__(self, index: slice) -> Ranking: ...

    def __getitem__(self, index: int | slice) -> Ranked | Ranking:
        if not isinstance(index, slice):
            return self.rows[index]
        paths, places = self.paths[index], self._places()[index]
        kept = {record["path"] for record in paths}
        dropped = [abs(record["value"]) for record in self.paths if record["path"] not in kept]
        return replace(
            self,
            paths=paths,
            places=None if places == list(range(1, len(places) + 1)) else places,
            by_row=[{key: value for key, value in row.items() if key == "row" or key in kept} for row in self.by_row],
            bound=None if self.bound is None else max([self.bound, *dropped]),
        )

    def _places(self) -> list[int]:
        return self.places or list(range(1, len(self) + 1))

    def records(self) -> list[Record]:
        """One dict for each path."""
        return [dict(record) for record in self.paths]

    def table(self) -> Table:
        question = self.question
        rows = [
            {
                "#": i,
                "value": row.value,
                "s.e.": None if row.standard_error is None else number(row.standard_error, ""),
                "patch": row.patch_effect,
                "restore": row.restore_effect,
                "path": row.path,
            }
            for i, row in zip(self._places(), self.rows, strict=True)
        ]
        subset = "" if self.pattern == EVERYTHING else f" in {brief(visible(self.pattern), 200)}"
        below = [
            f"total {number(self.total)} over {counted(self.set_size, 'path')}{subset}; {question.output(self.output)}",
            f"listed {number(self.total - self.remainder)}, remainder {number(self.remainder)}",
            status_line(self),
        ]
        if any(row.patch_effect is not None for row in self.rows):
            below.append("patch and restore are real interventions, so they differ from a path's value, its share.")
        return Table(question.lines(total=self.output), rows, below)

    @staticmethod
    def load(file: File) -> Ranking:
        """Open a ranking that any release saved, as `pathalg.read` does, and refuse any other result.

        Args:
            file: The JSON file.
        """
        result = read(file)
        if not isinstance(result, Ranking):
            raise PathalgError(f"{file} holds no ranking: its kind is {result.kind!r}. Open it with pathalg.read")
        return result

    def _circuit(self, names: object) -> Flow:
        what = f"{'top ' * (self.places is None)}{counted(len(self), 'path')}"
        lines = share_caption(self.question, what, math.fsum(row.value for row in self), self.total)
        if self.pattern != EVERYTHING:
            subset = f"the set {brief(self.pattern, 48)}: {short_number(self.total)}"
            lines = [*question_caption(self.question, self.output), subset, f"its {lines[-1]}"]
        return of_paths(self.graph, [(row.path, row.value) for row in self], lines, self.tokens, names)

    def _waterfall(self) -> Figure:
        labels = [*(str(row.path) for row in self), "all other paths"]
        values = [*(row.value for row in self), self.remainder]
        errors, axis = [row.standard_error for row in self], self.question.explained()
        return charts.bars([*labels, "total"], [*values, self.total], axis, accumulate=True, errors=errors)

    views: ClassVar = {"circuit": CircuitDiagram(_circuit), "waterfall": Plot(_waterfall)}


def status_line(ranking: Ranking) -> str:
    """How sure it is that no larger path was missed."""
    if not ranking.complete:
        return "The search stopped early: larger paths may be missing."
    if ranking.places is not None:
        return "This is a slice of a ranking, and may leave out larger paths."
    if ranking.bound is None and BY_BEAM in ranking.question.notes:
        return "Values are exact, but a larger path may have been missed."
    if ranking.bound is None:
        return "Values are exact. It is likely that no larger path was missed; --prove makes sure."
    return f"Proven: no unlisted path is larger than {number(ranking.bound, '')}."


def _records(rows: Iterable[Ranked]) -> list[Record]:
    rows = list(rows)
    names = [f.name for f in fields(Ranked) if any(getattr(row, f.name) is not None for row in rows)]
    return [{name: getattr(row, name) for name in names} | {"path": str(row.path)} for row in rows]


@plain_torch()
def rank(
    run: Run,
    paths: Paths | None = None,
    top: int = 20,
    *,
    positions: bool | str = False,
    prove: bool = False,
    check: bool = False,
    split: Splits | None = None,
) -> Ranking:
    """Find the paths of a set whose values are largest in magnitude.

    A path's value is its exact share of the output. It is not the effect of an intervention, which `patch` measures.

    Args:
        run: What `pathalg.trace` gave.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        top: How many to list. There are fewer if the rest are no larger than rounding error.
        positions: True tells apart the token positions that each step writes to. They are "numbered", or in rows of
            mixed lengths "named" by where the baseline differs (@changed, @after and so on). Either word chooses.
        prove: Whether to guarantee that no larger path was missed, which takes about ten times as long.
        check: Whether to patch each listed path in both directions.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        A `Ranking`, whose rows each have a `path` and a `value`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> [(str(row.path), round(row.value, 2)) for row in pa.rank(run, top=2)]
        [('tok 0.7:v 1.5:k', 1.02), ('tok 0.5:v 1.5:k', 0.81)]
    """
    run = checked_run(run)
    top, prove, check = whole_number("top", top, 1, MAX_TOP), flag("prove", prove), flag("check", check)
    chosen = run.select(paths, split)
    resolution = run.resolution(positions, chosen)
    binding, contrasted = run.bind(chosen), patchable(run) if check else None
    largest = LargestMeans(run, binding, resolution, top)
    with counter("ranking", 1 + check) as advance:
        if not binding.lattice.empty:
            largest.search(prove)
        run.audit(largest.totals if chosen.is_everything else run.totals())
        best = largest.best()
        errors = {path: standard_error(largest.by_row[path]) for path in best[:top] if path in largest.by_row}
        rows = [Ranked(path, largest.means[path], errors.get(path)) for path in best[:top]]
        if contrasted is not None:
            advance()
            live = [row.path for row in rows if changes_between_runs(row.path, contrasted.graph)]
            effects = dict(zip(live, both_ways(contrasted, [contrasted.select(path) for path in live]), strict=True))
            rows = [Ranked(row.path, row.value, row.standard_error, *effects.get(row.path, ())) for row in rows]

    notes = [_cancelling(rows, float(largest.totals.mean())), BY_BEAM if largest.by_beam else None]
    if not rows and largest.complete and not binding.lattice.empty:
        notes.append(ALL_ZERO)
    question = replace(run.question, notes=[*run.question.notes, *filter(None, notes)])
    columns = {str(row.path): largest.by_row[row.path].tolist() if len(run.rows) > 1 else [row.value] for row in rows}
    unlisted = max([largest.threshold, *(abs(largest.means[path]) for path in best[top:])])
    ranking = Ranking(
        question=question,
        pattern=chosen.pattern,
        set_size=chosen.count() if chosen.positions else count(binding.lattice),
        output=run.output,
        total=float(largest.totals.mean()),
        bound=unlisted if prove and largest.complete else None,
        complete=largest.complete,
        spread=largest.spread or largest.by_beam,
        paths=_records(rows),
        by_row=[{"row": i} | {path: values[i] for path, values in columns.items()} for i in range(len(run.rows))],
        split=[f"{kind}{layer}" for kind, layer in sorted(chosen.graph.split)],
        extras=sorted(chosen.graph.extras, key=str),
        model_shape=chosen.graph.shape,
    )
    vars(ranking)["rows"] = tuple(rows)  # which saves parsing the paths that were just written
    if not largest.complete:
        warn("the search stopped early, so larger paths may be missing: narrow the pattern, or ask for fewer")
    return ranking


def _cancelling(rows: list[Ranked], total: float) -> str | None:
    """`chance` is a constant that the other paths climb from, so they are judged without it."""
    gross = sum(abs(row.value) for row in rows if row.path.source != CHANCE)
    net = total - sum(row.value for row in rows if row.path.source == CHANCE)
    if gross <= CANCELLING * abs(net):
        return None
    return (
        f"The listed paths cancel heavily: their magnitudes add up to {gross:.3g}, and the set's total is {net:.3g}. "
        "Read sums over sets rather than single paths."
    )
