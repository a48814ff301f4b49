"""Plain numbers and labels -> bars and heat maps, in the look that all plots share.

Matplotlib is slow to import, and every analysis imports this file, so it is imported only when a figure is made.
"""

from __future__ import annotations

import io
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathalg import files
from pathalg.errors import PathalgError
from pathalg.model.nodes import Node
from pathalg.rendering.style import FAINT, INK, MUTED, NEGATIVE, PNG_DPI, POSITIVE, UNSIGNED
from pathalg.text import token_labels, visible
from pathalg.types import File

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure

Cell = tuple[int, int | str]  # of a map: a layer, and a head's index or the letter of another kind of component

SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a token may hold a dollar sign
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "pathalg",
    "pdf.fonttype": 42,
}
WIDTH, MAX_BARS, MAX_TICKS = 4.8, 200, 64
LINE_HEIGHT, LETTERS_IN_INCH = 0.15, 13


@contextmanager
def plot_style() -> Iterator[None]:
    from matplotlib import rc_context

    with rc_context(SETTINGS):
        yield


def colour_map(signed: bool) -> Colormap:
    """White is zero."""
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list(
        "pathalg", [NEGATIVE, "white", POSITIVE] if signed else ["white", UNSIGNED]
    )


def empty_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def save_figure(figure: Figure, file: File) -> None:
    """With no date in it, so that the same result always gives the same file."""
    page, ending = io.BytesIO(), Path(file).suffix.lower().lstrip(".")
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(ending)
    figure.savefig(page, format=ending, dpi=PNG_DPI, metadata=undated)
    files.write(file, page.getvalue())


def cell_of(node: Node) -> Cell:
    return node.layer, node.index if node.is_head else node.kind.letter


def new_figure(height: float, title: str, width: float = WIDTH) -> tuple[Figure, Axes]:
    figure = empty_figure(width, height)
    axes = figure.add_subplot()
    axes.set_title("\n".join(drawable(line[:70]) for line in title.split("\n")))
    return figure, axes


def add_caption(figure: Figure, lines: Sequence[str]) -> None:
    """Under all else, so that the plot can stand alone."""
    folded = [part for line in lines for part in _folded(line, figure.get_figwidth())]
    if folded:
        above = [label, ""] if (label := figure.get_supxlabel()) else []
        figure.supxlabel("\n".join([*above, *folded]), fontsize=9)
        figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * (len(folded) + bool(above)))


def _folded(text: str, inches: float) -> list[str]:
    """A no-break space keeps a quoted token whole."""
    spelt = "\xa0".join(map(drawable, text.split("\xa0")))
    lines = textwrap.wrap(spelt, int(LETTERS_IN_INCH * inches), max_lines=3, placeholder=" …")
    return [line.replace("\xa0", " ") for line in lines]


def remove_title(figure: Figure) -> None:
    """The titles of several panels stay, since they tell the panels apart."""
    titled = [axes for axes in figure.axes if axes.get_title()]
    if figure.get_suptitle():
        figure.suptitle("")
    elif len(titled) == 1:
        titled[0].set_title("")


@plot_style()
def bars(
    labels: Sequence[str],
    values: Sequence[float],
    axis: str,
    title: str = "",
    accumulate: bool = False,
    errors: Sequence[float | None] = (),
) -> Figure:
    """With `accumulate` each bar starts where the last one ended, and the final one is their total. `errors` are the
    standard errors of the values that have one."""
    figure, axes = _labelled_rows(labels, 0.19, axis, title)
    starts = [sum(values[:i]) if accumulate and i < len(values) - 1 else 0 for i in range(len(values))]
    colours = [POSITIVE if value >= 0 else NEGATIVE for value in values]
    drawn = axes.barh(
        range(len(labels)), values, left=starts, color=[*colours[:-2], FAINT, MUTED] if accumulate else colours
    )
    known = {i: error for i, error in enumerate(errors) if error is not None}
    if known:
        ends = [starts[i] + values[i] for i in known]
        look: dict[str, Any] = {"fmt": "none", "ecolor": INK, "elinewidth": 0.8, "capsize": 2}
        axes.errorbar(ends, list(known), xerr=list(known.values()), **look)
        figure.supxlabel(f"{figure.get_supxlabel()}\nWhiskers are one standard error over rows.", fontsize=9)
    _write_values(axes, list(drawn), values, known)
    return figure


