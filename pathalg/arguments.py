"""The one place where arguments are checked. Each check gives back a plain Python value, or refuses with the repair.

numpy's scalars, and arrays and tensors with no axes, count as the number that they hold.
"""

import math
from collections.abc import Sequence

from pathalg.errors import PathalgError, brief


def choose(what: str, value: object, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise PathalgError(f"unknown {what} {brief(value)}: choose from {', '.join(options)}")
    return options[options.index(value)]


def whole_number(what: str, value: object, least: int, most: int) -> int:
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, int) or not least <= number <= most:
        raise PathalgError(f"{what} is {brief(number)}: give a whole number from {least:,} to {most:,}")
    return int(number)


def real(what: str, value: object, above: float = -math.inf, below: float = math.inf, *, repair: str = "") -> float:
    """A finite number strictly between two bounds. `repair` replaces the usual advice, which quotes the bounds."""
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not above < number < below:
        bounds = [f" {word} {bound:g}" for word, bound in (("above", above), ("below", below)) if math.isfinite(bound)]
        raise PathalgError(f"{what} is {brief(number)}: {repair or 'give a finite number' + ' and'.join(bounds)}")
    return float(number)


def flag(what: str, value: object) -> bool:
    """True or False, or 1 or 0. Text is refused, since Python takes "false" to be true."""
    truth = _scalar(value)
    if not isinstance(truth, int) or truth not in (0, 1):
        quotes = ", without quotes" if isinstance(truth, str) else ""
        raise PathalgError(f"{what} is {brief(truth)}: give True or False{quotes}")
    return bool(truth)


def optional_flag(what: str, value: object) -> bool | None:
    """A flag that None leaves at its default."""
    return None if value is None else flag(what, value)


def _scalar(value: object) -> object:
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value
