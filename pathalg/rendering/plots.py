"""Results -> matplotlib figures."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from pathalg.errors import PathalgError
from pathalg.facade import inner
from pathalg.model.nodes import Node, Position
from pathalg.paths.notation import EVERYTHING
from pathalg.rendering.charts import (
    MAX_TICKS,
    UNSIGNED,
    WIDTH,
    bars,
    draw_layer_by_head,
    layer_by_head,
    layer_by_position,
    new_figure,
    paired_bars,
    tick_labels,
)
from pathalg.rendering.style import FAINT, INK, MUTED, NEGATIVE, POSITIVE
from pathalg.results.explanation import Explanation, route_label
from pathalg.results.figures import Faithfulness, Grid, Patch, Sum, Sweep, shown_groups
from pathalg.results.ranking import Ranking
from pathalg.results.readings import NODES_SHOWN, Comparison, Decoded, Nodes
from pathalg.text import quoted
from pathalg.types import Record

if TYPE_CHECKING:
    from pathalg.analyses.attention import Attention
    from pathalg.analyses.factored import FactoredMatrix
    from pathalg.analyses.heads import Heads
    from pathalg.analyses.neuron import Neuron
    from pathalg.analyses.ngrams import Bigrams, Trigrams
    from pathalg.analyses.orders import Orders
    from pathalg.analyses.scores import Scores

MAX_PANELS, MAX_LABELS = 200, 12
COINCIDENT = 0.04  # heads this close in the scatter share a label


def waterfall(ranking: Ranking) -> Figure:
    labels = [*(str(row.path) for row in ranking), "all other paths"]
    values = [*(row.value for row in ranking), ranking.remainder]
    return bars([*labels, "total"], [*values, ranking.total], inner(ranking).question.explained(), "", accumulate=True)


def sums(result: Sum) -> Figure:
    groups = shown_groups(result) or {result.pattern: result.value}
    labels = tick_labels(list(groups)) if result.by == "token" else list(groups)
    return bars(labels, list(groups.values()), inner(result).explained(), f"by {result.by}" * bool(result.by))


def patch(result: Patch) -> Figure:
    return bars(
        ["clean", "patched", "baseline"],
        [result.clean, result.patched, result.baseline],
        result.measure,
        result.pattern,
    )


def scores(result: Scores) -> Figure:
    if result.total is None or result.remainder is None:
        counts = [math.log10(family["count"]) for family in result.families]
        return bars(
            [family["family"] for family in result.families], counts, "log10 of the number of terms", result.head
        )
    labels = [*(f"{pair['query']}  ·  {pair['key']}" for pair in result.pairs), "all other pairs", "total"]
    values = [*(pair["value"] for pair in result.pairs), result.remainder, result.total]
    return bars(
        labels, values, f"score of {result.head} from {result.query} to {result.key}", "query path · key path", True
    )


def bigrams(result: Bigrams) -> Figure:
    pairs = [
        (r["token"], *pair) for r in result.rows for pair in zip(r["outputs"][:2], r["probabilities"], strict=False)
    ]
    return bars(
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
    return bars(labels, [row["score"] for row in result.rows], "max QK · max OV · p^0.1", "")


def spectrum(matrix: FactoredMatrix) -> Figure:
    figure, axes = new_figure(2.8, "".join(inner(matrix)[:1]))
    axes.plot(matrix.svd()[1].tolist(), ".-", color=POSITIVE)
    axes.set(xlabel="index", ylabel="singular value", ylim=(0, None))
    return figure


def loss_by_order(result: Orders) -> Figure:
    figure, axes = new_figure(2.8, "Loss with the paths up to each order")
    names = ["none\n(uniform)", *map(str, range(len(result.losses)))]
    drawn = axes.bar(names, [result.uniform_loss, *result.losses], color=[FAINT] + [POSITIVE] * len(result.losses))
    axes.bar_label(drawn, fmt="%.2f" if len(names) < 9 else "%.1f", fontsize=8)
    axes.axhline(
        result.model_loss, color=INK, linestyle=":", linewidth=1, label=f"whole model: {result.model_loss:.2f}"
    )
    axes.set(xlabel="highest order kept", ylabel="loss (nats)")
    axes.margins(y=0.2)
    axes.legend(frameon=False, loc="upper right")
    return figure


def faithfulness(result: Faithfulness) -> Figure:
    figure, axes = new_figure(3, "Faithfulness by real patching")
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
    figure, axes = new_figure(side * 0.88, inner(result), side)
    image = axes.imshow(result.pattern.numpy(), cmap=UNSIGNED, vmin=0)
    ticks = range(0, count, math.ceil(count / MAX_TICKS))
    labels = tick_labels(result.tokens)[:: ticks.step]
    axes.set_xticks(ticks, labels, rotation=90)
    axes.set_yticks(ticks, labels)
    axes.set(xlabel="source", ylabel="destination")
    figure.colorbar(image, shrink=0.7)
    return figure


def sweep_map(result: Sweep) -> Figure:
    effects = {name: patch.effect for name, patch in result.patches.items()}
    layout, title = inner(result), f"Effect of patching\n{result.pattern[:60]}"
    if isinstance(layout, Grid):
        values = {layout.cells[name]: effect for name, effect in effects.items()}
        title = "Effect of patching the residual stream" if result.pattern == EVERYTHING else title
        return layer_by_position(values, layout.rows, layout.columns, title, "effect")
    wholes = {node: effects[name] for name in effects if not (node := layout[name]).is_part}
    if len(wholes) == len(effects):
        return layer_by_head(wholes, title)
    largest = sorted(effects, key=lambda name: -abs(effects[name]))[:NODES_SHOWN]
    return bars(largest, [effects[name] for name in largest], "effect", title)


def routes(result: Explanation) -> Figure:
    labels = [*(route_label(result, route) for route in result.routes), "all other routes", "total"]
    values = [*(route.value for route in result.routes), result.remainder, result.total]
    return bars(labels, values, inner(result).question.explained(), _group_key(result), accumulate=True)


def _group_key(result: Explanation) -> str:
    """Each group's largest members, two groups to a line."""
    keys = [f"{g.name[:12]}: {' '.join(g.members[:3])}{' …' * (len(g.members) > 3)}" for g in result.groups]
    return "\n".join("    ".join(keys[i : i + 2]) for i in range(0, len(keys), 2))


