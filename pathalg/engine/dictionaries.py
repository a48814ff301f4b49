"""How well each dictionary fits a run: its reconstruction error, and how much of the effect passes through `rest`."""

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.measures import NoGradientError
from pathalg.engine.run import Run
from pathalg.engine.sweeps import Covectors, sweep_backward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.errors import warn
from pathalg.layers.contract import LinearLayer
from pathalg.layers.dictionary import FeatureMap, RestMap
from pathalg.types import Record

# The stream changes little from layer to layer, so a wrong layer shows less there. See benchmarks/dictionaries.md.
SUSPECT_ON_STREAM, SUSPECT_AT_MLP = 0.35, 0.6


class _ThroughRest(Covectors):
    """All the prefixes that reach a dictionary add up to the change in its input, so no forward sweep is needed."""

    def __init__(self, batch: Batch, inputs: dict[LinearLayer, Tensor]) -> None:
        self.batch, self.inputs = batch, inputs
        self.values: dict[LinearLayer, Tensor] = {}

    def step(self, n: int, block: LinearLayer, port: str, below: Tensor, gz: Tensor) -> Tensor:
        if isinstance(block, RestMap):
            self.values[block] = self.batch.by_row((gz[0] * block.step(self.inputs[block], port)).sum((0, 2, 3, 4)))
        return gz


def dictionary_report(run: Run) -> list[Record] | None:
    """The error is |x − x̂|² / |x|² for each token that a path can touch, averaged over tokens, runs and rows.
    A sequence's first token is left out, since its norm is unlike any other's."""
    dictionaries = run.executor.weights.dictionaries
    if not dictionaries or not run.graph.rule.uses_baseline:
        return None
    everything = run.select(None, "features")
    binding = Binding(everything, run.executor.templates)

    def work(batch: Batch) -> Tensor:
        """[row, dictionary, figure]"""
        parts = [
            p for stage in batch.stages(everything.graph) for p in stage.parts if isinstance(p.blocks[0], FeatureMap)
        ]
        streams = {part.blocks[1]: batch.with_flag(part.x) for part in parts}
        rests = _ThroughRest(batch, {rest: x[:1] - x[1:] for rest, x in streams.items()})
        sweep_backward(Transitions(binding, batch), rests)
        later = batch.active[..., 0] * (batch.slots.positions[0, :, batch.slots.start :] > 0)
        counted = torch.where(later.any(1, keepdim=True), later, batch.active[..., 0])

        def mean(x: Tensor) -> Tensor:
            return batch.by_row((x.to(counted).mean(0) * counted).sum(1)) / batch.by_row(counted.sum(1))

        figures = {}
        for features, rest in (part.blocks for part in parts):
            assert isinstance(features, FeatureMap)
            figures[features.real.layer] = torch.stack(
                [mean(features.error), mean(features.n_firing), rests.values[rest]], 1
            )
        return torch.stack([figures[dictionary.layer] for dictionary in dictionaries], 1)

    try:
        means = run.executor.by_row(work, sweep_vectors(everything.graph, 1)).mean(0).tolist()
    except NoGradientError:
        return None
    records = []
    for dictionary, (error, firing, rest) in zip(dictionaries, means, strict=True):
        share = rest / run.output if run.output else None
        name = f"f{dictionary.layer}"
        records.append(
            {"name": name, "site": dictionary.site, "error": error, "firing": firing, "rest": rest, "rest_share": share}
        )
        if error > (SUSPECT_ON_STREAM if dictionary.site.startswith("resid") else SUSPECT_AT_MLP):
            warn(
                f"the dictionary {name} ({dictionary.name}) has a reconstruction error of {error:.0%} on this run. "
                "Values are still exact, but its features may mean little: check that it was trained on this model, "
                f"at this site ({dictionary.site}), and with the same centring"
            )
    return records
