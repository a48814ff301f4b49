"""What a patch feeds to the paths of a set. Each kind makes a recording of two runs: run 0 feeds the paths outside
the set, and run 1 those inside."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.run import Run
from pathalg.errors import warn
from pathalg.layers.contract import Linearised, padded_to
from pathalg.model.graph import Graph
from pathalg.text import counted

OUTSIDE, INSIDE = 0, 1


@dataclass(frozen=True)
class Recording:
    """What two runs held, stage by stage and component by component. Each tensor is [run, batch, pos, ...]."""

    sources: list[Tensor]  # which add up to the first stream
    streams: list[Tensor]  # after each stage
    z: list[list[Tensor]]
    out: list[list[Tensor]]

    def map(self, function: Callable[..., Tensor], *others: Recording) -> Recording:
        """Apply a function to each tensor, with its counterparts in other recordings."""
        alike = (self, *others)
        return Recording(
            list(map(function, *(r.sources for r in alike))),
            list(map(function, *(r.streams for r in alike))),
            [list(map(function, *stage)) for stage in zip(*(r.z for r in alike), strict=True)],
            [list(map(function, *stage)) for stage in zip(*(r.out for r in alike), strict=True)],
        )

    def swapped(self) -> Recording:
        return self.map(lambda x: x.flip(0))


class Replacement:
    """The baseline's own run."""

    name, words = "baseline", "the baseline's input"
    needs_baseline = True  # if not, the replacement differs from the prompt's run at every position

    def prepared(self, run: Run, graph: Graph) -> Replacement:
        """Ready for the batches of this run."""
        return self

    def recording(self, batch: Batch, graph: Graph) -> Recording:
        stages, width = batch.stages(graph)[:-1], batch.stream_shape[-1]
        entering = [stage.parts[0].x for stage in stages[1:]]
        return Recording(
            [padded_to(batch.tok, width), batch.with_flag(batch.pos)] if graph.unequal else [batch.tok + batch.pos],
            [batch.with_flag(x) for x in (*entering, batch.last)],
            [[part.z for part in stage.parts] for stage in stages],
            [[padded_to(part.out, width) for part in stage.parts] for stage in stages],
        )


class Scaled(Replacement):
    """A run on the embeddings baseline + s · (prompt − baseline)."""

    def __init__(self, scale: float) -> None:
        self.scale, self.words = scale, f"baseline + {scale:g} × (prompt − baseline) as their input"

    def recording(self, batch: Batch, graph: Graph) -> Recording:
        real = super().recording(batch, graph)
        sources = [torch.lerp(x[INSIDE], x[OUTSIDE], self.scale) for x in real.sources]
        return _rerun(batch, graph, real, sources, lambda part, x: part.compute(x))


class Zero(Replacement):
    """Every component and token embedding writes nothing. Biases that belong to no one unit stay."""

    name, words, needs_baseline = "zero", "zero for what their components write", False

    def recording(self, batch: Batch, graph: Graph) -> Recording:
        real = super().recording(batch, graph)
        sources = [torch.zeros_like(x[OUTSIDE]) for x in real.sources] if graph.unequal else [batch.pos[OUTSIDE]]
        return _rerun(batch, graph, real, sources, lambda part, _: torch.zeros_like(part.z[:1]))


class Mean(Replacement):
    """Every component writes its mean, at each position, over the baselines of one length, or with none, over the
    prompts. The tokens of an answer that is fed in get the mean at the prompt's last position."""

    name, words, needs_baseline = "mean", "their components' mean outputs", False

    def __init__(self) -> None:
        self.means: dict[int, Recording] = {}  # by length, each tensor as [pos, ...]

    def prepared(self, run: Run, graph: Graph) -> Replacement:
        counts = Counter(row.examples[0].prompt_length for row in run.rows)
        if alone := sum(count == 1 for count in counts.values()):
            what = "baseline" if run.has_baseline else "prompt"
            warn(
                f"a {what} whose length no other has is its own mean, as for {counted(alone, 'row')} here: "
                "give more rows"
            )
        sums: dict[int, Recording] = {}
        for batch in run.executor.batches(all_slots=True):
            firsts, recording = batch.first_examples, super().recording(batch, graph)
            for length in {batch.examples[b].prompt_length for b in firsts}:
                same = [(b, batch.shifts[b]) for b in firsts if batch.examples[b].prompt_length == length]
                _add(sums, length, recording.map(partial(_share, same, length, counts[length])))
        ready = Mean()
        for length, part in run.executor.ranks.gather(list(sums.items())):
            _add(ready.means, length, part)
        return ready

    def recording(self, batch: Batch, graph: Graph) -> Recording:
        def replaced(x: Tensor, *means: Tensor) -> Tensor:
            x = x.clone()
            for b, (mean, shift) in enumerate(zip(means, batch.shifts, strict=True)):
                x[INSIDE, b, shift : shift + len(mean)], x[INSIDE, b, shift + len(mean) :] = mean, mean[-1]
            return x

        return super().recording(batch, graph).map(replaced, *(self.means[e.prompt_length] for e in batch.examples))


def after_carry(carry: Linearised, x: Tensor, out: Tensor | None = None) -> Tensor:
    """The streams x after a real carry, which passes any position flag on. `out` is what it writes, if known."""
    width = carry.out.shape[-1]
    out = carry.component.write(carry.compute(x)) if out is None else out
    return torch.cat([out[..., :width], x[..., width:]], -1)


def _add(sums: dict[int, Recording], length: int, part: Recording) -> None:
    sums[length] = sums[length].map(torch.add, part) if length in sums else part


def _share(examples: list[tuple[int, int]], length: int, count: int, x: Tensor) -> Tensor:
    return torch.stack([x[INSIDE, b, shift : shift + length] for b, shift in examples]).sum(0).cpu() / count


def _rerun(
    batch: Batch, graph: Graph, real: Recording, sources: list[Tensor], z_of: Callable[[Linearised, Tensor], Tensor]
) -> Recording:
    """The prompt's run beside another, which starts from `sources` and whose components compute `z_of` their input."""
    x = torch.stack(sources).sum(0, keepdim=True)
    other = Recording([source[None] for source in sources], [x], [[]], [[]])
    for stage, maps in zip(graph.stages[1:-1], batch.stages(graph)[1:-1], strict=True):
        other.z.append([z_of(part, x) if maps.carry is None else part.compute(x) for part in maps.parts])
        pairs = zip(maps.parts, other.z[-1], strict=True)
        other.out.append([padded_to(part.component.write(z), x.shape[-1]) for part, z in pairs])
        if maps.carry is not None:
            x = after_carry(maps.parts[0], x, other.out[-1][0])
        elif stage.site is None:  # a dictionary on the stream changes nothing in it
            x = sum(other.out[-1], x)
        other.streams.append(x)
    return real.map(lambda both, new: torch.cat([both[:1], new]), other)


REPLACEMENTS: dict[str, type[Replacement]] = {kind.name: kind for kind in (Replacement, Mean, Zero)}
