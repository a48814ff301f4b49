"""The sum of a set's paths through every head, port, MLP, neuron and feature."""

from functools import partial

from pathalg.arguments import whole_number
from pathalg.engine.nodes import NodeValues, node_sums
from pathalg.engine.run import Run
from pathalg.model.nodes import Node, Position, node_of, word
from pathalg.paths.positions import template
from pathalg.paths.selection import Paths
from pathalg.results.readings import NodeList, Nodes


def nodes(run: Run, paths: Paths | None, top: object, positions: object, split: object) -> Nodes:
    top = None if top is None else whole_number("top", top, 1, 10**9)
    chosen = run.select(paths, split)
    # Sums need no label to lie in one class of the set's, so its own positions do not force a resolution.
    resolution = run.resolution(positions, run.select(None), prefer_names=True)
    sums, totals = node_sums(run, run.bind(chosen), resolution, everything=chosen.is_everything)
    run.audit(totals if chosen.is_everything else run.totals())
    values = NodeValues(sums.without_embeddings(), len(run.rows))
    labels = {label for _, _, label in sums.sums}
    columns = resolution.columns(labels, template(run.rows[0].examples[0]), run.question.tokens)
    listed = NodeList(
        run.question, len(values), top, partial(_entry, values, run.graph.rule.name), columns, bool(chosen.graph.split)
    )
    return Nodes(float(totals.mean()), chosen.pattern, listed)


def _entry(values: NodeValues, rule: str, i: int) -> tuple[str, Node, Position | None, float, float | None]:
    node = values[i]
    return (
        word(node.item, rule, node.position),
        node_of(node.item).whole,
        node.position,
        node.value,
        node.standard_error,
    )
