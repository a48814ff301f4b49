"""Sums, patches and faithfulness curves."""

from dataclasses import asdict, dataclass
from itertools import pairwise

from pathalg.facade import Facade, inner
from pathalg.model.nodes import Node
from pathalg.questions.question import Question
from pathalg.results.table import Result, Table, decimals
from pathalg.text import number, quoted, unbroken
from pathalg.types import Record

MAX_SHOWN = 20  # of the groups that have no order of their own


@dataclass(frozen=True, repr=False)
class Sum(Result, Facade[Question]):
    """The sum of a set's paths, in groups.

    Attributes:
        value: The sum: its mean over rows, if there are several.
        output: What all paths add up to, from the forward pass.
        groups: The value of each group, by name.
        by: What the groups are of.
        pattern: The set.
        standard_error: Of the mean over rows, or None for one row.
        by_row: A dict for each row, with its `value` and `output`.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> list(pa.evaluate(run, by="order").groups)
        ['0', '1', '2']
    """

    value: float
    output: float
    groups: dict[str, float]
    by: str | None
    pattern: str
    standard_error: float | None
    by_row: list[Record]
    _inner: Question

    def records(self) -> list[Record]:
        """One dict for each group."""
        return [{self.by or "": name, "value": value} for name, value in self.groups.items()]

    def _fields(self) -> Record:
        groups = {"by": self.by, "groups": self.groups} if self.by else {}
        figures = {name: getattr(self, name) for name in ("pattern", "value", "output", "standard_error")}
        return {**self._inner.fields(), **figures, **groups, "by_row": self.by_row}

    def _table(self) -> Table:
        groups = shown_groups(self)
        rows = [
            {self.by or "": name, "value": value}
            for name, value in zip(groups, decimals(list(groups.values())), strict=True)
        ]
        error = "" if self.standard_error is None else f" ± {number(self.standard_error, '')} (standard error)"
        below = [f"sum of '{self.pattern}': {number(self.value)}{error}", self._inner.output(self.output)]
        return Table(self._inner.lines(total=self.output), rows, below)


def shown_groups(summed: Sum) -> dict[str, float]:
    """Orders and tokens keep their order. Of a long list of anything else, the largest are shown."""
    if summed.by in ("order", "token") or (summed.by != "last" and len(summed.groups) <= 2 * MAX_SHOWN):
        return summed.groups
    largest = sorted(summed.groups.items(), key=lambda group: -abs(group[1]))
    others = [value for _, value in largest[MAX_SHOWN:]]
    return dict(largest[:MAX_SHOWN]) | ({f"the other {len(others):,}": sum(others)} if others else {})


@dataclass(frozen=True)
class Setting:
    """What a patch's heading says."""

    question: Question
    quantity: str
    replacement: str

    def lines(self, pattern: str, restore: bool) -> list[str]:
        own, other = "the prompt's input", self.replacement
        inside, outside = (own, other) if restore else (other, own)
        lines = self.question.lines(f"measure: {self.quantity}")
        return [*lines, f"The paths of '{pattern}' get {inside}, and all others get {outside}."]


