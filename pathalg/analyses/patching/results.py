"""The results of one patch, and of a sweep of them."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch

from pathalg.analyses.result import RunResult
from pathalg.engine.run import standard_error
from pathalg.paths.notation import EVERYTHING
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.table import Table, decimals
from pathalg.rendering.views import Plot
from pathalg.text import number, quoted, unbroken
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BARS_SHOWN = 20
Predicted = Annotated[Record, Holds({"token": str, "probability": float})]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Patching(RunResult):
    """What was patched, and with what.

    Attributes:
        pattern: The set.
        restore: Whether the set kept the prompt's input, and all other paths got the replacement.
        measure: The measure's name.
        replacement: "baseline", "mean" or "zero".
        scale: How far the set's input was from the replacement (0) to the prompt's own (1), if that was given.
        replacement_words: The replacement as the heading describes it.
    """

    pattern: str
    restore: bool
    replacement: str
    scale: float | None
    replacement_words: str

    @property
    def measure(self) -> str:
        return self.question.measure

    def _heading(self) -> list[str]:
        own, other = "the prompt's input", self.replacement_words
        inside, outside = (own, other) if self.restore else (other, own)
        lines = self.question.lines(f"measure: {self.question.quantity}")
        return [*lines, f"The paths of '{self.pattern}' get {inside}, and all others get {outside}."]


@dataclass(frozen=True)
class Generated:
    """What the model writes without a patch and with it. A token that ends the text is included."""

    before: str
    after: str
    before_ids: list[int]
    after_ids: list[int]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Patch(Patching):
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
        by_row: A dict for each row, with its `clean`, `baseline`, `patched` and `effect`.
        predictions: The first row's likeliest tokens `before` and `after`, each as `token`, `id` and `probability`.
        generated: With `generate`, the first row's text `before` and `after`, and its `before_ids` and `after_ids`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> patch = pa.patch(run, "through 0.7")
        >>> round(patch.clean, 1), round(patch.patched, 1), round(patch.effect, 1)
        (-1.4, -2.4, -1.0)
    """

    kind: ClassVar = "patch"

    clean: float
    baseline: float
    patched: float
    effect: float
    standard_error: float | None
    contrast: float | None
    through: float | None
    by_row: list[Record]
    predictions: dict[str, list[Predicted]] | None
    generated: Generated | None = None

    def records(self) -> list[Record]:
        """The figures, as one dict."""
        names = ("pattern", "clean", "baseline", "patched", "effect", "standard_error", "contrast", "through")
        return [{name: getattr(self, name) for name in names}]

    def table(self) -> Table:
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
        if self.generated is not None:
            below += [
                "",
                f"text before: {quoted(self.generated.before)}",
                f"text after: {quoted(self.generated.after)}",
            ]
        above = self._heading()
        if self.through is not None:
            above.append(_bare_step_note(self.pattern))
        return Table(above, rows, below)

    def _bars(self) -> Figure:
        return charts.bars(
            ["clean", "patched", "baseline"],
            [self.clean, self.patched, self.baseline],
            self.measure,
            self.pattern,
        )

    views: ClassVar = {"bars": Plot(_bars)}


def _bare_step_note(pattern: str) -> str:
    return (
        f"'{pattern}' is only the paths that go from the embedding through it to the logits, with no other step. "
        f"Patching its whole output is 'through {pattern}', and that effect is given too."
    )


@dataclass(frozen=True)
class PatchedSet:
    pattern: str
    by_row: list[float]  # the measure with this set patched
    through: float | None  # for a bare step, the effect of patching all the paths that cross it


@dataclass(frozen=True)
class PositionMap:
    """Where each of a sweep's patches stands in a map of layers by positions."""

    cells: dict[str, tuple[str, str]]
    rows: list[str]  # from input to output
    columns: list[str]
    in_stream: bool  # each row is a point of the residual stream, and not a layer's components


@dataclass(frozen=True)
class HeadMap:
    """Where each of a sweep's patches stands in a map of layers by heads."""

    cells: dict[str, charts.Cell]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep(Patching):
    """One pattern, patched once for each sender, or for each layer and position.

    Attributes:
        patches: Each one's `Patch`, by name.
        pattern: The pattern, with its `{}`.
        senders: A dict for each, with its `sender`, `effect` and `standard_error`.
        by_row: A dict for each row, with each sender's effect.
        clean: The measure in the prompt's own run.
        baseline: The measure when every path gets the replacement.
        clean_by_row: The same as `clean`, in each row.
        baseline_by_row: Likewise.
        sets: Each patch's `pattern`, and the measure that it gave in each row.
        map: Where each patch stands in the picture, or None if it is drawn as bars.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> list(pa.patch(run, "through {}", each="head").patches)
        ['0.0', '0.1', '1.0', '1.1']
    """

    kind: ClassVar = "sweep"
    derived: ClassVar = ("clean", "baseline", "senders", "by_row")

    clean_by_row: list[float]
    baseline_by_row: list[float]
    sets: dict[str, PatchedSet]
    map: PositionMap | HeadMap | None

    @cached_property
    def patches(self) -> dict[str, Patch]:
        return {name: self._patch(patched) for name, patched in self.sets.items()}

    def _patch(self, patched: PatchedSet) -> Patch:
        given = {"clean": self.clean_by_row, "baseline": self.baseline_by_row, "patched": patched.by_row}
        columns = {name: torch.tensor(values, dtype=torch.float64, device="cpu") for name, values in given.items()}
        columns["effect"] = columns["patched"] - columns["baseline" if self.restore else "clean"]
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        figures: Record = {name: float(column.mean()) for name, column in columns.items()}
        settings = {field.name: getattr(self, field.name) for field in fields(Patching)}
        settings["pattern"] = patched.pattern
        return Patch(
            **settings | figures,
            standard_error=standard_error(columns["effect"]),
            contrast=None,
            through=patched.through,
            by_row=[{"row": i, **dict(zip(columns, row, strict=True))} for i, row in enumerate(rows)],
            predictions=None,
        )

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

    def table(self) -> Table:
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
        if isinstance(self.map, PositionMap) and self.map.in_stream:
            below.append("Each patch takes only the paths that are at one position as the stream enters one layer.")
        return Table(self._heading(), rows, below)

    def _map(self) -> Figure:
        effects = {name: patch.effect for name, patch in self.patches.items()}
        title = f"Effect of patching\n{self.pattern[:60]}"
        if isinstance(self.map, PositionMap):
            values = {self.map.cells[name]: effect for name, effect in effects.items()}
            title = "Effect of patching the residual stream" if self.pattern == EVERYTHING else title
            return charts.layer_by_position(values, self.map.rows, self.map.columns, title, "effect")
        if self.map is not None:
            return charts.layer_by_head({self.map.cells[name]: effect for name, effect in effects.items()}, title)
        largest = sorted(effects, key=lambda name: -abs(effects[name]))[:BARS_SHOWN]
        return charts.bars(largest, [effects[name] for name in largest], "effect", title)

    views: ClassVar = {"map": Plot(_map)}
