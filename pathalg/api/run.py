"""Run, and `trace`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from pathalg.analyses.tensors import Activations
from pathalg.arguments import choose, flag, whole_number
from pathalg.engine.measures import MeasureLike, measure_from
from pathalg.engine.ranks import Ranks
from pathalg.engine.run import TracedRun
from pathalg.engine.tracing import trace_rows
from pathalg.errors import PathalgError, brief
from pathalg.facade import Facade, inner
from pathalg.isolation import plain_torch
from pathalg.layers.transformer import logits
from pathalg.loading.load import ModelLike, load
from pathalg.memory import DEFAULT_BUDGET, budget
from pathalg.model.examples import Tokens, copies
from pathalg.model.rules import CONTRAST, FROZEN, rule_named
from pathalg.paths.names import parse_head_or_layer, parse_layer
from pathalg.progress import track
from pathalg.questions.arguments import asked_rows, columns_read
from pathalg.questions.reader import Reader, one_of
from pathalg.questions.tables.cells import plain
from pathalg.results.table import wrapped
from pathalg.types import Answers, Data, Device, Dtype, Ids, Prompts


class Run(Facade[TracedRun]):
    """A model's run on one question, or on many rows, held as linear maps. `pathalg.trace` makes one.

    Pass it to `explain`, `rank`, `evaluate`, `patch` and the others. Its methods give the tensors of an ordinary
    forward pass over one row, without any answer that is fed in. Their positions are those of `tokens` and of every
    result: where an unequal pair repeats a token, each copy has that token's values, and attention to it is given at
    the first copy.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> run.rule, run.tokens
        ('contrast', ['<bos>', 'A', 'B', 'C', 'A'])
    """

    def __init__(self, traced: TracedRun) -> None:
        self._inner = traced
        self._latest: dict[Tokens, Activations] = {}

    @property
    def rule(self) -> str:
        """The name of the rule that made the run linear: "frozen", "gate" or "contrast"."""
        return self._inner.question.rule

    @property
    def tokens(self) -> list[str]:
        """The first row's prompt, with a token for each position, including the copies that align an unequal pair."""
        return list(self._inner.question.tokens)

    @property
    def output(self) -> float:
        """What all paths add up to: the measure, or under "contrast" its change, averaged over rows."""
        return self._inner.output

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
        kind, number = parse_layer(
            layer if isinstance(layer, str) else f"m{self._layer(layer)}", self._inner.graph.shape
        )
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
        last = self._inner.graph.shape.n_layers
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
        return logits(self._inner.executor.weights.network, held.last[0, at])

    def __repr__(self) -> str:
        question = self._inner.question
        return wrapped([*question.lines(total=self.output), question.output(self.output)])

    def _layer(self, layer: object) -> int:
        return whole_number("the layer", layer, 0, self._inner.graph.shape.n_layers - 1)

    def _head(self, head: str | int) -> tuple[int, int | slice]:
        if isinstance(head, float):
            raise PathalgError(f"the head is the number {head}: write it as text, such as '9.10', which is not '9.1'")
        if not isinstance(head, str) or head.isdecimal():
            return self._layer(int(head) if isinstance(head, str) else head), slice(None)
        layer, index = parse_head_or_layer(head, self._inner.graph.shape)
        return layer, slice(None) if index is None else index

    def _activations(self, baseline: object, row: object) -> tuple[Activations, list[int]]:
        """A pass over the run's own tokens, and the token in each slot. The two latest passes are kept."""
        run = self._inner
        example = run.rows[whole_number("the row", row, 0, len(run.rows) - 1)].examples[0]
        slots = example.baseline if flag("baseline", baseline) else example.prompt
        if slots is None:
            raise PathalgError("this run has no baseline: give one to trace")
        slots = slots.cut(example.prompt_length)
        tokens = Tokens.plain(slots.own_ids)
        if tokens not in self._latest:
            self._latest = dict(list(self._latest.items())[-1:]) | {
                tokens: Activations.of(run.executor.weights, [tokens])
            }
        return self._latest[tokens], list(slots.positions)


def traced(run: object) -> TracedRun:
    if not isinstance(run, Run):
        raise PathalgError(f"this needs a run, not {brief(run, 40)}: make one with pathalg.trace(model, prompt)")
    return inner(run)