@plot_style()
def paired_bars(
    labels: Sequence[str],
    first: Sequence[float],
    second: Sequence[float],
    names: tuple[str, str],
    axis: str,
    title: str,
) -> Figure:
    """Two bars for each label, the first above the second."""
    figure, axes = _labelled_rows(labels, 0.32, axis, title)
    rows = range(len(labels))
    upper = axes.barh([row - 0.2 for row in rows], first, 0.4, color=MUTED)
    lower = axes.barh([row + 0.2 for row in rows], second, 0.4, color=FAINT)
    _write_values(axes, [*upper, *lower], [*first, *second], {})
    if labels:
        keys = [drawable(name[:40]) for name in names]
        axes.legend([upper[0], lower[0]], keys, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
        axes.set_title(axes.get_title(), pad=40)  # points, to clear the legend
        figure.set_figheight(figure.get_figheight() + 0.7)
    return figure


def _labelled_rows(labels: Sequence[str], row_height: float, axis: str, title: str) -> tuple[Figure, Axes]:
    if len(labels) > MAX_BARS + 2:
        raise PathalgError(
            f"this plot would have {len(labels):,} bars, and over {MAX_BARS} cannot be read: ask for fewer"
        )
    names = [drawable(label[:90]) for label in labels]
    width = max(WIDTH, 3 + 0.07 * max(map(len, names), default=0))
    figure, axes = new_figure(0.9 + row_height * len(names), title, width)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.axvline(0, color=INK, linewidth=0.6)
    figure.supxlabel("\n".join(_folded(axis, width)), fontsize=9)
    return figure, axes


def _write_values(axes: Axes, drawn: Sequence[Any], values: Sequence[float], errors: Mapping[int, float]) -> None:
    for i, (bar, value) in enumerate(zip(drawn, values, strict=True)):
        bar.sticky_edges.x.clear()
        end = (bar.get_x() + max(0, value + errors.get(i, 0)), bar.get_y() + bar.get_height() / 2)
        axes.annotate(f"{value:+.3g}", end, (3, 0), textcoords="offset points", va="center", fontsize=8)
    low, high = axes.get_xlim()
    axes.set_xlim(low, high + 0.22 * (high - low))


@plot_style()
def layer_by_position(
    values: Mapping[tuple[str, str], float], rows: Sequence[str], columns: Sequence[str], title: str, axis: str
) -> Figure:
    """A heat map of values by (row, column), with the first row at the bottom. A cell with no value is grey.

    Labels are keys, so a token that occurs twice needs two: put its position first, as in "4: the".
    """
    if len(set(rows)) < len(rows) or len(set(columns)) < len(columns):
        raise ValueError("two rows or columns of a map have the same label")
    height, width = min(10, 1.9 + 0.17 * len(rows)), min(12, max(WIDTH, 1.9 + 0.17 * len(columns)))
    figure, axes = new_figure(height, title, width)
    _heat(figure, axes, [[values.get((row, column), math.nan) for column in columns] for row in rows], label=axis)
    across, up = (range(0, len(labels), math.ceil(len(labels) / MAX_TICKS)) for labels in (columns, rows))
    axes.set_xticks(across, tick_labels(columns)[:: across.step], rotation=90)
    axes.set_yticks(up, [drawable(rows[i]) for i in up])
    return figure


@plot_style()
def layer_by_head(values: Mapping[Cell, float], title: str) -> Figure:
    """A heat map of values by component."""
    figure, axes = new_figure(3.8, title)
    draw_layer_by_head(figure, axes, values)
    return figure


def draw_layer_by_head(figure: Figure, axes: Axes, values: Mapping[Cell, float], reach: float | None = None) -> None:
    """Each kind of component other than heads takes a column after theirs."""
    from matplotlib.ticker import MaxNLocator

    if not values:
        raise PathalgError("there is no head or MLP to map: widen the pattern")
    n_heads = max((column + 1 for _, column in values if isinstance(column, int)), default=0)
    layers = sorted({layer for layer, _ in values})
    others = sorted({column for _, column in values if isinstance(column, str)})
    columns: list[int | str] = [*range(n_heads), *others]
    grid = [[values.get((layer, column), math.nan) for column in columns] for layer in range(layers[0], layers[-1] + 1)]
    _heat(figure, axes, grid, reach, layers[0])
    ticks = range(0, n_heads, math.ceil(n_heads / 12) or 1)
    axes.set_xticks([*ticks, *range(n_heads, n_heads + len(others))], [*map(str, ticks), *others])
    axes.yaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    axes.set(xlabel="head", ylabel="layer")


def _heat(
    figure: Figure, axes: Axes, grid: list[list[float]], reach: float | None = None, first_row: int = 0, label: str = ""
) -> None:
    """White is zero, and the colours are full at ±reach, which by default is the largest magnitude."""
    known = [abs(value) for row in grid for value in row if not math.isnan(value)]
    if not known:
        raise PathalgError("there is no value to map: widen the pattern")
    reach = reach or max(known) or 1.0
    extent = (-0.5, len(grid[0]) - 0.5, first_row - 0.5, first_row + len(grid) - 0.5)
    colours = colour_map(signed=True).with_extremes(bad=FAINT)
    image = axes.imshow(grid, colours, vmin=-reach, vmax=reach, origin="lower", extent=extent, aspect="auto")
    figure.colorbar(image, ax=axes, label="\n".join(textwrap.wrap(drawable(label), 40)[:3]))
    # In greyscale the two hues look alike, so strong cells also show their sign.
    for y, row in enumerate(grid if len(grid) * len(grid[0]) <= 600 else ()):
        for x, value in enumerate(row):
            if abs(value) > 0.25 * reach:
                axes.text(
                    x,
                    y + first_row,
                    "+" if value > 0 else "-",
                    ha="center",
                    va="center",
                    color="white" if value > 0.5 * reach else INK,
                )


def tick_labels(tokens: Sequence[str]) -> list[str]:
    """Byte tokens show their character if the font has it, and otherwise their bytes. A token may follow its
    position, as in "4: the"."""
    bare = [re.sub(r"^-?\d+: ", "", token) for token in tokens]
    labels = [
        numbered.removesuffix(token) + label if all(map(_has_glyph, label)) else numbered
        for numbered, token, label in zip(tokens, bare, token_labels(bare), strict=True)
    ]
    return [drawable(label[:24]) for label in labels]


def drawable(text: str) -> str:
    """A character that the font lacks is spelt out, rather than drawn as a box."""
    return "".join(
        c if _has_glyph(c) else c.encode("unicode_escape").decode() for c in visible(text.replace("\xa0", " "))
    )


@cache
def _has_glyph(character: str) -> bool:
    from matplotlib import font_manager

    return bool(
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_char_index(ord(character))
    )
