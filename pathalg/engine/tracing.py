"""A model and the rows of a question -> a traced run, with all that its heading says."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from pathalg.engine.behaviour import Behaviour, observe
from pathalg.engine.dictionaries import dictionary_report
from pathalg.engine.executor import LOGIT_COPIES, Executor
from pathalg.engine.measures import Logit, LogProbability, Measure, NoGradientError
from pathalg.engine.ranks import Ranks
from pathalg.engine.run import TracedRun, extras_of, outputs_of
from pathalg.layers.transformer import embed, forward, logits
from pathalg.layers.weights import Weights
from pathalg.loading.model import Model
from pathalg.model.examples import Example, Prediction, Row, Tokens
from pathalg.model.graph import lower
from pathalg.model.rules import FROZEN, Rule
from pathalg.progress import counter, track
from pathalg.questions.reader import Reader, Tokenised, rows_of
from pathalg.questions.tables import unread_columns
from pathalg.results.question import Question
from pathalg.text import number

PREDICTION_TOKENS = 1024  # in one batch
LARGE_OFFSET = 0.25  # of the output


def trace_rows(
    reader: Reader,
    tokenised: list[Tokenised],
    weights: Weights,
    rule: Rule,
    measure: Measure | None,
    memory: int,
    ranks: Ranks,
    columns: dict[str, str] | None,
) -> TracedRun:
    model, notes, given = reader.model, [], bool(tokenised[0].target)
    measure = measure or default_measure(tokenised)
    with counter("tracing", 2 - given) as advance:
        if not given:
            tokenised = _with_predictions(weights, tokenised, memory)
            notes += ["The target is the model's top prediction."] * measure.scores_answers
            advance()
        rows = rows_of(tokenised, measure.scores_answers)
        measure.check(rows)
        graph = lower(model.shape, rule, extras_of(rows, measure))
        executor = Executor(weights, graph, rows, measure, memory, ranks)
        figures = executor.by_row(lambda batch: torch.cat([outputs_of(batch).cpu().double(), observe(batch)], 1))
    runs = 1 + rule.uses_baseline
    behaviour = Behaviour(model, rows, [row.asked for row in tokenised], figures[:, runs:])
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
        columns,
        measure.quantity(target, versus),
        behaviour.record(bool(target), bool(versus)),
        _alignment(example),
        unread_columns=unread_columns([row.asked for row in tokenised]),
    )
    run = TracedRun(model, executor, question, figures[:, :runs])
    if not measure.needs_vocabulary and versus is None and abs(behaviour.offset) > LARGE_OFFSET * abs(run.output):
        question.notes.append(
            f"All logits share an offset, which {'changes by' if rule.uses_baseline else 'is'} "
            f"{number(behaviour.offset)} here and has no effect on the prediction. The values include it: to leave "
            "it out, give --versus, or use the default measure."
        )
    run.question = replace(question, pos=_share_of_positions(run), dictionaries=dictionary_report(run))
    return run


def plain_run(model: Model, sequences: Sequence[tuple[int, ...]], memory: int) -> TracedRun:
    """Sequences under the frozen rule, for analyses that read the linear maps in their own way."""
    rows = [Row((Example(Tokens.plain(s), None, (Prediction(len(s) - 1, s[-1:], 1),), len(s)),)) for s in sequences]
    executor = Executor(model.weights(), lower(model.shape, FROZEN), rows, Logit(), memory, Ranks())
    question = Question(model.name, FROZEN.name, Logit.name, len(rows), model.tokens(sequences[0]), None, "", None, [])
    return TracedRun(model, executor, question, executor.by_row(outputs_of))


def _with_predictions(weights: Weights, rows: list[Tokenised], memory: int) -> list[Tokenised]:
    network = weights.network
    fitting = memory // (LOGIT_COPIES * network.d_vocab * weights.dtype.itemsize)
    size = max(1, min(PREDICTION_TOKENS // max(len(row.prompt) for row in rows), fitting))
    tokens: list[int] = []
    for start in track(range(0, len(rows), size), "predicting"):
        prompts = [row.prompt for row in rows[start : start + size]]
        longest = max(map(len, prompts))
        stream = forward(network, embed(weights, [prompts], [longest - len(prompt) for prompt in prompts]))
        tokens += logits(network, stream[:, -1]).argmax(-1).tolist()
    return [replace(row, target=((token,),)) for row, token in zip(rows, tokens, strict=True)]


def default_measure(rows: Sequence[Tokenised]) -> Measure:
    """The log-probability. Between two answers that are read at one position, the normaliser cancels, so the logit
    difference is the same thing for single tokens, and is the field's measure for sets."""
    return Logit() if all(len(row.target) == len(row.versus) == 1 for row in rows) else LogProbability()


def _alignment(example: Example) -> dict[str, list[int]] | None:
    if example.baseline is None or not example.unequal:
        return None
    return {"prompt": list(example.prompt.positions), "baseline": list(example.baseline.positions)}


def _share_of_positions(run: TracedRun) -> float | None:
    try:
        return float(run.values(run.select("pos ..."), check=False).mean()) if run.graph.unequal else None
    except NoGradientError:
        return None
