"""Both patches of every group, in one pass over the weights.

Putting a group back in the baseline's run is the same experiment as patching all the paths that avoid it.
"""

from collections.abc import Sequence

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


def group_patches(run: Run, patterns: Sequence[str]) -> list[tuple[float, float]]:
    """For each group, the effect of taking it out of the prompt's run, and of putting it back in the baseline's."""
    if not patterns:
        return []
    graph = run.select([f"through {pattern}" for pattern in patterns]).graph
    sets = [select(graph, f"{clause} {pattern}") for pattern in patterns for clause in ("through", "avoiding")]
    names = [name for paths in sets for name in paths.names]
    bindings = [Binding(paths, run.executor.templates, names) for paths in sets]
    together = bindings[0]
    together.lattice = side_by_side([binding.lattice for binding in bindings])

    def work(batch: Batch) -> Tensor:
        runs, readout = Replacement().recording(batch, graph), batch.readout(run.measure)
        streams = patched_streams(Transitions(together, batch), runs)
        logits = readout.logits(torch.cat([batch.with_flag(batch.last), streams]))
        return run.measure.value(logits, readout.answers, logits[0]).T

    prompt, baseline, *patched = run.executor.by_row(work, sweep_vectors(graph, 2) + 4 * len(sets)).mean(0).tolist()
    return [(out - prompt, back - baseline) for out, back in zip(patched[::2], patched[1::2], strict=True)]