def node_map(result: Nodes) -> Figure:
    """Split nodes have no place in a map."""
    if inner(result).split:
        return node_bars(result)
    return nodes_by_head(result) if list(inner(result).columns) in ([None], []) else nodes_by_position(result)


def _by_component(result: Nodes) -> Iterator[tuple[Node, Position | None, float]]:
    """A dictionary on the stream is no component. An MLP is one, whether it is a step or a source."""
    for _, node, position, value, _ in map(inner(result).entry, range(inner(result).size)):
        if node.is_component:
            yield node, position, value


def nodes_by_head(result: Nodes) -> Figure:
    values: dict[Node, float] = defaultdict(float)
    for component, _, value in _by_component(result):
        values[component] += value
    return layer_by_head(values, f"Sum of the paths through each head and MLP\n{_subset(result)}".strip())


def nodes_by_position(result: Nodes) -> Figure:
    listed = inner(result)
    if None in listed.columns:
        raise PathalgError("this map needs nodes with positions: give --positions")
    values: dict[tuple[str, str], float] = defaultdict(float)
    depths = {}
    for component, position, value in _by_component(result):
        row = f"heads {component.layer}" if component.is_head else str(component)
        values[row, listed.columns[position]] += value
        depths[row] = component.layer, component.kind.key == "m"
    rows = sorted(depths, key=depths.__getitem__)
    columns = [column for column in listed.columns.values() if any((row, column) in values for row in rows)]
    return layer_by_position(
        values, rows, columns, f"Sum of the paths through each layer\n{_subset(result)}".strip(), "value"
    )


def node_bars(result: Nodes) -> Figure:
    shown = result.nodes[: inner(result).top or NODES_SHOWN]
    return bars(
        [node["node"] for node in shown],
        [node["value"] for node in shown],
        "sum of the paths through it",
        f"The largest nodes\n{_subset(result)}".strip(),
    )


def _subset(result: Nodes | Comparison) -> str:
    return "" if result.pattern == EVERYTHING else result.pattern[:60]


def decoded(result: Decoded) -> Figure:
    tokens = [*result.raises, *reversed(result.lowers)]
    return bars(
        [quoted(t["token"]) for t in tokens], [t["value"] for t in tokens], "share of the centred logit", result.pattern
    )


def neuron(result: Neuron) -> Figure:
    tokens = [*result.raises, *reversed(result.lowers)]
    return bars(
        [quoted(t["token"]) for t in tokens],
        [t["value"] for t in tokens],
        "centred logit, for an activation of 1",
        result.name,
    )


