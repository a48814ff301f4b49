"""Run: a question, traced. It hands out its rows in batches that fit the memory budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from pathalg.errors import PathalgError, brief, warn
from pathalg.graph.lower import Graph, lower
from pathalg.memory import gigabytes, physical_memory
from pathalg.numeric.bounds import Sketch
from pathalg.numeric.forward import Machine
from pathalg.numeric.sweeps import Carrier, carry, set_values
from pathalg.numeric.team import Team
from pathalg.numeric.trace import Row, Trace, reach
from pathalg.numeric.wiring import Binding, Wiring
from pathalg.paths.pathset import PathSet, expand
from pathalg.progress import track
from pathalg.results.question import Question
from pathalg.results.table import wrapped
from pathalg.text import number


class Run:
    """A model's run on one question, or on many rows, as linear maps. `pathalg.trace` makes one."""

    def __init__(
        self, machine: Machine, graph: Graph, rows: Sequence[Row], question: Question, memory: int, team: Team
    ) -> None:
        self._machine, self._graph, self._rows, self._question = machine, graph, rows, question
        self._memory, self._team = memory, team
        self._lengths = {len(feed.ids) for row in rows for feed in row}
        self._cache: dict[tuple[range, bool], Trace] = {}
        self._cached_bytes = 0

        everything = Binding(expand(graph, None), self._lengths)

        def figures(trace: Trace) -> Tensor:
            wiring = Wiring(everything, trace)
            return torch.cat([set_values(wiring, carry(wiring, Carrier())), trace.outputs], 1)

        totals, *sides = self._by_row(figures).T
        outputs = sides[0] - sides[1] if len(sides) == 2 else sides[0]
        self._total = float(totals.mean())
        self.output = float(outputs.mean())
        self._audit(float((totals - outputs).abs().max()), float(torch.stack(sides).abs().max()))

    @property
    def rule(self) -> str:
        return self._graph.rule

    @property
    def tokens(self) -> list[str]:
        """Of the first row."""
        return list(self._question.tokens)

    def __repr__(self) -> str:
        return wrapped([*self._question.lines(), f"the model's own figure: {number(self.output)}"])

    def _audit(self, gap: float, size: float) -> None:
        if not math.isfinite(gap):
            raise PathalgError("the paths overflow on this input: use float64")
        double = self._machine.dtype == torch.float64
        if gap > (1e-9 if double else 1e-3) * max(1.0, size / 100):
            repair = "" if double else ": use float64"
            warn(f"precision falls short: the paths add up to the forward pass only within {gap:.1e}{repair}")

    @cached_property
    def _contrasted(self) -> Run:
        """The same rows under `contrast`, which is what patching needs."""
        if self._rows[0][0].baseline is None:
            raise PathalgError("patching needs a baseline to take inputs from: give one (--baseline)")
        if self.rule == "contrast":
            return self
        question = replace(self._question, rule="contrast")
        graph = lower(self._graph.shape, "contrast")
        return Run(self._machine, graph, self._rows, question, self._memory, self._team)

    def _bind(self, paths: PathSet, by_tokens: bool = True) -> Binding:
        """The set on these positions, with a warning if it can only be zero."""
        binding, name = Binding(paths, self._lengths), brief(paths.pattern)
        shortest = min(self._lengths)
        if any(not -shortest <= end < shortest for span in paths._spans for end in span):
            warn(f"{name} names a position that some rows lack: the shortest has {shortest} tokens")
        if binding.lattice.empty:
            repair = ": steps run from input to output, and '...' stands for any steps between"
            warn(f"the set {name} is empty{repair if any(paths._automaton.names()) else ''}")
        elif by_tokens and not any(binding.reaches(feed) for row in self._rows for feed in row):
            start = "a token that differs" if self.rule == "contrast" else "its source"
            hop = not paths.pattern.startswith(("...", "(", "tok", "through", "avoiding", "order"))
            repair = "check the positions, and put '...' where other steps may come between"
            if paths.pattern == "...":
                repair = "use a baseline that differs where this model can see it"
            elif hop and self.rule == "contrast":
                repair = f"it starts straight from the embedding, and {brief('... ' + paths.pattern)} allows any route"
            warn(f"no path of {name} leads from {start} to the position that is read, so it is 0: {repair}")
        return binding

    def _by_row(self, work: Callable[[Trace], Tensor], vectors: int = 0, whole: bool = False) -> Tensor:
        """[row, ...] in float64, from every batch of every rank."""
        mine = [work(trace).cpu().double() for trace in self._traces(vectors, whole)]
        return torch.cat(self._team.gather(mine))

    def _mean(self, work: Callable[[Trace], Tensor], vectors: int = 0) -> Tensor:
        """The mean over rows, from each batch's sum."""
        mine: list[Tensor] = []
        for trace in self._traces(vectors):
            mine = [sum(mine, work(trace).cpu().double())]
        return torch.stack(self._team.gather(mine)).sum(0) / len(self._rows)

    def _traces(self, vectors: int = 0, whole: bool = False) -> Iterator[Trace]:
        for rows in track(self._batches(vectors, whole), "batches"):
            trace = self._cache.get((rows, whole))
            if trace is None:
                batch = self._rows[rows.start : rows.stop]
                trace = Trace(self._machine, self._graph, batch, self._question.measure, whole)
                size = len(trace.feeds) * self._bytes(trace.start + trace.width, trace.width, None)
                if not self._cache or self._cached_bytes + size <= self._memory // 4:
                    self._cache[rows, whole] = trace
                    self._cached_bytes += size
            yield trace

    def _batches(self, vectors: int, whole: bool = False) -> list[range]:
        """This rank's rows, in batches whose work fits a quarter of the budget. The rest is for the
        search's suffixes and for keeping traces. `vectors` is what the work holds at each position."""
        batches, feeds, length, width = [], 0, 0, 0
        share = self._team.share(len(self._rows))
        first = share.start
        for i in share:
            row = self._rows[i]
            size = max(len(f.ids) for f in row), max(reach(f, self.rule == "contrast" and not whole) for f in row)
            if len(row) * self._bytes(*size, vectors) > max(physical_memory(), self._memory):
                raise PathalgError(
                    f"this needs about {gigabytes(len(row) * self._bytes(*size, vectors))} for one row, more than "
                    "the machine has: use a shorter prompt, or a pattern with fewer states"
                )
            # Ordinary work all gets the batches of a search, so that their traces are made once.
            feeds, length, width = feeds + len(row), max(length, size[0]), max(width, size[1])
            need = feeds * self._bytes(length, width, max(vectors, self._sketch_vectors))
            if i > first and need > self._memory // 4:
                batches.append(range(first, i))
                first, feeds, (length, width) = i, len(row), size
        return [*batches, range(first, share.stop)] if share else []

    @cached_property
    def _sketch_vectors(self) -> int:
        """For one live state: the probes at each junction, and out of each port."""
        stages = self._graph.stages
        return Sketch.rows * sum(1 + len({step.port for step in stage.steps}) for stage in stages)

    def _bytes(self, length: int, width: int, vectors: int | None) -> int:
        """An estimate for one sequence: what its trace keeps, and unless `vectors` is None, the work too."""
        network, shape = self._machine.network, self._graph.shape
        per_layer = network.d_model * (24 * width + 2 * length) + 2 * shape.n_heads * width * length
        numbers = shape.n_layers * per_layer + 8 * network.d_model * length
        if vectors is not None:
            numbers += vectors * width * network.d_model + 10 * shape.n_heads * length**2 + 16 * network.d_vocab
        return numbers * self._machine.dtype.itemsize


def checked(run: object) -> Run:
    if not isinstance(run, Run):
        raise PathalgError(f"this needs a run, not {brief(run, 40)}: make one with pathalg.trace(model, prompt)")
    return run


def standard_error(values: Tensor) -> float | None:
    return float(values.std() / math.sqrt(len(values))) if len(values) > 1 else None
