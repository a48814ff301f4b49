"""The part of an explanation that says where paths start, when the baseline is another model."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pathalg.analyses.explanation.wording import joined, percent
from pathalg.errors import PathalgError
from pathalg.records import Holds
from pathalg.rendering.table import Formatted, Table
from pathalg.text import number, unbroken, visible
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pathalg.analyses.explanation.result import Explanation

LISTED, NAMED, DRAWN = 6, 4, 12  # components in a table, in a sentence, and in a plot
LEAST = 0.05  # the share for which a component is named in a sentence, or a route beside its source
ROUNDING = 1e-3  # of the effect
PROMPT = "the prompt"
RouteValue = Annotated[Record, Holds({"groups": list[str], "value": float})]
Responder = Annotated[Record, Holds({"node": str, "value": float, "direct": float})]


@dataclass(frozen=True)
class Source:
    """A place where the two runs start to differ."""

    node: str  # such as d9.9 or dm3, or `tok` and `pos` if the prompts differ too
    what: str  # in words
    kind: str  # what the sources of its kind are called together, such as "the MLPs"
    value: float  # the sum of the paths that start there
    direct: float  # of those that cross nothing
    patched: float | None  # for the largest, the mean effect of swapping it in each of the two models
    routes: list[RouteValue]  # for the largest, its part of each listed route, largest first

    def __paths__(self) -> str:
        return f"{self.node} ..."


@dataclass(frozen=True)
class Repair:
    """What taking components out does by itself, and how the rest of the model responds."""

    total: float  # the sum of the paths that start at what is taken out
    lost: float  # the part of that which those components wrote straight to the logits
    # The other components that respond most, each with the sum through it, and what it writes straight to the logits.
    responders: list[Responder]

    @property
    def made_up(self) -> float:
        return self.lost - self.total


def sentences(explanation: Explanation) -> list[str]:
    if explanation.repair is not None:
        return _about_repair(explanation, explanation.repair)
    return _about_sources(explanation, explanation.sources) if explanation.sources else []


def _about_repair(explanation: Explanation, repair: Repair) -> list[str]:
    assert explanation.question.baseline_model is not None
    without = explanation.question.baseline_model.without
    gone = joined(without) if len(without) <= NAMED else f"these {len(without)} components"
    lost = f"What {gone} wrote straight to the logits, {number(repair.lost)}, is lost directly."
    if any(source.kind == PROMPT for source in explanation.sources or ()):
        direct = f"of which {number(repair.lost)} is lost directly"
        lost = f"On the baseline's prompt, taking out {gone} accounts for {number(repair.total)}, {direct}."
    least = LEAST * max(abs(repair.lost), abs(repair.total))
    if abs(repair.made_up) <= least:
        return [lost, "The responses of later components add up to little."]

    def named(sign: float) -> str:
        large = [r for r in repair.responders if r["value"] * sign > 0 and abs(r["value"]) > least][:NAMED]
        return joined([unbroken(f"{r['node']} ({number(r['value'])})") for r in large])

    how = f", most of all through {leading}." if (leading := named(-repair.made_up)) else ", each by a little."
    if 0 < repair.made_up / (repair.lost or math.inf) <= 2:
        return [lost, f"Later components make up for {repair.made_up / repair.lost:.0%} of that{how}"]
    against = [f"Some is made up for through {others}."] if (others := named(repair.made_up)) else []
    return [lost, f"Another {number(-repair.made_up)} comes from how later components respond{how}", *against]


def _about_sources(explanation: Explanation, sources: list[Source]) -> list[str]:
    def sized(value: float) -> str:
        return percent(value / explanation.total, "") if explanation.has_shares else number(value)

    if len(live := [source for source in sources if abs(source.value) > ROUNDING * abs(explanation.scale)]) == 1:
        return [f"All of that starts at {live[0].what} ({live[0].node})."]
    by_kind: dict[str, float] = defaultdict(float)
    for source in live:
        by_kind[source.kind] += source.value
    large = [(kind, value) for kind, value in by_kind.items() if abs(value) >= LEAST * abs(explanation.scale)]
    kinds = [f"{sized(value)} starts at {kind}" for kind, value in sorted(large, key=lambda item: -abs(item[1]))]
    adding = [source for source in live if source.value / explanation.scale >= LEAST][:NAMED]
    named = [source.what + unbroken(f" ({sized(source.value)})") for source in adding]
    most = "The changes that carry most are" if named[1:] else "The change that carries most is"
    lines = [f"{most} in {joined(named)}."] if named else []
    return [*lines, f"In all, {joined(kinds)}."] if kinds and len(by_kind) < len(live) else lines


def tables(explanation: Explanation, most: int = LISTED) -> list[Table]:
    """For components that are taken out, how the others respond. Otherwise, the sources."""
    repair, sources = explanation.repair, explanation.sources or []
    found = [] if repair is None or not repair.responders else [_repair_table(repair, most)]
    if sources and (not found or any(source.kind == PROMPT for source in sources)):
        found.insert(0, _source_table(explanation, sources, most))
    return found


def _source_table(explanation: Explanation, sources: list[Source], most: int) -> Table:
    def sized(value: float | None) -> Formatted | None:
        if value is None:
            return None
        return Formatted(percent(value / explanation.total) if explanation.has_shares else number(value))

    def row(name: str, what: str, value: float, patched: float | None = None, routes: str = "") -> Record:
        size = "share" if explanation.has_shares else "value"
        return {
            "source": name,
            size: sized(value),
            "swapped": sized(patched),
            "what differs": what,
            "by routes": routes,
        }

    def by_routes(source: Source) -> str:
        parts = [("direct", source.direct), *((" ".join(map(visible, r["groups"])), r["value"]) for r in source.routes)]
        large = sorted((p for p in parts if p[0] and abs(p[1]) > LEAST * abs(source.value)), key=lambda p: -abs(p[1]))
        return ", ".join(unbroken(f"{name} {sized(value)}") for name, value in large[:3])

    shown, others = sources[:most], sources[most:]
    rows = [row(s.node, s.what, s.value, s.patched, by_routes(s)) for s in shown]
    return Table([], rows + [row(f"{len(others)} more", "", sum(s.value for s in others))] * bool(others), width=100)


def _repair_table(repair: Repair, most: int) -> Table:
    shown = repair.responders[:most]
    rest = repair.total - repair.lost - math.fsum(responder["direct"] for responder in shown)
    figures = [("lost directly", None, repair.lost), *((r["node"], r["value"], r["direct"]) for r in shown)]
    figures += [("all others", None, rest)]
    return Table([], [{"component": name, "through it": v, "what it writes": d} for name, v, d in figures], width=100)


def plot(explanation: Explanation) -> Figure:
    """A waterfall that ends at the effect."""
    from pathalg.rendering import charts

    question, repair = explanation.question, explanation.repair
    if explanation.sources is None or question.baseline_model is None:
        raise PathalgError("this view is of a change to the model: give --baseline-model or --baseline-without")
    title = f"{visible(question.model)} against {question.baseline_model.words(question.model)}"
    if repair is None:
        bars, total = {source.node: source.value for source in explanation.sources[:DRAWN]}, explanation.total
    else:
        largest = sorted(repair.responders, key=lambda responder: -abs(responder["direct"]))[:DRAWN]
        bars, total = {"lost directly": repair.lost} | {r["node"]: r["direct"] for r in largest}, repair.total
        title += "\nWhat each component writes straight to the logits"
    values = [*bars.values(), total - math.fsum(bars.values()), total]
    return charts.bars([*bars, "all others", "total"], values, question.explained(), title, accumulate=True)
