"""Baselines that put the mean embedding in place of some of a prompt's own tokens."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from pathalg.errors import PathalgError
from pathalg.model.examples import MEAN_TOKEN
from pathalg.text import quoted

Span = tuple[int, int]  # where a stretch of text starts and ends

_PLACEHOLDER = "\ue000"  # a character for private use, which no template writes


def message_spans(messages: list[Any], render: Callable[[list[Any]], str]) -> list[Span]:
    """Where each message's own text is in the rendered chat: the stretch that changes when that text does.

    Searching for the text would not do, since a template may trim it, or use the same words itself.
    """
    text, spans = render(messages), []
    for i, message in enumerate(messages):
        content = message.get("content")
        if content:
            other = _PLACEHOLDER if isinstance(content, str) else [{**content[0], "text": _PLACEHOLDER}]
            changed = render([*messages[:i], {**message, "content": other}, *messages[i + 1 :]])
            before = _shared_start(text, changed)
            after = _shared_start(text[before:][::-1], changed[before:][::-1])
            spans.append((before, len(text) - after))
    return spans


def occurrences(mask: str, text: str, within: Sequence[Span], tokens: Sequence[Span]) -> list[Span]:
    """Every occurrence of the mask as whole words, or if there is none, as whole tokens inside a longer word."""
    pattern = re.compile(f"(?={re.escape(mask)})")
    found = [(at.start(), at.start() + len(mask)) for low, high in within for at in pattern.finditer(text, low, high)]
    if not found:
        raise PathalgError(f"the text to mask, {quoted(mask)}, is not in the prompt: copy it from there")
    between_tokens = {edge for span in tokens for edge in span}
    words = [span for span in found if not any(_inside_word(text, edge) for edge in span)]
    parts = [span for span in found if all(edge in between_tokens or not _inside_word(text, edge) for edge in span)]
    if not words and not parts:
        raise PathalgError(f"the text to mask, {quoted(mask)}, is only a part of a longer word: give the whole word")
    return words or parts


def blanked(ids: tuple[int, ...], tokens: Sequence[Span], hidden: Sequence[Span]) -> tuple[int, ...]:
    """The ids, with the mean embedding for each token that holds hidden text."""
    blank = holding(len(ids), tokens, hidden)
    if not blank:
        raise PathalgError("no token holds the text to blank: mask a word of the prompt, or give a baseline")
    return tuple(MEAN_TOKEN if at in blank else token for at, token in enumerate(ids))


def holding(length: int, tokens: Sequence[Span], text: Sequence[Span]) -> set[int]:
    """The positions whose tokens hold any of some text, in a prompt of this length. `tokens` may lack its first."""
    numbered = enumerate(tokens[-length:], max(0, length - len(tokens)))
    return {at for at, (low, high) in numbered if any(max(low, start) < min(high, end) for start, end in text)}


def _shared_start(a: str, b: str) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _inside_word(text: str, at: int) -> bool:
    """Chinese and Japanese, whose characters are wide, do not show where a word ends."""
    pair = text[max(0, at - 1) : at + 1]
    return len(pair) == 2 and all(c.isalnum() and unicodedata.east_asian_width(c) != "W" for c in pair)
