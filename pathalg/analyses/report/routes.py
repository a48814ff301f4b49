"""The paths of each route, from one ranking.

A group works at some positions, so a path that is summed over positions can lie in several routes. Each ranked path
is therefore cut into its placed paths, which are valued exactly by following them, and each of those is in one route.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from torch import Tensor

from pathalg.analyses.report.inside import Inside
from pathalg.analyses.report.places import Membership
from pathalg.engine.batch import Batch
from pathalg.engine.follow import path_values
from pathalg.engine.run import Run, standard_error
from pathalg.model.graph import Graph
from pathalg.model.nodes import Item, Path, Position
from pathalg.paths.positions import Resolution, template

MOST_PLACEMENTS = 16  # of one path
ROUNDING = 1e-5  # of the largest value


@dataclass(frozen=True)
class Valued:
    path: Path
    value: float
    standard_error: float | None
    by_row: list[float] | None


def placed(run: Run, graph: Graph, paths: Sequence[Path], resolution: Resolution, inside: Inside) -> list[Valued]:
    """The paths at the positions where they carry something, largest magnitude first."""
    read = dict.fromkeys(
        resolution.labels(template(example))[prediction.slot]
        for row in run.rows
        for example in row.examples
        for prediction in example.predictions
    )
    summed = dict.fromkeys(replace(path, positions=None) for path in paths)
    candidates = [placement for path in summed for placement in _placements(path, list(read), inside)]
    if not candidates:
        return []

    def work(batch: Batch) -> Tensor:
        return path_values(batch, graph, batch.labels(resolution), candidates, run.executor.memory // 2)

    by_row = run.executor.by_row(work).T
    found = [
        Valued(path, float(values.mean()), standard_error(values), values.tolist() if len(values) > 1 else None)
        for path, values in zip(candidates, by_row, strict=True)
    ]
    found.sort(key=lambda one: -abs(one.value))
    return [one for one in found if abs(one.value) > ROUNDING * abs(found[0].value)]


def groups_crossed(path: Path, membership: Membership) -> frozenset[int] | None:
    """A placed path's route, or None if it lies in several."""
    assert path.positions is not None
    found = [membership.groups(step, at) for step, at in zip(path.steps, path.positions[1:], strict=True)]
    return None if None in found else frozenset(j for groups in found for j in groups or ())


def stretches(path: Path) -> list[list[Item]]:
    """A path keeps its position until it enters a head by a key or a value."""
    items: list[Item] = [path.source, *path.steps]
    moves = [i for i, step in enumerate(path.steps, 1) if step.port in ("k", "v")]
    return [items[start:stop] for start, stop in pairwise([0, *moves, len(items)])]


def _placements(path: Path, read: list[Position | None], inside: Inside) -> Iterator[Path]:
    """A stretch can be only where something passes each of its nodes. Of too many placements, those are kept whose
    nodes carry the most."""
    beam: list[tuple[float, tuple[Position, ...]]] = [(1.0, ())]
    parts = stretches(path)
    for stretch in parts:
        sizes = [inside.size(item) for item in stretch]
        possible = {
            at: min(size.get(at, 0.0) for size in sizes)
            for at in (read if stretch is parts[-1] else sizes[0])
            if at is not None
        }
        longer = (
            (weight * size, positions + (at,) * len(stretch))
            for weight, positions in beam
            for at, size in possible.items()
            if size
        )
        beam = heapq.nlargest(MOST_PLACEMENTS, longer, key=lambda entry: entry[0])
    return (replace(path, positions=positions) for _, positions in beam)
