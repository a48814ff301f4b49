"""A lazy set of a model's paths, which is an automaton on its graph, and all the things that can stand for one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from pathalg.errors import PathalgError, brief, warn
from pathalg.model.graph import Graph
from pathalg.model.nodes import POS, REST, TOK, Node, Path, placed_items, word
from pathalg.model.rules import RULES
from pathalg.paths import lattice
from pathalg.paths.automaton import Automaton, EdgeAutomaton, PatternAutomaton
from pathalg.paths.circuit_file import CircuitEdges, is_circuit_file, read_circuit
from pathalg.paths.combination import Combination, combine
from pathalg.paths.lattice import Lattice
from pathalg.paths.listing import Listing
from pathalg.paths.names import graph_for, parse_path
from pathalg.paths.notation import EVERYTHING, Name, Pattern, PositionClass, Where, parse
from pathalg.text import counted, magnitude

if TYPE_CHECKING:
    import sympy

MAX_TERMS = 100_000


@runtime_checkable
class StandsForPaths(Protocol):
    """A set, a row of a ranking, or a group or route of an explanation."""

    def __paths__(self) -> Paths: ...


OneSet: TypeAlias = str | Path | StandsForPaths | CircuitEdges | os.PathLike[str]  # the last is a saved circuit
Paths: TypeAlias = OneSet | Iterable[OneSet]


class PathSet:
    """The paths that a pattern selects. `pathalg.expand` makes one.

    Nothing is listed until you iterate, so a set may be of any size. Sets combine with `|`, `&` and `-`, and `in` tests
    a path. A set has no prompt, so its count, terms and members ignore any token positions in the pattern. Those take
    effect when the set is used with a run.

    Attributes:
        pattern: The set in the pattern notation.

    Example:
        >>> paths = pa.expand("2x2", "through 1.0") - "order 1"
        >>> [str(path) for path in paths]
        ['tok 0.0 1.0', 'tok 0.1 1.0']
    """

    def __init__(
        self, graph: Graph, automaton: Automaton, pattern: str, rule_given: bool = True, checked: bool = False
    ) -> None:
        self.names = tuple(automaton.names())
        self.graph = graph if checked else graph_for(self.names, graph)
        self.automaton, self.pattern = automaton, pattern
        self.rule_given = rule_given  # if not, the set takes the rule of the run that it meets
        self._lattices: dict[tuple[PositionClass, ...], Lattice] = {}

    def __paths__(self) -> PathSet:
        return self

    @property
    def parsed(self) -> Pattern | None:
        """The set's pattern after parsing, or None if the set is not one pattern's."""
        return self.automaton.pattern if isinstance(self.automaton, PatternAutomaton) else None

    @property
    def edge_automaton(self) -> EdgeAutomaton | None:
        """The edges, if the set is all the paths that keep to them. Dense matrices can then stand for it."""
        return self.automaton if isinstance(self.automaton, EdgeAutomaton) else None

    @property
    def is_everything(self) -> bool:
        return self.parsed is not None and self.parsed.is_everything

    @cached_property
    def positions(self) -> frozenset[Where]:
        return frozenset(name.positions for name in self.names if name.positions)

    def lattice(self, classes: Sequence[PositionClass] = (True,), also: Sequence[Name] = ()) -> Lattice:
        """Its lattice, for a run whose slots fall into these classes. The default ignores positions."""
        if also:
            return lattice.build(graph_for(also, self.graph), self.automaton, classes, also)
        key = tuple(classes)
        if key not in self._lattices:
            self._lattices[key] = lattice.build(self.graph, self.automaton, key)
        return self._lattices[key]

    @cached_property
    def outline(self) -> Lattice:
        """A small lattice for counting, listing and printing, in which heads that the set treats alike are a range."""
        return lattice.build(self.graph, self.automaton, (True,), join_heads=True)

    @property
    def rule(self) -> str:
        """The name of the rule that its paths are counted and printed under."""
        return self.graph.rule.name

    def count(self) -> int:
        """Count the paths without listing them.

        Returns:
            The exact number.

        Example:
            >>> pa.expand("12x12").count()
            23298085122481
        """
        return lattice.count(self.outline)

    def __bool__(self) -> bool:
        return not self.outline.empty

    def __iter__(self) -> Iterator[Path]:
        """By order, then by layer and head."""
        return iter(Listing(self.outline))

    def __contains__(self, path: Paths) -> bool:
        path = unwrapped(path)
        if isinstance(path, Path) and path.rule != self.graph.rule.name:
            meant = select(self.graph, path)
            return meant.count() == 1 and next(iter(meant)) in self
        try:
            found = parse_path(str(path), self.graph)
        except PathalgError:
            select(self.graph, str(path))  # a name that the model lacks is an error, not an absence
            return False
        crossed = {step.node.whole for step in found.steps}
        if any(stage.site and stage.site not in crossed for stage in self.graph.stages):
            return False  # it stands for many of this set's paths, one for each feature of the stream
        automaton, state = self.automaton, self.automaton.start
        for step in reversed(found.steps):
            state = automaton.move(state, automaton.symbol(step, True))
            if state is None:
                return False
        return automaton.accepts(state, automaton.symbol(found.source, True))

    def listed(self) -> list[Path]:
        if self.count() > MAX_TERMS:
            raise PathalgError(
                f"the set has {magnitude(self.count())} paths, over the limit of {MAX_TERMS:,} that can be "
                "listed: narrow it with a clause such as 'order 0-1', or use its factored form"
            )
        return list(self)

    def combined(self, operator: str, other: Paths) -> PathSet:
        """The union (|), intersection (&) or difference (-)."""
        other = unwrapped(other)
        adopt = isinstance(other, PathSet) and other.rule_given and not self.rule_given
        graph = other.graph if isinstance(other, PathSet) and (adopt or other.graph.extras) else self.graph
        left, right = select(graph, self), select(graph, other)
        chained = isinstance(left.automaton, Combination) and left.automaton.formula.operator == operator
        text = f"{left.pattern if chained else f'({left.pattern})'} {operator} ({right.pattern})"
        automaton = combine(operator, left.automaton, right.automaton)
        return PathSet(left.graph.splitting(right.graph.split), automaton, text, self.rule_given or adopt, checked=True)

    def __or__(self, other: Paths) -> PathSet:
        return self.combined("|", other)

    def __and__(self, other: Paths) -> PathSet:
        return self.combined("&", other)

    def __sub__(self, other: Paths) -> PathSet:
        return self.combined("-", other)

    @property
    def expr(self) -> sympy.MatrixExpr:
        """The sum of the paths' terms, as a sympy expression."""
        from pathalg.symbolic.terms import total

        return total(self.listed(), self.graph)

    @property
    def factored(self) -> sympy.MatrixExpr:
        """The same sum as a product of sums, for a set of any size. `.doit()` writes its abbreviations out."""
        from pathalg.symbolic.factored import factored

        return factored(self.lattice())

    def latex(self, limit: int | None = None) -> str:
        """Write the factored form and the terms as LaTeX.

        Args:
            limit: How many terms to list. The default is all of them if there are at most 200, and otherwise 10.

        Returns:
            An `align*` environment, for a document that uses amsmath.

        Example:
            >>> "align*" in pa.expand("1x2").latex()
            True
        """
        from pathalg.symbolic.expansion import Expansion

        return Expansion(self, limit).latex()

    def __str__(self) -> str:
        from pathalg.symbolic.expansion import Expansion

        return Expansion(self).text()

    def __repr__(self) -> str:
        where = f"{self.graph.shape.name}, {self.rule}"
        return f"<PathSet {brief(self.pattern)}: {counted(self.count(), 'path')} of {where}>"

    def _repr_latex_(self) -> str:
        return self.latex()

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


