"""Two explanations side by side. Models of different shapes have no head in common, but their groups may do one job."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple

from pathalg.analyses.explanation.groups import LAST
from pathalg.analyses.explanation.printing import COLUMNS, few
from pathalg.analyses.explanation.result import Explanation, Group
from pathalg.analyses.explanation.verdict import NEAR_ZERO
from pathalg.analyses.explanation.wording import percent
from pathalg.analyses.result import PairResult
from pathalg.errors import PathalgError
from pathalg.questions.question import Question
from pathalg.records import Holds
from pathalg.rendering.table import Formatted, Table
from pathalg.rendering.views import Plot
from pathalg.text import counted, number, visible
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIDES = ("first", "second")
PLACES = ("changed", "between", "last")
MEMBERS_SHOWN = 2
Side = Annotated[Record, Holds({"name": str, "members": list[str], "pattern": str, "share": float, "patched": float})]
Match = Annotated[
    Record, Holds({"place": str, "kind": str, "port": str, "sign": int, "first": Side | None, "second": Side | None})
]


class _Job(NamedTuple):
    place: str
    kind: str
    port: str
    sign: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupComparison(PairResult):
    """The groups of two explanations, matched by what they are, their place, their port and their sign.

    Attributes:
        groups: A dict for each job, from input to output. It has the `place` ("changed", "between" or "last"), the
            `kind`, the `port`, and the `sign`, which is 1 for a group that adds to the effect. Its `first` and `second`
            each have a group's `name`, `members`, `pattern`, `share` and `patched` share, or are None if that
            explanation has no such group.
        totals: The effect in each.
        verdicts: The verdict on each.
        shared: How many jobs both have a group for.
        first: The first explanation's question.
        second: The second's.
        model: The name of the first model.
        revision: Its commit on the hub, or None.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> pa.compare(pa.explain(run), pa.explain(run, groups=1)).shared
        1
    """

    kind: ClassVar = "matching"
    derived: ClassVar = ("model", "revision", "shared")

    groups: list[Match]
    totals: tuple[float, float]
    verdicts: tuple[str, str]

    @property
    def shared(self) -> int:
        return sum(all(match.get(side) for side in SIDES) for match in self.groups)

    def records(self) -> list[Record]:
        """One dict for each job, with keys such as `first_share`."""
        keys = ("name", "members", "pattern", "share", "patched")
        return [
            {key: match[key] for key in _Job._fields}
            | {f"{side}_{key}": (match.get(side) or {}).get(key) for side in SIDES for key in keys}
            for match in self.groups
        ]

    def table(self) -> Table:
        above = []
        for side, question, total, verdict in zip(SIDES, self._questions, self.totals, self.verdicts, strict=True):
            title, *lines = question.lines(total=total)
            above += [f"{side}: {title}", *lines, f"effect: {number(total)}, {verdict}", ""]
        rows = [{"job": _label(m)} | _cells(m, "first", "") | _cells(m, "second", " ") for m in self.groups]
        below = [
            f"Matched by place, port and sign: {counted(self.shared, 'group')}. Shares are of each model's own effect. "
            "A gap means that no such group is among that explanation's largest."
        ]
        return Table(above[:-1], rows, below, COLUMNS)

    @property
    def _questions(self) -> tuple[Question, Question]:
        return self.first, self.second

    def _bars(self) -> Figure:
        from pathalg.rendering import charts

        matched = [match for match in self.groups if all(match.get(side) for side in SIDES)]
        first, second = ([match[side]["share"] for match in matched] for side in SIDES)
        names = SIDES if self.first.model == self.second.model else (self.first.model, self.second.model)
        labels = [_label(match) for match in matched]
        return charts.paired_bars(labels, first, second, names, "share of the effect", "The groups that both have")

    views: ClassVar = {"bars": Plot(_bars)}


def _label(match: Record) -> str:
    port = f":{match['port']}" if match["port"] else ""
    return f"{match['place']}, {visible(match['kind'])}{visible(port)}{', against' * (match['sign'] < 0)}"


def _cells(match: Record, side: str, suffix: str) -> Record:
    """The suffix tells the second side's columns from the first's."""
    group = match.get(side)
    figures = {f"{key}{suffix}": group and Formatted(percent(group[key])) for key in ("share", "patched")}
    return {side: few(group["members"], MEMBERS_SHOWN) if group else "-"} | figures


def side_by_side(first: Explanation, second: Explanation) -> GroupComparison:
    by_job: dict[_Job, tuple[list[Record], list[Record]]] = defaultdict(lambda: ([], []))
    depths: dict[_Job, float] = {}
    for i, explanation in enumerate((first, second)):
        if explanation.verdict == NEAR_ZERO:
            raise PathalgError(
                f"the {SIDES[i]} effect, in {explanation.question.model}, is near zero, so it has no groups to match: "
                "choose a baseline that changes the answer in both"
            )
        for group in sorted(explanation.groups, key=lambda group: -abs(group.value)):
            job = _job(group, explanation.total)
            figures = {"share": group.value / explanation.total, "patched": group.patched / explanation.total}
            by_job[job][i].append({"name": group.name, "members": group.members, "pattern": group.pattern} | figures)
            depths.setdefault(job, group.depth / explanation.model_shape.n_layers)
    matches = [
        job._asdict() | dict(zip(SIDES, pair, strict=True))
        for job in sorted(by_job, key=lambda job: (PLACES.index(job.place), depths[job]))
        for pair in zip_longest(*by_job[job])
    ]
    return GroupComparison(
        first=first.question,
        second=second.question,
        groups=matches,
        totals=(first.total, second.total),
        verdicts=(first.verdict, second.verdict),
    )


def _job(group: Group, total: float) -> _Job:
    place = "last" if group.position in LAST else "changed" if group.position == "changed" else "between"
    return _Job(place, group.kind, group.port or "", 1 if group.value * total >= 0 else -1)