@plain_torch()
def trace(
    model: ModelLike,
    prompt: Prompts | None = None,
    target: Answers | None = None,
    versus: Answers | None = None,
    baseline: Prompts | None = None,
    *,
    data: Data | None = None,
    columns: Mapping[str, str] | None = None,
    ids: Ids | Sequence[Ids] | None = None,
    baseline_ids: Ids | Sequence[Ids] | None = None,
    target_id: Answers | None = None,
    versus_id: Answers | None = None,
    position: int | Ids | None = None,
    mask: str | Sequence[str] | None = None,
    chat: bool = False,
    rule: str | None = None,
    measure: MeasureLike | None = None,
    baseline_embedding: str | None = None,
    bos: bool | None = None,
    dtype: Dtype | None = None,
    device: Device | None = None,
    memory: float = DEFAULT_BUDGET,
    distributed: bool = False,
) -> Run:
    """Run the model on a question, and turn the run into linear maps, so that every path has an exact value.

    A question is a prompt, the answer whose score is to be explained, and usually a baseline to compare with. For many
    rows, give `data`, or a list of prompts. Each other part of the question is then a list with an entry for each row,
    or one value for all.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        prompt: The input: text, a list of token ids, or a chat as a list of messages with a "role" and a "content".
        target: The answer to explain, taken as typed, so " Mary" is not "Mary". It may be text of one or more tokens,
            an id, or a set of single tokens. The default is the model's top prediction.
        versus: A rival answer, whose score is subtracted from the target's.
        baseline: A second input, of any length, in which the behaviour is absent. Paths then add up to the change from
            it to the prompt. With one prompt, a list of baselines makes a row for each.
        data: Rows of prompts, baselines and answers: a CSV, TSV, JSON, JSON Lines or text file, a data frame, a dict of
            columns, a list of dicts, or a Hugging Face dataset.
        columns: Where `data` keeps each part of the question, such as {"target": "answer"} or {"target": "
            {meta.answer}"}.
        ids: The prompt as token ids, which are taken as given.
        baseline_ids: The baseline as token ids.
        target_id: The target as a token id, or a set of them.
        versus_id: The versus as a token id, or a set of them.
        position: The position whose prediction is explained. Later tokens are dropped. The default is the last.
        mask: Text that occurs once in the prompt. The baseline is the prompt with the mean embedding in its place.
        chat: Whether to send the prompt and baseline as a user's message, through the model's chat template.
        rule: How the run is made linear: "frozen", "gate" or "contrast". The default is "contrast" with a baseline, and
            otherwise "frozen".
        measure: What paths add up to: "logprob", "prob", "logit", "centred", or a differentiable `function(logits,
            row)` of a tensor [d_vocab] and a dict of the row's cells. The default is "logprob", or "logit" if every row
            has a target and a versus that are each one token or a set.
        baseline_embedding: "mean" makes the baseline the mean embedding in place of every token after the start token.
        bos: True puts the start token before text, and False leaves it out. The default is what the model expects.
        dtype: The precision of this run, in place of the model's.
        device: The torch device of this run, in place of the model's.
        memory: The budget for working memory in gigabytes, beside the weights.
        distributed: Whether to share the rows among the processes of an initialised `torch.distributed` group.

    Returns:
        A `Run`, to pass to `explain`, `rank`, `evaluate`, `patch` and the others.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> run.rule, round(run.output, 2)
        ('contrast', 5.52)
    """
    found, size, measured = load(model), budget(memory), None if measure is None else measure_from(measure)
    chat, distributed = flag("chat", chat), flag("distributed", distributed)
    given = {
        "prompt": one_of("prompt", prompt, "ids", ids),
        "baseline": one_of("baseline", baseline, "baseline_ids", baseline_ids),
        "target": one_of("target", target, "target_id", target_id),
        "versus": one_of("versus", versus, "versus_id", versus_id),
        "position": plain(position),
        "mask": plain(mask),
    }
    given = {name: value for name, value in given.items() if value is not None}
    mean = baseline_embedding is not None and bool(choose("baseline embedding", baseline_embedding, ["mean"]))
    asked = asked_rows(given, data, columns, mean, needs_target=measured is None or measured.scores_answers)
    baselines = mean + ("baseline" in asked[0].cells) + ("mask" in asked[0].cells)
    if baselines > 1:
        raise PathalgError("a baseline prompt, a mask and the mean embedding are each a baseline: give one, not both")
    chosen = (CONTRAST if baselines else FROZEN) if rule is None else rule_named(rule)
    if chosen.uses_baseline and not baselines:
        raise PathalgError("the contrast rule needs a baseline: give --baseline, --mask or --baseline-embedding mean")
    reader = Reader(found, bos, mean, chat)
    rows = [reader.read(row) for row in track(asked, "tokenising")]
    ranks, read = (
        Ranks.distributed() if distributed else Ranks(),
        None if data is None else columns_read(asked[0], given),
    )
    return Run(trace_rows(reader, rows, found.weights(dtype, device), chosen, measured, size, ranks, read))
