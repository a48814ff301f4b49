"""Measuring where paths start when the baseline is another model, and how a model makes up for what is taken out."""

from collections import defaultdict
from collections.abc import Sequence

from pathalg.analyses.explanation.patches import group_patches
from pathalg.analyses.explanation.result import Route
from pathalg.analyses.explanation.starts import DRAWN, LISTED, PROMPT, Repair, Source
from pathalg.analyses.sums import summed
from pathalg.engine.nodes import NodeValues, node_sums
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding
from pathalg.model.changes import change_in, what_changed
from pathalg.model.nodes import TOK, Node, node_of
from pathalg.paths.positions import UNRESOLVED

ROUTES_SPLIT = 8  # each costs a backward sweep
RESPONDERS = 2 * DRAWN


def sources_of(run: Run, routes: Sequence[Route]) -> list[Source] | None:
    """Largest first. The prompt's own sources are left out if the two runs have one prompt."""
    if not run.graph.changes:
        return None
    values, direct = _by_node(run, "..."), _by_node(run, "avoiding _")
    by_route = [(route.groups, _by_node(run, route.pattern)) for route in routes[:ROUTES_SPLIT] if route.groups]
    nodes = sorted((node for node in values if node.is_change or values[node]), key=lambda node: -abs(values[node]))
    patches = dict(zip(nodes, group_patches(run, list(map(str, nodes[:LISTED]))), strict=False))

    def source(node: Node) -> Source:
        parts = sorted(((sums.get(node, 0.0), groups) for groups, sums in by_route), key=lambda part: -abs(part[0]))
        what = what_changed(node) if node.is_change else f"the prompt's {'tokens' if node == TOK else 'length'}"
        return Source(
            node=str(node),
            what=what,
            kind=_kind(node, what),
            value=values[node],
            direct=direct.get(node, 0.0),
            patched=(patches[node][1] - patches[node][0]) / 2 if node in patches else None,
            routes=[{"groups": groups, "value": value} for value, groups in parts if value and node in patches],
        )

    return list(map(source, nodes))


def _kind(node: Node, what: str) -> str:
    if not node.is_change:
        return PROMPT
    return f"the {node.kind.noun.removesuffix(' change')}s" if node.kind.numbers else what


def repair_of(run: Run) -> Repair | None:
    """If the baseline's model is the prompt's own, with components taken out."""
    asked, other = run.question.baseline_model, run.executor.weights.baseline
    if asked is None or asked.model is not None or other is None:
        return None
    gone = {str(name) for node in other.removed for name in (node, change_in(node))}
    by_last = summed(run, "changes ...", "last")
    assert by_last.groups is not None
    through = {str(node): value for node, value in _by_node(run, "changes ...", steps=True).items()}
    others = sorted((name for name in through if name not in gone and through[name]), key=lambda n: -abs(through[n]))
    return Repair(
        total=by_last.value,
        lost=sum(value for name, value in by_last.groups.items() if name in gone),
        responders=[{"node": n, "value": through[n], "direct": by_last.groups[n]} for n in others[:RESPONDERS]],
    )


def is_repaired(repair: Repair, effect: float, negligible: float) -> bool:
    """Whether the effect is small only because most of a real loss is made up for. Shares of it would then mislead."""
    return abs(repair.lost) > negligible and max(abs(repair.total), abs(effect)) <= abs(repair.lost) / 2


def _by_node(run: Run, pattern: str, steps: bool = False) -> dict[Node, float]:
    """The sum of a set's paths from each source, and with `steps` through each component."""
    sums, _ = node_sums(run, Binding(run.select(pattern), run.executor.templates), UNRESOLVED, steps)
    values, by_node = NodeValues(sums, len(run.rows), by_magnitude=False), defaultdict[Node, float](float)
    for found in (values[i] for i in range(len(values))):
        by_node[node_of(found.item)] += found.value
    return dict(by_node)
