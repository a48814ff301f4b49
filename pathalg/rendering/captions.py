"""What a diagram's caption says of the question."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby, pairwise

from pathalg.questions.question import Question
from pathalg.text import as_typed, number, quoted, readable, unbroken_quotes, visible

LONGEST_PROMPT = 100  # characters, in a caption


def differences(
    tokens: Sequence[str], baseline: Sequence[str], copies: Sequence[Sequence[int]] = ()
) -> list[tuple[str, str]]:
    """The prompt's text and the baseline's in each stretch where they differ, cut only where both have a whole
    character. For an unequal pair, `copies` has the slots at which each run repeats a token."""
    runs = [
        ["" if slot in repeated else token for slot, token in enumerate(run)]
        for run, repeated in zip((tokens, baseline), copies or ((), ()), strict=True)
    ]
    ours, theirs = ({piece.positions.stop for piece in readable(run)} for run in runs)
    spans = [slice(*ends) for ends in pairwise([0, *sorted(ours & theirs)])]
    stretches = []
    for same, group in groupby(spans, lambda span: runs[0][span] == runs[1][span]):
        if not same:
            some = list(group)
            stretch = slice(some[0].start, some[-1].stop)
            stretches.append((as_typed(runs[0][stretch]), as_typed(runs[1][stretch])))
    return stretches


def question_caption(question: Question, total: float) -> list[str]:
    return [*_inputs(question), f"{unbroken_quotes(question.explained())}: {short_number(total)}"]


def plot_caption(result: object, label: str) -> list[str]:
    """The model and the question of any result that has them, or of each of two that it compares. The answers are
    named unless the plot's own `label` does that."""
    held = (getattr(result, name, None) for name in ("question", "first", "second"))
    questions = [q for one in held if isinstance(q := getattr(one, "question", one), Question)]
    if not questions:
        return [f"model: {visible(model)}"] if isinstance(model := getattr(result, "model", None), str) else []
    lines = []
    for which, question in zip(["first, ", "second, "] if questions[1:] else [""], questions, strict=True):
        opening, *baseline = _inputs(question)
        answers = f"target: {question.target}" + f", versus {question.versus}" * bool(question.versus)
        is_named = not question.target or question.averaged() in " ".join(label.split())
        lines += [which + opening, "; ".join([*baseline, *[unbroken_quotes(answers)] * (not is_named)])]
    return lines


def _inputs(question: Question) -> list[str]:
    def shortened(run: str) -> str:
        """A long prompt keeps its end, which is what the model continues, from the start of a word."""
        text = as_typed(question.own_tokens(run))
        end = re.sub(r"^\S{1,30}(?=\s)", "", text[-LONGEST_PROMPT:])
        return quoted(text if len(text) <= LONGEST_PROMPT else f"…{end}")

    mean = f", mean of {question.rows:,} rows such as" if question.rows > 1 else ""
    lines = [f"{visible(question.model)}{mean}: {shortened('prompt')}"]
    if question.baseline_tokens:
        copies = [question.copies(run) for run in question.alignment or ()]
        changes = dict.fromkeys(differences(question.tokens, question.baseline_tokens, copies))
        few = ", ".join(f"{quoted(b)} for {quoted(a)}" for a, b in changes)
        shown = unbroken_quotes(few) if 0 < len(few) <= LONGEST_PROMPT else shortened("baseline")
        if question.baseline_model is not None:
            shown = f"{shown}, in " * bool(few) + question.baseline_model.words(question.model)
        lines.append(f"baseline: {shown}")
    return lines


def share_caption(question: Question, what: str, drawn: float, total: float) -> list[str]:
    """The question, and then how much of the total is drawn."""
    share = f" ({drawn / total:.0%})" if abs(total) > 1e-6 * abs(drawn) else ""
    return [*question_caption(question, total), f"{what}: {short_number(drawn)}{share}"]


def short_number(value: float) -> str:
    return f"{value:+.2f}" if 0.1 <= abs(value) < 1e7 else number(value)
