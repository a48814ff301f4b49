"""Two runs' largest paths, each valued in both."""

from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.follow import path_values
from pathalg.engine.run import Run
from pathalg.errors import PathalgError
from pathalg.model.graph import Graph
from pathalg.model.nodes import Path
from pathalg.paths.positions import Resolution
from pathalg.paths.selection import Paths
from pathalg.results.readings import Comparison
from pathalg.search.ranking import rank


def compare(
    first: Run,
    second: Run,
    paths: Paths | None,
    top: object,
    positions: object,
    prove: object,
    split: object,
) -> Comparison:
    runs = first, second
    if first.graph.shape != second.graph.shape:
        raise PathalgError(f"{first.model.name} and {second.model.name} differ in shape: compare models of one shape")
    if first.graph.rule != second.graph.rule:
        raise PathalgError(f"the runs have the rules {first.graph.rule} and {second.graph.rule}: trace both under one")
    sets = [run.select(paths, split) for run in runs]
    for kind, layer in sorted(sets[0].graph.split):
        _check_same_units(first, second, kind, layer)
    resolutions = [run.resolution(positions, chosen) for run, chosen in zip(runs, sets, strict=True)]
    lengths = [{end for end, _ in run.executor.templates} for run in runs]
    numbered_apart = resolutions[0].by == "number" and lengths[0] != lengths[1] and min(map(len, lengths)) == 1
    if resolutions[0].by != resolutions[1].by or numbered_apart:
        raise PathalgError(
            "the two runs differ in length, so their positions have other numbers: use --named-positions"
        )
    rankings = [rank(run, paths, top, positions, prove, False, split) for run in runs]
    places = [{row.path: i for i, row in enumerate(ranking, 1)} for ranking in rankings]
    listed: list[Path] = list(places[0] | places[1])
    values = [_means(run, s.graph, r, listed) for run, s, r in zip(runs, sets, resolutions, strict=True)]
    rows = [
        {"path": str(path), "first": a, "second": b, "difference": b - a}
        | {"first_rank": places[0].get(path), "second_rank": places[1].get(path)}
        for path, a, b in sorted(zip(listed, *values, strict=True), key=lambda row: -max(map(abs, row[1:])))
    ]
    return Comparison(rows, (rankings[0].total, rankings[1].total), sets[0].pattern, (first.question, second.question))


def _check_same_units(first: Run, second: Run, kind: str, layer: int) -> None:
    """Neurons and features are matched by number."""
    if kind != "f":
        ours, theirs = (
            one.n_parts for run in (first, second) for one in run.graph.shape.of(kind) if one.layer == layer
        )
        if ours != theirs:
            raise PathalgError(
                f"m{layer} has {ours:,} neurons in one model and {theirs:,} in the other, so their numbers do not "
                "match: compare whole MLPs"
            )
        return
    one, other = (d for run in (first, second) for d in run.model.dictionaries if d.layer == layer)
    if one.site != other.site or not one.W_dec.equal(other.W_dec):
        raise PathalgError(
            f"the runs have different dictionaries as f{layer}, so their features' numbers do not match: load the "
            "same one in both, or compare without features"
        )


def _means(run: Run, graph: Graph, resolution: Resolution, paths: list[Path]) -> list[float]:
    """A path from `pos` is zero in a run with no unequal pair, which has no such source."""
    present = [path for path in paths if all(node.whole in graph.stage_of for node in path.nodes)]

    def work(batch: Batch) -> Tensor:
        return path_values(batch, graph, batch.labels(resolution), present, run.executor.memory // 2)

    means = dict(zip(present, run.executor.by_row(work).mean(0).tolist(), strict=True))
    return [means.get(path, 0.0) for path in paths]
