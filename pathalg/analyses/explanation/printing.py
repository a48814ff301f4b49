"""An explanation as text: one screen by default, and everything on request."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pathalg.analyses.cues import answer_lines, found_tables
from pathalg.analyses.explanation import starts
from pathalg.analyses.explanation.summary import sentences
from pathalg.analyses.explanation.verdict import NEAR_ZERO, SPREAD_THIN
from pathalg.analyses.explanation.wording import percent
from pathalg.questions.cues import FOUND
from pathalg.rendering.table import Formatted, Table
from pathalg.text import listed_tokens, number, quoted, unbroken, unbroken_quotes, visible, wrapped
from pathalg.types import Record

if TYPE_CHECKING:
    from pathalg.analyses.explanation.result import Explanation, Group, Route

LINES, COLUMNS = 40, 100  # one screen
MEMBERS_SHOWN, LOOKS_SHOWN = 16, 3
FEW_MEMBERS = 6
# Lines about each group's attention, and routes. With None, nothing is said of what a group does.
SIZES = ((3, 8), (2, 8), (1, 8), (1, 5), (1, 3), (0, 3), (None, 3))
MUCH = 0.2  # of the effect, for what lies outside the groups to be described unasked
LONGEST_HEADING = 2 * COLUMNS - 15  # characters, which fold into two lines


def screen(explanation: Explanation) -> str:
    """With as many routes, and lines about attention, as fit. Routes that were asked for are all listed."""
    was_asked = len(explanation.routes) > SIZES[0][1] or any(route.patched is not None for route in explanation.routes)
    for looks, routes in [(looks, None) for looks, _ in SIZES if looks] if was_asked else SIZES:
        text = "\n\n".join(table.text() for table in tables(explanation, looks, routes))
        if text.count("\n") < LINES:
            break
    return text


def tables(explanation: Explanation, looks: int | None = LOOKS_SHOWN, routes: int | None = None) -> list[Table]:
    question = explanation.question
    heading = question.lines(_effect(explanation), explanation.total)
    if (question.rows == 1 or question.has_one_prompt) and question.target == quoted(
        explanation.predictions["prompt"]["token"]
    ):
        heading = [line for line in heading if not line.startswith("model: ")]  # the summary has said it
    if explanation.cues and question.has_one_prompt:
        heading = [line for line in heading if not line.startswith(("baseline: ", FOUND))]  # the table of cues says it
    rows = _group_rows(explanation, looks, FEW_MEMBERS)
    above = [" ".join(sentences(explanation)), "", *map(_shortened, heading)]
    is_audit, much_outside = explanation.within is not None, abs(explanation.ungrouped) > MUCH * abs(explanation.scale)
    much_outside &= explanation.sources is None  # the table of sources has the direct paths
    outside = _outside_lines(explanation) if is_audit or much_outside or explanation.verdict == SPREAD_THIN else []
    below = [*outside, "A route is the paths that cross just those groups. For the key, patterns and more: --details."]
    return [
        *_opening(explanation, above, rows, [], brief=True),
        Table([], _route_rows(explanation, routes), below, COLUMNS),
    ]


def details(explanation: Explanation) -> str:
    above = [" ".join(sentences(explanation)), "", *explanation.question.lines(_effect(explanation), explanation.total)]
    rows = _group_rows(explanation, MEMBERS_SHOWN, MEMBERS_SHOWN, both_patches=True)
    groups = "\n\n".join(table.text() for table in _opening(explanation, above, rows, _key(explanation.groups)))
    patterns = [f"{i}  {visible(route.pattern)}" for i, route in enumerate(explanation.routes, 1)]
    pasting = ["Each route as a pattern, to paste in quotes into sum, rank, patch or decode:", *patterns]
    if explanation.circuit is not None:
        pasting += ["The paths that use no head outside the groups:", f"   {visible(explanation.circuit)}"]
    formula = wrapped(_sum_lines(explanation), COLUMNS) if patterns else ""
    parts = [groups, route_table(explanation).text(), formula, "\n".join(pasting) if patterns else ""]
    return "\n\n".join(filter(None, parts))


def _opening(
    explanation: Explanation, above: list[str], groups: list[Record], below: list[str], brief: bool = False
) -> list[Table]:
    """The heading, then any reply and cues, and then the groups."""
    above = [*above, *answer_lines(explanation.answers)]
    found = found_tables(explanation.reply, explanation.cues or [], brief)
    found += starts.tables(explanation, starts.LISTED if brief else MEMBERS_SHOWN)
    if not found:
        return [Table(above, groups, below, COLUMNS)]
    return [Table(above, [], width=COLUMNS), *found, Table([], groups, below, COLUMNS)]


def route_table(explanation: Explanation) -> Table:
    if not explanation.routes:
        return Table(["No path carries anything."], [])
    above = ["A route is all the paths that cross each of its groups, and no other group."]
    return Table(above, _route_rows(explanation), _outside_lines(explanation), COLUMNS)


def route_label(explanation: Explanation, route: Route) -> str:
    separator = " " if all(len(group.name) == 1 for group in explanation.groups) else ", "
    return separator.join(route.groups) or "(no group)"


def what_it_does(group: Group, looks: int = LOOKS_SHOWN) -> list[str]:
    """Where its heads look, and which tokens it raises and lowers."""
    lines = [_look_line(look, group) for look in group.looks[:looks]]
    ways = {"raises": group.raises, "lowers": group.lowers}
    if said := [f"{way} {listed_tokens(tokens)}" for way, tokens in ways.items() if tokens]:
        lines.append("; ".join(said))
    return lines


def _effect(explanation: Explanation) -> str:
    error = (
        "" if explanation.standard_error is None else f" ± {number(explanation.standard_error, '')} (standard error)"
    )
    return unbroken_quotes(f"effect: {number(explanation.total)}{error}, the {explanation.question.explained()}")


def _shortened(line: str) -> str:
    """A long list of tokens loses its middle."""
    if len(line) <= LONGEST_HEADING or not line.startswith(("prompt: ", "baseline: ", "alignment: ")):
        return line
    start, end = line[: LONGEST_HEADING // 2], line[-LONGEST_HEADING // 2 :]
    return f"{start.rpartition(' ')[0]} … {end.partition(' ')[2]}"


def _sized(explanation: Explanation, value: float | None) -> Formatted | float | None:
    """A share of the effect, unless that is near zero."""
    return value if value is None or not explanation.has_shares else Formatted(percent(value / explanation.total))


def _group_rows(explanation: Explanation, looks: int | None, members: int, both_patches: bool = False) -> list[Record]:
    rows = []
    for group in explanation.groups:
        figures = {"share" if explanation.has_shares else "value": group.value, "patched": group.patched}
        if both_patches:
            figures |= {"lost": -group.patch_effect, "restored": group.restore_effect}
        first = {"group": group.name} | {title: _sized(explanation, value) for title, value in figures.items()}
        listed = few(group.members, members)
        rows.append(first | {"what it is": f"{group.description}: {listed}" if listed else group.description})
        if looks is not None:
            rows += [dict.fromkeys(first) | {"what it is": f"- {line}"} for line in what_it_does(group, looks)]
    return rows


def _route_rows(explanation: Explanation, most: int | None = None) -> list[Record]:
    def row(name: str, value: float, i: int | None = None, route: Route | None = None) -> Record:
        error = route.standard_error if route else None
        return {
            "#": i,
            "share": _sized(explanation, value) if explanation.has_shares else None,
            "value": value,
            "s.e.": None if error is None else Formatted(number(error, "")),
            "patched": _sized(explanation, route.patched if route else None),
            "route": name,
        }

    listed, unlisted = explanation.routes[:most], explanation.routes[most:] if most else []
    rows = [row(route_label(explanation, route), route.value, i, route) for i, route in enumerate(listed, 1)]
    rest = explanation.remainder + sum(route.value for route in unlisted)
    return rows + [row("all other routes", rest)] * (explanation.has_remainder or bool(unlisted))


def _sum_lines(explanation: Explanation) -> list[str]:
    """`expr`, without the wait for sympy."""

    def term(value: float, names: list[str]) -> str:
        symbols = [name if name.isalnum() else f"[{name}]" for name in reversed(names)]
        text = " ".join([unbroken(f"{'-' if value < 0 else '+'} {abs(value):.3g}"), *map(unbroken, symbols)])
        return unbroken(text) if len(text) < COLUMNS // 2 else text

    terms = [term(route.value, route.groups) for route in explanation.routes]
    if explanation.has_remainder:
        terms.append(term(explanation.remainder, []))
    first = terms[0].replace("\xa0", "", 1).removeprefix("+")
    return ["As a sum, with later groups on the left and the remainder last:", " ".join([first, *terms[1:]])]


def _outside_lines(explanation: Explanation) -> list[str]:
    def sized(value: float) -> str:
        if not explanation.has_shares:
            return number(value)
        return f"{percent(value / explanation.total, '')} of the effect"

    lines = [f"The paths that cross no group carry {sized(explanation.ungrouped)}."]
    if abs(explanation.direct) > 0.005 * abs(explanation.scale):
        start = "the input" if explanation.sources is None else "what differs"
        lines.append(f"Of those, the direct path from {start} to the logits carries {sized(explanation.direct)}.")
    if explanation.within is not None:
        lines.append(f"The paths that use no head outside the groups carry {sized(explanation.within)}.")
    if explanation.faithfulness is not None:
        lines.append(f"Put back alone in the baseline's run, they restore {explanation.faithfulness:.0%} of it.")
    if explanation.within is not None or explanation.verdict in (NEAR_ZERO, SPREAD_THIN):
        for what, is_head in (("heads", True), ("other nodes", False)):
            missed = [f"{n['node']} {number(n['value'])}" for n in explanation.missed if n["head"] == is_head]
            lines += [f"The largest {what} in no group are {', '.join(map(unbroken, missed))}."] * bool(missed)
    if explanation.set_aside and explanation.verdict != NEAR_ZERO:
        idle = (f"{few(group['members'], FEW_MEMBERS)}" for group in explanation.set_aside)
        lines.append(f"Left out, since their values only cancel: {'; '.join(idle)}.")
    return lines


def few(names: list[str], most: int = MEMBERS_SHOWN) -> str:
    more = len(names) - most
    return " ".join(names) if more <= 1 else " ".join(names[:most]) + unbroken(f" and {more:,} more")


def _look_line(look: Record, group: Group) -> str:
    ours, theirs = (
        unbroken(f"{at['position']}:{quoted(at['token'])}{' (itself)' * at['itself']} {at['weight']:.0%}")
        for at in (look["prompt"], look["baseline"])
    )
    who = "all" if look["heads"] == group.members and len(look["heads"]) > 1 else few(look["heads"])
    role = f" ({look['role']})" if look["role"] else ""
    verb = "attend" if len(look["heads"]) > 1 else "attends"
    moves_about = len(group.tokens) > 1 or len({other["from"] for other in group.looks}) > 1
    start = f" from {look['from']}" if moves_about else ""
    return f"{who}{role} {verb}{start} to {ours} {unbroken('/ ' + theirs)}"


def _key(groups: list[Group]) -> list[str]:
    """How to read the lines about groups."""
    lines = [
        "A group's share is the sum of the paths that cross it. Shares overlap where groups work in series.",
        "Lost is what the real model loses when the group has the baseline's input, and restored is what comes back "
        "when it alone has the prompt's. Patched is their mean.",
    ] * bool(groups)
    if heads := [look["heads"][0] for group in groups for look in group.looks]:
        layer, index = heads[0].split(".")
        lines.append(f"{heads[0]} is layer {layer}'s head {index}. Attention is given for the prompt / the baseline.")
    if any(group.raises or group.lowers for group in groups):
        lines.append("Tokens raised and lowered are among those that either run finds likely.")
    return lines