def unwrapped(paths: Paths) -> Paths:
    return paths.__paths__() if isinstance(paths, StandsForPaths) else paths


def select(graph: Graph, paths: Paths | None, rule_given: bool = True) -> PathSet:
    """Whatever stands for a set of paths, as a set on this graph. A list is the union of its members."""
    paths = "" if paths is None else unwrapped(paths)
    if isinstance(paths, PathSet):
        return _moved(paths, graph)
    if isinstance(paths, Path) and not RULES[paths.rule].uses_baseline:
        paths = _under_rule_of(graph, paths)
    if is_circuit_file(paths):
        paths = read_circuit(paths, graph.shape)
    if isinstance(paths, CircuitEdges):
        return PathSet(graph, paths.automaton(graph), paths.text, rule_given)
    if isinstance(paths, str | Path):
        return _of_pattern(graph, str(paths), rule_given)
    if not isinstance(paths, Iterable) or isinstance(paths, bytes):
        raise PathalgError(f"{brief(paths)} is no pattern: give text such as '9.9', a path or a PathSet")
    parts = [select(graph, part) for part in paths]
    if not parts:
        return PathSet(graph, EdgeAutomaton({}), "no paths", rule_given)
    text = " | ".join(f"({part.pattern})" for part in parts)
    graph = graph.splitting({layer for part in parts for layer in part.graph.split})
    return PathSet(graph, combine("|", *(part.automaton for part in parts)), text, rule_given)


