"""An explanation: a few groups of components, and the routes through them that add up to the effect."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

from pathalg.analyses.explanation import printing, starts
from pathalg.analyses.explanation.starts import Repair, Source
from pathalg.analyses.explanation.summary import sentences
from pathalg.analyses.explanation.verdict import NEAR_ZERO, REPAIRED
from pathalg.analyses.result import RunResult
from pathalg.model.shape import Shape
from pathalg.questions.cues import Cue, ReplyToken
from pathalg.records import Holds
from pathalg.rendering.table import Table
from pathalg.rendering.views import GroupDiagram, Plot
from pathalg.types import Record

if TYPE_CHECKING:
    import graphviz
    import sympy
    from matplotlib.figure import Figure

GROUPS, ROUTES = 6, 8  # how many are found and listed, by default
Attended = Annotated[Record, Holds({"token": str, "position": int, "weight": float, "itself": bool})]
Look = Annotated[
    Record, Holds({"heads": list[str], "role": str | None, "from": int, "prompt": Attended, "baseline": Attended})
]
FlowRecord = Annotated[Record, Holds({"from": str | None, "to": str | None, "port": str, "value": float})]
Predicted = Annotated[Record, Holds({"token": str, "probability": float})]
Expert = Annotated[Record, Holds({"node": str, "value": float})]
SetAside = Annotated[
    Record, Holds({"label": str, "members": list[str], "pattern": str, "value": float, "patched": float})
]
MissedNode = Annotated[Record, Holds({"node": str, "value": float, "head": bool})]


@dataclass(frozen=True)
class Group:
    """Heads or MLPs that do one job. Where a set of paths is wanted, it stands for those that cross it.

    Attributes:
        name: A letter, or the name that was given.
        pattern: Its members as one word of the notation, so that `through PATTERN` selects its paths.
        members: Its heads, MLPs, neurons or features, largest first, but with those that go against it last.
        description: What is entered, and at which token.
        value: The sum of the paths that cross it.
        patch_effect: The effect, in the real model, of giving those paths the baseline's input.
        restore_effect: The effect of giving them the prompt's input in the baseline's run.
        patched: The mean of the two, with the sign of a value: (restore − patch) / 2.
        kind: What its largest member is: "heads", "MLPs", "mixers" and so on. A mixture of experts counts as an MLP.
        port: The input that it is mostly entered by, such as "q" or a router's "r". None for an MLP's main input.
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
    patch_effect: float
    restore_effect: float
    patched: float
    kind: str
    port: str | None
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
        summary: A few plain sentences: what the model says, what that rests on, the main route, and the verdict.
        predictions: The likeliest `token` and its `probability`, after the first row's `prompt` and its `baseline`.
        groups: The groups, from input to output.
        routes: The largest routes, largest magnitude first.
        total: The effect, which all routes add up to.
        standard_error: Of the total, over rows, or None for one row.
        remainder: The total less the listed routes.
        has_remainder: Whether that is more than rounding.
        opposing: The sum of all the routes that go against the effect.
        ungrouped: The sum of the paths that cross no group.
        direct: The part of that which goes straight from the input to the logits.
        flows: The sum of the paths that go `from` one group, or the input (None), `to` the next that they cross, or
            the logits (None), by each `port`.
        missed: The largest nodes that are in no group, each with its `node`, its `value`, and whether it is a `head`.
        set_aside: The groups that were left out because their values only cancel, each with its `label`, `members` and
            `pattern`, the sum of its nodes' values as its `value`, and what it is `patched` at.
        embedding_layers: How many of the first layers are counted as a part of the changed tokens' embeddings, and are
            in no group there. If any are, the first of `set_aside` is their nodes that go against the effect.
        routing: The sum of the paths that enter a router, or None if the model has no mixture of experts.
        experts: The experts that add most to the effect, each with its `node` and the `value` of the paths through it.
        within: For groups that were given, the sum of the paths whose heads are all in them. Otherwise None.
        faithfulness: With `check` as well, the share of the effect that comes back when those paths alone are given
            the prompt's input in the baseline's run. Otherwise None.
        verdict: "explained"; or "near zero", "cancelling", "not borne out", "spread thin" or "repaired".
        expr: The account in sympy: a term for each route, with a symbol for each group, and the remainder.
        scale: The size that shares are of: the effect, or if that is near zero, the largest node.
        circuit: For groups that were given, the pattern of the paths that use no other head. Otherwise None.
        model_shape: The model's layers, which names in its figure are read by.
        cues: If the baselines were found, the words that the answer rests on, as in `Cues`. Otherwise None.
        baselines: Those that were found, as `baseline=` takes them. Otherwise None.
        reply: If the target is a token of the model's reply, what each token of that rests on. Otherwise None.
        answers: If the target has several tokens, how the effect divides among them. Otherwise None.
        sources: If the baseline is another model, where paths start, largest first. Each has its `node`, such as "dm3",
            its `value` and the `direct` part of that, and for the largest, what it is `patched` at and its `routes`.
        repair: If components are taken out, what is `lost` directly, what is `made_up`, and the `responders`: each
            `node`, with the `value` of the paths through it, and the `direct` part that ends there.
        has_shares: Whether shares of the effect mean something: not if it is near zero, or mostly repaired.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> pa.explain(run).verdict
        'explained'
    """

    kind: ClassVar = "explanation"
    derived: ClassVar = ("summary", "remainder")

    predictions: dict[str, Predicted]
    groups: list[Group]
    routes: list[Route]
    total: float
    standard_error: float | None
    opposing: float
    ungrouped: float
    direct: float
    flows: list[FlowRecord]
    missed: list[MissedNode]
    set_aside: list[SetAside]
    routing: float | None
    experts: list[Expert]
    within: float | None
    faithfulness: float | None
    verdict: str
    scale: float
    circuit: str | None
    model_shape: Shape
    embedding_layers: int = 0
    cues: list[Cue] | None = None
    baselines: list[str | list[int]] | None = None
    reply: list[ReplyToken] | None = None
    answers: dict[str, float] | None = None
    sources: list[Source] | None = None
    repair: Repair | None = None

    @property
    def summary(self) -> str:
        return " ".join(sentences(self)).replace("\xa0", " ")

    @property
    def has_shares(self) -> bool:
        return self.verdict not in (NEAR_ZERO, REPAIRED)

    @property
    def has_remainder(self) -> bool:
        return abs(self.remainder) > 1e-5 * abs(self.scale)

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
        return latex(self.total, terms, self.remainder if self.has_remainder else None)

    def records(self) -> list[Record]:
        """One dict for each route."""
        return [asdict(route) for route in self.routes]

    def details(self) -> str:
        """Write out all of the account, of which printing it gives one screen.

        Returns:
            Text that also has each group's two patches, where all its heads look, the formula, and each route as a
            pattern.

        Example:
            >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
            >>> "through" in pa.explain(run).details()
            True
        """
        return printing.details(self)

    def table(self) -> Table:
        return printing.route_table(self)

    def __repr__(self) -> str:
        return printing.screen(self)

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in printing.tables(self))

    def _figure(self, caption: bool, names: object) -> graphviz.Digraph:
        from pathalg.analyses.explanation.figure import figure  # which imports this file

        return figure(self, caption, names)

    def _waterfall(self) -> Figure:
        from pathalg.rendering import charts

        labels = [*(printing.route_label(self, route) for route in self.routes), "all other routes", "total"]
        values = [*(route.value for route in self.routes), self.remainder if self.has_remainder else 0.0, self.total]
        errors = [*(route.standard_error for route in self.routes), None, self.standard_error]
        return charts.bars(labels, values, self.question.explained(), self._group_key(), accumulate=True, errors=errors)

    def _group_key(self) -> str:
        """Each group's largest members, two groups to a line."""
        keys = [f"{g.name[:12]}: {' '.join(g.members[:3])}{' …' * (len(g.members) > 3)}" for g in self.groups]
        return "\n".join("    ".join(keys[i : i + 2]) for i in range(0, len(keys), 2))

    views: ClassVar = {"groups": GroupDiagram(_figure), "waterfall": Plot(_waterfall), "change": Plot(starts.plot)}
