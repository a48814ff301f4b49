"""PathSet: a lazy set of a model's paths."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from pathalg.errors import PathalgError, brief, warn
from pathalg.graph.lower import Graph
from pathalg.graph.nodes import Path
from pathalg.paths import lattice
from pathalg.paths.automaton import Automaton, EdgeAutomaton, PatternAutomaton, combine
from pathalg.paths.listing import Listing
from pathalg.paths.names import check, parse_path
from pathalg.paths.notation import Held, Span, parse
from pathalg.text import counted, magnitude

if TYPE_CHECKING:
    import sympy

MAX_TERMS = 100_000
Paths: TypeAlias = "str | Path | PathSet | Iterable[str | Path | PathSet]"


class PathSet:
    """The paths that a pattern selects. Nothing is listed until you iterate, so any size will do.

    Sets combine with `|`, `&` and `-`. Counts, terms and membership ignore token positions, which
    bind when the set meets a run.
    """

    def __init__(self, graph: Graph, automaton: Automaton, text: str, rule_given: bool = True) -> None:
        for name in automaton.names():
            check(name, graph)
        self._graph = graph
        self._automaton = automaton
        self._rule_given = rule_given  # if not, the set takes the rule of the run that it meets
        self._lattices: dict[tuple[Held, ...], lattice.Lattice] = {}
        self.pattern = text

    @property
    def rule(self) -> str:
        return self._graph.rule

    def count(self) -> int:
        """The exact number of paths."""
        return lattice.count(self._lattice())

    def __iter__(self) -> Iterator[Path]:
        """By order, then by layer and head."""
        return iter(Listing(self._lattice()))

    def __bool__(self) -> bool:
        return not self._lattice().empty

    def __contains__(self, path: str | Path) -> bool:
        try:
            found = parse_path(str(path), self._graph)
        except PathalgError:
            expand(self._graph, str(path))  # a name that the model lacks is an error, not an absence
            return False
        automaton, state = self._automaton, self._automaton.start
        for step in reversed(found.steps):
            state = automaton.move(state, automaton.symbol(step, True))
            if state is None:
                return False
        return automaton.accepts(state, automaton.symbol(found.source, True))

    def __or__(self, other: Paths) -> PathSet:
        return self._combine("|", other)

    def __and__(self, other: Paths) -> PathSet:
        return self._combine("&", other)

    def __sub__(self, other: Paths) -> PathSet:
        return self._combine("-", other)

    @property
    def expr(self) -> sympy.MatrixExpr:
        """The sum of the terms, in sympy."""
        from pathalg.symbolic.terms import total

        return total(self._listed(), self._graph)

    @property
    def factored(self) -> sympy.MatrixExpr:
        """The same sum as a product of sums, at any size. `.doit()` writes its abbreviations out."""
        from pathalg.symbolic.factored import factored

        return factored(self._lattice())

    def latex(self, limit: int | None = None) -> str:
        """An `align*` environment, for a document that uses amsmath."""
        from pathalg.symbolic.expansion import Expansion

        return Expansion(self, limit).latex()

    def __str__(self) -> str:
        from pathalg.symbolic.expansion import Expansion

        return Expansion(self).text()

    def __repr__(self) -> str:
        where = f"{self._graph.shape.name}, {self.rule}"
        return f"<PathSet {brief(self.pattern)}: {counted(self.count(), 'path')} of {where}>"

    def _repr_latex_(self) -> str:
        return self.latex()

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    @cached_property
    def _spans(self) -> frozenset[Span]:
        return frozenset(name.positions for name in self._automaton.names() if name.positions)

    def _lattice(self, classes: Sequence[Held] | None = None) -> lattice.Lattice:
        """With no classes of position given, a path is in if some positions might let it in."""
        key = (True,) if classes is None else tuple(classes)
        if key not in self._lattices:
            self._lattices[key] = lattice.build(self._graph, self._automaton, key)
        return self._lattices[key]

    def _listed(self) -> list[Path]:
        if self.count() > MAX_TERMS:
            raise PathalgError(
                f"the set has {magnitude(self.count())} paths, over the limit of {MAX_TERMS:,} that can be "
                "listed: narrow it with a clause such as 'order 0-1', or use its factored form"
            )
        return list(self)

    def _combine(self, operator: str, other: Paths) -> PathSet:
        adopt = isinstance(other, PathSet) and other._rule_given and not self._rule_given
        graph = other._graph if isinstance(other, PathSet) and adopt else self._graph
        left, right = expand(graph, self), expand(graph, other)
        text = f"({left.pattern}) {operator} ({right.pattern})"
        if left.pattern.startswith("(") and getattr(left._automaton, "operator", None) == operator:
            text = f"{left.pattern} {operator} ({right.pattern})"
        automaton = combine(operator, left._automaton, right._automaton)
        return PathSet(graph, automaton, text, self._rule_given or adopt)


def expand(graph: Graph, paths: Paths | None, rule_given: bool = True) -> PathSet:
    """Whatever stands for a set of paths, as a set on this graph. A list is the union of its members."""
    if isinstance(paths, PathSet):
        if paths._graph.shape != graph.shape:
            raise PathalgError(
                f"this set is of {paths._graph.shape.name}, not {graph.shape.name}: expand the pattern again"
            )
        if paths.rule == graph.rule:
            return paths
        if paths._rule_given:
            raise PathalgError(
                f"this set is under the {paths.rule} rule, not {graph.rule}: "
                f"expand it with rule={graph.rule!r}, or pass its pattern as text"
            )
        return PathSet(graph, paths._automaton, paths.pattern)
    if isinstance(row := getattr(paths, "path", None), Path):  # of a ranking
        paths = row
    if isinstance(paths, Path) and paths.rule != "contrast" and graph.rule == "contrast":
        paths = _under_contrast(paths)
    if paths is None or isinstance(paths, str | Path):
        pattern = parse(str(paths or ""))
        return PathSet(graph, PatternAutomaton(pattern), pattern.text, rule_given)
    if not isinstance(paths, Iterable) or isinstance(paths, bytes):
        raise PathalgError(f"{brief(paths)} is no pattern: give text such as '9.9', a path or a PathSet")
    parts = [expand(graph, part) for part in paths]
    if not parts:
        return PathSet(graph, EdgeAutomaton({}), "no paths", rule_given)
    text = " | ".join(f"({part.pattern})" for part in parts)
    return PathSet(graph, combine("|", *(part._automaton for part in parts)), text, rule_given)


def _under_contrast(path: Path) -> Paths:
    """A one-prompt path enters its heads by v, and a recorded MLP output stands for all that leads into it."""
    if path.source.kind not in ("tok", "m"):
        warn(f"{path.source} is the same in the prompt's run and the baseline's, so {path} changes nothing")
        return []
    return ("... " if path.source.kind == "m" else "") + str(replace(path, rule="contrast"))
