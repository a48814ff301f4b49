"""The rows that the page holds: their text as typed, and the attention of the heads that it names."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from pathalg.analyses.attention import row_patterns
from pathalg.analyses.report.places import slots_by_position
from pathalg.engine.run import Run
from pathalg.model.examples import Tokens
from pathalg.model.nodes import Node, Position
from pathalg.paths.positions import Resolution, template
from pathalg.text import readable, token_labels, visible
from pathalg.types import Record

MAX_ROWS = 8  # each costs a forward pass
MAX_QUERIES = 4  # of a position such as @between that is several tokens, the last few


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
        "tokens": [visible(labels[position]) for position in example.prompt.positions],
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
    """Whole characters, each with the slots of its bytes and of their repeats."""
    pieces = []
    for piece in readable(run.model.tokens(tokens.own_ids)):
        slots = range(*(bisect_left(tokens.positions, at) for at in (piece.positions.start, piece.positions.stop)))
        changed = any(tokens.ids[slot] != other.ids[slot] for slot in slots)
        pieces.append({"text": visible(piece.text), "slots": list(slots), "changed": changed})
    return pieces


def _hundredths(weights: Tensor) -> dict[int, int]:
    """Nearly all weights of a long prompt round to nothing, and are left out."""
    return {slot: weight for slot, weight in enumerate((100 * weights).round().long().tolist()) if weight}
