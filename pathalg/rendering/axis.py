"""The row of tokens under a diagram: which columns there are, in what order, and what each says."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pathalg.model.nodes import Position
from pathalg.paths.notation import NAMED_POSITIONS
from pathalg.paths.positions import label_order
from pathalg.text import readable, token_labels

LONGEST_GAP, LONGEST_TOKEN = 16, 20  # characters


class Entry(NamedTuple):
    column: Position | None  # None for a stretch of text that nothing stands over
    text: str
    number: str


class TokenAxis:
    def __init__(self, tokens: Sequence[str], positions: Sequence[Position]) -> None:
        self.tokens, self.pieces = token_labels(tokens), readable(tokens)
        self.from_start = all(isinstance(at, int) and at >= 0 for at in positions)
        self.by_class = any(at in NAMED_POSITIONS for at in positions)
        self.last: Position = "end" if "end" in positions else -1
        self.answer = max((at for at in positions if str(at).startswith("+")), key=int, default=None)

    def column(self, at: Position | None) -> Position:
        """Indices are counted from the end. The logits, which have no position, stand over the last one."""
        if at is None:
            return self.answer or self.last
        if isinstance(at, int) and at >= 0:
            at -= len(self.tokens)
        return self.last if at == -1 else at

    def entries(self, columns: Iterable[Position], longest_gap: int = LONGEST_GAP) -> list[Entry]:
        """From left to right. A stretch that nothing writes to is one short entry."""
        entries, start, count = [], 0, len(self.tokens)
        for at in sorted(columns, key=label_order):
            if isinstance(at, str) or self.by_class:  # a class is other tokens in each row, so it shows none
                entries.append(Entry(at, f"@{at}", " "))
                continue
            index = at + count
            gap = "".join(p.text for p in self.pieces if start <= p.positions.start and p.positions.stop <= index)
            if gap := gap.strip():
                short = "… " + re.sub(r"^\S*\s", "", gap[1 - longest_gap :])
                entries.append(Entry(None, gap if len(gap) <= longest_gap else short, " "))
            token = self.tokens[index] if index >= 0 else "?"
            entries.append(Entry(at, (token.strip(" ") or "␣")[:LONGEST_TOKEN], str(index if self.from_start else at)))
            start = index + 1
        return entries
