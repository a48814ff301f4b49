"""A model and the rows of a question -> a traced run, with all that its heading says."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from pathalg.arguments import choose, flag, whole_number
from pathalg.engine.behaviour import Behaviour, observe
from pathalg.engine.cues.finding import find
from pathalg.engine.dictionaries import dictionary_report
from pathalg.engine.executor import Executor
from pathalg.engine.generation import next_tokens
from pathalg.engine.measures import Logit, LogProbability, Measure, MeasureLike, NoGradientError, measure_from
from pathalg.engine.other_model import other_model
from pathalg.engine.ranks import Ranks
from pathalg.engine.replies import REPLY_TOKENS, at_text, with_replies
from pathalg.engine.run import Request, Run, checked_run, extras_of, outputs_of
from pathalg.errors import PathalgError, brief
from pathalg.isolation import plain_torch
from pathalg.layers.weights import Weights
from pathalg.loading.load import ModelLike, load
from pathalg.loading.model import Model
from pathalg.memory import DEFAULT_BUDGET, budget
from pathalg.model.examples import Example, Prediction, Row, Tokens
from pathalg.model.graph import lower
from pathalg.model.rules import CONTRAST, FROZEN, rule_named
from pathalg.progress import counter, track
from pathalg.questions.arguments import asked_rows, columns_read, one_of
from pathalg.questions.as_text import as_given
from pathalg.questions.chats import Chat
from pathalg.questions.cues import AUTO, Findings
from pathalg.questions.question import Question, RowQuestion
from pathalg.questions.reader import Reader
from pathalg.questions.sequences import Tokenised, rows_of
from pathalg.questions.tables import unread_columns
from pathalg.questions.tables.cells import plain
from pathalg.text import as_typed, number, quoted
from pathalg.types import Answers, Data, Device, Dtype, Ids, Prompts

LONGEST_REPLY = 1024  # tokens
LARGE_OFFSET = 0.25  # of the output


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
    cue: str | None = None,
    chat: bool = False,
    prefill: str | None = None,
    chat_options: Mapping[str, object] | None = None,
    generate: int | None = None,
    token: str | None = None,
    rule: str | None = None,
    measure: MeasureLike | None = None,
    baseline_embedding: str | None = None,
    baseline_model: ModelLike | None = None,
    baseline_revision: str | None = None,
    baseline_without: str | Sequence[str] | None = None,
    ablation: str | None = None,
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
        data: Rows of prompts, baselines and answers: a CSV, TSV, Excel, Parquet, JSON, JSON Lines or text file, a data
            frame, a dict of columns, a list of dicts, or a Hugging Face dataset.
        columns: Where `data` keeps each part of the question, such as {"target": "answer"} or {"target": "
            {meta.answer}"}.
        ids: The prompt as token ids, which are taken as given.
        baseline_ids: The baseline as token ids.
        target_id: The target as a token id, or a set of them.
        versus_id: The versus as a token id, or a set of them.
        position: The position whose prediction is explained. Later tokens are dropped. The default is the last.
        mask: Words of the prompt. The baseline is the prompt with the mean embedding wherever they occur.
        cue: A word of the prompt, whose swaps are then the baselines, or "auto" for the one that `explain` chooses.
            `pathalg.cues` lists them.
        chat: Whether to send the prompt and baseline as a user's message, through the model's chat template.
        prefill: Text that the assistant's reply starts with, in the prompt and in any baseline.
        chat_options: Variables of the chat template, such as {"enable_thinking": False}.
        generate: The target is what the model writes after the prompt, taking its top token up to this many times.
        token: Text of that reply, or of the target. Only that is explained, and what is before it joins the prompt.
        rule: How the run is made linear: "frozen", "gate" or "contrast". The default is "contrast" with a baseline, and
            otherwise "frozen".
        measure: What paths add up to: "logprob", "prob", "logit", "centred", or a differentiable `function(logits,
            row)` of a tensor [d_vocab] and a dict of the row's cells. The default is "logprob", or "logit" if every row
            has a target and a versus that are each one token or a set.
        baseline_embedding: "mean" makes the baseline the mean embedding in place of every token after the start token,
            or in a chat, of the messages' own text.
        baseline_model: Another model of the same shape, which runs the baseline, or with none, the same prompt. It may
            be anything that `pathalg.load` takes or gives. Paths then also start where the two differ, as at "dm3".
        baseline_revision: A hub branch, tag or commit of that model, or with none, of the prompt's.
        baseline_without: Heads or MLPs to take out of the model that runs the baseline, such as "9.6,9.9".
        ablation: What those write: "zero", which is the default, or their "mean" over the rows.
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
        ('contrast', 4.81)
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
    baselines = mean + ("baseline" in asked[0].cells) + ("mask" in asked[0].cells) + (cue is not None)
    if baselines > 1:
        raise PathalgError(
            "a baseline prompt, a mask, a cue and the mean embedding are each a baseline: give one, not both"
        )
    named = None if rule is None else rule_named(rule)
    other_given = any(each is not None for each in (baseline_model, baseline_revision, baseline_without))
    if named and named.uses_baseline and not baselines and not other_given:
        raise PathalgError(
            "the contrast rule needs a baseline: give --baseline, --cue, --mask or --baseline-embedding mean"
        )
    count = _reply_length(generate, token, "target" in asked[0].cells)
    reader = Reader(found, bos, mean, Chat(chat, prefill, chat_options))
    if other_given:
        reader.warned.add("equal")  # a baseline that is the prompt is then no slip
    rows = [reader.read(row) for row in track(asked, "tokenising")]
    weights, ranks = found.weights(dtype, device), Ranks.distributed() if distributed else Ranks()
    other = other_model(found, weights, dtype, baseline_model, baseline_revision, baseline_without, ablation)
    if count:
        rows = with_replies(found, weights, rows, count, size)
    if token is not None:
        rows = [at_text(found, row, token) for row in rows]
    request = Request(reader, rows, None if data is None else columns_read(asked[0], given), named, measured, other)
    if cue is None:
        return trace_rows(request, weights, size, ranks)
    return explainable(_against_cues(request, cue, weights, size, ranks))


def _reply_length(generate: object, token: object, has_target: bool) -> int:
    """How many tokens the model is to write before the question is traced."""
    if token is not None and not (isinstance(token, str) and token):
        raise PathalgError(f"the token is {brief(token)}: give some text of the reply, such as ' Paris'")
    if generate is None:
        return REPLY_TOKENS if token is not None and not has_target else 0
    if has_target:
        raise PathalgError("--generate makes the model's own text the target, and the question has one: leave one out")
    return whole_number("generate", generate, 1, LONGEST_REPLY)


@plain_torch()
def with_cues(run: Run, cue: str | None = None) -> Run:
    """Trace a run's question again, against the swaps of a cue, as `trace(..., cue=)` does.

    Args:
        run: What `pathalg.trace` gave. If one prompt's baselines were found already, its target stays, and another cue
            takes the place of theirs.
        cue: The word to swap. The default is the best that is found, or any baseline that the run has.

    Returns:
        A `Run`. If no swap changes the answer, it has no baseline.

    Example:
        >>> pa.with_cues(pa.trace("two-layer", "She saw the green ship. It was a green")).rule
        'contrast'
    """
    run = checked_run(run)
    if run.has_baseline and cue is None:
        return run
    assert run.request is not None
    executor, request, found = run.executor, replace(run.request, rule=None), run.findings
    if run.has_baseline:
        if found is None or found.left_out or any(one.row for one in found.cues):
            raise PathalgError("a cue is for a question with no baseline, and this has one: leave one of them out")
        row = request.rows[0]
        asked = replace(row.asked, cells={name: cell for name, cell in row.asked.cells.items() if name != "baseline"})
        request = replace(
            request, rows=[replace(row, prompt=Tokens.plain(row.prompt.own_ids), baseline=None, asked=asked)]
        )
    return _against_cues(request, AUTO if cue is None else cue, executor.weights, executor.memory, executor.ranks)


def explainable(run: Run) -> Run:
    """What `with_cues` gave, unless it found nothing."""
    if run.findings is not None and run.findings.nothing is not None:
        reply = as_typed([token.token for token in run.findings.reply or ()])
        said = f"\nThe model's reply is {quoted(reply)}" if reply else ""
        raise PathalgError(f"nothing is explained: {run.findings.nothing}{said}")
    return run


def _against_cues(request: Request, cue: object, weights: Weights, memory: int, ranks: Ranks) -> Run:
    rows, pairs, findings = _sought(request, cue, weights, memory, ranks)
    run = trace_rows(replace(request, rows=pairs or rows, rule=request.rule if pairs else None), weights, memory, ranks)
    run.findings = findings
    run.question.notes.extend(findings.notes())
    return run


@plain_torch()
def cues_alone(run: Run) -> tuple[Question, Findings]:
    """What `with_cues` finds for a run with no baseline, without the cost of tracing the baselines."""
    assert run.request is not None
    weights, memory, ranks = run.executor.weights, run.executor.memory, run.executor.ranks
    rows, _, findings = _sought(run.request, AUTO, weights, memory, ranks)
    if rows[0].reply:  # which may have given it another target
        run = trace_rows(replace(run.request, rows=rows), weights, memory, ranks)
    return replace(run.question.under_contrast(), notes=[*run.question.notes, *findings.notes()]), findings


def _sought(
    request: Request, cue: object, weights: Weights, memory: int, ranks: Ranks
) -> tuple[list[Tokenised], list[Tokenised], Findings]:
    """A chat with no target is asked about its reply, since the first token of that is seldom what matters."""
    reader, rows, cells = request.reader, request.rows, request.rows[0].asked.cells
    if "target" not in cells and not rows[0].reply:
        if request.measure is not None and not request.measure.scores_answers:
            raise PathalgError(
                "cues are those of an answer, and a measure of your own names none: give a target or a baseline"
            )
        if reader.chat.messages(cells["prompt"]) and "position" not in cells:
            rows = with_replies(reader.model, weights, rows, REPLY_TOKENS, memory)
        elif not rows[0].target:
            rows = _with_predictions(weights, rows, memory)
    return find(reader, rows, cue, weights, memory, ranks)


def trace_rows(request: Request, weights: Weights, memory: int, ranks: Ranks) -> Run:
    reader, tokenised, model = request.reader, request.rows, request.reader.model
    if (other := request.other) is not None:
        tokenised = [replace(row, baseline=row.baseline or row.prompt) for row in tokenised]
    rule = request.rule or (FROZEN if tokenised[0].baseline is None else CONTRAST)
    measure, given = request.measure or default_measure(tokenised), bool(tokenised[0].target)
    notes = _target_notes(model, tokenised[0]) if measure.scores_answers else []
    with counter("tracing", 2 - given) as advance:
        if not given:
            tokenised = _with_predictions(weights, tokenised, memory)
            advance()
        rows = rows_of(tokenised, measure.scores_answers, models_differ=other is not None)
        measure.check(rows)
        weights = weights if other is None else other.beside(weights, rows, ranks)
        graph = lower(model.shape, rule, extras_of(rows, measure, weights))
        executor = Executor(weights, graph, rows, measure, memory, ranks)
        figures = executor.by_row(lambda batch: torch.cat([outputs_of(batch).cpu().double(), observe(batch)], 1))
    runs = 1 + rule.uses_baseline
    behaviour = Behaviour(model, rows, [row.asked for row in tokenised], figures[:, runs:])
    if "doubts" not in reader.warned:  # a question is traced again once its cues are found
        reader.warned.add("doubts")
        behaviour.warn_of_doubts()

    first, example = tokenised[0], rows[0].examples[0]
    target = reader.describe(first.target) if given or measure.scores_answers else ""
    versus = reader.describe(first.versus) if first.versus else None
    if example.prompt_length < len(example.prompt):
        notes.append(
            f"The prompt ends at {example.prompt_length - 1}. The rest is fed in to score an answer's later tokens."
        )
    question = Question(
        model.name,
        rule.name,
        measure.name,
        len(rows),
        model.tokens(example.prompt.ids),
        None if example.baseline is None else model.tokens(example.baseline.ids),
        target,
        versus,
        notes,
        request.columns,
        measure.quantity(target, versus),
        behaviour.record(bool(target), bool(versus)),
        _alignment(example),
        baseline_model=None if other is None else other.record,
        unread_columns=unread_columns([row.asked for row in tokenised]),
        revision=model.revision,
        questions=[_row_question(reader, row, has_target=bool(target)) for row in tokenised],
    )
    run = Run(model, executor, question, figures[:, :runs])
    run.request = replace(request, rows=tokenised)
    if not measure.needs_vocabulary and versus is None and abs(behaviour.offset) > LARGE_OFFSET * abs(run.output):
        question.notes.append(
            f"All logits share an offset, which {'changes by' if rule.uses_baseline else 'is'} "
            f"{number(behaviour.offset)} here and has no effect on the prediction. The values include it: to leave "
            "it out, give --versus, or use the default measure."
        )
    run.question = replace(question, pos=_share_of_positions(run), dictionaries=dictionary_report(run))
    return run


def plain_run(model: Model, sequences: Sequence[tuple[int, ...]], memory: int) -> Run:
    """Sequences under the frozen rule, for analyses that read the linear maps in their own way."""
    rows = [Row((Example(Tokens.plain(s), None, (Prediction(len(s) - 1, s[-1:], 1),), len(s)),)) for s in sequences]
    executor = Executor(model.weights(), lower(model.shape, FROZEN), rows, Logit(), memory, Ranks())
    question = Question(model.name, FROZEN.name, Logit.name, len(rows), model.tokens(sequences[0]), None, "", None, [])
    return Run(model, executor, question, executor.by_row(outputs_of))


def _with_predictions(weights: Weights, rows: list[Tokenised], memory: int) -> list[Tokenised]:
    tokens = next_tokens(weights, [row.prompt.own_ids for row in rows], memory)
    return [replace(row, target=((token,),)) for row, token in zip(rows, tokens, strict=True)]


def _target_notes(model: Model, row: Tokenised) -> list[str]:
    """Where a target that the user did not give comes from."""
    if "target" in row.asked.cells:
        return []
    if not row.reply:
        return ["The target is the model's top prediction."]
    part = "a part of " * (len(row.target) < len(row.reply))
    return [f"The target is {part}what the model writes: {quoted(as_typed(model.tokens(row.reply)))}"]


def default_measure(rows: Sequence[Tokenised]) -> Measure:
    """The log-probability. Between two answers that are read at one position, the normaliser cancels, so the logit
    difference is the same thing for single tokens, and is the field's measure for sets."""
    return Logit() if all(len(row.target) == len(row.versus) == 1 for row in rows) else LogProbability()