@dataclass(frozen=True, repr=False)
class Patch(Result, Facade[Setting]):
    """What the real model does when a set of paths gets another input. Figures are means over rows.

    Attributes:
        clean: The measure in the prompt's own run.
        baseline: The measure when every path gets the replacement.
        patched: The measure in the experiment.
        effect: `patched` less `clean`; with `restore`, less `baseline`.
        standard_error: Of the effect, over rows, or None for one row.
        contrast: The sum of the set's paths, for comparison. It is None where that would answer another question:
            for a zero or mean replacement, or a measure that is not the run's own.
        through: For a pattern that is one bare head, MLP or other step, such as "9.9", the effect of the same
            experiment on all the paths that cross it, "through 9.9". For any other set it is None.
        pattern: The set.
        restore: Whether the set kept the prompt's input, and all other paths got the replacement.
        measure: The measure's name.
        replacement: "baseline", "mean" or "zero".
        scale: How far the replacement was from the baseline (0) to the prompt (1), if that was given.
        by_row: A dict for each row, with its `clean`, `baseline`, `patched` and `effect`.
        predictions: The first row's likeliest tokens `before` and `after`, each as `token`, `id` and `probability`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> patch = pa.patch(run, "through 0.7")
        >>> round(patch.clean, 1), round(patch.patched, 1), round(patch.effect, 1)
        (-1.4, -2.4, -1.0)
    """

    clean: float
    baseline: float
    patched: float
    effect: float
    standard_error: float | None
    contrast: float | None
    through: float | None
    pattern: str
    restore: bool
    measure: str
    replacement: str
    scale: float | None
    by_row: list[Record]
    predictions: dict[str, list[Record]] | None
    _inner: Setting

    def records(self) -> list[Record]:
        """The figures, as one dict."""
        names = ("pattern", "clean", "baseline", "patched", "effect", "standard_error", "contrast", "through")
        return [{name: getattr(self, name) for name in names}]

    def _fields(self) -> Record:
        return _settings(self) | self.records()[0] | {"by_row": self.by_row, "predictions": self.predictions}

    def _table(self) -> Table:
        figures = {
            "clean": self.clean,
            "baseline"
            if self.replacement == "baseline" and self.scale is None
            else "all paths replaced": self.baseline,
            "patched": self.patched,
            f"effect (patched less {'baseline' if self.restore else 'clean'})": self.effect,
            "its standard error": self.standard_error,
            "the sum of the set's paths": self.contrast,
            f"effect for 'through {self.pattern}'": self.through,
        }
        rows = [{"figure": name, "value": value} for name, value in figures.items() if value is not None]
        below = [
            f"predictions {when}: " + ", ".join(unbroken(f"{quoted(p['token'])} {p['probability']:.2g}") for p in top)
            for when, top in (self.predictions or {}).items()
        ]
        above = self._inner.lines(self.pattern, self.restore)
        if self.through is not None:
            above.append(_bare_step_note(self.pattern))
        return Table(above, rows, below)


def _bare_step_note(pattern: str) -> str:
    return (
        f"'{pattern}' is only the paths that go from the embedding through it to the logits, with no other step. "
        f"Patching its whole output is 'through {pattern}', and that effect is given too."
    )


def _settings(patch: Patch) -> Record:
    own = {name: getattr(patch, name) for name in ("restore", "measure", "replacement", "scale")}
    return inner(patch).question.fields() | {"quantity": inner(patch).quantity} | own


@dataclass(frozen=True)
class Grid:
    """Where each of a sweep's patches stands in a map of layers by positions."""

    cells: dict[str, tuple[str, str]]
    rows: list[str]  # from input to output
    columns: list[str]
    in_stream: bool  # each row is a point of the residual stream, and not a layer's components


Senders = dict[str, Node]  # by the name of each one's patch


@dataclass(frozen=True, repr=False)
class Sweep(Result, Facade[Grid | Senders]):
    """One pattern, patched once for each sender, or for each layer and position.

    Attributes:
        patches: Each one's `Patch`, by name.
        pattern: The pattern, with its `{}`.
        senders: A dict for each, with its `sender`, `effect` and `standard_error`.
        by_row: A dict for each row, with each sender's effect.
        clean: The measure in the prompt's own run.
        baseline: The measure when every path gets the replacement.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> list(pa.patch(run, "through {}", each="head").patches)
        ['0.0', '0.1', '1.0', '1.1']
    """

    patches: dict[str, Patch]
    pattern: str
    _inner: Grid | Senders

    @property
    def senders(self) -> list[Record]:
        return self.records()

    @property
    def by_row(self) -> list[Record]:
        rows = range(len(self._first.by_row))
        return [{"row": i} | {name: p.by_row[i]["effect"] for name, p in self.patches.items()} for i in rows]

    @property
    def clean(self) -> float:
        return self._first.clean

    @property
    def baseline(self) -> float:
        return self._first.baseline

    def records(self) -> list[Record]:
        """One dict for each sender."""
        return [
            {"sender": name, "effect": p.effect, "standard_error": p.standard_error}
            | ({} if p.through is None else {"through": p.through})
            for name, p in self.patches.items()
        ]

    @property
    def _first(self) -> Patch:
        return next(iter(self.patches.values()))

    def _fields(self) -> Record:
        figures = {"pattern": self.pattern, "clean": self.clean, "baseline": self.baseline, "senders": self.senders}
        return _settings(self._first) | figures | ({"by_row": self.by_row} if len(self._first.by_row) > 1 else {})

    def _table(self) -> Table:
        ordered = sorted(self.patches.items(), key=lambda pair: -abs(pair[1].effect))
        rows = [
            {
                "sender": name,
                "effect": effect,
                "s.e.": None if p.standard_error is None else number(p.standard_error, ""),
                "through": p.through,
            }
            for (name, p), effect in zip(ordered, decimals([p.effect for _, p in ordered]), strict=True)
        ]
        below = [f"clean {number(self.clean)}, baseline {number(self.baseline)}"]
        if self._first.through is not None:
            below.append(_bare_step_note(self.pattern))
        if isinstance(self._inner, Grid) and self._inner.in_stream:
            below.append("Each patch takes only the paths that are at one position as the stream enters one layer.")
        return Table(inner(self._first).lines(self.pattern, self._first.restore), rows, below)


