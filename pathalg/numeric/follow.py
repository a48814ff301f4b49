"""Given paths, followed forward from their sources. Paths that begin alike share that work."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pathalg.graph.nodes import Path, Source, Step
from pathalg.numeric.trace import Trace


def follow(trace: Trace, paths: Sequence[Path], memory: int) -> Iterator[Tensor]:
    """What each path writes to the stream, [n, batch, pos, d_model], some paths at a time.

    Positions count from the end.
    """
    capacity = memory // (8 * trace.covector.numel() * trace.covector.element_size())
    prefixes: dict[tuple[int, Source | Step, int | None], int] = {}
    ends: list[int] = []
    for i, path in enumerate(paths, 1):
        prefix = -1
        items: tuple[Source | Step, ...] = (path.source, *path.steps)
        for item, at in zip(items, path.positions or [None] * len(items), strict=True):
            prefix = prefixes.setdefault((prefix, item, at), len(prefixes))
        ends.append(prefix)
        if len(prefixes) >= capacity or i == len(paths):
            yield _vectors(trace, list(prefixes))[ends]
            prefixes, ends = {}, []


def path_values(trace: Trace, paths: Sequence[Path], memory: int) -> Tensor:
    """[row, path]"""
    parts = [torch.einsum("nbtd,btd->nb", vectors, trace.covector) for vectors in follow(trace, paths, memory)]
    values = torch.cat([trace.covector.new_zeros(0, len(trace.feeds)), *parts])
    for i, path in enumerate(paths):
        if path.source.kind == "bU":
            values[i] = (trace.constant * _masks(trace, path.positions or [None])[0, :, :, 0]).sum(-1)
    return trace.by_row(values)


def _vectors(trace: Trace, prefixes: list[tuple[int, Source | Step, int | None]]) -> Tensor:
    vectors = trace.covector.new_zeros(len(prefixes), *trace.covector.shape)
    ending: dict[Source | Step, list[int]] = defaultdict(list)
    for i, (_, item, _) in enumerate(prefixes):
        ending[item].append(i)
    for stage, blocks in zip(trace.graph.stages, trace.blocks, strict=False):
        for source in filter(ending.__contains__, stage.sources):
            vectors[ending[source]] = trace.sources[source] * _masks(trace, [prefixes[i][2] for i in ending[source]])
        steps = ((block, s) for block in blocks for s in range(len(block.nodes) * len(block.ports)))
        for step, (block, s) in zip(stage.steps, steps, strict=True):
            if step in ending:
                parents, _, positions = zip(*(prefixes[i] for i in ending[step]), strict=True)
                port, unit = block.port_and_unit(s)
                z = block.step(block.norm(vectors[list(parents)]), port, unit)
                vectors[ending[step]] = block.write(z, unit) * _masks(trace, positions)
    return vectors


def _masks(trace: Trace, positions: Sequence[int | None]) -> Tensor:
    """[n, batch, pos, 1]: one position each, or all for None."""
    wanted = trace.row.new_tensor([at or 0 for at in positions])[:, None]
    chosen = (wanted == torch.arange(-trace.width, 0, device=wanted.device)) | (wanted == 0)
    return chosen[:, None, :, None] * trace.active
