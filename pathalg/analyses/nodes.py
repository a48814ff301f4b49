"""The sum of a set's paths through every head, port, MLP, neuron and feature."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pathalg.analyses.result import RunResult
from pathalg.arguments import whole_number
from pathalg.engine.nodes import NodeSums, NodeValues, node_sums
from pathalg.engine.run import Run, checked_run
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.model.kinds import MLP
from pathalg.model.nodes import Node, Position, word
from pathalg.paths.names import graph_for
from pathalg.paths.notation import EVERYTHING, Word, parse_word
from pathalg.paths.positions import template
from pathalg.paths.selection import Paths, select
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.table import Formatted, Table, decimals
from pathalg.rendering.views import Plot
from pathalg.text import counted, number
from pathalg.types import Record, Splits

if TYPE_CHECKING:
    from matplotlib.figure import Figure


NODES_SHOWN = 20
NodeRecord = Annotated[Record, Holds({"node": str, "value": float, "standard_error": float | None})]


@dataclass(frozen=True)
class ComponentValue:
    """The sum through a whole component, over all its ports and parts."""

    cell: charts.Cell
    position: str  # its label in the maps, which is empty if positions are not told apart
    value: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Nodes(RunResult):
    """The sum of a set's paths through each node. A path counts at every node that it crosses.

    Attributes:
        nodes: A dict for each, largest magnitude first, with its `node` and `value`, and over several rows its
            `standard_error`. `through NODE` selects its paths.
        total: The sum of the whole set.
        pattern: The set.
        listed: The same as `nodes`, but each is named only when it is asked for.
        top: How many nodes were asked for, or None for all.
        n_nodes: How many nodes the set crosses.
        components: For the maps, the sum through each whole component at each position.
        columns_by_position: The label of each position in the maps, in order.
        split: Whether neurons or features are told apart.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> pa.nodes(run, positions=True).nodes[0]["node"]
        '1.5:k@10'
    """

    kind: ClassVar = "nodes"

    total: float
    pattern: str
    listed: Sequence[NodeRecord] = field(metadata={"key": "nodes"})
    top: int | None
    n_nodes: int
    split: bool
    components: list[ComponentValue]
    columns_by_position: list[str]

    @cached_property
    def nodes(self) -> list[Record]:
        return list(self.listed)

    def records(self) -> list[Record]:
        """One dict for each node."""
        return self.nodes

    def _shown(self) -> list[Record]:
        return list(islice(self.listed, self.top or NODES_SHOWN))

    def table(self) -> Table:
        shown = self._shown()
        rows = [
            {
                "value": value,
                "s.e.": Formatted(number(node["standard_error"], "")) if len(node) > 2 else None,
                "through": node["node"],
            }
            for node, value in zip(shown, decimals([node["value"] for node in shown]), strict=True)
        ]
        below = [
            f"the largest {len(shown)} of {counted(self.n_nodes, 'node')}; "
            f"the sum of '{self.pattern}' is {number(self.total)}",
            "A path counts at every node that it crosses, so these do not add up to that sum.",
        ]
        return Table(self.question.lines(), rows, below)

    def _titled(self, title: str) -> str:
        return title if self.pattern == EVERYTHING else f"{title}\n{self.pattern[:60]}"

    def _map(self) -> Figure:
        """Neurons and features have no place in a map."""
        if self.split:
            return self._bars()
        return self._by_position() if self.columns_by_position else self._by_head()

    def _by_head(self) -> Figure:
        values: dict[charts.Cell, float] = defaultdict(float)
        for component in self.components:
            values[component.cell] += component.value
        return charts.layer_by_head(values, self._titled("Sum of the paths through each head and MLP"))

    def _by_position(self) -> Figure:
        if not self.columns_by_position:
            raise PathalgError("this map needs nodes with positions: give --positions")
        values: dict[tuple[str, str], float] = defaultdict(float)
        depths = {}
        for component in self.components:
            layer, column = component.cell
            row = f"heads {layer}" if isinstance(column, int) else f"{column}{layer}"
            values[row, component.position] += component.value
            depths[row] = layer, column == MLP.letter
        rows = sorted(depths, key=depths.__getitem__)
        columns = [column for column in self.columns_by_position if any((row, column) in values for row in rows)]
        title = self._titled("Sum of the paths through each layer")
        return charts.layer_by_position(values, rows, columns, title, "value")

    def _bars(self) -> Figure:
        names, values = ([node[key] for node in self._shown()] for key in ("node", "value"))
        errors = [node.get("standard_error") for node in self._shown()]
        return charts.bars(
            names, values, "sum of the paths through it", self._titled("The largest nodes"), errors=errors
        )

    views: ClassVar = {"map": Plot(_map), "heads": Plot(_by_head), "positions": Plot(_by_position), "bars": Plot(_bars)}


@plain_torch()
def nodes(
    run: Run,
    paths: Paths | None = None,
    top: int | None = None,
    *,
    positions: bool | str = False,
    split: Splits | None = None,
    only: str | None = None,
) -> Nodes:
    """Add up a set's paths through each node. A node is an MLP, or a head with the port that it is entered by.

    A path counts at every node that it crosses, so the values do not add up to the total.

    Args:
        run: What `pathalg.trace` gave.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        top: How many nodes to keep. By default all are kept, and 20 are printed.
        positions: True tells apart the token positions that each step writes to. They are "numbered", or in rows of
            mixed lengths "named" by where the baseline differs (@changed, @after and so on). Either word chooses.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.
        only: The nodes to list, as one word such as "9.9", "mlp", or "m8._" for one MLP's neurons. The default is all.

    Returns:
        A `Nodes`, whose `nodes` are listed with the largest magnitude first.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> [(row["node"], round(row["value"], 1)) for row in pa.nodes(run, top=2).nodes]
        [('1.5:k', 2.3), ('0.7:v', 2.1)]
    """
    run = checked_run(run)
    top = None if top is None else whole_number("top", top, 1, 10**9)
    chosen = run.select(paths, split)
    listed = None if only is None else _listed(only)
    if listed is not None:
        chosen = select(graph_for(listed.names, chosen.graph), chosen)
    # Sums need no label to lie in one class of the set's, so its own positions do not force a resolution.
    resolution = run.resolution(positions, run.select(None))
    sums, totals = node_sums(run, run.bind(chosen), resolution, everything=chosen.is_everything)
    run.audit(totals if chosen.is_everything else run.totals())
    sums = sums if listed is None else sums.only(listed)
    values = NodeValues(sums.without_embeddings(), len(run.rows))
    labels = {label for _, _, label in sums.sums}
    columns = resolution.columns(labels, template(run.rows[0].examples[0]), run.question.tokens)
    return Nodes(
        question=run.question,
        total=float(totals.mean()),
        pattern=chosen.pattern,
        listed=_Named(values, run.graph.rule.name, min(top or len(values), len(values))),
        top=top,
        n_nodes=len(values),
        split=bool(chosen.graph.split),
        components=_components(sums.without_embeddings(), columns, len(run.rows)),
        columns_by_position=[] if None in columns else list(columns.values()),
    )


def _listed(only: object) -> Word:
    listed = parse_word(only, "name the nodes to list, as in 9.9, mlp or m8._")
    for name in listed.names:
        if name.positions is not None:
            raise name.excerpt.error("leave the position out here, and give --positions to list each")
    return listed


@dataclass(frozen=True)
class _Named(Sequence[Record]):
    """The largest nodes as records. A split model has tens of thousands, so each is named only when it is read."""

    values: NodeValues
    rule: str
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        at = range(self.length)[index]
        if isinstance(at, range):
            return [self[i] for i in at]
        node = self.values[at]
        record = {"node": word(node.item, self.rule, node.position), "value": node.value}
        return record if node.standard_error is None else record | {"standard_error": node.standard_error}


def _components(sums: NodeSums, columns: dict[Position | None, str], n_rows: int) -> list[ComponentValue]:
    """A dictionary on the stream is no component. An MLP is one, whether it is a step or a source."""
    values: dict[tuple[charts.Cell, str], float] = defaultdict(float)
    for (units, _, position), (totals, _, crossed) in sums.sums.items():
        if isinstance(units, Node):  # all the parts of one component
            found = [(units, float(totals.sum()))] if crossed.any() else []
        else:
            found = [(units[i], float(totals[i])) for i in crossed.nonzero()[:, 0].tolist()]
        for node, total in found:
            if node.is_component:
                values[charts.cell_of(node.whole), "" if position is None else columns[position]] += total / n_rows
    return [ComponentValue(cell, position, value) for (cell, position), value in values.items()]
