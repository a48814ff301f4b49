"""Sums, patches and faithfulness curves."""

from dataclasses import asdict, dataclass
from itertools import pairwise

from pathalg.results.question import Question
from pathalg.results.table import Record, Result, Table
from pathalg.text import number


@dataclass(frozen=True, repr=False)
class Sum(Result):
    value: float  # of the set
    output: float  # the model's own figure, or its change
    groups: dict[str, float]
    by: str | None
    pattern: str
    _question: Question

    def records(self) -> list[Record]:
        return [{self.by or "": name, "value": value} for name, value in self.groups.items()]

    def _fields(self) -> Record:
        groups = {"by": self.by, "groups": self.groups} if self.by else {}
        figures = {"pattern": self.pattern, "value": self.value, "output": self.output}
        return {**self._question.fields(), **figures, **groups}

    def _table(self) -> Table:
        below = [f"sum of '{self.pattern}': {number(self.value)}", f"the model's own figure: {number(self.output)}"]
        return Table(self._question.lines(), self.records(), below)


@dataclass(frozen=True, repr=False)
class Patch(Result):
    clean: float
    baseline: float
    patched: float
    effect: float  # patched less clean; with `restore`, less baseline
    standard_error: float | None  # of the effect, over rows
    contrast: float | None  # the set's share of clean less baseline; none for KL or a mean replacement
    pattern: str
    restore: bool
    measure: str
    replacement: str
    _question: Question

    def records(self) -> list[Record]:
        names = ("pattern", "clean", "baseline", "patched", "effect", "standard_error", "contrast")
        return [{name: getattr(self, name) for name in names}]

    def _fields(self) -> Record:
        return self._setting() | self.records()[0]

    def _setting(self) -> Record:
        setting = {"restore": self.restore, "measure": self.measure, "replacement": self.replacement}
        return self._question.fields() | setting

    def _heading(self, pattern: str) -> list[str]:
        quantity = "KL divergence from the prompt's run" if self.measure == "kl" else None
        other = "the baselines' mean outputs" if self.replacement == "mean" else "the baseline's input"
        inside, outside = ("the prompt's input", other) if self.restore else (other, "the prompt's input")
        lines = self._question.lines(f"measure: {quantity or self._question.quantity(self.measure)}")
        return [*lines, f"The paths of '{pattern}' get {inside}, and all others get {outside}."]

    def _table(self) -> Table:
        figures = {
            "clean": self.clean,
            "baseline": self.baseline,
            "patched": self.patched,
            f"effect (patched less {'baseline' if self.restore else 'clean'})": self.effect,
            "its standard error": self.standard_error,
            "the set's contrast value": self.contrast,
        }
        rows = [{"figure": name, "value": value} for name, value in figures.items() if value is not None]
        return Table(self._heading(self.pattern), rows)


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    """One pattern, patched once for each sender."""

    patches: dict[str, Patch]
    pattern: str

    def records(self) -> list[Record]:
        return [
            {"sender": name, "effect": p.effect, "standard_error": p.standard_error} for name, p in self.patches.items()
        ]

    def _fields(self) -> Record:
        first = next(iter(self.patches.values()))
        figures = {"pattern": self.pattern, "clean": first.clean, "baseline": first.baseline}
        return {**first._setting(), **figures, "senders": self.records()}

    def _table(self) -> Table:
        first = next(iter(self.patches.values()))
        rows = [
            {
                "sender": name,
                "effect": p.effect,
                "s.e.": None if p.standard_error is None else number(p.standard_error, ""),
            }
            for name, p in sorted(self.patches.items(), key=lambda pair: -abs(pair[1].effect))
        ]
        below = [f"clean {number(first.clean)}, baseline {number(first.baseline)}"]
        return Table(first._heading(self.pattern), rows, below)


@dataclass(frozen=True)
class Point:
    share: float  # of all edges, before dead ends are removed
    edges: int  # after
    faithfulness: float
    random: float  # of as many edges drawn at random


@dataclass(frozen=True, repr=False)
class Faithfulness(Result):
    """(circuit − baseline) / (clean − baseline) by real patching, for circuits of growing size."""

    points: tuple[Point, ...]
    _question: Question

    @property
    def area(self) -> float:
        """Under f, by the trapezoid rule over the share of edges. Higher is better."""
        return self._area([p.faithfulness for p in self.points])

    @property
    def distance(self) -> float:
        """The area under |1 − f|. Lower is better."""
        return self._area([abs(1 - p.faithfulness) for p in self.points])

    def records(self) -> list[Record]:
        return [asdict(point) for point in self.points]

    def _area(self, heights: list[float]) -> float:
        corners = zip((p.share for p in self.points), heights, strict=True)
        return sum((x1 - x0) * (y0 + y1) / 2 for (x0, y0), (x1, y1) in pairwise(corners))

    def _fields(self) -> Record:
        return {
            **self._question.fields(),
            "area": self.area,
            "distance": self.distance,
            "random_area": self._area([p.random for p in self.points]),
            "random_distance": self._area([abs(1 - p.random) for p in self.points]),
            "points": self.records(),
        }

    def _table(self) -> Table:
        areas = self._fields()
        below = [
            f"area under f: {areas['area']:.3f} (random: {areas['random_area']:.3f})",
            f"area under |1 - f|: {areas['distance']:.3f} (random: {areas['random_distance']:.3f})",
        ]
        rows = [record | {"share": f"{record['share']:.1%}"} for record in self.records()]
        return Table(self._question.lines(), rows, below)