@dataclass(frozen=True)
class Point:
    share: float  # of all edges, before dead ends are removed
    edges: int  # after
    faithfulness: float
    random: float  # of as many edges drawn at random
    signed: float  # of as many edges taken by signed score, and not by magnitude


@dataclass(frozen=True, repr=False)
class Faithfulness(Result, Facade[Question]):
    """(circuit − baseline) / (clean − baseline) by real patching, for circuits of growing size.

    Attributes:
        points: For each size, its `share` of all edges, its `edges` less dead ends, and the faithfulness f with
            edges taken by magnitude (`faithfulness`), at `random`, and by `signed` score.
        cpr: MIB's circuit performance ratio, the area under f with edges taken by signed score. Higher is better.
        cmd: MIB's circuit-model distance, the area under |1 − f| with edges taken by magnitude. Lower is better.
        refined: Whether the edges were taken by refined scores.
        rejected: If plain and refined scores were both tried, the `cmd` of those that were not kept.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> round(pa.circuit(run).curve().cmd, 2)
        0.04
    """

    points: tuple[Point, ...]
    _inner: Question
    refined: bool = False
    rejected: float | None = None

    @property
    def cpr(self) -> float:
        return self._area([p.signed for p in self.points])

    @property
    def cmd(self) -> float:
        return self._area([abs(1 - p.faithfulness) for p in self.points])

    def records(self) -> list[Record]:
        """One dict for each size."""
        return [asdict(point) for point in self.points]

    def _area(self, heights: list[float]) -> float:
        """By the trapezoid rule, over the share of edges."""
        corners = zip((p.share for p in self.points), heights, strict=True)
        return sum((x1 - x0) * (y0 + y1) / 2 for (x0, y0), (x1, y1) in pairwise(corners))

    def _fields(self) -> Record:
        return {
            **self._inner.fields(),
            "refined": self.refined,
            "cpr": self.cpr,
            "cmd": self.cmd,
            "random_cpr": self._area([p.random for p in self.points]),
            "random_cmd": self._area([abs(1 - p.random) for p in self.points]),
            "points": self.records(),
        }

    def _table(self) -> Table:
        areas = self._fields()
        below = [
            "f is the share of the effect that a circuit keeps.",
            "Edges are taken by magnitude, at random, or by signed score.",
            f"CMD, the area under |1 - f|: {self.cmd:.3f} (random: {areas['random_cmd']:.3f})",
            f"CPR, the area under f by signed score: {self.cpr:.3f} (random: {areas['random_cpr']:.3f})",
        ]
        if self.rejected is not None:
            kept, other = ("refined", "plain") if self.refined else ("plain", "refined")
            below.append(f"The {kept} scores were kept: the {other} ones gave a CMD of {self.rejected:.3f}.")
        rows = [record | {"share": f"{record['share']:.1%}"} for record in self.records()]
        return Table(self._inner.lines(), rows, below)
