"""The value of a set of paths, whole or in groups."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from pathalg.arguments import choose
from pathalg.engine.batch import Batch
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.nodes import NodeSums, NodeValues, gathered, keep_by_label, node_sums
from pathalg.engine.run import Run, standard_error
from pathalg.engine.sweeps import ByOrder, Vectors, measured, sweep_forward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.layers.contract import LinearLayer
from pathalg.model.nodes import Position, node_of
from pathalg.paths.lattice import DEAD
from pathalg.paths.listing import Listing
from pathalg.paths.positions import UNRESOLVED, Resolution, label_order, template
from pathalg.paths.selection import Paths
from pathalg.results.figures import Sum

Groups = tuple[dict[str, float], Tensor]  # with the set's value in each row


def summed(run: Run, paths: Paths | None, by: str | None) -> Sum:
    grouping = None if by is None else GROUPINGS[choose("grouping", by, list(GROUPINGS))]
    chosen = run.select(paths)
    binding = run.bind(chosen)
    groups, values = ({}, run.values(chosen, binding)) if grouping is None else grouping(run, binding)
    run.audit(values if chosen.is_everything else run.totals())
    pairs = enumerate(zip(values.tolist(), run.outputs.tolist(), strict=True))
    by_row = [{"row": row, "value": value, "output": output} for row, (value, output) in pairs]
    return Sum(
        float(values.mean()), run.output, groups, by, chosen.pattern, standard_error(values), by_row, run.question
    )


def _carried(run: Run, binding: Binding, vectors: Vectors) -> Tensor:
    def work(batch: Batch) -> Tensor:
        transitions = Transitions(binding, batch)
        return measured(transitions, sweep_forward(transitions, vectors))

    return run.executor.by_row(work, sweep_vectors(binding.lattice.graph, binding.lattice.width, vectors.rows))


def _by_order(run: Run, binding: Binding) -> Groups:
    present = Listing(binding.lattice).orders()
    values = _carried(run, binding, ByOrder(max(present, default=0)))
    return {str(order): float(values[:, order].mean()) for order in present}, values.sum(1)


def _by_row(run: Run, binding: Binding) -> Groups:
    values = _carried(run, binding, Vectors())[:, 0]
    return {str(row): value for row, value in enumerate(values.tolist())}, values


def _by_source(run: Run, binding: Binding) -> Groups:
    sums, totals = node_sums(run, binding, UNRESOLVED, steps=False)
    return _named(run, binding, sums), totals


def _by_token(run: Run, binding: Binding) -> Groups:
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
            mine, gz = z[states == self.chain[n]].sum((0, 1)), block.write_back(self.transitions.batch.covector[None])
            self.keep(block.members, "", (mine * gz[0]).sum(-1), (index[:, self.chain[n]] != DEAD).any(0).any(0))


def _by_last(run: Run, binding: Binding) -> Groups:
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
                keep(sources.members, None, sources.read(batch.covector[None])[0] * accepted[state], accepted[state])
        return measured(transitions, streams)[:, 0]

    totals = run.executor.by_row(work, sweep_vectors(lattice.graph, lattice.width))
    return _named(run, binding, gathered(run, sums)), totals


def _named(run: Run, binding: Binding, sums: NodeSums) -> dict[str, float]:
    """From input to output."""
    values = NodeValues(sums, len(run.rows), by_magnitude=False)
    place = {whole: i for i, whole in enumerate(binding.lattice.graph.stage_of)}
    found = sorted((values[i] for i in range(len(values))), key=lambda node: place[node_of(node.item).whole])
    return {str(node_of(node.item)): node.value for node in found}


GROUPINGS: dict[str, Callable[[Run, Binding], Groups]] = {
    "order": _by_order,
    "source": _by_source,
    "last": _by_last,
    "token": _by_token,
    "row": _by_row,
}
