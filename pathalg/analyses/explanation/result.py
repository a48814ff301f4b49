"""An explanation: a few groups of components, and the routes through them that add up to the effect."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

from pathalg.analyses.result import RunResult
from pathalg.model.shape import Shape
from pathalg.records import Holds
from pathalg.rendering.table import Formatted, Table
from pathalg.rendering.views import GroupDiagram, Plot
from pathalg.text import WIDTH, listed_tokens, number, quoted, unbroken, visible
from pathalg.types import Record

if TYPE_CHECKING:
    import graphviz
    import sympy
    from matplotlib.figure import Figure

NEEDS_BASELINE = (
    "an explanation is of a difference, so it needs a baseline: give a prompt that changes the answer (--baseline), "
    "or name the text that matters (--mask)"
)
GROUPS, ROUTES = 6, 8  # how many are found and listed, by default
MEMBERS_SHOWN, LOOKS_SHOWN = 16, 3
Attended = Annotated[Record, Holds({"token": str, "position": int, "weight": float, "itself": bool})]
Look = Annotated[
    Record, Holds({"heads": list[str], "role": str | None, "from": int, "prompt": Attended, "baseline": Attended})
]
FlowRecord = Annotated[Record, Holds({"from": str | None, "to": str | None, "port": str, "value": float})]
MissedNode = Annotated[Record, Holds({"node": str, "value": float, "head": bool})]


@dataclass(frozen=True)
class Group:
    """Heads or MLPs that do one job. Where a set of paths is wanted, it stands for those that cross it.

    Attributes:
        name: A letter, or the name that was given.
        pattern: Its members as one word of the notation, so that `through PATTERN` selects its paths.
        members: Its heads, MLPs, neurons or features, largest first.
        description: What is entered, and at which token.
        value: The sum of the paths that cross it.
        position: The class of positions that it works at, or None if it has no main one.
        tokens: The first row's tokens that it works at.
        attends: For heads, the `prompt` and `baseline` of the first of `looks`.
        raises: The tokens whose logits its own output raises most in the first row, among the target, the versus and
            the ten likeliest of each run. None unless it is the last group, or writes much straight to the logits.
        lowers: Likewise.
        roles: Those of its heads that score as "induction", "previous token" or "duplicate token" heads, and attend
            so in the first row.
        looks: Its heads, gathered by where they look, heaviest first. Each dict has the `heads`, their `role` or None,
            the position that they look `from`, and for the `prompt`'s run and the `baseline`'s, the `token` and
            `position` that they attend to most, its mean `weight`, and whether it is the attending token `itself`.
        slot: The first row's position at which most passes it, or None.
        depth: Its mean layer, weighted by what passes.
        label: What the whole group is, in a word or two.
        has_heads: Whether any of its members is a head.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> [group.members for group in pa.explain(run).groups]
        [['0.0'], ['1.0']]
    """

    name: str
    pattern: str
    members: list[str]
    description: str
    value: float
    position: int | str | None
    tokens: list[str]
    attends: dict[str, Record] | None
    raises: list[str] | None
    lowers: list[str] | None
    roles: dict[str, list[str]]
    looks: list[Look]
    slot: int | None
    depth: float
    label: str
    has_heads: bool

    def __paths__(self) -> str:
        return f"through {self.pattern}"


@dataclass(frozen=True)
class Route:
    """The paths that cross each of some groups, and no other. It is accepted wherever a set of paths is.

    Attributes:
        groups: Their names, from input to output. The paths that cross no group are a route with none.
        pattern: The same set in the notation.
        value: The sum of its paths.
        share: That, over the whole effect, or None if the effect is near zero.
        standard_error: Of the value, over rows, or None for one row.
        patch_effect: With `check`, the effect of giving its paths the baseline's input.
        restore_effect: With `check`, the effect of giving them the prompt's input in the baseline's run.
        patched: With `check`, the mean of the two, with the sign of a value: (restore − patch) / 2.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> pa.explain(run).routes[0].groups
        ['A', 'B']
    """

    groups: list[str]
    pattern: str
    value: float
    share: float | None
    standard_error: float | None = None
    patch_effect: float | None = None
    restore_effect: float | None = None
    patched: float | None = None

    def __paths__(self) -> str:
        return self.pattern


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanation(RunResult):
    """The whole effect in a few lines.

    Attributes:
        groups: The groups, from input to output.
        routes: The largest routes, largest magnitude first.
        total: The effect, which all routes add up to.
        standard_error: Of the total, over rows, or None for one row.
        remainder: The total less the listed routes.
        ungrouped: The sum of the paths that cross no group.
        direct: The part of that which goes straight from the input to the logits.
        flows: The sum of the paths that go `from` one group, or the input (None), `to` the next that they cross, or
            the logits (None), by each `port`.
        missed: The largest nodes that are in no group, each with its `node`, its `value`, and whether it is a `head`.
        within: For groups that were given, the sum of the paths whose heads are all in them. Otherwise None.
        faithfulness: With `check` as well, the share of the effect that comes back when those paths alone are given
            the prompt's input in the baseline's run. Otherwise None.
        verdict: "explained", "near zero" or "spread thin".
        expr: The account in sympy: a term for each route, with a symbol for each group, and the remainder.
        scale: The size that shares are of: the effect, or if that is near zero, the largest node.
        circuit: For groups that were given, the pattern of the paths that use no other head. Otherwise None.
        model_shape: The model's layers, which names in its figure are read by.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> pa.explain(run).verdict
        'explained'
    """

    kind: ClassVar = "explanation"
    derived: ClassVar = ("remainder",)

    groups: list[Group]
    routes: list[Route]
    total: float
    standard_error: float | None
    ungrouped: float
    direct: float
    flows: list[FlowRecord]
    missed: list[MissedNode]
    within: float | None
    faithfulness: float | None
    verdict: str
    scale: float
    circuit: str | None
    model_shape: Shape

    @property
    def remainder(self) -> float:
        return self.total - math.fsum(route.value for route in self.routes)

    @property
    def expr(self) -> sympy.Expr:
        """Groups do not commute, and stand as operators do, with the earliest on the right."""
        import sympy

        symbols = {group.name: sympy.Symbol(group.name, commutative=False) for group in self.groups}
        terms = [sympy.Mul(route.value, *(symbols[name] for name in reversed(route.groups))) for route in self.routes]
        return sympy.Add(*terms, sympy.Float(self.remainder), evaluate=False)

    def latex(self) -> str:
        """Write the account as LaTeX: the effect, as a term for each route and the remainder, to three figures.

        Returns:
            An `align*` environment, for a document that uses amsmath.

        Example:
            >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
            >>> "align*" in pa.explain(run).latex()
            True
        """
        from pathalg.symbolic.account import latex

        terms = [(route.value, route.groups) for route in self.routes]
        return latex(self.total, terms, self.remainder if self._has_remainder else None)

    def records(self) -> list[Record]:
        """One dict for each route."""
        return [asdict(route) for route in self.routes]

    def __repr__(self) -> str:
        patterns = [f"{i}  {visible(route.pattern)}" for i, route in enumerate(self.routes, 1)]
        pasting = ["Each route as a pattern, to paste in quotes into sum, rank, patch or decode:", *patterns]
        if self.circuit is not None:
            pasting += ["The paths that use no head outside the groups:", f"   {visible(self.circuit)}"]
        parts = [self._groups().text(), self.table().text(), "\n".join(pasting) if patterns else ""]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        return self._groups().html() + self.table().html()

    def _groups(self) -> Table:
        error = "" if self.standard_error is None else f" ± {number(self.standard_error, '')} (standard error)"
        above = [*self.question.lines(total=self.total), "", f"The effect is {number(self.total)}{error}."]
        rows = [
            {"group": "" if i else group.name, "what it is": line}
            for group in self.groups
            for i, line in enumerate(_group_lines(group))
        ]
        return Table([*above, *verdict_lines(self)], rows, _key(self.groups))

    def table(self) -> Table:
        if not self.routes:
            return Table(["No path carries anything."], [])
        rows = [self._row(i, route) for i, route in enumerate(self.routes, 1)]
        if self._has_remainder:
            rows.append(self._row("", Route(["all other routes"], "", self.remainder, None)))
        above = ["A route is all the paths that cross each of its groups, and no other group."]
        if any(route.patched is not None for route in self.routes):
            above.append("Patched is its effect in the real model: the mean of taking it out and of putting it back.")
        return Table(above, rows, [*self._sum_lines(), "", *self._outside_lines()])

    @property
    def _has_remainder(self) -> bool:
        """Beyond rounding."""
        return abs(self.remainder) > 1e-5 * abs(self.scale)

    def _row(self, label: int | str, route: Route) -> Record:
        has_shares = self.verdict != "near zero"

        def share(value: float | None) -> Formatted | None:
            return Formatted(percent(value / self.total)) if has_shares and value is not None else None

        return {
            "#": label,
            "share": share(route.value),
            "value": route.value,
            "s.e.": None if route.standard_error is None else Formatted(number(route.standard_error, "")),
            "patched": share(route.patched) if has_shares else route.patched,
            "route": route_label(self, route),
        }

    def _sum_lines(self) -> list[str]:
        """`expr`, without the wait for sympy."""

        def term(value: float, names: list[str]) -> str:
            symbols = [name if name.isalnum() else f"[{name}]" for name in reversed(names)]
            text = " ".join([unbroken(f"{'-' if value < 0 else '+'} {abs(value):.3g}"), *map(unbroken, symbols)])
            return unbroken(text) if len(text) < WIDTH // 2 else text

        terms = [term(route.value, route.groups) for route in self.routes]
        if self._has_remainder:
            terms.append(term(self.remainder, []))
        first = terms[0].replace("\xa0", "", 1).removeprefix("+")
        return ["As a sum, with later groups on the left and the remainder last:", " ".join([first, *terms[1:]])]

    def _outside_lines(self) -> list[str]:
        def sized(value: float) -> str:
            if self.verdict == "near zero":
                return number(value)
            return f"{percent(value / self.total).removeprefix('+')} of the effect"

        lines = [f"The paths that cross no group carry {sized(self.ungrouped)}."]
        if abs(self.direct) > 0.005 * abs(self.scale):
            lines.append(f"Of those, the direct path from the input to the logits carries {sized(self.direct)}.")
        if self.within is not None:
            lines.append(f"The paths that use no head outside the groups carry {sized(self.within)}.")
        if self.faithfulness is not None:
            lines.append(f"Put back alone in the baseline's run, they restore {self.faithfulness:.0%} of it.")
        if self.within is not None or self.verdict != "explained":
            for what, is_head in (("heads", True), ("other nodes", False)):
                missed = [f"{n['node']} {number(n['value'])}" for n in self.missed if n["head"] == is_head]
                lines += [f"The largest {what} in no group are {', '.join(map(unbroken, missed))}."] * bool(missed)
        return lines

    def _figure(self, caption: bool, names: object) -> graphviz.Digraph:
        from pathalg.analyses.explanation.figure import figure  # which imports this file

        return figure(self, caption, names)

    def _waterfall(self) -> Figure:
        from pathalg.rendering import charts

        labels = [*(route_label(self, route) for route in self.routes), "all other routes", "total"]
        values = [*(route.value for route in self.routes), self.remainder, self.total]
        return charts.bars(labels, values, self.question.explained(), self._group_key(), accumulate=True)

    def _group_key(self) -> str:
        """Each group's largest members, two groups to a line."""
        keys = [f"{g.name[:12]}: {' '.join(g.members[:3])}{' …' * (len(g.members) > 3)}" for g in self.groups]
        return "\n".join("    ".join(keys[i : i + 2]) for i in range(0, len(keys), 2))

    views: ClassVar = {"groups": GroupDiagram(_figure), "waterfall": Plot(_waterfall)}


