"""A table with lines of text above and below it, for a terminal or a notebook."""

import html
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pathalg.text import WIDTH, number, printable, wrapped
from pathalg.types import Record

UNBROKEN = "\ue000"  # rich folds even at a no-break space, so this stands in for it


@dataclass(frozen=True)
class Table:
    above: Sequence[str]
    rows: Sequence[Record]  # floats are formatted here; a column that is None throughout is left out
    below: Sequence[str] = ()
    width: int = WIDTH

    def text(self) -> str:
        return "\n\n".join(
            filter(None, [wrapped(self.above, self.width), self._grid(), wrapped(self.below, self.width)])
        )

    def html(self) -> str:
        def lines(texts: Sequence[str]) -> str:
            return f"<pre>{html.escape(wrapped(texts, self.width))}</pre>" if texts else ""

        def line(tag: str, texts: Sequence[str]) -> str:
            sides = (self._side(column) for column in self._columns())
            cells = (
                f'<{tag} style="text-align:{side};white-space:pre">{html.escape(text)}</{tag}>'
                for side, text in zip(sides, texts, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", cells) for cells in self._cells())
        return f"<div>{lines(self.above)}<table>{line('th', self._columns())}{body}</table>{lines(self.below)}</div>"

    def _columns(self) -> list[str]:
        return [c for c in (self.rows[0] if self.rows else ()) if any(row[c] is not None for row in self.rows)]

    def _side(self, column: str) -> Any:
        return "right" if any(_is_number(row[column]) for row in self.rows) else "left"

    def _cells(self) -> list[list[str]]:
        def cell(value: object) -> str:
            if value is None or isinstance(value, float):
                return "" if value is None else number(value)
            return printable(str(value))

        columns = self._columns()
        return [[cell(row[column]) for column in columns] for row in self.rows]

    def _grid(self) -> str:
        from rich import console, table, text

        if not self.rows:
            return ""
        grid = table.Table(box=None, pad_edge=False)
        for column in self._columns():
            side = self._side(column)
            grid.add_column(text.Text(column), justify=side, overflow="fold", no_wrap=side == "right")
        for cells in self._cells():
            grid.add_row(*(text.Text(cell.replace("\xa0", UNBROKEN)) for cell in cells))
        page = io.StringIO()
        console.Console(file=page, width=self.width, height=25, color_system=None, force_jupyter=False).print(grid)
        return "\n".join(line.rstrip() for line in page.getvalue().replace(UNBROKEN, " ").splitlines())


class Formatted(str):
    """A number that has been formatted, and lines up as numbers do."""


def _is_number(cell: object) -> bool:
    return isinstance(cell, int | float | Formatted)


def decimals(values: Sequence[float]) -> list[Formatted]:
    """A column in one format, with four figures of its largest entry and at least four decimals."""
    largest = max(map(abs, values), default=0.0)
    places = min(12, max(4, 3 - math.floor(math.log10(largest)))) if largest else 4
    return [Formatted(f"{value:+.{places}f}") for value in values]
