"""The value of a set of paths, whole or in groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar, overload

from torch import Tensor

from pathalg.analyses.result import RunResult
from pathalg.arguments import choose
from pathalg.engine.answers import by_answer
from pathalg.engine.batch import Batch
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.nodes import NodeSums, NodeValues, gathered, keep_by_label, node_sums
from pathalg.engine.run import Run, checked_run, standard_error
from pathalg.engine.sweeps import ByOrder, Vectors, measured, sweep_forward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.isolation import plain_torch
from pathalg.layers.contract import LinearLayer
from pathalg.model.nodes import Position, node_of
from pathalg.paths.lattice import DEAD
from pathalg.paths.listing import Listing
from pathalg.paths.positions import UNRESOLVED, Resolution, label_order, template
from pathalg.paths.selection import Paths
from pathalg.rendering import charts
from pathalg.rendering.table import Table, decimals
from pathalg.rendering.views import Plot
from pathalg.text import number
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SHOWN = 20  # of the groups that have no order of their own
Grouped = tuple[dict[str, float], Tensor]  # the value of each group, and the set's value in each row


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sum(RunResult):
    """The sum of a set's paths, in groups.

    Attributes:
        value: The sum: its mean over rows, if there are several.
        output: What all paths add up to, from the forward pass.
        groups: The value of each group, by name.
        by: What the groups are of.
        pattern: The set.
        standard_error: Of the mean over rows, or None for one row.
        by_row: A dict for each row, with its `value` and `output`.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> list(pa.evaluate(run, by="order").groups)
        ['0', '1', '2']
    """

    kind: ClassVar = "sum"

    value: float
    output: float
    groups: dict[str, float]
    by: str | None
    pattern: str
    standard_error: float | None
    by_row: list[Record]

    def records(self) -> list[Record]:
        """One dict for each group."""
        return [{self.by or "": name, "value": value} for name, value in self.groups.items()]

    def table(self) -> Table:
        groups = self._shown_groups()
        rows = [
            {self.by or "": name, "value": value}
            for name, value in zip(groups, decimals(list(groups.values())), strict=True)
        ]
        error = "" if self.standard_error is None else f" ± {number(self.standard_error, '')} (standard error)"
        below = [f"sum of '{self.pattern}': {number(self.value)}{error}", self.question.output(self.output)]
        return Table(self.question.lines(total=self.output), rows, below)

    def _shown_groups(self) -> dict[str, float]:
        """Orders and tokens keep their order. Of a long list of anything else, the largest are shown."""
        if self.by in ("order", "token", "answer") or (self.by != "last" and len(self.groups) <= 2 * MAX_SHOWN):
            return self.groups
        largest = sorted(self.groups.items(), key=lambda group: -abs(group[1]))
        others = [value for _, value in largest[MAX_SHOWN:]]
        return dict(largest[:MAX_SHOWN]) | ({f"the other {len(others):,}": sum(others)} if others else {})

    def _bars(self) -> Figure:
        groups = self._shown_groups() or {self.pattern: self.value}
        labels = charts.tick_labels(list(groups)) if self.by == "token" else list(groups)
        return charts.bars(labels, list(groups.values()), self.question.explained(), f"by {self.by}" * bool(self.by))

    views: ClassVar = {"bars": Plot(_bars)}


@overload
def evaluate(run: Run, paths: Paths | None = None) -> float: ...


@overload
def evaluate(run: Run, paths: Paths | None = None, *, by: str) -> Sum: ...


@plain_torch()
def evaluate(run: Run, paths: Paths | None = None, *, by: str | None = None) -> float | Sum:
    """Add up a set's paths exactly, however many there are. The command is `pathalg sum`.

    Args:
        run: What `pathalg.trace` gave.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        by: How to group the sum: by "order" (the number of heads crossed), "source", "last" (the last step), "token"
            (the position that a path starts at), "answer" (the token of the target that it ends at) or "row".

    Returns:
        A float, which is the mean over rows if there are several. With `by`, a `Sum` with its `value` and `groups`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> round(pa.evaluate(run), 2), round(pa.evaluate(run, "through 0.7"), 2)
        (4.81, 2.13)
        >>> round(pa.evaluate(run, by="order").groups["2"], 1)
        4.7
    """
    result = summed(checked_run(run), paths, by)
    return result.value if by is None else result


@plain_torch()
def summed(run: Run, paths: Paths | None, by: str | None) -> Sum:
    grouping = None if by is None else GROUPINGS[choose("grouping", by, list(GROUPINGS))]
    chosen = run.select(paths)
    binding = run.bind(chosen)
    groups, values = ({}, run.values(chosen, binding)) if grouping is None else grouping(run, binding)
    run.audit(values if chosen.is_everything else run.totals())
    pairs = enumerate(zip(values.tolist(), run.outputs.tolist(), strict=True))
    by_row = [{"row": row, "value": value, "output": output} for row, (value, output) in pairs]
    return Sum(
        question=run.question,
        value=float(values.mean()),
        output=run.output,
        groups=groups,
        by=by,
        pattern=chosen.pattern,
        standard_error=standard_error(values),
        by_row=by_row,
    )


def _carried(run: Run, binding: Binding, vectors: Vectors) -> Tensor:
    def work(batch: Batch) -> Tensor:
        transitions = Transitions(binding, batch)
        return measured(transitions, sweep_forward(transitions, vectors))

    return run.executor.by_row(work, sweep_vectors(binding.lattice.graph, binding.lattice.width, vectors.rows))


def _by_order(run: Run, binding: Binding) -> Grouped:
    present = Listing(binding.lattice).orders()
    values = _carried(run, binding, ByOrder(max(present, default=0)))
    return {str(order): float(values[:, order].mean()) for order in present}, values.sum(1)


def _by_row(run: Run, binding: Binding) -> Grouped:
    values = _carried(run, binding, Vectors())[:, 0]
    return {str(row): value for row, value in enumerate(values.tolist())}, values


def _by_source(run: Run, binding: Binding) -> Grouped:
    sums, totals = node_sums(run, binding, UNRESOLVED, steps=False)
    return _named(run, binding, sums), totals


def _by_token(run: Run, binding: Binding) -> Grouped:
    """A position is named by its token where every row has the same one there."""
    resolution = Resolution("number", run.executor.templates)
    sums, totals = node_sums(run, binding, resolution, steps=False)
    tokens: dict[Position | None, list[int]] = {}
    examples = [example for row in run.rows for example in row.examples]
    for example in examples:
        for label, token in zip(resolution.labels(template(example)), example.prompt.ids, strict=True):
            tokens.setdefault(label, []).append(token)
    groups = {}
    for label in sorted(tokens, key=label_order):
        same = len(set(tokens[label])) == 1 and len(tokens[label]) >= len(run.rows)
        name = run.model.tokens(tokens[label][:1])[0].removeprefix(" ") or " " if same else "(varies)"
        value = sum(float(part[0].sum()) for (_, _, at), part in sums.sums.items() if at == label)
        groups[f"{label}: {name}"] = value / len(run.rows)
    return groups, totals


class _LastSteps(Vectors):
    """A step is a path's last if it writes to the state that reaches the logits by skips alone."""

    def __init__(self, transitions: Transitions, chain: dict[int, int], keep: Callable[..., None]) -> None:
        self.transitions, self.chain, self.keep = transitions, chain, keep

    def written(self, n: int, block: LinearLayer, states: Tensor, z: Tensor, out: Tensor) -> None:
        if n in self.chain:
            (index,) = (index for owner, index in self.transitions.tables[n].blocks if owner is block)
            mine, gz = z[states == self.chain[n]].sum((0, 1)), block.write_back(_by_skips(self.transitions, n))
            self.keep(block.members, "", (mine * gz[0]).sum(-1), (index[:, self.chain[n]] != DEAD).any(0).any(0))