def route_label(explanation: Explanation, route: Route) -> str:
    separator = " " if all(len(group.name) == 1 for group in explanation.groups) else ", "
    return separator.join(route.groups) or "(no group)"


def percent(share: float) -> str:
    return f"{share:+.0%}" if abs(share) > 0.005 else "0%"


def verdict_lines(explanation: Explanation) -> list[str]:
    if explanation.verdict == "near zero":
        return [
            "That is near zero, so there is no circuit to report: what follows is only the flows that cancel. "
            "Check the target, or choose a baseline that changes the answer."
        ]
    if explanation.verdict == "explained":
        return []
    if explanation.within is not None:
        return ["These groups leave much of it out, so they are not its whole circuit."]
    return [
        "It is spread too thin for these groups, and what follows is a part of it, not a circuit. "
        "Try more groups or routes (--groups, --top), or list single nodes (nodes)."
    ]


def _group_lines(group: Group) -> list[str]:
    members = _few(group.members)
    heading = f"{group.description}: {members}" if members else group.description
    return [heading, *(f"- {line}" for line in what_it_does(group))]


def what_it_does(group: Group) -> list[str]:
    """Where its heads look, and which tokens it raises and lowers."""
    lines = [_look_line(look, group) for look in group.looks[:LOOKS_SHOWN]]
    ways = {"raises": group.raises, "lowers": group.lowers}
    if said := [f"{way} {listed_tokens(tokens)}" for way, tokens in ways.items() if tokens]:
        lines.append("; ".join(said))
    return lines


