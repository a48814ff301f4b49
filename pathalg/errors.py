"""The exceptions and the one warning that pathalg raises on purpose."""

import sys
import warnings
from pathlib import Path


class PathalgError(ValueError):
    """Bad input. The message names the cause and the repair."""


class NoFamily(PathalgError):
    """The model may well be sound, but no file in loading/families describes what it computes."""


class PathalgWarning(UserWarning):
    """The result is what was asked for, but probably not what was meant."""


def warn(message: str) -> None:
    """The warning points at the caller's own line, outside this package."""
    frame, level = sys._getframe(), 1  # noqa: SLF001
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("pathalg.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PathalgWarning, stacklevel=level)


def brief(value: object, width: int = 80) -> str:
    """A value as a message quotes it: escaped, and cut short."""
    text = repr(str(value) if isinstance(value, Path) else value)
    text = f"a {type(value).__name__}" if "\n" in text else text
    return text if len(text) <= width else text[: width - 3] + "..."
