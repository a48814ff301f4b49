"""An explanation's sum, as LaTeX."""

from collections.abc import Sequence

from pathalg.symbolic.printers import aligned, latex_rows
from pathalg.text import visible

ESCAPES = {c: f"\\{c}" for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def latex(total: float, terms: Sequence[tuple[float, Sequence[str]]], remainder: float | None) -> str:
    """Each term is a route's value, and the names of its groups from input to output."""
    pieces = [r"\,".join([_signed(value), *map(_symbol, reversed(names))]) for value, names in terms]
    if remainder is not None:
        pieces.append(rf"{_signed(remainder)}\ \text{{(other routes)}}")
    first, *rest = pieces or ["0"]
    effect = rf"\text{{effect}} = {_signed(total).removeprefix('{}+ ')}"
    return aligned(latex_rows(effect, [rf"\approx {first.removeprefix('{}+ ')}", *rest]))


def _signed(value: float) -> str:
    digits, _, exponent = f"{abs(value):.3g}".partition("e")
    return f"{{}}{'-' if value < 0 else '+'} {digits}" + (rf" \times 10^{{{int(exponent)}}}" if exponent else "")


def _symbol(name: str) -> str:
    """A group is upright, so that its letter is not taken for one of the paper's matrices."""
    text = "".join(ESCAPES.get(c, c) for c in visible(name))
    return rf"\text{{{text}}}" if len(name) == 1 else rf"\text{{[{text}]}}"