@lru_cache(maxsize=8)
def _of_pattern(graph: Graph, text: str, rule_given: bool) -> PathSet:
    """Cached, so that runs which ask for the same pattern share its lattices."""
    pattern = parse(text)
    return PathSet(graph, PatternAutomaton(pattern), EVERYTHING if pattern.is_everything else pattern.text, rule_given)


def _moved(paths: PathSet, graph: Graph) -> PathSet:
    if paths.graph is graph:
        return paths
    if paths.graph.shape != graph.shape:
        raise PathalgError(f"this set is of {paths.graph.shape.name}, not {graph.shape.name}: expand the pattern again")
    if paths.graph.rule != graph.rule and paths.rule_given:
        raise PathalgError(
            f"this set is under the {paths.graph.rule} rule, not {graph.rule}: "
            f"expand it with rule={graph.rule.name!r}, or pass its pattern as text"
        )
    rule_given = paths.rule_given or paths.graph.rule != graph.rule
    return PathSet(graph.splitting(paths.graph.split), paths.automaton, paths.pattern, rule_given)


def changes_between_runs(path: Path, graph: Graph) -> bool:
    """Whether a path's source can differ between a prompt and its baseline. A bias never does."""
    return path.source == TOK or (path.source == POS and graph.unequal) or _is_recorded(path)


def _is_recorded(path: Path) -> bool:
    return path.source.is_component and path.source.index != REST


def _under_rule_of(graph: Graph, path: Path) -> Paths:
    """The pattern that a `frozen` or `gate` path becomes under this graph's rule.

    Its heads are entered by v. If it starts at an MLP's recorded output, and MLPs are steps here, it becomes all the
    paths that lead into that MLP, and the one from the MLP's bias.
    """
    rule = graph.rule
    if rule.uses_baseline and not changes_between_runs(path, graph):
        warn(f"{path.source} is the same in the prompt's run and the baseline's, so {path} changes nothing")
        return []
    (source, at), *steps = placed_items(path)
    first = word(source, rule.name, at)
    if rule.mlps_are_steps and _is_recorded(path):
        constant = Node(path.source.kind.bias, path.source.layer)
        has_constant = not path.source.is_part and constant in graph.stage_of
        first = f"... {first}" + f",{word(constant, rule.name, at)}" * has_constant
    return " ".join([first, *(word(step, rule.name, at) for step, at in steps)])
