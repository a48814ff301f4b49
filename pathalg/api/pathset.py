"""PathSet, and `expand`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pathalg.errors import brief
from pathalg.facade import Facade
from pathalg.loading.load import ModelLike, load
from pathalg.model.graph import lower
from pathalg.model.rules import FROZEN, rule_named
from pathalg.paths.names import parse_split
from pathalg.paths.selection import Paths, Selection, select
from pathalg.symbolic.path import Path, displayed
from pathalg.text import counted
from pathalg.types import Splits

if TYPE_CHECKING:
    import sympy


class PathSet(Facade[Selection]):
    """The paths that a pattern selects. `pathalg.expand` makes one.

    Nothing is listed until you iterate, so a set may be of any size. Sets combine with `|`, `&` and `-`, and `in` tests
    a path. A set has no prompt, so its count, terms and members ignore any token positions in the pattern. Those take
    effect when the set is used with a run.

    Example:
        >>> paths = pa.expand("2x2", "through 1.0") - "order 1"
        >>> [str(path) for path in paths]
        ['tok 0.0 1.0', 'tok 0.1 1.0']
    """

    def __init__(self, selection: Selection) -> None:
        self._inner = selection

    def __paths__(self) -> Selection:
        return self._inner

    @property
    def pattern(self) -> str:
        """The set in the pattern notation."""
        return self._inner.text

    @property
    def rule(self) -> str:
        """The name of the rule that its paths are counted and printed under."""
        return self._inner.graph.rule.name

    def count(self) -> int:
        """Count the paths without listing them.

        Returns:
            The exact number.

        Example:
            >>> pa.expand("12x12").count()
            23298085122481
        """
        return self._inner.count()

    def __iter__(self) -> Iterator[Path]:
        """By order, then by layer and head."""
        return map(displayed, self._inner)

    def __bool__(self) -> bool:
        return bool(self._inner)

    def __contains__(self, path: str | Path) -> bool:
        return path in self._inner

    def __or__(self, other: Paths) -> PathSet:
        return PathSet(self._inner.combined("|", other))

    def __and__(self, other: Paths) -> PathSet:
        return PathSet(self._inner.combined("&", other))

    def __sub__(self, other: Paths) -> PathSet:
        return PathSet(self._inner.combined("-", other))

    @property
    def expr(self) -> sympy.MatrixExpr:
        """The sum of the paths' terms, as a sympy expression."""
        from pathalg.symbolic.terms import total

        return total(self._inner.listed(), self._inner.graph)

    @property
    def factored(self) -> sympy.MatrixExpr:
        """The same sum as a product of sums, for a set of any size. `.doit()` writes its abbreviations out."""
        from pathalg.symbolic.factored import factored

        return factored(self._inner.lattice())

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

        return Expansion(self._inner, limit).latex()

    def __str__(self) -> str:
        from pathalg.symbolic.expansion import Expansion

        return Expansion(self._inner).text()

    def __repr__(self) -> str:
        where = f"{self._inner.graph.shape.name}, {self.rule}"
        return f"<PathSet {brief(self.pattern)}: {counted(self.count(), 'path')} of {where}>"

    def _repr_latex_(self) -> str:
        return self.latex()

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


def expand(
    model: ModelLike, paths: Paths | None = None, *, rule: str | None = None, split: Splits | None = None
) -> PathSet:
    """Write a model as a sum over its paths, or select some of them. This needs no weights.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        rule: "frozen", "gate" or "contrast". With none, the set counts and prints under "frozen", and takes the rule of
            any run that it is used with.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        A `PathSet`, which prints as the paper's equations.

    Example:
        >>> [str(path) for path in pa.expand("1x2")]
        ['tok', 'tok 0.0', 'tok 0.1']
        >>> pa.expand("2x2", rule="contrast").count()
        49
    """
    graph = lower(load(model).shape, FROZEN if rule is None else rule_named(rule))
    return PathSet(select(graph.splitting(parse_split(split, graph)), paths, rule is not None))