def _few(names: list[str]) -> str:
    more = len(names) - MEMBERS_SHOWN
    return " ".join(names[:MEMBERS_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _look_line(look: Record, group: Group) -> str:
    ours, theirs = (
        unbroken(f"{at['position']}:{quoted(at['token'])}{' (itself)' * at['itself']} {at['weight']:.0%}")
        for at in (look["prompt"], look["baseline"])
    )
    who = "all" if look["heads"] == group.members and len(look["heads"]) > 1 else _few(look["heads"])
    role = f" ({look['role']})" if look["role"] else ""
    verb = "attend" if len(look["heads"]) > 1 else "attends"
    moves_about = len(group.tokens) > 1 or len({other["from"] for other in group.looks}) > 1
    start = f" from {look['from']}" if moves_about else ""
    return f"{who}{role} {verb}{start} to {ours} {unbroken('/ ' + theirs)}"


def _key(groups: list[Group]) -> list[str]:
    """How to read the lines about groups."""
    lines = []
    if heads := [look["heads"][0] for group in groups for look in group.looks]:
        layer, index = heads[0].split(".")
        lines.append(f"{heads[0]} is layer {layer}'s head {index}. Attention is given for the prompt / the baseline.")
    if any(group.raises or group.lowers for group in groups):
        lines.append("Tokens raised and lowered are among those that either run finds likely.")
    return lines
