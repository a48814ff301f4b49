"""A ranking: the largest paths of a set."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import overload

from pathalg import files
from pathalg.errors import brief
from pathalg.facade import Facade
from pathalg.model.graph import Extras, Graph, Split, lower
from pathalg.model.nodes import POS, Path
from pathalg.model.rules import RULES
from pathalg.model.shape import Shape
from pathalg.paths.notation import EVERYTHING
from pathalg.questions.question import Question
from pathalg.results import saved
from pathalg.results.table import Result, Table
from pathalg.text import counted, number, visible
from pathalg.types import Record


@dataclass(frozen=True)
class Ranked:
    """One row of a ranking. It is accepted wherever a set of paths is.

    Attributes:
        path: The path.
        value: Its exact share of the output: the mean over rows, if there are several.
        standard_error: Of that mean, or None for one row.
        patch_effect: With `check`, the effect of giving the path the baseline's input.
        restore_effect: With `check`, the effect of giving it the prompt's input in the baseline's run.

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


@dataclass(frozen=True)
class Context:
    """What a ranking is of."""

    question: Question
    shape: Shape
    extras: Extras = frozenset()
    split: Split = frozenset()
    by_row: list[list[float]] | None = None  # [path][row], if there are several rows
    format: int = saved.FORMAT

    @property
    def graph(self) -> Graph:
        return lower(self.shape, RULES[self.question.rule], self.extras, self.split)


class Rows(tuple[Ranked, ...], Facade["Ranking"]):
    """A slice of a ranking: a tuple that can also be drawn, and has `records`."""

    def records(self) -> list[Record]:
        """One dict for each path."""
        return _records(self)


@dataclass(frozen=True, repr=False)
class Ranking(Result, Facade[Context]):
    """The largest paths of a set, largest magnitude first. Index it, slice it or iterate over it for the rows.

    Attributes:
        rows: Each has a `path`, a `value` and a `standard_error`, and with `check` two effects.
        paths: The same, as dicts.
        by_row: A dict for each row of the question, with the value of each listed path there.
        total: The sum of the whole set.
        remainder: The total less the listed values.
        output: What all the model's paths add up to, from the forward pass.
        proven: Whether it is certain that no larger path was missed.
        bound: When proven, a size that no unlisted path exceeds.
        complete: False if the search stopped early.
        pattern: The set.
        set_size: Its number of paths, not counting positions.
        rule: The rule's name.
        tokens: The first row's prompt.
        shape: The model's layers and heads, as a dict.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> pa.rank(run, top=1, prove=True).save("ranking.json")
        >>> pa.Ranking.load("ranking.json").proven
        True
    """

    rows: tuple[Ranked, ...]
    total: float
    output: float
    bound: float | None
    complete: bool
    pattern: str
    set_size: int
    _inner: Context

    @property
    def remainder(self) -> float:
        return self.total - math.fsum(row.value for row in self.rows)

    @property
    def proven(self) -> bool:
        return self.bound is not None

    @property
    def rule(self) -> str:
        return self._inner.question.rule

    @property
    def tokens(self) -> list[str]:
        return list(self._inner.question.tokens)

    @property
    def paths(self) -> list[Record]:
        return self.records()

    @property
    def shape(self) -> Record:
        return saved.shape_fields(self._inner.shape, self._inner.format)

    @property
    def by_row(self) -> list[Record]:
        """It is empty for a ranking of several rows that release 0.1.0 saved, which kept only their means."""
        columns, names = self._inner.by_row, [str(row.path) for row in self.rows]
        if columns is None and self._inner.question.rows == 1:
            columns = [[row.value] for row in self.rows]
        return [
            {"row": i, **dict(zip(names, row, strict=True))} for i, row in enumerate(zip(*columns or (), strict=True))
        ]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Ranked]:
        return iter(self.rows)

    @overload
    def __getitem__(self, index: int) -> Ranked: ...

    @overload
    def __getitem__(self, index: slice) -> Rows: ...

    def __getitem__(self, index: int | slice) -> Ranked | Rows:
        if not isinstance(index, slice):
            return self.rows[index]
        rows = Rows(self.rows[index])
        vars(rows).update(_inner=self)
        return rows

    def records(self) -> list[Record]:
        """One dict for each path."""
        return _records(self.rows)

    def _fields(self) -> Record:
        names = ("pattern", "set_size", "output", "total", "remainder", "proven", "bound", "complete", "paths", "shape")
        context = self._inner
        written = saved.question_fields(context.question, context.format) | {n: getattr(self, n) for n in names}
        if context.format == 1:
            return written
        split = [f"{kind}{layer}" for kind, layer in sorted(context.split)]
        by_row = {} if context.by_row is None else {"by_row": self.by_row}
        return {"format": context.format, **written, "unequal": POS in context.extras, "split": split, **by_row}

    def _table(self) -> Table:
        question = self._inner.question
        rows = [
            {
                "#": i,
                "value": row.value,
                "s.e.": None if row.standard_error is None else number(row.standard_error, ""),
                "patch": row.patch_effect,
                "restore": row.restore_effect,
                "path": row.path,
            }
            for i, row in enumerate(self.rows, 1)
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
    def load(file: files.PathLike) -> Ranking:
        """Read a ranking that `save` or `rank --json` wrote, in any release. The model is not needed.

        Args:
            file: The JSON file.
        """
        found = saved.read_ranking(file)
        context = Context(found.question, found.shape, found.extras, found.split, found.by_row, found.format)
        return Ranking(tuple(Ranked(**row) for row in found.rows), **found.figures, _inner=context)


def status_line(ranking: Ranking) -> str:
    """How sure it is that no larger path was missed."""
    if not ranking.complete:
        return "The search stopped early: larger paths may be missing."
    if ranking.bound is None:
        return "Values are exact. It is likely that no larger path was missed; --prove makes sure."
    return f"Proven: no unlisted path is larger than {number(ranking.bound, '')}."


def _records(rows: Iterable[Ranked]) -> list[Record]:
    rows = list(rows)
    names = [f.name for f in fields(Ranked) if any(getattr(row, f.name) is not None for row in rows)]
    return [{name: getattr(row, name) for name in names} | {"path": str(row.path)} for row in rows]
