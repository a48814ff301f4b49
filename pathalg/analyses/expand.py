"""A model as a sum over its paths. This needs no weights, and imports no torch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pathalg.errors import PathalgError
from pathalg.loading.load import ModelLike, load
from pathalg.model.changes import possible_changes
from pathalg.model.graph import lower
from pathalg.model.nodes import Path
from pathalg.model.rules import CONTRAST, FROZEN, Rule, rule_named
from pathalg.paths.circuit_file import is_circuit_file
from pathalg.paths.names import parse_split
from pathalg.paths.notation import parse
from pathalg.paths.selection import Paths, PathSet, select
from pathalg.rendering.views import CircuitDiagram, Diagram
from pathalg.types import Splits

if TYPE_CHECKING:
    import graphviz

    from pathalg.rendering.flow import Flow


def expand(
    model: ModelLike, paths: Paths | None = None, *, rule: str | None = None, split: Splits | None = None
) -> PathSet:
    """Write a model as a sum over its paths, or select some of them. This needs no weights.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        rule: "frozen", "gate" or "contrast". With none, the set counts and prints under "frozen", or under "contrast"
            if only that gives the pattern any paths. It takes the rule of any run that it is used with.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        A `PathSet`, which prints as the paper's equations.

    Example:
        >>> [str(path) for path in pa.expand("1x2")]
        ['tok', 'tok 0.0', 'tok 0.1']
        >>> pa.expand("2x2", rule="contrast").count()
        49
    """
    shape = load(model).shape
    names = list(parse(paths).names()) if isinstance(paths, str) and not is_circuit_file(paths) else []
    changes = [change for change in possible_changes(shape) if any(name.matches(change, True) for name in names)]

    def under(chosen: Rule) -> PathSet:
        graph = lower(shape, chosen, changes)
        return select(graph.splitting(parse_split(split, graph)), paths, rule is not None)

    if rule is not None:
        return under(rule_named(rule))
    if changes or any(name.port not in (None, "", "v") for name in names):  # only `contrast` has these
        return under(CONTRAST)
    frozen = under(FROZEN)
    if frozen or not isinstance(paths, str):
        return frozen
    with suppress(PathalgError):  # the pattern names a source that only `frozen` has
        return under(CONTRAST) or frozen
    return frozen


@dataclass(frozen=True)
class SetPictures:
    """The views of a set of paths."""

    paths: PathSet

    def architecture(self, caption: bool) -> graphviz.Digraph:
        from pathalg.rendering.architecture import architecture

        return architecture(self.paths, caption)

    def expansion(self, caption: bool) -> graphviz.Digraph:
        from pathalg.rendering.terms import expansion  # which imports sympy

        return expansion(self.paths, caption)

    views: ClassVar = {"architecture": Diagram(architecture), "expansion": Diagram(expansion)}


@dataclass(frozen=True)
class PathPictures:
    """The view of one path."""

    path: Path

    def circuit(self, names: object) -> Flow:
        from pathalg.rendering.flow import of_one_path

        return of_one_path(self.path, None, names)

    views: ClassVar = {"circuit": CircuitDiagram(circuit)}
