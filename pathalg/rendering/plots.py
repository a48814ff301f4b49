"""Results -> matplotlib figures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pathalg.errors import PathalgError
from pathalg.rendering.style import FAINT, INK, MUTED, NEGATIVE, POSITIVE
from pathalg.results.figures import Faithfulness, Patch, Sum, Sweep
from pathalg.results.ranking import Ranking
from pathalg.text import quoted, visible

if TYPE_CHECKING:
    from pathalg.analyses.attention import Attention
    from pathalg.analyses.factored import FactoredMatrix
    from pathalg.analyses.heads import Heads
    from pathalg.analyses.ngrams import Bigrams, Trigrams
    from pathalg.analyses.orders import Orders
    from pathalg.analyses.scores import Scores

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
WIDTH, MAX_BARS, MAX_PANELS, MAX_TICKS = 4.8, 200, 200, 64
SIGNED = LinearSegmentedColormap.from_list("signed", [NEGATIVE, "white", POSITIVE])
UNSIGNED = LinearSegmentedColormap.from_list("unsigned", ["white", POSITIVE])


def waterfall(ranking: Ranking) -> Figure:
    labels = [*(str(row.path) for row in ranking), "all other paths"]
    values = [*(row.value for row in ranking), ranking.remainder]
    return _bars([*labels, "total"], [*values, ranking.total], ranking._question.explained(), "", accumulate=True)


def sums(result: Sum) -> Figure:
    groups = result.groups or {result.pattern: result.value}
    return _bars(list(groups), list(groups.values()), result._question.explained(), f"by {result.by}" * bool(result.by))


def patch(result: Patch) -> Figure:
    return _bars(
        ["clean", "patched", "baseline"],
        [result.clean, result.patched, result.baseline],
        result.measure,
        result.pattern,
    )


def scores(result: Scores) -> Figure:
    if result.total is None or result.remainder is None:
        counts = [math.log10(family["count"]) for family in result.families]
        return _bars(
            [family["family"] for family in result.families], counts, "log10 of the number of terms", result.head
        )
    labels = [*(f"{pair['query']}  ·  {pair['key']}" for pair in result.pairs), "all other pairs", "total"]
    values = [*(pair["value"] for pair in result.pairs), result.remainder, result.total]
    return _bars(
        labels, values, f"score of {result.head} from {result.query} to {result.key}", "query path · key path", True
    )


def bigrams(result: Bigrams) -> Figure:
    pairs = [
        (r["token"], *pair) for r in result.rows for pair in zip(r["outputs"][:2], r["probabilities"], strict=False)
    ]
    return _bars(
        [f"{quoted(a)} → {quoted(b)}" for a, b, _ in pairs],
        [p for *_, p in pairs],
        "probability by the direct path",
        "",
    )


def trigrams(result: Trigrams) -> Figure:
    labels = [
        f"{r['head']}: {quoted(r['source'])} … {quoted(r['destinations'][0])} → {quoted(r['outputs'][0])}"
        for r in result.rows
    ]
    return _bars(labels, [row["score"] for row in result.rows], "max QK · max OV · p^0.1", "")


def spectrum(matrix: FactoredMatrix) -> Figure:
    figure, axes = _figure(2.8, "".join(matrix._about[:1]))
    axes.plot(matrix.svd()[1].tolist(), ".-", color=POSITIVE)
    axes.set(xlabel="index", ylabel="singular value", ylim=(0, None))
    return figure


def loss_by_order(result: Orders) -> Figure:
    figure, axes = _figure(2.8, "Loss with the paths up to each order")
    names = ["none\n(uniform)", *map(str, range(len(result.losses)))]
    bars = axes.bar(names, [result.uniform_loss, *result.losses], color=[FAINT] + [POSITIVE] * len(result.losses))
    axes.bar_label(bars, fmt="%.2f" if len(names) < 9 else "%.1f", fontsize=8)
    axes.axhline(
        result.model_loss, color=INK, linestyle=":", linewidth=1, label=f"whole model: {result.model_loss:.2f}"
    )
    axes.set(xlabel="highest order kept", ylabel="loss (nats)")
    axes.margins(y=0.2)
    axes.legend(frameon=False, loc="upper right")
    return figure


def faithfulness(result: Faithfulness) -> Figure:
    figure, axes = _figure(3, "Faithfulness by real patching")
    shares = [100 * point.share for point in result.points]
    axes.axhline(1, color=FAINT, linewidth=1)
    axes.plot(shares, [p.faithfulness for p in result.points], "o-", color=POSITIVE, label="top edges")
    axes.plot(shares, [p.random for p in result.points], "s--", color=NEGATIVE, label="random edges", markersize=4)
    axes.set(xscale="log", xlabel="edges kept (%)", ylabel="share of the change recovered")
    axes.set_xticks(shares, [f"{share:g}" for share in shares])
    axes.minorticks_off()
    axes.legend(frameon=False)
    return figure


def attention(result: Attention) -> Figure:
    count = len(result.tokens)
    side = min(10, max(WIDTH, 1.6 + 0.15 * count))
    figure, axes = _figure(side * 0.88, result._title(), side)
    image = axes.imshow(result.pattern.numpy(), cmap=UNSIGNED, vmin=0)
    ticks = range(0, count, math.ceil(count / MAX_TICKS))
    labels = [_safe(result.tokens[i][:20]) for i in ticks]
    axes.set_xticks(ticks, labels, rotation=90)
    axes.set_yticks(ticks, labels)
    axes.set(xlabel="source", ylabel="destination")
    figure.colorbar(image, shrink=0.7)
    return figure


def sweep_map(result: Sweep) -> Figure:
    figure, axes = _figure(3.8, f"Effect of patching\n{_safe(result.pattern[:60])}")
    _layer_by_head(figure, axes, {name: patch.effect for name, patch in result.patches.items()})
    return figure


def head_maps(result: Heads) -> Figure:
    figure = Figure((WIDTH * 1.35, 5.2), layout="constrained")
    keys = ("copying", "previous_token", "duplicate_token", "induction")
    for axes, key in zip(figure.subplots(2, 2).flat, keys, strict=True):
        axes.set_title(key.replace("_", " "))
        _layer_by_head(figure, axes, {head["head"].split()[-1]: head[key] for head in result.heads}, 1.0)
    return figure


def head_scatter(result: Heads) -> Figure:
    heads = [head for head in result.heads if head["induction_qk"] is not None]
    if not heads:
        raise PathalgError("this plot is of heads that have an earlier layer: use the view eigenvalues or maps")
    figure, axes = _figure(4, "Induction heads match tokens and copy them")
    for line in (axes.axhline, axes.axvline):
        line(0, color=FAINT, linewidth=1, zorder=0)
    x, y, strength = ([head[key] for head in heads] for key in ("induction_qk", "copying", "induction"))
    points = axes.scatter(x, y, c=strength, cmap=UNSIGNED, vmin=0, vmax=1, edgecolors=MUTED, linewidths=0.6, s=42)
    axes.set(xlim=(-1.1, 1.35), ylim=(-1.1, 1.1), xlabel="QK term through the previous-token head, Σλ / Σ|λ|")
    axes.set(ylabel="OV circuit, Σλ / Σ|λ|", xticks=[-1, -0.5, 0, 0.5, 1])
    named = sorted(heads, key=lambda head: -head["induction"])[:8]
    floor = 1.17
    for head in sorted((h for h in named if h["induction"] >= 0.3), key=lambda h: -h["copying"]):
        floor = min(head["copying"], floor - 0.11)  # labels stack down the right margin
        leader = {"arrowstyle": "-", "color": FAINT, "linewidth": 0.7}
        axes.annotate(
            head["head"], (head["induction_qk"], head["copying"]), (1.13, floor), va="center", arrowprops=leader
        )
    figure.colorbar(points, label="induction score", shrink=0.8)
    return figure


def eigenvalues(result: Heads) -> Figure:
    count = len(result.heads)
    if count > MAX_PANELS:
        raise PathalgError(
            f"{count} heads are over the {MAX_PANELS} that can be read: name a head, or use the view maps"
        )
    across = min(count, 4 if count <= 32 else 12)
    down, side = math.ceil(count / across), 1.2 if count > 1 else 3
    figure = Figure((across * side, down * (side + 0.1) + 0.45), layout="constrained")
    figure.suptitle("OV eigenvalues, and Σλ / Σ|λ|\nTo the right of the axis they copy.", fontsize=10)
    for i, head in enumerate(result.heads):
        axes, values = figure.add_subplot(down, across, i + 1), result._eigenvalues[head["head"]]
        reach = 1.1 * float(values.abs().max()) or 1.0
        for line in (axes.axhline, axes.axvline):
            line(0, color=FAINT, linewidth=0.8, zorder=0)
        colours = [POSITIVE if real > 0 else NEGATIVE for real in values.real.tolist()]
        axes.scatter(values.real.tolist(), values.imag.tolist(), s=7, c=colours, linewidths=0)
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
        axes.set_title(f"{head['head']}: {head['copying']:+.2f}", fontsize=9)
        axes.axis("off")
    return figure


def _figure(height: float, title: str, width: float = WIDTH) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title("\n".join(_safe(line[:70]) for line in title.split("\n")))
    return figure, axes


def _bars(labels: Sequence[str], values: Sequence[float], axis: str, title: str, accumulate: bool = False) -> Figure:
    """With `accumulate` each bar starts where the last one ended, and the final one is their total."""
    if len(labels) > MAX_BARS + 2:
        raise PathalgError(
            f"this plot would have {len(labels):,} bars, and over {MAX_BARS} cannot be read: ask for fewer"
        )
    names = [_safe(label[:90]) for label in labels]
    figure, axes = _figure(0.9 + 0.19 * len(names), title, max(WIDTH, 3 + 0.07 * max(map(len, names), default=0)))
    starts = [sum(values[:i]) if accumulate and i < len(values) - 1 else 0 for i in range(len(values))]
    colours = [POSITIVE if value >= 0 else NEGATIVE for value in values]
    bars = axes.barh(
        range(len(names)), values, left=starts, color=[*colours[:-2], FAINT, MUTED] if accumulate else colours
    )
    for bar, start, value in zip(bars, starts, values, strict=True):
        bar.sticky_edges.x.clear()
        end = (max(start, start + value), bar.get_y() + bar.get_height() / 2)
        axes.annotate(f"{value:+.3g}", end, (3, 0), textcoords="offset points", va="center", fontsize=8)
    low, high = axes.get_xlim()
    axes.set(xlim=(low, high + 0.22 * (high - low)), ylim=(len(names) - 0.4, -0.6))
    axes.set_yticks(range(len(names)), names)
    axes.axvline(0, color=INK, linewidth=0.6)
    figure.supxlabel(_safe(axis[:75]), fontsize=9)
    return figure


def _layer_by_head(figure: Figure, axes: Axes, values: dict[str, float], reach: float | None = None) -> None:
    """MLPs, if there are any, take a last column."""
    places = {name: name.removeprefix("m").partition(".") for name in values}
    n_heads = max((int(head) + 1 for _, _, head in places.values() if head), default=0)
    layers = sorted({int(layer) for layer, _, _ in places.values()})
    mlps = any(not head for _, _, head in places.values())
    grid = [[math.nan] * (n_heads + mlps) for _ in range(layers[0], layers[-1] + 1)]
    for name, (layer, _, head) in places.items():
        grid[int(layer) - layers[0]][int(head) if head else n_heads] = values[name]
    reach = reach or max(map(abs, values.values())) or 1.0
    extent = (-0.5, len(grid[0]) - 0.5, layers[0] - 0.5, layers[-1] + 0.5)
    colours = SIGNED.with_extremes(bad=FAINT)
    figure.colorbar(
        axes.imshow(grid, colours, vmin=-reach, vmax=reach, origin="lower", extent=extent, aspect="auto"), ax=axes
    )
    ticks = range(0, n_heads, math.ceil(n_heads / 12) or 1)
    axes.set_xticks([*ticks, *[n_heads] * mlps], [*map(str, ticks), *["m"] * mlps])
    axes.yaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    axes.set(xlabel="head", ylabel="layer")
    # In greyscale the two hues look alike, so strong cells also show their sign.
    for y, row in enumerate(grid if len(grid) * len(grid[0]) <= 600 else ()):
        for x, value in enumerate(row):
            if abs(value) > 0.25 * reach:
                axes.text(
                    x,
                    y + layers[0],
                    "+" if value > 0 else "-",
                    ha="center",
                    va="center",
                    color="white" if value > 0.5 * reach else INK,
                )


def _safe(text: str) -> str:
    """A character that the font lacks is spelt out, rather than drawn as a box."""
    return "".join(
        c if _has_glyph(c) else c.encode("unicode_escape").decode() for c in visible(text.replace("\xa0", " "))
    )


@cache
def _has_glyph(character: str) -> bool:
    return bool(
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_char_index(ord(character))
    )
