"""What a patch feeds to the paths of a set. Each kind makes a recording of two runs: run 0 feeds the paths outside
the set, and run 1 those inside."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from pathalg.engine.batch import Batch, StageMaps
from pathalg.engine.run import Run
from pathalg.layers.contract import Linearised, padded_to
from pathalg.model.graph import Graph
from pathalg.model.nodes import OUTPUT_CHANGE

OUTSIDE, INSIDE = 0, 1
T = TypeVar("T")


@dataclass(frozen=True)
class _OnDemand(Sequence[T]):
    """A function of each of some items, worked out when it is read, so that a long run is never copied whole."""

    function: Callable[[Any], T]
    items: Sequence[Any]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return (
            _OnDemand(self.function, self.items[index])
            if isinstance(index, slice)
            else self.function(self.items[index])
        )


ANY_LENGTH = 0  # the key of the mean over all rows and positions


@dataclass(frozen=True)
class Recording:
    """What two runs held, stage by stage and component by component. Each tensor is [run, batch, pos, ...]."""

    sources: list[Tensor]  # which add up to the first stream
    streams: Sequence[Tensor]  # after each stage
    z: Sequence[list[Tensor]]
    out: Sequence[list[Tensor]]
    share: Tensor  # 1 in a run of the baseline's model, and 0 in one of the prompt's

    def map(self, function: Callable[..., Tensor], *others: Recording) -> Recording:
        """Apply a function to each tensor, with its counterparts in other recordings."""
        alike = (self, *others)
        return Recording(
            list(map(function, *(r.sources for r in alike))),
            list(map(function, *(r.streams for r in alike))),
            [list(map(function, *stage)) for stage in zip(*(r.z for r in alike), strict=True)],
            [list(map(function, *stage)) for stage in zip(*(r.out for r in alike), strict=True)],
            function(*(r.share for r in alike)),
        )

    def swapped(self) -> Recording:
        def each(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [x.flip(0) for x in tensors]

        streams = _OnDemand(lambda x: x.flip(0), self.streams)
        return Recording(
            each(self.sources), streams, _OnDemand(each, self.z), _OnDemand(each, self.out), self.share.flip(0)
        )


class Replacement:
    """The baseline's own run."""

    name, words = "baseline", "the baseline's input"
    needs_baseline = True  # if not, the replacement differs from the prompt's run at every position

    def notes(self, run: Run) -> list[str]:
        """What a result's heading should say about it on this run."""
        return []

    def prepared(self, run: Run, graph: Graph) -> Replacement:
        """Ready for the batches of this run."""
        return self

    def recording(self, batch: Batch, graph: Graph) -> Recording:
        stages, width = batch.stages(graph)[:-1], batch.stream_shape[-1]

        def stream_after(n: int) -> Tensor:
            if n == len(stages):
                return batch.last
            return batch.with_flag(stages[n + 1].parts[0].x if n + 1 < len(stages) else batch.end)

        return Recording(
            [padded_to(batch.tok, width), batch.with_flag(batch.pos)] if graph.unequal else [batch.tok + batch.pos],
            _OnDemand(stream_after, range(len(stages) + (OUTPUT_CHANGE in graph.changes))),
            _OnDemand(lambda stage: [part.z for part in stage.parts], stages),
            _OnDemand(lambda stage: [padded_to(part.out, width) for part in stage.parts], stages),
            torch.stack([torch.zeros_like(batch.active), torch.ones_like(batch.active)]),
        )


class Scaled(Replacement):
    """replacement + s · (prompt − replacement).

    About a baseline, this scales the embeddings, and the model runs on them. About zero or a mean, it scales what each
    component wrote in the prompt's run.
    """

    def __init__(self, about: Replacement, scale: float) -> None:
        self.about, self.scale, self.name, self.needs_baseline = about, scale, about.name, about.needs_baseline
        self.words = {
            "baseline": f"baseline + {scale:g} × (prompt − baseline) as their input",
            "zero": f"{scale:g} × what their components write",
            "mean": f"mean + {scale:g} × (output − mean) from their components",
        }[about.name]

    def notes(self, run: Run) -> list[str]:
        return self.about.notes(run)

    def prepared(self, run: Run, graph: Graph) -> Replacement:
        return Scaled(self.about.prepared(run, graph), self.scale)

    def recording(self, batch: Batch, graph: Graph) -> Recording:
        def scaled(x: Tensor) -> Tensor:
            return torch.lerp(x[INSIDE], x[OUTSIDE], self.scale)

        ends = self.about.recording(batch, graph)
        if self.needs_baseline:
            return _rerun(batch, graph, ends, list(map(scaled, ends.sources)), Linearised.compute, 1 - self.scale)
        return ends.map(lambda x: torch.stack([x[OUTSIDE], scaled(x)]))


class Zero(Replacement):
    """Every component and token embedding writes nothing. Biases that belong to no one unit stay."""

    name, words, needs_baseline = "zero", "zero for what their components write", False

    def recording(self, batch: Batch, graph: Graph) -> Recording:
        real = super().recording(batch, graph)
        sources = [torch.zeros_like(x[OUTSIDE]) for x in real.sources] if graph.unequal else [batch.pos[OUTSIDE]]
        return _rerun(batch, graph, real, sources, lambda part, _: torch.zeros_like(part.z[:1]))


