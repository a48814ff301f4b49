"""Shares and lists, as an explanation's sentences and tables write them."""

from collections.abc import Sequence


def percent(share: float, sign: str = "+") -> str:
    return f"{share:{sign}.0%}" if abs(share) > 0.005 else "0%"


def joined(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def first_layers(count: int) -> str:
    first = f"layers 0 to {count - 1} count" if count > 1 else "layer 0 counts"
    return f"{first} as part of the embedding"
