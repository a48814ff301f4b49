"""The figure of a circuits paper: a box for each group over the token that it works at, joined by shares."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import graphviz

from pathalg.rendering import style
from pathalg.rendering.axis import TokenAxis
from pathalg.rendering.captions import differences
from pathalg.rendering.layered import Block, Layout, Wire, lay_out
from pathalg.rendering.style import cell, escaped, small, table
from pathalg.text import as_typed, pictured, token_labels

TEXT, LINE, PADDING = 13, 15, 6  # points: the letters, a line of them, and a box's margin
LETTERS, NARROW_LETTERS = 24, 18  # in a box's line, and in one where there are three columns or more
BETWEEN = 14  # letters of the prompt between two columns
GAP, ARROWHEAD, THINNEST, THICKEST = 34, 7, 1.0, 6.5  # points
STEEPEST = 1.2  # how far an edge may run sideways through its label, for each point that it rises
AXIS = -18  # the height of the tokens
PILL = {"bgcolor": "white", "border": 1, "color": style.FAINT, "style": "rounded", "cellpadding": 1}
LEGEND = (
    "Arrows are shares of the effect, and may pass parts not shown.",
    "↑ ↓: the tokens that a group raises and lowers.",
)


@dataclass(frozen=True)
class Box:
    name: str  # "A", or a user's name such as "name movers"
    role: str  # such as "MLPs" or "induction heads"
    members: list[str]
    position: int | None  # an index into the tokens, or None if the group works at any
    depth: float  # the mean layer
    mlp: bool
    sign: int  # 1 if it adds to the effect, and otherwise −1
    notes: Sequence[str] = ()  # a few words each on what it does


@dataclass(frozen=True)
class Arrow:
    sender: str | None  # a box's name, or None for the input
    reader: str | None  # a box's name, or None for the logits
    port: str  # such as "q", or empty
    share: float  # of the effect


@dataclass(frozen=True)
class _Node:
    id: str
    column: int
    lines: list[tuple[str, bool]]  # the text, and whether it is bold
    fill: str
    outline: str = style.MUTED

    @property
    def width(self) -> float:
        return max(70, *(_width(text, bold) + 2 * PADDING for text, bold in self.lines))

    @property
    def height(self) -> float:
        return LINE * len(self.lines) + 2 * PADDING


def draw(
    boxes: Sequence[Box],
    arrows: Sequence[Arrow],
    tokens: Sequence[str],
    changed: Sequence[int],
    baseline_tokens: Sequence[str] | None,
    output: str,
    caption: Sequence[str],
    copies: Sequence[Sequence[int]] = (),
    direction: int = 1,
    one_column: bool = False,
    sources: str = "",
) -> graphviz.Digraph:
    """The input enters at the tokens in `changed`, and `output` names what is explained. An empty caption leaves
    out the legend too. For an unequal pair, `copies` has the slots at which the prompt repeats a token, and then the
    baseline. In SVG the boxes have the ids g0, g1, … and the arrows a0, a1, …, in the order given.

    `direction` is the effect's sign: as in every picture, blue raises the score and orange lowers it. With
    `one_column`, for a narrow screen, there is no row of tokens and each box names its own.

    `sources` names the places where a baseline's model differs.
    An arrow from a group to itself is written in its box, and has no id.
    """
    entering = _input(tokens, changed, baseline_tokens, copies) if changed or not sources else []
    if sources:
        first = min((box.position for box in boxes if box.position is not None), default=len(tokens) - 1)
        entering, changed = [*entering, sources, "(at every token)"], changed or [first]
    # The axis has the prompt as it was typed, so from here on a position is one of its own tokens.
    repeated = copies[0] if copies else ()
    own = [count - 1 for count in accumulate(slot not in repeated for slot in range(len(tokens)))]
    tokens, changed = [token for slot, token in enumerate(tokens) if slot not in repeated], [own[s] for s in changed]
    boxes = [box if box.position is None else replace(box, position=own[box.position]) for box in boxes]
    if one_column:
        labels, last = token_labels(tokens), len(tokens) - 1
        places = [[] if box.position is None else [f"at {bare(labels[box.position])}"] for box in boxes]
        boxes = [replace(b, position=last, notes=[*at, *b.notes]) for b, at in zip(boxes, places, strict=True)]
        changed = [last]
    worked_at = {box.position for box in boxes}
    enters_at = min(worked_at.intersection(changed) or changed, default=0, key=lambda at: at or 0)
    hide_start = len(tokens) > 1 and 0 not in (enters_at, *worked_at) and re.fullmatch("<.+>", tokens[0])
    axis = TokenAxis(["", *tokens[1:]] if hide_start else tokens, [0])
    entry = axis.column(enters_at)
    used = sorted({entry, -1, *(axis.column(box.position) for box in boxes if box.position is not None)})
    letters = LETTERS if len(used) + any(box.position is None for box in boxes) < 3 else NARROW_LETTERS
    words = [(text, at is not None) for at, text, _ in axis.entries(used, BETWEEN)]
    words += [("(any token)", True)] * any(box.position is None for box in boxes)

    by_depth = sorted(range(len(boxes)), key=lambda i: boxes[i].depth)
    entering = [" ".join(entering)] if sum(map(len, entering)) <= letters + 1 else entering
    lines = [line for part in entering for line in _folded(part, letters + 2, 2)]
    nodes = [_Node("input", used.index(entry), lines, style.END)]
    for i in by_depth:
        column = len(used) if boxes[i].position is None else used.index(axis.column(boxes[i].position))
        nodes.append(_group(f"g{i}", boxes[i], column, arrows, letters, direction))
    nodes.append(_Node("output", len(used) - 1, _folded(output, letters + 4, 4), style.END))

    number = {boxes[i].name: n + 1 for n, i in enumerate(by_depth)}
    ends = {
        i: (0 if a.sender is None else number[a.sender], len(nodes) - 1 if a.reader is None else number[a.reader])
        for i, a in enumerate(arrows)
        if a.sender is None or a.sender != a.reader
    }
    largest = max((abs(arrows[i].share) for i in ends), default=0) or 1
    wires = []
    for i, pair in ends.items():
        weight = abs(arrows[i].share) / largest
        thickness = THINNEST + (THICKEST - THINNEST) * weight
        wires.append(Wire(min(pair), max(pair), weight, thickness, _width(_share(arrows[i], direction)) + 4))
    blocks = [Block(row, node.column, node.width) for row, node in zip(_rows(nodes, wires), nodes, strict=True)]
    n_columns = sum(is_column for _, is_column in words)
    bands = [max(node.width for node in nodes if node.column == c) + 14 for c in range(n_columns)]
    layout = lay_out(blocks, wires, _spacing(words, bands))
    levels = _levels(nodes, blocks, layout)

    dot = style.digraph("explanation", layout="nop2", outputorder="nodesfirst")
    tops = [max(levels[block.row][1] for block in blocks if block.column == c) for c in range(n_columns)]
    if not one_column:
        _draw_axis(dot, words, layout.columns, bands, tops)
    centres = [sum(levels[block.row]) / 2 for block in blocks]
    for node, y in zip(nodes, centres, strict=True):
        text = table([cell(f"<B>{escaped(line)}</B>" if bold else escaped(line))] for line, bold in node.lines)
        look = {"style": "rounded,filled", "fillcolor": node.fill, "color": node.outline, "id": node.id}
        _rectangle(dot, node.id, (layout.columns[node.column], y), (node.width, node.height), f"<{text}>", **look)
    for (i, (sender, reader)), wire, xs, row in zip(ends.items(), wires, layout.wires, layout.label_rows, strict=True):
        start, end = centres[wire.low] + nodes[wire.low].height / 2, centres[wire.high] - nodes[wire.high].height / 2
        raises = arrows[i].share * direction >= 0
        words_on_it = small(_share(arrows[i], direction), TEXT, style.POSITIVE if raises else style.NEGATIVE_TEXT)
        dot.edge(
            nodes[sender].id,
            nodes[reader].id,
            f"<{table([[cell(words_on_it)]], **PILL)}>",
            id=f"a{i}",
            pos=_spline(xs, levels, start, end, upward=sender < reader, head=ARROWHEAD + wire.thickness / 2),
            lp=f"{xs[row]:.0f},{sum(levels[row]) / 2:.0f}",
            color=style.POSITIVE if raises else style.NEGATIVE,
            style="solid" if raises else "dashed",
            penwidth=f"{wire.thickness:.1f}",
            arrowsize=f"{0.75 - 0.3 * wire.weight:.2f}",
        )
    if caption:
        signs = [style.swatch(style.POSITIVE), cell(small("raises the score", 12))]
        signs += [style.swatch(style.NEGATIVE, dashed=True), cell(small("lowers it", 12))]
        ports = style.port_key(arrow.port for arrow in arrows)
        legend = [style.centred(signs), *(small(line, 12) for line in (*LEGEND, ports) if line)]
        dot.attr(label=style.caption(caption, *legend, width=58), labelloc="b")
    return dot


def bare(token: str) -> str:
    """A token in a box, where its leading space would only be in the way."""
    return f'"{pictured(token.strip(" ")) or "␣"}"'


def _group(name: str, box: Box, column: int, arrows: Sequence[Arrow], letters: int, direction: int) -> _Node:
    if len(box.name) <= 2:
        lines = _folded(f"{box.name}: {box.role}" if box.role else box.name, letters + 1, 3, bold=True)
    else:
        lines = _folded(box.name, letters, 3, bold=True) + _folded(box.role, letters, 2)
    for shown in range(len(box.members), -1, -1):
        rest = [f"+{len(box.members) - shown}\xa0more"] * (shown < len(box.members))
        if len(members := textwrap.wrap(" ".join(box.members[:shown] + rest), letters + 2)) <= 2:
            break
    lines += [(line, False) for line in members]
    lines += [line for note in box.notes for line in _folded(note, letters + 3, 2)]
    lines += [(f"within: {_share(a, direction)}", False) for a in arrows if a.sender == a.reader == box.name]
    fill, outline = (style.RAISES, style.POSITIVE) if box.sign * direction > 0 else (style.LOWERS, style.NEGATIVE)
    return _Node(name, column, lines, style.MLP if box.mlp else fill, outline)


def _input(
    tokens: Sequence[str], changed: Sequence[int], baseline: Sequence[str] | None, copies: Sequence[Sequence[int]]
) -> list[str]:
    """What differs, in phrases that may each have a line. The box is over one place, so it says if there are more."""
    everywhere = differences(tokens, baseline, copies) if baseline else []
    pairs, places = list(dict.fromkeys(everywhere)), [f"(at {len(everywhere)} places)"] * (len(everywhere) > 1)
    if len(pairs) == 1 and not all(pairs[0]):
        ((ours, theirs),) = pairs
        return [f'with "{ours.strip()}"' if ours else f'without "{theirs.strip()}"', *places]
    if not pairs:
        masked = as_typed([tokens[i] for i in changed]).strip()
        return [f'input "{masked}"' if 0 < len(changed) < 4 else "input"]
    ours, theirs = (" … ".join(text.strip() or "␣" for text in side if text) for side in zip(*pairs, strict=True))
    is_blanked = not theirs.replace("<mean>", "").strip(" …")
    return [f'"{ours}",', "not blanked" if is_blanked else f'not "{theirs}"', *places]


def _folded(text: str, letters: int, most: int, bold: bool = False) -> list[tuple[str, bool]]:
    """A quoted token keeps its opening quote and space."""
    whole = pictured(text.replace("\xa0", " ")).replace(' " ', ' "\xa0')
    return [(line, bold) for line in textwrap.wrap(whole, letters, max_lines=most, placeholder=" …")]


def _share(arrow: Arrow, direction: int) -> str:
    """A share of a negative effect has no plus sign, since it lowers the score."""
    percent = f"{arrow.share:{'+' * (direction > 0)}.{int(abs(arrow.share) < 0.0095)}%}"
    return f"{arrow.port} {percent}".strip().replace("-", "−")


def _width(text: str, bold: bool = False) -> float:
    """An estimate, generous enough for the wide font that stands in where there is no Helvetica."""

    def ems(letter: str) -> float:
        wide = unicodedata.east_asian_width(letter) in "WF" or letter in "mwMW%+−…@<>=#&~^↑↓↵"
        return 0.97 if wide else 0.37 if letter in " .,:;'ijlft\xa0" else 0.73 if letter.isupper() else 0.63

    return TEXT * (1.12 if bold else 1) * sum(map(ems, text))


def _rows(nodes: Sequence[_Node], wires: Sequence[Wire]) -> list[int]:
    """Nodes come in order of depth. Each is above those before it that it is joined to or shares a column with."""
    rows: list[int] = []
    for n, node in enumerate(nodes):
        below = [wire.low for wire in wires if wire.high == n]
        below += [m for m in range(n) if m == 0 or nodes[m].column == node.column or n == len(nodes) - 1]
        rows.append(max((rows[m] + 2 for m in below), default=0))
    return rows


def _spacing(words: Sequence[tuple[str, bool]], bands: Sequence[float]) -> list[float]:
    """Columns leave room for their boxes, and for the text between their tokens."""
    places = [i for i, (_, is_column) in enumerate(words) if is_column]
    widths = [_width(*word) + 8 for word in words]
    return [
        max(sum(widths[a : b + 1]) - (widths[a] + widths[b]) / 2, (left + right) / 2 + 12)
        for (a, b), (left, right) in zip(pairwise(places), pairwise(bands), strict=True)
    ]


def _levels(nodes: Sequence[_Node], blocks: Sequence[Block], layout: Layout) -> list[tuple[float, float]]:
    """The bottom and top of each row. The gap between two rows of boxes is taller if an edge runs far across it."""
    heights = []
    for row in range(blocks[-1].row + 1):
        if row % 2:
            runs = [abs(xs[row + 1] - xs[row]) + abs(xs[row] - xs[row - 1]) for xs in layout.wires if row in xs]
            heights.append(GAP + 0.16 * max(runs, default=0))
        else:
            heights.append(max(node.height for node, block in zip(nodes, blocks, strict=True) if block.row == row))
    return list(pairwise(accumulate(heights, initial=0.0)))


def _draw_axis(
    dot: graphviz.Digraph,
    words: Sequence[tuple[str, bool]],
    xs: Sequence[float],
    bands: Sequence[float],
    tops: Sequence[float],
) -> None:
    """A pale band rises from each token that has a column."""
    for c, (x, width, top) in enumerate(zip(xs, bands, tops, strict=True)):
        look = {"style": "rounded,filled", "fillcolor": style.BAND, "color": style.BAND}
        _rectangle(dot, f"band{c}", (x, top / 2), (width, top + 14), "", **look)
    edges = [_width(text, True) / 2 for text, is_column in words if is_column]
    c = 0
    for i, (text, is_column) in enumerate(words):
        text = pictured(text)
        if is_column:
            x, c = xs[c], c + 1
            label = table([[cell(f"<B>{escaped(text)}</B>", border=2, sides="T", color=style.INK, cellpadding=3)]])
        else:
            right = xs[c] - edges[c]
            x = (xs[c - 1] + edges[c - 1] + right) / 2 if c else right - _width(text) / 2 - 8
            label = small(text, TEXT)
        dot.node(f"t{i}", f"<{label}>", pos=f"{x:.0f},{AXIS}")


def _rectangle(
    dot: graphviz.Digraph, name: str, centre: tuple[float, float], size: tuple[float, float], label: str, **look: str
) -> None:
    inches = {"width": f"{size[0] / 72:.2f}", "height": f"{size[1] / 72:.2f}"}
    dot.node(
        name,
        label,
        shape="box",
        fixedsize="shape",
        margin="0",
        pos=f"{centre[0]:.0f},{centre[1]:.0f}",
        **inches,
        **look,
    )


def _spline(
    xs: dict[int, float], levels: Sequence[tuple[float, float]], start: float, end: float, upward: bool, head: float
) -> str:
    """As Graphviz writes a spline. An edge is upright beside boxes, and bends only in the gaps between their rows."""
    rows = sorted(xs)
    knots = [(xs[rows[0]], start + head * (not upward), 0.0)]  # x, y and dx/dy
    for row in rows[1::2]:
        (bottom, top), before, after = levels[row], xs[row] - xs[row - 1], xs[row + 1] - xs[row]
        slope = 4 * before * after / (before + after) / (top - bottom) if before * after > 0 else 0
        knots += [(xs[row - 1], bottom, 0.0)] * (bottom > knots[-1][1])
        knots.append((xs[row], (bottom + top) / 2, max(-STEEPEST, min(STEEPEST, 1.5 * slope))))
        knots += [(xs[row + 1], top, 0.0)] * (top < end - head * upward)
    knots.append((xs[rows[-1]], end - head * upward, 0.0))
    points = [knots[0][:2]]
    for (x0, y0, slope0), (x1, y1, slope1) in pairwise(knots):
        rise = (y1 - y0) * 0.5
        points += [(x0 + slope0 * rise, y0 + rise), (x1 - slope1 * rise, y1 - rise), (x1, y1)]
    tip = (xs[rows[-1]], end - head + ARROWHEAD) if upward else (xs[rows[0]], start + head - ARROWHEAD)
    return "e," + " ".join(f"{x:.1f},{y:.1f}" for x, y in [tip, *(points if upward else points[::-1])])