def _row_question(reader: Reader, row: Tokenised, has_target: bool) -> RowQuestion:
    model, cells = reader.model, row.asked.cells

    def written(name: str, tokens: Tokens) -> str | list[int]:
        if row.written:
            return as_given(reader, row, tokens.own_ids)
        return cells[name] if isinstance(cells.get(name), str) else list(tokens.own_ids)

    def answer(name: str, ids: Sequence[Sequence[int]]) -> str | list[str]:
        if isinstance(cells.get(name), str) and row.written is None:
            return cells[name]
        tokens = model.tokens([token for choices in ids for token in choices])
        return tokens if len(ids[0]) > 1 else as_typed(tokens)

    return RowQuestion(
        written("prompt", row.prompt),
        None if row.baseline is None else written("prompt" if row.baseline is row.prompt else "baseline", row.baseline),
        answer("target", row.target) if has_target else None,
        answer("versus", row.versus) if row.versus else None,
        None if cells.get("position") is None else int(cells["position"]),
    )


def _alignment(example: Example) -> dict[str, list[int]] | None:
    if example.baseline is None or not example.unequal:
        return None
    return {"prompt": list(example.prompt.positions), "baseline": list(example.baseline.positions)}


def _share_of_positions(run: Run) -> float | None:
    try:
        return float(run.values(run.select("pos ..."), check=False).mean()) if run.graph.unequal else None
    except NoGradientError:
        return None
