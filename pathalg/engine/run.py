"""A question that has been traced: its rows, what the model gave for each, and the check that paths add up to that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from functools import cached_property, partial

import torch
from torch import Tensor

from pathalg.arguments import flag
from pathalg.engine.batch import Batch
from pathalg.engine.edges import EdgeTable, edge_set_values
from pathalg.engine.executor import Executor, sweep_vectors
from pathalg.engine.measures import Measure
from pathalg.engine.sweeps import sums_by_state
from pathalg.engine.transitions import Binding, Transitions
from pathalg.errors import PathalgError, brief, warn
from pathalg.loading.model import Model
from pathalg.model.examples import Row
from pathalg.model.graph import lower
from pathalg.model.nodes import CHANCE, POS, Node
from pathalg.model.rules import CONTRAST
from pathalg.paths.lattice import with_all_paths
from pathalg.paths.names import parse_split
from pathalg.paths.positions import Resolution, check_position, resolution_for
from pathalg.paths.selection import Paths, Selection, select
from pathalg.results.question import Question


def outputs_of(batch: Batch) -> Tensor:
    """[row, run]: the measure."""
    readout = batch.readout(batch.measure)
    logits = readout.logits(batch.last)
    return batch.measure.value(logits, readout.answers, logits[0]).T


def extras_of(rows: Sequence[Row], measure: Measure) -> list[Node]:
    """The sources that a question adds to its model's."""
    return [POS] * any(row.examples[0].unequal for row in rows) + [CHANCE] * (not measure.linear)


class TracedRun:
    def __init__(self, model: Model, executor: Executor, question: Question, by_run: Tensor) -> None:
        """`by_run` [row, run] is the measure in the prompt's run, and in any baseline's."""
        self.model, self.executor, self.question = model, executor, question
        self.graph, self.rows, self.measure = executor.graph, executor.rows, executor.measure
        self.outputs = by_run[:, 0] - by_run[:, 1] if self.graph.rule.uses_baseline else by_run[:, 0]
        self.output, self.largest_output = float(self.outputs.mean()), float(by_run.abs().max())
        self._totals: Tensor | None = None

    @property
    def has_baseline(self) -> bool:
        return self.rows[0].examples[0].baseline is not None

    @cached_property
    def everything(self) -> Binding:
        return Binding(select(self.graph, None), self.executor.templates)

    def contrasted(self) -> TracedRun:
        """The same rows under `contrast`, which is what patching needs. A row with no baseline is its own."""
        return self if self.graph.rule.uses_baseline else self._under_contrast

    @cached_property
    def _under_contrast(self) -> TracedRun:
        old = self.executor
        graph = lower(self.graph.shape, CONTRAST, extras_of(self.rows, self.measure))
        executor = Executor(old.weights, graph, self.rows, self.measure, old.memory, old.ranks)
        question = self.question.under_contrast()
        return TracedRun(self.model, executor, question, executor.by_row(outputs_of))

    def select(self, paths: Paths | None, split: object = None) -> Selection:
        chosen = select(self.graph.splitting(parse_split(split, self.graph)), paths)
        for name in chosen.names:
            check_position(name, self.executor.templates, self.has_baseline)
        return chosen

    def resolution(self, positions: object, paths: Selection, prefer_names: bool = False) -> Resolution:
        """`positions` is a flag, or says how to call them: "named" or "numbered"."""
        if isinstance(positions, str) and positions in ("named", "numbered"):
            by = "name" if positions == "named" else "number"
        elif flag("positions", positions):
            mixed = self.has_baseline and len({row.examples[0].end for row in self.rows}) > 1
            numbers = any(isinstance(where, tuple) and where != (-1, -1) for where in paths.positions)
            by = "name" if prefer_names and mixed and not numbers else "number"
        else:
            by = None
        if by == "name" and not self.has_baseline:
            raise PathalgError("positions are named by where a baseline differs: give one, or number them")
        return resolution_for(by, self.executor.templates, paths.names)

    def bind(self, paths: Selection, by_tokens: bool = True) -> Binding:
        """The set on these rows' positions, with a warning if it can only be zero."""
        binding, name = Binding(paths, self.executor.templates), brief(paths.text)
        shortest = min(row.examples[0].prompt_length for row in self.rows)
        if len({row.examples[0].prompt_length for row in self.rows}) > 1 and any(
            not -shortest <= at < shortest for where in paths.positions if isinstance(where, tuple) for at in where
        ):
            warn(f"{name} names a position that some rows lack: the shortest has {shortest} tokens")
        if binding.lattice.empty:
            repair = ": steps run from input to output, and '...' stands for any steps between"
            warn(f"the set {name} is empty{repair if paths.names else ''}")
        elif by_tokens and not any(binding.reaches(example) for row in self.rows for example in row.examples):
            start = "a token that differs" if self.graph.rule.uses_baseline else "its source"
            warn(
                f"no path of {name} leads from {start} to the position that is read, so it is 0: {self._repair(paths)}"
            )
        return binding

    def values(self, paths: Selection, binding: Binding | None = None, check: bool = True) -> Tensor:
        """[row]: the sum of a set's paths. Unless told not to, the first call also checks that all paths add up."""
        if paths.is_everything and self._totals is not None:
            return self._totals
        unchecked = check and self._totals is None
        if paths.edges is not None:
            table = EdgeTable(self.graph)
            work = partial(edge_set_values, table=table, mask=table.mask(paths.edges))
            own = self.executor.by_row(work, table.vectors)
            totals = self.totals() if unchecked else own
        else:
            # One sweep gives both sums, and it is the products with the weights that cost.
            bound = copy(binding or Binding(paths, self.executor.templates))
            present = len(bound.lattice.states[-1])  # 0 for the empty set
            bound.lattice = with_all_paths(bound.lattice) if unchecked else bound.lattice
            vectors = sweep_vectors(paths.graph, bound.lattice.width)
            sums = self.executor.by_row(lambda batch: sums_by_state(Transitions(bound, batch)), vectors)
            own, totals = sums[:, :present].sum(1), sums[:, present:].sum(1)
        if unchecked:
            self.audit(totals)
        return own

    def totals(self) -> Tensor:
        return self.values(select(self.graph, None))

    def audit(self, totals: Tensor) -> None:
        """Check, once, the sum of all paths in each row against the forward pass."""
        if self._totals is not None:
            return
        gap, double = float((totals - self.outputs).abs().max()), self.executor.weights.dtype == torch.float64
        if not math.isfinite(gap):
            raise PathalgError("the paths overflow on this input: use float64")
        self._totals = totals
        if gap > (1e-9 if double else 1e-3) * max(1.0, self.largest_output / 100):
            repair = "" if double else ": use float64"
            warn(f"precision falls short: the paths add up to the forward pass only within {gap:.1e}{repair}")

    def _repair(self, paths: Selection) -> str:
        if paths.is_everything:
            return "use a baseline that differs where this model can see it"
        pattern = paths.pattern
        open_start = pattern is None or pattern.starts_open or pattern.words[0].names[0].kind in ("tok", "pos")
        if open_start or not self.graph.rule.uses_baseline:
            return "check the positions, and put '...' where other steps may come between"
        return f"it starts straight from the embedding, and {brief('... ' + paths.text)} allows any route"


def standard_error(values: Tensor) -> float | None:
    return float(values.std() / math.sqrt(len(values))) if len(values) > 1 else None
