"""A model as a sum over its paths. This needs no weights, and imports no torch."""

from __future__ import annotations

from pathalg.loading.load import ModelLike, load
from pathalg.model.graph import lower
from pathalg.model.rules import FROZEN, rule_named
from pathalg.paths.names import parse_split
from pathalg.paths.selection import Paths, PathSet, select
from pathalg.types import Splits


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
    return select(graph.splitting(parse_split(split, graph)), paths, rule is not None)