def _by_skips(transitions: Transitions, n: int) -> Tensor:
    """What the measure reads from the stream after stage n, by no further step."""
    return transitions.batch.carried_back(transitions.lattice.graph, transitions.batch.covector[None], n)


def _by_last(run: Run, binding: Binding) -> Grouped:
    lattice, sums, chain = binding.lattice, NodeSums(), {}
    n, state = lattice.top, DEAD if lattice.empty else 0
    while state != DEAD:
        chain[n] = state
        n, state = n - 1, lattice.states[n][state].skip

    def work(batch: Batch) -> Tensor:
        transitions, labels = Transitions(binding, batch), batch.labels(UNRESOLVED)
        keep = partial(keep_by_label, sums, batch, labels)
        streams = sweep_forward(transitions, _LastSteps(transitions, chain, keep))
        for n, state in chain.items():
            for sources, accepted in transitions.tables[n].sources:
                keep(
                    sources.members, None, sources.read(_by_skips(transitions, n))[0] * accepted[state], accepted[state]
                )
        return measured(transitions, streams)[:, 0]

    totals = run.executor.by_row(work, sweep_vectors(lattice.graph, lattice.width))
    return _named(run, binding, gathered(run, sums)), totals


def _named(run: Run, binding: Binding, sums: NodeSums) -> dict[str, float]:
    """From input to output."""
    values = NodeValues(sums, len(run.rows), by_magnitude=False)
    place = {whole: i for i, whole in enumerate(binding.lattice.graph.stage_of)}
    found = sorted((values[i] for i in range(len(values))), key=lambda node: place[node_of(node.item).whole])
    return {str(node_of(node.item)): node.value for node in found}


GROUPINGS: dict[str, Callable[[Run, Binding], Grouped]] = {
    "order": _by_order,
    "source": _by_source,
    "last": _by_last,
    "token": _by_token,
    "answer": by_answer,
    "row": _by_row,
}