def comparison(result: Comparison) -> Figure:
    first, second = inner(result)
    names = ("first", "second")
    if first.model != second.model:
        names = (first.model, second.model)
    elif first.target != second.target:
        names = (f"first: {first.target}", f"second: {second.target}")
    title = f"The largest paths of two runs\n{_subset(result)}".strip()
    columns = ([row[key] for row in result.paths] for key in ("path", "first", "second"))
    return paired_bars(next(columns), next(columns), next(columns), names, "value", title)


def head_maps(result: Heads) -> Figure:
    figure = Figure((WIDTH * 1.35, 5.2), layout="constrained")
    keys = ("copying", "previous_token", "duplicate_token", "induction")
    for axes, key in zip(figure.subplots(2, 2).flat, keys, strict=True):
        axes.set_title(key.replace("_", " "))
        scored = zip(inner(result), result.heads, strict=True)
        draw_layer_by_head(figure, axes, {heads[-1]: scores[key] for heads, scores in scored}, 1.0)
    return figure


def head_scatter(result: Heads) -> Figure:
    heads = [head for head in result.heads if head["induction_qk"] is not None]
    if not heads:
        raise PathalgError("this plot is of heads that have an earlier layer: use the view eigenvalues or maps")
    figure, axes = new_figure(4, "Induction heads match tokens and copy them")
    for line in (axes.axhline, axes.axvline):
        line(0, color=FAINT, linewidth=1, zorder=0)
    heads.sort(key=lambda head: head["induction"])  # so that the strongest are drawn on top
    x, y, strength = ([head[key] for head in heads] for key in ("induction_qk", "copying", "induction"))
    points = axes.scatter(x, y, c=strength, cmap=UNSIGNED, vmin=0, vmax=1, edgecolors=MUTED, linewidths=0.6, s=42)
    left, bottom = (min(0, *values) - 0.1 for values in (x, y))
    axes.set(xlabel="QK term through the previous-token head, Σλ / Σ|λ|", ylabel="OV circuit, Σλ / Σ|λ|")
    axes.set(xticks=[-1, -0.5, 0, 0.5, 1], xlim=(left, 1 + 0.5 * (1 - left)), ylim=(bottom, 1.1))
    line_height, floor = 0.055 * (1.1 - bottom), 1.1
    for group in _coincident(heads[-MAX_LABELS:]):  # labels stack down the right margin
        lines = textwrap.wrap(", ".join(head["head"] for head in group), 14)
        lines += [f"({len(group)} coincide)"] * (len(group) > 1)
        point = (group[0]["induction_qk"], group[0]["copying"])
        top = min(point[1] + line_height / 2, floor)
        floor = top - line_height * (len(lines) + 0.3)
        leader = {
            "arrowstyle": "-",
            "color": MUTED,
            "linewidth": 0.5,
            "relpos": (0, 1 - 0.5 / len(lines)),
            "shrinkB": 4,
        }
        axes.annotate("\n".join(lines), point, (1.1, top), va="top", arrowprops=leader)
    figure.colorbar(points, label="induction score", shrink=0.8)
    return figure


def _coincident(heads: list[Record]) -> list[list[Record]]:
    """The heads, gathered where their points would hide each other, from the top of the scatter down."""
    groups: dict[tuple[float, float], list[Record]] = {}
    for head in sorted(heads, key=lambda head: -head["copying"]):
        point = (head["induction_qk"], head["copying"])
        near = next((other for other in groups if math.dist(point, other) < COINCIDENT), point)
        groups.setdefault(near, []).append(head)
    return [sorted(group, key=lambda head: (len(head["head"]), head["head"])) for group in groups.values()]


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
    for i, (head, values) in enumerate(zip(result.heads, inner(result).values(), strict=True)):
        axes = figure.add_subplot(down, across, i + 1)
        reach = 1.1 * float(values.abs().max()) or 1.0
        for line in (axes.axhline, axes.axvline):
            line(0, color=FAINT, linewidth=0.8, zorder=0)
        colours = [POSITIVE if real > 0 else NEGATIVE for real in values.real.tolist()]
        axes.scatter(values.real.tolist(), values.imag.tolist(), s=7, c=colours, linewidths=0)
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
        axes.set_title(f"{head['head']}: {head['copying']:+.2f}", fontsize=9)
        axes.axis("off")
    return figure
