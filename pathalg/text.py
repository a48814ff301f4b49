"""Numbers and users' text, made fit to print."""

from collections.abc import Iterable
from decimal import Decimal

MAX_TOKENS_SHOWN = 200


def visible(text: str) -> str:
    """Spell out whatever a terminal or a picture would hide or obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(token: str) -> str:
    return f'"{visible(token)}"'


def token_line(tokens: Iterable[str]) -> str:
    """Numbered tokens, with no-break spaces inside the quotes. A long prompt loses its middle."""
    words = [f"{i}:{unbroken(quoted(token))}" for i, token in enumerate(tokens)]
    return " ".join(words if len(words) <= MAX_TOKENS_SHOWN else [*words[:16], "…", *words[-48:]])


def unbroken(text: str) -> str:
    return text.replace(" ", "\xa0")


def magnitude(count: int) -> str:
    """A count in full while that is readable, and as 2.7e22 beyond. It may be too large for a float."""
    return f"{count:,}" if count < 10**9 else f"{Decimal(count):.1e}".replace("+", "")


def counted(count: int, noun: str) -> str:
    return f"{magnitude(count)} {noun}{'' if count == 1 else 's'}"


def number(value: float, sign: str = "+") -> str:
    """Four decimals, or three figures where those would show too little."""
    return f"{value:{sign}.4f}" if value == 0 or 1e-3 <= abs(value) < 1e7 else f"{value:{sign}.2e}"
