"""Numbers and users' text, made fit to print."""

import codecs
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

WIDTH = 80  # of printed tables and headings

MAX_TOKENS_SHOWN = 200
BYTE = re.compile(r"\\x([89a-f][0-9a-f])|^<0x([89A-F][0-9A-F])>$")  # how a token spells part of a character
JOINERS, AS_EMOJI = ("\u200c", "\u200d"), "\ufe0f"  # they shape the characters beside them, in emoji and in Persian
WIDE_SPACE = "\u3000"


@dataclass(frozen=True)
class Piece:
    """Whole characters, and the positions of the tokens that spell them. That is one token, unless a character takes
    several."""

    text: str
    positions: range


def readable(tokens: Sequence[str]) -> list[Piece]:
    """The text as it was typed, in pieces that cover every position once. Bytes that make no character stay bytes."""
    pieces: list[Piece] = []
    start = 0
    while start < len(tokens):
        piece = _piece_from(tokens, start)
        start = piece.positions.stop
        if pieces and (pieces[-1].text.endswith(JOINERS) or piece.text.startswith((*JOINERS, AS_EMOJI))):
            last = pieces.pop()
            piece = Piece(last.text + piece.text, range(last.positions.start, start))
        pieces.append(piece)
    return pieces


def as_typed(tokens: Sequence[str]) -> str:
    return "".join(piece.text for piece in readable(tokens))


def token_labels(tokens: Sequence[str]) -> list[str]:
    """A label for each token. The second of three tokens that spell 本 is "本 2/3"."""
    return [
        piece.text if len(piece.positions) == 1 else f"{piece.text} {i + 1}/{len(piece.positions)}"
        for piece in readable(tokens)
        for i in range(len(piece.positions))
    ]


def _piece_from(tokens: Sequence[str], start: int) -> Piece:
    decoder, text = codecs.getincrementaldecoder("utf-8")(), ""
    for at in range(start, len(tokens)):
        escaped = BYTE.sub(lambda byte: chr(0xDC00 + int(byte[1] or byte[2], 16)), tokens[at])
        try:
            text += decoder.decode(escaped.encode("utf-8", "surrogateescape"))
        except UnicodeError:
            break
        waiting, _ = decoder.getstate()
        if not waiting:
            return Piece(text, range(start, at + 1))
    return Piece(tokens[start], range(start, start + 1))


def visible(text: str) -> str:
    """Spell out whatever a terminal or a picture would hide or obey."""

    def shows(at: int, character: str) -> bool:
        if character in JOINERS and 0 < at < len(text) - 1:
            return all(beside.isprintable() and not beside.isascii() for beside in (text[at - 1], text[at + 1]))
        return character.isprintable() or character == WIDE_SPACE

    return "".join(c if shows(at, c) else c.encode("unicode_escape").decode() for at, c in enumerate(text))


def pictured(text: str) -> str:
    """For a prompt in a page or a picture, where a newline is a sign that no typed backslash can be taken for."""
    return visible(text.replace("\n", "↵").replace("\t", "⇥"))


def printable(line: str) -> str:
    """As `visible`, but no-break spaces stay, since they keep a quoted token on one line."""
    return "\xa0".join(map(visible, line.split("\xa0")))


def quoted(token: str) -> str:
    """As Python writes text: a typed backslash is doubled, and one that spells a byte is not."""
    return '"' + visible(re.sub(r"\\(?!x[89a-f][0-9a-f])", r"\\\\", token)).replace('"', '\\"') + '"'


def token_line(tokens: Iterable[str]) -> str:
    """Numbered tokens, with no-break spaces inside the quotes. A long prompt loses its middle."""
    words = [f"{i}:{unbroken(quoted(token))}" for i, token in enumerate(tokens)]
    return " ".join(words if len(words) <= MAX_TOKENS_SHOWN else [*words[:16], "…", *words[-48:]])


def unbroken(text: str) -> str:
    return text.replace(" ", "\xa0")


def unbroken_quotes(text: str) -> str:
    """With no-break spaces inside each pair of quotes, so that a token is never folded."""
    return re.sub(r'"(?:\\.|[^"\\])*"', lambda match: unbroken(match[0]), text)


def listed_tokens(tokens: Iterable[str]) -> str:
    return " ".join(unbroken(quoted(token)) for token in tokens)


def magnitude(count: int) -> str:
    """A count in full while that is readable, and as 2.7e22 beyond. It may be too large for a float."""
    return f"{count:,}" if count < 10**9 else f"{Decimal(count):.1e}".replace("+", "")


def counted(count: int, noun: str) -> str:
    return f"{magnitude(count)} {noun}{'' if count == 1 else 's'}"


def number(value: float, sign: str = "+") -> str:
    """Four decimals, or three figures where those would show too little."""
    return f"{value:{sign}.4f}" if value == 0 or 1e-3 <= abs(value) < 1e7 else f"{value:{sign}.2e}"


def wrapped(lines: Sequence[str], width: int = WIDTH) -> str:
    """Lines folded to the width. A no-break space keeps a quoted token whole, and prints as a space."""
    folded = (textwrap.fill(printable(line), width, subsequent_indent="  ", break_on_hyphens=False) for line in lines)
    return "\n".join(folded).replace("\xa0", " ")
