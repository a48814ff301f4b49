"""What `verify` found, as a table, as LaTeX and as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

from pathalg.analyses.result import RunResult
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.style import FAINT, INK, MUTED, NEGATIVE, POSITIVE
from pathalg.rendering.table import Formatted, Table
from pathalg.rendering.views import Plot
from pathalg.text import counted, number, visible
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CONFIDENCE = 0.95
MEMBERS_DRAWN = 30
RowRecord = Annotated[Record, Holds({"row": int, "effect": float, "kept": float, "lost": float})]


@dataclass(frozen=True)
class Share:
    """A share of the effect, where 1 is all of it, and the ends of its 95% interval if it has one."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Tested:
    """A `Share` with the name of what was tested."""

    name: str
    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Missed(Tested):
    path_sum: float  # of its paths that are outside the claim, as a share of the effect


@dataclass(frozen=True)
class RandomSet:
    pattern: str
    faithfulness: float
    necessity: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Verification(RunResult):
    """How a claim fares under patching.

    A share has a `value`, which is a mean over rows divided by the mean effect. Its `low` and `high` are a 95%
    bootstrap interval over rows. They are None for one row, and if the effect's own interval includes zero.

    Attributes:
        meaning: Which paths the claim was taken to mean, in words.
        pattern: The same paths in the notation, or for a circuit its size.
        effect: The measure in the prompt's run, less that in the baseline's.
        faithfulness: The share of the effect that remains when all other paths get the baseline's input.
        necessity: The share that is lost when the claim's own paths get the baseline's input.
        knockout: For a list of components, the share that is lost when their whole outputs are patched. That takes
            in the paths that cross other components too. For any other claim it is None.
        random: The mean faithfulness of random sets of the same size from the same layers, or None if there are none.
        random_necessity: Likewise.
        random_sets: Each one's `pattern`, `faithfulness` and `necessity`.
        random_words: How they were drawn, or None if no other set has that size in those layers.
        members: For each member or named group, its `name`, and the share of faithfulness that is lost without it.
        missed: The largest components, edges or paths outside the claim, each with its `name`, the share that adding
            it would gain, and the share that its paths outside the claim add up to, `path_sum`.
        missed_noun: What those are.
        rows_seen: How many of the rows have a prompt that the claim was found on, or None if it does not say.
        by_row: A dict for each row, with its `effect`, and how much of that the claim `kept` and patching it `lost`.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> [member.name for member in pa.verify(run, "0.0,1.0").members]
        ['0.0', '1.0']
    """

    kind: ClassVar = "verification"

    meaning: str
    pattern: str
    effect: float
    faithfulness: Share
    necessity: Share
    knockout: Share | None
    random: Share | None
    random_necessity: Share | None
    random_sets: list[RandomSet]
    random_words: str | None
    members: list[Tested]
    missed: list[Missed]
    missed_noun: str
    rows_seen: int | None
    by_row: list[RowRecord]

    def records(self) -> list[Record]:
        """One dict for each line of the table, with its `test`, `name`, `value`, `low` and `high`."""
        return [
            {"test": test, "name": one.name, "value": one.value, "low": one.low, "high": one.high}
            for test, tested in self._sections().items()
            for one in tested
        ]

    def _sections(self) -> dict[str, Sequence[Tested]]:
        def named(*shares: tuple[str, Share | None]) -> list[Tested]:
            return [Tested(name, s.value, s.low, s.high) for name, s in shares if s is not None]

        sections: dict[str, Sequence[Tested]] = {
            "faithfulness": named(("the claim", self.faithfulness), ("random sets", self.random)),
            "necessity": named(
                ("the claim", self.necessity),
                ("random sets", self.random_necessity),
                ("members patched whole", self.knockout),
            ),
            "member adds": sorted(self.members, key=lambda member: -abs(member.value)),
            "missed, would add": self.missed,
        }
        return {test: tested for test, tested in sections.items() if tested}

    def _rows(self) -> list[Record]:
        return [
            {
                "test": "" if i else test,
                "of": one.name,
                "share": Formatted(_percent(one.value)),
                "95% interval": None if one.low is None else Formatted(f"[{_percent(one.low)}, {_percent(one.high)}]"),
                "path sum": Formatted(_percent(one.path_sum)) if isinstance(one, Missed) else None,
            }
            for test, tested in self._sections().items()
            for i, one in enumerate(tested)
        ]

    def table(self) -> Table:
        above = [*self.question.lines(total=self.effect), "", self.meaning]
        if self.rows_seen:
            above.append(
                f"It was found on {self.rows_seen:,} of these {counted(len(self.by_row), 'row')}: test on others."
            )
        return Table(above, self._rows(), self._key())

    def _key(self) -> list[str]:
        lines = [
            f"Shares are of the effect, {number(self.effect)}. {self._interval_words()}",
            "Faithfulness is what remains when all other paths get the baseline's input, and necessity what is lost "
            "when the claim's paths do.",
        ]
        if self.members:
            lines.append("A member adds the faithfulness that is lost when it alone is left out.")
        if self.missed:
            lines.append(
                f"Each missed {self.missed_noun} is among the largest by the sum of its paths outside the claim."
            )
        if self.random_sets:
            distance = abs(1 - self.faithfulness.value)
            beaten = sum(abs(1 - one.faithfulness) > distance for one in self.random_sets)
            lines.append(
                f"Random sets are {self.random_words}. The claim's faithfulness is closer to 100% than that of "
                f"{beaten} of the {len(self.random_sets)}."
            )
        elif self.random_words is None:
            lines.append("There are no random sets, since the claim picks no head out of a layer's.")
        return lines

    def _interval_words(self) -> str:
        if len(self.by_row) == 1:
            return "With one row there is no interval."
        if self.faithfulness.low is None:
            return "There is no interval, since these rows do not tell the effect from zero."
        one_prompt = len({str(row.prompt) for row in self.question.questions}) == 1
        rows = "baselines, and hold only for this prompt" if one_prompt else "rows"
        return f"Intervals are by bootstrap over the {len(self.by_row):,} {rows}."

    def latex(self) -> str:
        """Write the table as LaTeX.

        Returns:
            A `tabular` environment, which needs no package.

        Example:
            >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
            >>> "tabular" in pa.verify(run, "0.0,1.0").latex()
            True
        """
        from pathalg.symbolic.account import ESCAPES  # sympy is slow to import

        def cell(text: str | None) -> str:
            escapes = ESCAPES | {"→": r"$\to$", "[": "{[}"} | ({"-": "$-$"} if isinstance(text, Formatted) else {})
            return "".join(escapes.get(c, c) for c in visible(text or ""))

        rows = self._rows()
        columns = [column for column in rows[0] if any(row[column] is not None for row in rows)]
        lines = [r"\hline", " & ".join(map(cell, columns)) + r" \\"]
        for row in rows:
            lines += [r"\hline"] * bool(row["test"]) + [" & ".join(cell(row[column]) for column in columns) + r" \\"]
        return "\n".join([rf"\begin{{tabular}}{{ll{'r' * (len(columns) - 2)}}}", *lines, r"\hline", r"\end{tabular}"])

    def _bars(self) -> Figure:
        sections = {test: tested[:MEMBERS_DRAWN] for test, tested in self._sections().items()}
        titles = {
            "faithfulness": "Faithfulness: kept by these paths alone",
            "necessity": "Necessity: lost without them",
            "member adds": "What each member adds"
            + f" (the largest {MEMBERS_DRAWN})" * (len(self.members) > MEMBERS_DRAWN),
            "missed, would add": f"What a missed {self.missed_noun} would add",
        }
        heights = [len(tested) + 0.4 for tested in sections.values()]
        longest = max(len(one.name[:50]) for tested in sections.values() for one in tested)
        figure = charts.empty_figure(4.2 + 0.07 * longest, 0.9 + 0.3 * len(sections) + 0.2 * sum(heights))
        figure.suptitle(charts.drawable(f"{self.question.model[:40]}, {counted(len(self.by_row), 'row')}"), fontsize=10)
        panels = figure.subplots(len(sections), sharex=True, height_ratios=heights)
        for axes, (test, tested) in zip(panels, sections.items(), strict=True):
            axes.set_title(titles[test], loc="left", fontsize=9)
            _draw_shares(axes, tested)
        for axes in panels[:2]:
            axes.axvline(100, color=FAINT, linewidth=1, zorder=0)
        low, high = panels[0].get_xlim()
        panels[0].set_xlim(low, high + 0.12 * (high - low))
        interval = "" if self.faithfulness.low is None else ", with 95% intervals"
        panels[-1].set_xlabel(f"share of the effect (%){interval}")
        return figure

    views: ClassVar = {"bars": Plot(_bars)}


def _draw_shares(axes: Axes, tested: Sequence[Tested]) -> None:
    for row, one in enumerate(tested):
        colour = MUTED if one.name == "random sets" else POSITIVE if one.value >= 0 else NEGATIVE
        axes.barh(row, 100 * one.value, 0.7, color=colour)[0].sticky_edges.x.clear()
        if one.low is not None and one.high is not None:
            axes.plot([100 * one.low, 100 * one.high], [row, row], color=INK, linewidth=1)
        end = (100 * max(0.0, one.value, one.high or 0.0), row)
        backing = {"color": "white", "pad": 0.5}
        axes.annotate(_percent(one.value), end, (4, 0), textcoords="offset points", va="center", size=8, bbox=backing)
    axes.set_yticks(range(len(tested)), [charts.drawable(one.name[:50]) for one in tested])
    axes.set_ylim(len(tested) - 0.3, -0.7)
    axes.axvline(0, color=INK, linewidth=0.6)


def _percent(share: float | None) -> str:
    return f"{round(100 * (share or 0), 1) + 0:.1f}%"
