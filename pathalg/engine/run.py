"""A run: the rows of a question, what the model gave for each, and the check that the paths add up to that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from pathalg.arguments import flag, whole_number
from pathalg.engine.activations import Activations
from pathalg.engine.batch import Batch
from pathalg.engine.edges import EdgeTable, edge_set_values
from pathalg.engine.executor import Executor, sweep_vectors
from pathalg.engine.measures import Measure
from pathalg.engine.other_model import OtherModel
from pathalg.engine.sweeps import sums_by_state
from pathalg.engine.transitions import Binding, Transitions
from pathalg.errors import PathalgError, brief, warn
from pathalg.isolation import plain_torch
from pathalg.layers.ablation import baseline_weights
from pathalg.layers.transformer import logits
from pathalg.layers.weights import Weights
from pathalg.loading.model import Model
from pathalg.model.examples import Row, Tokens, copies
from pathalg.model.graph import lower
from pathalg.model.nodes import CHANCE, POS, Node
from pathalg.model.rules import CONTRAST, Rule
from pathalg.paths.lattice import with_all_paths
from pathalg.paths.names import parse_head_or_layer, parse_layer, parse_split
from pathalg.paths.positions import Resolution, check_position, resolution_for
from pathalg.paths.selection import Paths, PathSet, select
from pathalg.questions.cues import Findings
from pathalg.questions.question import Question
from pathalg.questions.reader import Reader
from pathalg.questions.sequences import Tokenised
from pathalg.text import wrapped


def outputs_of(batch: Batch) -> Tensor:
    """[row, run]: the measure."""
    readout = batch.readout(batch.measure)
    logits = readout.logits(batch.last)
    return batch.measure.value(logits, readout.answers, logits[0]).T


def extras_of(rows: Sequence[Row], measure: Measure, weights: Weights | None = None) -> list[Node]:
    """The sources that a question adds to its model's."""
    changes = [] if weights is None or weights.baseline is None else list(weights.baseline.changes)
    return [POS] * any(row.examples[0].unequal for row in rows) + [CHANCE] * (not measure.linear) + changes


@dataclass(frozen=True)
class Request:
    """A question as the user asked it, from which it can be traced again. What was left to the default is None."""

    reader: Reader
    rows: list[Tokenised]
    columns: dict[str, str] | None
    rule: Rule | None
    measure: Measure | None
    other: OtherModel | None = None


