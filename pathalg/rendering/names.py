"""The names that a user gives to groups of components in a diagram."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.model.graph import Graph, lower
from pathalg.model.nodes import Item, Node, node_of
from pathalg.model.rules import CONTRAST
from pathalg.model.shape import Shape
from pathalg.paths.names import check, group_word, parse_path
from pathalg.paths.notation import parse


def group_names(graph: Graph, names: Any, check_names: bool = True, units: Iterable[Node] = ()) -> dict[str, str]:
    """The name of each component's group, from {"name movers": "9.6,9.9"} or from what `pathalg.heads` gives.
    Neurons and features are many, so only those among `units` are looked at."""
    if hasattr(names, "labels"):
        return names.labels()
    if not isinstance(names, Mapping | None):
        raise PathalgError(f"names are {brief(names, 40)}: give {{'name movers': '9.6,9.9'}}, or pathalg.heads(model)")
    groups: dict[str, str] = {}
    items: list[Item] = [item for stage in graph.stages for item in stage.sources + stage.steps] + list(units)
    for group, members in (names or {}).items():
        for name in parse(group_word(group, members)).names():
            if check_names:
                check(name, graph)
            groups |= {str(node_of(item)): str(group) for item in items if name.matches(item, True)}
    return groups


def member_names(shape: Shape, members: Sequence[str], names: Any) -> dict[str, str]:
    """The same, for the members of an explanation's groups, which are text."""
    graph = lower(shape, CONTRAST)
    parts = [member for member in members if any(name.units for name in parse(member).names())]
    named = group_names(graph, names, units=[parse_path(f"tok {part}", graph).nodes[1] for part in parts])
    if isinstance(names, Mapping) and named.keys().isdisjoint(members):
        raise PathalgError(
            "nothing that is named is in a group of this explanation: to make groups of your own, give the names to "
            "explain, as in pathalg.explain(run, names=...) or explain --name"
        )
    return named
