"""Both patches of every group, in as few passes over the weights as memory allows.

Putting a group back in the baseline's run is the same experiment as patching all the paths that avoid it.
"""

from collections.abc import Sequence
from copy import copy

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.patcher import patched_streams
from pathalg.engine.replacements import Replacement
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding, Transitions
from pathalg.paths.lattice import side_by_side
from pathalg.paths.selection import select

VECTORS_AT_ONCE = 2048  # with more, a pass is no faster for each


def group_patches(run: Run, patterns: Sequence[str]) -> list[tuple[float, float]]:
    """For each group, the effect of taking it out of the prompt's run, and of putting it back in the baseline's."""
    if not patterns:
        return []
    graph = run.select([f"through {pattern}" for pattern in patterns]).graph
    sets = [select(graph, f"{clause} {pattern}") for pattern in patterns for clause in ("through", "avoiding")]
    names = [name for paths in sets for name in paths.names]
    bindings = [Binding(paths, run.executor.templates, names) for paths in sets]

    def work(batch: Batch) -> Tensor:
        runs, readout = Replacement().recording(batch, graph), batch.readout(run.measure)
        size = max(1, VECTORS_AT_ONCE // (len(batch.examples) * batch.width))
        streams, together = [batch.with_flag(batch.last)], copy(bindings[0])
        for start in range(0, len(sets), size):
            together.lattice = side_by_side([binding.lattice for binding in bindings[start : start + size]])
            streams.append(patched_streams(Transitions(together, batch), runs))
        logits = readout.logits(torch.cat(streams))
        return run.measure.value(logits, readout.answers, logits[0]).T

    prompt, baseline, *patched = run.executor.by_row(work, sweep_vectors(graph, 2) + 2 * len(sets)).mean(0).tolist()
    return [(out - prompt, back - baseline) for out, back in zip(patched[::2], patched[1::2], strict=True)]