class Run:
    """A model's run on one question, or on many rows, held as linear maps. `pathalg.trace` makes one.

    Pass it to `explain`, `rank`, `evaluate`, `patch` and the others. Its methods give the tensors of an ordinary
    forward pass over one row, without any answer that is fed in. Their positions are those of `tokens` and of every
    result: where an unequal pair repeats a token, each copy has that token's values, and attention to it is given at
    the first copy.

    Attributes:
        output: What all paths add up to: the measure, or under "contrast" its change, averaged over rows.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> run.rule, run.tokens
        ('contrast', ['<bos>', 'A', 'B', 'C', 'A'])
    """

    def __init__(self, model: Model, executor: Executor, question: Question, by_run: Tensor) -> None:
        """`by_run` [row, run] is the measure in the prompt's run, and in any baseline's."""
        self.model, self.executor, self.question = model, executor, question
        self.graph, self.rows, self.measure = executor.graph, executor.rows, executor.measure
        self.outputs = by_run[:, 0] - by_run[:, 1] if self.graph.rule.uses_baseline else by_run[:, 0]
        self.output, self.largest_output = float(self.outputs.mean()), float(by_run.abs().max())
        self.request: Request | None = None
        self.findings: Findings | None = None  # if its baselines were sought
        self._totals: Tensor | None = None
        self._latest: dict[tuple[Tokens, bool], Activations] = {}

    @property
    def rule(self) -> str:
        """The name of the rule that made the run linear: "frozen", "gate" or "contrast"."""
        return self.question.rule

    @property
    def tokens(self) -> list[str]:
        """The first row's prompt, with a token for each position, including the copies that align an unequal pair."""
        return list(self.question.tokens)

    @property
    def has_baseline(self) -> bool:
        return self.rows[0].examples[0].baseline is not None

    @cached_property
    def everything(self) -> Binding:
        return Binding(select(self.graph, None), self.executor.templates)

    def contrasted(self) -> Run:
        # The same rows under `contrast`, which is what patching needs. A row with no baseline is its own.
        return self if self.graph.rule.uses_baseline else self._under_contrast

    @cached_property
    def _under_contrast(self) -> Run:
        old = self.executor
        graph = lower(self.graph.shape, CONTRAST, extras_of(self.rows, self.measure, old.weights))
        executor = Executor(old.weights, graph, self.rows, self.measure, old.memory, old.ranks)
        question = self.question.under_contrast()
        return Run(self.model, executor, question, executor.by_row(outputs_of))

    def select(self, paths: Paths | None, split: object = None) -> PathSet:
        chosen = select(self.graph.splitting(parse_split(split, self.graph)), paths)
        for name in chosen.names:
            check_position(name, self.executor.templates, self.has_baseline)
        return chosen

    def resolution(self, positions: object, paths: PathSet) -> Resolution:
        """`positions` is a flag, or says how to call them: "named" or "numbered".

        In rows of mixed lengths one number falls on different words, so the flag then means names, unless the set
        itself has numbers.
        """
        if isinstance(positions, str) and positions in ("named", "numbered"):
            by = "name" if positions == "named" else "number"
        elif flag("positions", positions):
            mixed = self.has_baseline and len({row.examples[0].end for row in self.rows}) > 1
            numbers = any(isinstance(where, tuple) for where in paths.positions)
            by = "name" if mixed and not numbers else "number"
        else:
            by = None
        if by == "name" and not self.has_baseline:
            raise PathalgError("positions are named by where a baseline differs: give one, or number them")
        return resolution_for(by, self.executor.templates, paths.names)

    def bind(self, paths: PathSet, by_tokens: bool = True) -> Binding:
        """The set on these rows' positions, with a warning if it can only be zero."""
        binding, name = Binding(paths, self.executor.templates), brief(paths.pattern)
        shortest = min(row.examples[0].prompt_length for row in self.rows)
        if len({row.examples[0].prompt_length for row in self.rows}) > 1 and any(
            not -shortest <= at < shortest for where in paths.positions if isinstance(where, tuple) for at in where
        ):
            warn(f"{name} names a position that some rows lack: the shortest has {shortest} tokens")
        if binding.lattice.empty:
            repair = ": steps run from input to output, and '...' stands for any steps between"
            warn(f"the set {name} is empty{repair if paths.names else ''}")
        elif by_tokens and not any(binding.reaches(example) for row in self.rows for example in row.examples):
            start = (
                ("anything" if self.graph.changes else "a token") + " that differs"
                if self.graph.rule.uses_baseline
                else "its source"
            )
            warn(
                f"no path of {name} leads from {start} to the position that is read, so it is 0: {self._repair(paths)}"
            )
        return binding

    def values(self, paths: PathSet, binding: Binding | None = None, check: bool = True) -> Tensor:
        """[row]: the sum of a set's paths. Unless told not to, the first call also checks that all paths add up."""
        if paths.is_everything and self._totals is not None:
            return self._totals
        unchecked = check and self._totals is None
        if paths.edge_automaton is not None:
            table = EdgeTable(self.graph)
            work = partial(edge_set_values, table=table, mask=table.mask(paths.edge_automaton))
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

    def _repair(self, paths: PathSet) -> str:
        if paths.is_everything:
            return "use a baseline that differs where this model can see it"
        if self.graph.changes:
            first = next(node for node in self.graph.stage_of if node.is_change)
            return f"paths start where the two models differ, as in '{first} ...'"
        pattern = paths.parsed
        open_start = pattern is None or pattern.starts_open or pattern.words[0].names[0].kind in ("tok", "pos")
        if open_start or not self.graph.rule.uses_baseline:
            return "check the positions, and put '...' where other steps may come between"
        return f"it starts straight from the embedding, and {brief('... ' + paths.pattern)} allows any route"

    @plain_torch()
    def pattern(self, head: str | int, *, baseline: bool = False, row: int = 0) -> Tensor:
        """The attention pattern of a head, or of all the heads of a layer.

        Args:
            head: A head as text, such as "9.9", or a layer's number.
            baseline: Whether to read the baseline's forward pass in place of the prompt's.
            row: Which row of the question, from 0.

        Returns:
            A tensor [query, key], or for a layer [head, query, key].

        Example:
            >>> pa.trace("two-layer", "She saw the").pattern("1.5").shape
            torch.Size([4, 4])
        """
        layer, index = self._head(head)
        held, at = self._activations(baseline, row)
        pattern = held.pattern(layer)[0, index][..., at, :][..., at]
        pattern[..., copies(at)] = 0
        return pattern

    @plain_torch()
    def head_output(self, head: str | int, *, baseline: bool = False, row: int = 0) -> Tensor:
        """What a head writes to the residual stream, or what each head of a layer writes.

        Args:
            head: A head as text, such as "9.9", or a layer's number.
            baseline: Whether to read the baseline's forward pass in place of the prompt's.
            row: Which row of the question, from 0.

        Returns:
            A tensor [pos, d_model], or for a layer [head, pos, d_model].

        Example:
            >>> pa.trace("two-layer", "She saw the").head_output(1).shape
            torch.Size([8, 4, 128])
        """
        layer, index = self._head(head)
        held, at = self._activations(baseline, row)
        return held.head_outputs(layer)[0, index][..., at, :]

    @plain_torch()
    def activations(self, layer: str | int, *, baseline: bool = False, row: int = 0) -> Tensor:
        """The activations of an MLP's neurons, or of a dictionary's features.

        Args:
            layer: An MLP such as "m10" or 10, or a dictionary such as "f6".
            baseline: Whether to read the baseline's forward pass in place of the prompt's.
            row: Which row of the question, from 0.

        Returns:
            A tensor [pos, unit].

        Example:
            >>> pa.trace("gpt2", "She saw the").activations("m10").shape
            torch.Size([4, 3072])
        """
        kind, number = parse_layer(layer if isinstance(layer, str) else f"m{self._layer(layer)}", self.graph.shape)
        held, at = self._activations(baseline, row)
        return held.units(kind, number)[0, at]

    @plain_torch()
    def stream(self, layer: int | None = None, *, baseline: bool = False, row: int = 0) -> Tensor:
        """The residual stream as it enters a layer.

        Args:
            layer: The layer's number. The default is the stream after the last layer, before the final norm.
            baseline: Whether to read the baseline's forward pass in place of the prompt's.
            row: Which row of the question, from 0.

        Returns:
            A tensor [pos, d_model].

        Example:
            >>> pa.trace("two-layer", "She saw the").stream(1).shape
            torch.Size([4, 128])
        """
        last = self.graph.shape.n_layers
        held, at = self._activations(baseline, row)
        return held.stream(last if layer is None else whole_number("the layer", layer, 0, last))[0, at]

    @plain_torch()
    def logits(self, *, baseline: bool = False, row: int = 0) -> Tensor:
        """The model's logits at every position.

        Args:
            baseline: Whether to read the baseline's forward pass in place of the prompt's.
            row: Which row of the question, from 0.

        Returns:
            A tensor [pos, d_vocab].

        Example:
            >>> pa.trace("two-layer", "She saw the").logits().shape
            torch.Size([4, 4096])
        """
        held, at = self._activations(baseline, row)
        return logits(held.weights.network, held.last[0, at])

    def __repr__(self) -> str:
        question = self.question
        return wrapped([*question.lines(total=self.output), question.output(self.output)])

    def _layer(self, layer: object) -> int:
        return whole_number("the layer", layer, 0, self.graph.shape.n_layers - 1)

    def _head(self, head: str | int) -> tuple[int, int | slice]:
        if isinstance(head, float):
            raise PathalgError(f"the head is the number {head}: write it as text, such as '9.10', which is not '9.1'")
        if not isinstance(head, str) or head.isdecimal():
            return self._layer(int(head) if isinstance(head, str) else head), slice(None)
        layer, index = parse_head_or_layer(head, self.graph.shape)
        return layer, slice(None) if index is None else index

    def _activations(self, baseline: object, row: object) -> tuple[Activations, list[int]]:
        """A pass over the run's own tokens, and the token in each slot. The two latest passes are kept."""
        example = self.rows[whole_number("the row", row, 0, len(self.rows) - 1)].examples[0]
        slots = example.baseline if flag("baseline", baseline) else example.prompt
        if slots is None:
            raise PathalgError("this run has no baseline: give one to trace")
        slots = slots.cut(example.prompt_length)
        tokens = Tokens.plain(slots.own_ids)
        key, weights = (tokens, bool(baseline) and example.models_differ), self.executor.weights
        if key not in self._latest:
            weights = baseline_weights(weights, [len(tokens)]) if baseline else weights
            self._latest = dict(list(self._latest.items())[-1:]) | {key: Activations.of(weights, [tokens])}
        return self._latest[key], list(slots.positions)


def checked_run(run: object) -> Run:
    """The first argument of an analysis, which is easily mistaken for a model."""
    if not isinstance(run, Run):
        raise PathalgError(f"this needs a run, not {brief(run, 40)}: make one with pathalg.trace(model, prompt)")
    return run


def standard_error(values: Tensor) -> float | None:
    return float(values.std() / math.sqrt(len(values))) if len(values) > 1 else None
