"""Running many patched forward passes, batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.edges import EdgeTable
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.measures import Measure
from pathalg.engine.patcher import edge_patched_stream, patched_stream
from pathalg.engine.replacements import Recording, Replacement
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding, Transitions
from pathalg.errors import PathalgError
from pathalg.model.graph import Graph
from pathalg.paths.selection import PathSet
from pathalg.progress import track


@dataclass(frozen=True)
class Experiment:
    """One patched run of the model. `last_stream` computes it for a batch, from the two recorded runs."""

    last_stream: Callable[[Batch, Recording], Tensor]
    graph: Graph
    vectors: int  # held at each position
    restore: bool = False  # the set gets the prompt's input, and the other paths the replacement


@dataclass(frozen=True)
class Outcome:
    """The measure in each row, without and with each of several experiments."""

    clean: Tensor  # [row]
    replaced: Tensor  # with the replacement on all paths
    patched: Tensor  # [experiment, row]
    first_row: Tensor  # [2, d_model]: the stream where it predicts, before and after the first experiment


def experiment(run: Run, paths: PathSet, replacement: Replacement, binding: Binding | None = None) -> Experiment:
    if paths.edge_automaton is not None and replacement.needs_baseline and not run.graph.changes:
        table = EdgeTable(run.graph)
        return keeping_edges(run, table, table.mask(paths.edge_automaton))
    bound = binding or Binding(paths, run.executor.templates)
    features = sum(d.n_features for d in paths.graph.shape.dictionaries if ("f", d.layer) in paths.graph.split)
    recorded = 4 * (
        features
        + sum(layer.n_parts for layer in paths.graph.shape.layers if (layer.kind.key, layer.layer) in paths.graph.split)
    )
    vectors = sweep_vectors(paths.graph, bound.lattice.width) + recorded // run.executor.weights.network.d_model
    return Experiment(lambda batch, runs: patched_stream(Transitions(bound, batch), runs), paths.graph, vectors)


def keeping_edges(run: Run, table: EdgeTable, mask: Tensor, restore: bool = False) -> Experiment:
    if run.graph.changes:  # which model a component is from depends on its reader, so no one pass serves all readers
        return replace(experiment(run, PathSet(run.graph, table.automaton(mask), ""), Replacement()), restore=restore)
    return Experiment(
        lambda batch, runs: edge_patched_stream(batch, table, mask, runs), run.graph, table.vectors, restore
    )


def conduct(run: Run, experiments: Sequence[Experiment], measure: Measure, replacement: Replacement) -> Outcome:
    """Run experiments batch by batch, so that they share each batch's forward passes."""
    graphs = list(dict.fromkeys(each.graph for each in experiments))
    feeds = {graph: replacement.prepared(run, graph) for graph in graphs}
    first_row: list[Tensor] = []

    def work(batch: Batch) -> Tensor:
        readout = batch.readout(measure)
        reference = readout.logits(batch.last[:1])

        def read(stream: Tensor) -> Tensor:
            return measure.value(readout.logits(stream[None]), readout.answers, reference[0])

        @lru_cache(2)
        def recording(graph: Graph, restore: bool) -> Recording:
            runs = feeds[graph].recording(batch, graph)
            return runs.swapped() if restore else runs

        replaced = recording(graphs[0], experiments[0].restore).streams[-1][int(not experiments[0].restore)]
        values = [measure.value(reference, readout.answers, reference[0]), read(replaced)]
        for each in track(experiments, "patching"):
            stream = each.last_stream(batch, recording(each.graph, each.restore))
            values.append(read(stream))
            if not first_row:
                before = replaced if each.restore else batch.last[0]
                first_row.append(torch.cat([readout.at_predictions(x[None])[:, 0] for x in (before, stream)]).cpu())
        return torch.cat(values).T

    vectors = max(each.vectors for each in experiments)
    values = run.executor.by_row(work, vectors, all_slots=not replacement.needs_baseline).T
    if not bool(values.isfinite().all()):
        raise PathalgError("the patched model overflows: use a smaller scale, or float64")
    return Outcome(values[0], values[1], values[2:], run.executor.ranks.gather(first_row)[0])


def both_ways(run: Run, sets: Sequence[PathSet]) -> list[tuple[float, float]]:
    """For each set, the effect of patching it, and of restoring it. `run` is under `contrast`."""
    if not sets:
        return []
    patching = [experiment(run, paths, Replacement()) for paths in sets]
    outcome = conduct(run, [*patching, *(replace(e, restore=True) for e in patching)], run.measure, Replacement())
    patched, restored = outcome.patched.chunk(2)
    effects = (patched - outcome.clean).mean(1), (restored - outcome.replaced).mean(1)
    return list(zip(effects[0].tolist(), effects[1].tolist(), strict=True))


def patchable(run: Run, replacement: Replacement | None = None) -> Run:
    """The run under `contrast`, or a refusal if it lacks the baseline that the patch needs."""
    if (replacement is None or replacement.needs_baseline) and not run.has_baseline:
        others = "" if replacement is None else ", or use --replacement zero or mean"
        raise PathalgError(f"patching needs a baseline to take inputs from: give one (--baseline){others}")
    return run.contrasted()
