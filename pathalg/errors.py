"""The one exception and the one warning that pathalg raises on purpose."""

import warnings
from collections.abc import Sequence
from pathlib import Path


class PathalgError(ValueError):
    """Bad input. The message names the cause and the repair."""


class PathalgWarning(UserWarning):
    """The result is what was asked for, but probably not what was meant."""


def warn(message: str) -> None:
    warnings.warn(message, PathalgWarning, stacklevel=3)


def choose(what: str, value: object, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise PathalgError(f"unknown {what} {brief(value)}: choose from {', '.join(options)}")
    return value


def whole(what: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise PathalgError(f"{what} is {brief(value)}: give a whole number from {least:,} to {most:,}")
    return value


def brief(value: object, width: int = 80) -> str:
    """A value as a message quotes it: escaped, and cut short."""
    text = repr(str(value) if isinstance(value, Path) else value)
    return text if len(text) <= width else text[: width - 3] + "..."