class Mean(Replacement):
    """Every component writes its mean, at each position, over the baselines of one length, or with none, over the
    prompts. The tokens of an answer that is fed in get the mean at the prompt's last position.

    A row with no other of its length would be its own mean, so it gets the mean over all rows and positions. The first
    position is averaged apart from the rest, because many models write something far larger there.
    """

    name, words, needs_baseline = "mean", "their components' mean outputs", False

    def __init__(self) -> None:
        self.means: dict[int, Recording] = {}  # by length, each tensor as [pos, ...]

    def notes(self, run: Run) -> list[str]:
        alone = list(_lengths(run).values()).count(1)
        rows = "The one row" if len(run.rows) == 1 else f"Each row with no other of its length ({alone:,} here)"
        return [f"{rows} gets the mean over positions, with the first position apart."] if alone else []

    def prepared(self, run: Run, graph: Graph) -> Replacement:
        counts = _lengths(run)
        later_slots = sum(max(1, length - 1) * count for length, count in counts.items())
        sums: dict[int, Recording] = {}
        for batch in run.executor.batches(all_slots=True):
            firsts, recording = batch.first_examples, super().recording(batch, graph)
            if graph.changes:  # the mean is of the prompt's model, as zero is
                recording = _rerun(batch, graph, recording, [x[INSIDE] for x in recording.sources], Linearised.compute)
            for length in {batch.examples[b].prompt_length for b in firsts}:
                same = [(b, batch.shifts[b]) for b in firsts if batch.examples[b].prompt_length == length]
                if counts[length] > 1:
                    _add(sums, length, recording.map(partial(_share, same, length, counts[length])))
                if 1 in counts.values():
                    _add(sums, ANY_LENGTH, recording.map(partial(_pooled, same, length, len(run.rows), later_slots)))
        ready = Mean()
        for length, part in run.executor.ranks.gather(list(sums.items())):
            _add(ready.means, length, part)
        return ready

    def recording(self, batch: Batch, graph: Graph) -> Recording:
        def replaced(x: Tensor, *means: Tensor) -> Tensor:
            x = x.clone()
            for b, (mean, shift) in enumerate(zip(means, batch.shifts, strict=True)):
                x[INSIDE, b, shift : shift + len(mean) - 1], x[INSIDE, b, shift + len(mean) - 1 :] = mean[:-1], mean[-1]
            return x

        means = (self.means.get(e.prompt_length) or self.means[ANY_LENGTH] for e in batch.examples)
        return super().recording(batch, graph).map(replaced, *means)


def after_carry(carry: Linearised, x: Tensor, out: Tensor | None = None) -> Tensor:
    """The streams x after a real carry, which passes any position flag on. `out` is what it writes, if known."""
    width = carry.out.shape[-1]
    out = carry.component.write(carry.compute(x)) if out is None else out
    return torch.cat([out[..., :width], x[..., width:]], -1)


def _add(sums: dict[int, Recording], length: int, part: Recording) -> None:
    sums[length] = sums[length].map(torch.add, part) if length in sums else part


def _share(examples: list[tuple[int, int]], length: int, count: int, x: Tensor) -> Tensor:
    return torch.stack([x[INSIDE, b, shift : shift + length] for b, shift in examples]).sum(0).cpu() / count


def _pooled(examples: list[tuple[int, int]], length: int, n_rows: int, later_slots: int, x: Tensor) -> Tensor:
    """These examples' share of two means: at the first position, and over all later ones."""
    total = _share(examples, length, 1, x)
    return torch.stack([total[0] / n_rows, total[min(1, length - 1) :].sum(0) / later_slots])


def _lengths(run: Run) -> Counter[int]:
    return Counter(row.examples[0].prompt_length for row in run.rows)


def _rerun(
    batch: Batch,
    graph: Graph,
    real: Recording,
    sources: list[Tensor],
    z_of: Callable[[Linearised, Tensor], Tensor],
    share: float = 0.0,
) -> Recording:
    """The prompt's run beside another, which starts from `sources` and whose components compute `z_of` their input.
    Where the two models differ, it takes a `share` of the baseline's."""
    shares, (first, *stages, last) = torch.full_like(real.share[:1], share), batch.stages(graph)

    def changed(maps: StageMaps, x: Tensor, entering: Tensor) -> Tensor:
        for change in (change for change in maps.changes if change.alters(shares)):
            each = shares.expand(-1, -1, -1, len(change.members))
            x = change.applied(x, each, entering, lambda _, part: part.compute(entering))
        return x

    x = torch.stack(sources).sum(0, keepdim=True)
    streams = [x := changed(first, x, x)]
    z: list[list[Tensor]] = [[]]
    out: list[list[Tensor]] = [[]]
    for stage, maps in zip(graph.stages[1:-1], stages, strict=True):
        z.append([z_of(part, x) if maps.carry is None else part.compute(x) for part in maps.parts])
        pairs = zip(maps.parts, z[-1], strict=True)
        out.append([padded_to(part.component.write(own), x.shape[-1]) for part, own in pairs])
        if maps.carry is not None:
            x = after_carry(maps.parts[0], x, out[-1][0])
        elif stage.site is None:  # a dictionary on the stream changes nothing in it
            x = sum(out[-1], x)
        streams.append(x := changed(maps, x, streams[-1]))
    streams.extend([changed(last, x, x)] if last.changes else [])
    other = Recording([source[None] for source in sources], streams, z, out, shares)
    return real.map(lambda both, new: torch.cat([both[:1], new]), other)


REPLACEMENTS: dict[str, type[Replacement]] = {kind.name: kind for kind in (Replacement, Mean, Zero)}
