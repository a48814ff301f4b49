"""Path patching: the real model, with one input on the paths of a set and another on the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from pathalg.arguments import choose, flag, real
from pathalg.engine.batch import Batch
from pathalg.engine.edges import EdgeTable
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.measures import PATCH_MEASURES, Measure, NoGradientError, measure_from
from pathalg.engine.patcher import edge_patched_stream, patched_stream
from pathalg.engine.replacements import REPLACEMENTS, Recording, Replacement, Scaled
from pathalg.engine.run import Run, standard_error
from pathalg.engine.transitions import Binding, Transitions
from pathalg.errors import PathalgError
from pathalg.interventions.each import SLOT, for_each
from pathalg.layers.transformer import logits
from pathalg.model.graph import Graph
from pathalg.paths.selection import Paths, PathSet
from pathalg.progress import track
from pathalg.results.figures import Patch, Setting, Sweep
from pathalg.types import Record

PREDICTIONS = 5  # listed before and after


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
    if paths.edge_automaton is not None and replacement.needs_baseline:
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
    values = run.executor.by_row(work, vectors, whole=not replacement.needs_baseline).T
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
        others = "" if replacement is None or isinstance(replacement, Scaled) else ", or use --replacement zero or mean"
        raise PathalgError(f"patching needs a baseline to take inputs from: give one (--baseline){others}")
    return run.contrasted()


def patch(
    run: Run,
    paths: Paths | None,
    each: str | None,
    restore: object,
    measure: object,
    replacement: object,
    scale: object,
) -> Patch | Sweep:
    restore, feed = flag("restore", restore), _replacement(replacement, scale)
    measured = run.measure if measure is None else measure_from(measure, PATCH_MEASURES)
    if measured.scores_answers and not run.question.target:
        raise PathalgError(f"the {measured.words} needs a target, and this run has none: give one to trace")
    measured.check(run.rows)
    question = run.question.under_contrast() if run.has_baseline else run.question
    run = patchable(run, feed)
    if each is None:
        if isinstance(paths, str) and SLOT in paths:
            raise PathalgError(f"the pattern has {SLOT}: say what to put there, as in --each head")
        sets = {"": run.select(paths)}
    else:
        sets, layout = for_each(run, paths, each, everywhere=not feed.needs_baseline)
    crossing = {name: run.select(f"through {chosen.pattern}") for name, chosen in sets.items() if _is_bare_step(chosen)}
    # A bare step often has no path from a token that differs, and its result says what to make of that.
    binding = run.bind(sets[""], by_tokens=feed.needs_baseline and not crossing) if each is None else None
    experiments = [experiment(run, chosen, feed, binding) for chosen in sets.values()]
    experiments += [experiment(run, chosen, feed) for chosen in crossing.values()]
    outcome = conduct(run, [replace(one, restore=restore) for one in experiments], measured, feed)
    unpatched = outcome.replaced if restore else outcome.clean
    through = dict(zip(crossing, (outcome.patched[len(sets) :] - unpatched).mean(1).tolist(), strict=True))
    setting = Setting(question, measured.quantity(run.question.target, run.question.versus), feed.words)

    patches = {}
    for (name, chosen), patched in zip(sets.items(), outcome.patched[: len(sets)], strict=True):
        effect = patched - unpatched
        comparable = each is None and measured is run.measure and feed.needs_baseline
        columns = {"clean": outcome.clean, "baseline": outcome.replaced, "patched": patched, "effect": effect}
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        patches[name] = Patch(
            **{name: float(column.mean()) for name, column in columns.items()},
            standard_error=standard_error(effect),
            contrast=_contrast(run, chosen, binding) if comparable else None,
            through=through.get(name),
            pattern=chosen.pattern,
            restore=restore,
            measure=measured.name,
            replacement=feed.name,
            scale=feed.scale if isinstance(feed, Scaled) else None,
            by_row=[{"row": i, **dict(zip(columns, row, strict=True))} for i, row in enumerate(rows)],
            predictions=_predictions(run, outcome.first_row) if each is None else None,
            _inner=setting,
        )
    if each is None:
        return patches[""]
    return Sweep(patches, paths if isinstance(paths, str) and SLOT in paths else run.select(paths).pattern, layout)


def _is_bare_step(paths: PathSet) -> bool:
    """Whether a pattern is one word that names steps, such as `9.9` or `m3,m4`. That means only the paths with no other
    step, though someone who patches it may well mean all the paths that cross it."""
    pattern = paths.parsed
    if pattern is None or pattern.has_clauses or len(pattern.words) > 1:
        return False
    (word,) = pattern.words
    return not (word.optional or word.repeats) and all(name.kind in ("head", "m", "f") for name in word.names)


def _replacement(name: object, scale: object) -> Replacement:
    replacement = REPLACEMENTS[choose("replacement", name, list(REPLACEMENTS))]()
    if scale is not None and not replacement.needs_baseline:
        raise PathalgError(f"a scale lies between the baseline and the prompt: leave it out, or the replacement {name}")
    return replacement if scale is None else Scaled(real("the scale", scale, -1e6, 1e6))


def _contrast(run: Run, paths: PathSet, binding: Binding | None) -> float | None:
    try:
        return float(run.values(paths, binding).mean())
    except NoGradientError:
        return None


def _predictions(run: Run, streams: Tensor) -> dict[str, list[Record]]:
    weights = run.executor.weights
    best = (
        logits(weights.network, streams.to(weights.device)).softmax(-1).topk(min(PREDICTIONS, weights.network.d_vocab))
    )
    return {
        when: [{"token": t, "id": i, "probability": p} for t, i, p in zip(run.model.tokens(ids), ids, ps, strict=True)]
        for when, ids, ps in zip(("before", "after"), best.indices.tolist(), best.values.tolist(), strict=True)
    }
