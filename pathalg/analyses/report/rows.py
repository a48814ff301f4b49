"""The rows that the page holds: each one's own text, answers and value, and the named heads' attention."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from pathalg.analyses.attention import row_patterns
from pathalg.analyses.explanation.result import Explanation, Group
from pathalg.analyses.report.places import Places, slots_by_position
from pathalg.engine.run import Run
from pathalg.model.examples import Tokens
from pathalg.model.nodes import Node, Position
from pathalg.paths.notation import parse_word
from pathalg.paths.positions import Resolution, held, template
from pathalg.questions.question import Question
from pathalg.text import pictured, printable, quoted, readable, token_labels, unbroken, unbroken_quotes
from pathalg.types import Record

MAX_ROWS = 8  # each costs a forward pass
MAX_QUERIES = 4  # of a position such as @between that is several tokens, the last few
MOST_NAMED = 3  # tokens, as a group's place


def row_question(run: Run, row: int) -> Question:
    """What the question would be if this row were its only one."""
    question, example = run.question, run.rows[row].examples[0]
    asked, baseline = question.questions[row], example.baseline
    target, versus = _answer(asked.target) or "", _answer(asked.versus)
    return replace(
        question,
        rows=1,
        questions=[asked],
        tokens=run.model.tokens(example.prompt.ids),
        baseline_tokens=None if baseline is None else run.model.tokens(baseline.ids),
        alignment={"prompt": list(example.prompt.positions), "baseline": list(baseline.positions)}
        if baseline and example.unequal
        else None,
        target=target,
        versus=versus,
        quantity=run.measure.quantity(target, versus),
    )


def _answer(given: str | list[str] | None) -> str | None:
    if isinstance(given, list):
        return "{" + ", ".join(map(quoted, given[:4])) + f" and {len(given) - 4} more" * (len(given) > 4) + "}"
    return given and quoted(given)


def in_row(explanation: Explanation, run: Run, row: int, places: Places) -> Explanation:
    """The same groups and means, over a row's own tokens. Where heads look and what they raise was measured in the
    first row, and is left out of the others."""
    question = row_question(run, row)
    groups = [_group_in_row(group, run, row, question, places) for group in explanation.groups] if row else None
    return replace(explanation, question=question, groups=groups or explanation.groups)


def _group_in_row(group: Group, run: Run, row: int, question: Question, places: Places) -> Group:
    first, own = run.rows[0].examples[0], run.rows[row].examples[0]
    layout = template(own)
    if own.prompt == first.prompt and layout == template(first):  # only its baseline's tokens differ
        return replace(group, looks=[], raises=None, lowers=None)
    wanted = {name.positions for name in parse_word(group.pattern, "").names}
    if None in wanted:
        slots = slots_by_position(layout, [places.resolution]).get(group.position or "", [])
    else:
        slots = [slot for slot in range(len(own.prompt)) if held([at for at in wanted if at], layout, slot)]
    labels = token_labels(question.tokens)
    named = [unbroken(f"{slot}:{quoted(labels[slot])}") for slot in slots]
    place = " ".join(named) if len(named) <= MOST_NAMED else f"{len(named)} tokens from {named[0]} to {named[-1]}"
    what, comma, rest = group.description.partition(", ")  # a quoted token has only no-break spaces
    return replace(
        group,
        description=what.partition(" at ")[0] + f" at {place}" * bool(slots) + comma + rest,
        tokens=[question.tokens[slot] for slot in slots],
        slot=slots[-1] if slots else None,
        looks=[],
        raises=None,
        lowers=None,
    )


def row_record(
    run: Run, row: int, queries: Mapping[Node, Collection[Position]], resolutions: Sequence[Resolution]
) -> Record:
    """`queries` are the positions to show each head's attention from. A row that lacks one has nothing for it."""
    example = run.rows[row].examples[0]
    slots = slots_by_position(template(example), resolutions)
    runs = [example.prompt, *([example.baseline] if example.baseline and run.graph.rule.uses_baseline else [])]
    patterns = row_patterns(run, row, set(queries)) if queries else {}
    labels = token_labels(run.model.tokens(example.prompt.own_ids))
    return {
        "explains": printable(unbroken_quotes(row_question(run, row).explained())),
        "output": float(run.outputs[row]),
        "tokens": [pictured(labels[position]) for position in example.prompt.positions],
        "prompt_length": example.prompt_length,
        "texts": [_pieces(run, tokens, other) for tokens, other in zip(runs, runs[::-1], strict=True)],
        "slots": slots,
        "attention": {
            str(head): {
                slot: [_hundredths(weights) for weights in patterns[head][: len(runs), slot]]
                for position in positions
                for slot in slots.get(position, [])[-MAX_QUERIES:]
            }
            for head, positions in queries.items()
        },
    }


def _pieces(run: Run, tokens: Tokens, other: Tokens) -> list[Record]:
    """Whole characters, each with its first token's position, and the slots of its bytes and of their repeats."""
    pieces = []
    for piece in readable(run.model.tokens(tokens.own_ids)):
        slots = range(*(bisect_left(tokens.positions, at) for at in (piece.positions.start, piece.positions.stop)))
        changed = any(tokens.ids[slot] != other.ids[slot] for slot in slots)
        text, at = pictured(piece.text), piece.positions.start
        pieces.append({"text": text, "at": at, "slots": list(slots), "changed": changed})
    return pieces


def _hundredths(weights: Tensor) -> dict[int, int]:
    """Nearly all weights of a long prompt round to nothing, and are left out."""
    return {slot: weight for slot, weight in enumerate((100 * weights).round().long().tolist()) if weight}
