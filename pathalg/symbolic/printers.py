"""Terms as Unicode text and as LaTeX. sympy's own printers reorder sums and mangle superscripts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from sympy import Identity, KroneckerProduct, MatAdd, MatMul, MatrixExpr, MatrixSymbol, Transpose

from pathalg.symbolic.folding import fold

TEXT_WIDTH, LATEX_WIDTH = 80, 60  # in characters that take room
LEAST_RUN = 3  # heads in a row that print as one Σ


@dataclass(frozen=True)
class Printer:
    identity: str
    times: str
    subscript: str
    transposed: str
    sigma: str
    product: str
    each_layer: str
    upright: str = "{}"  # a word or a range's dash in a superscript
    folds: bool = False  # what every layer repeats is written once

    def __call__(self, expr: MatrixExpr) -> str:
        return " ".join(self.pieces(expr))

    def pieces(self, expr: MatrixExpr) -> list[str]:
        """The text, cut where a line may break."""
        if isinstance(expr, MatAdd):
            parts = list(self._addends(expr))
            return [*parts[0], *(piece for first, *rest in parts[1:] for piece in (f"+ {first}", *rest))]
        if isinstance(expr, MatMul):
            factors = [self._inside(factor, MatAdd | KroneckerProduct) for factor in expr.args]
            return self._over_layers(factors) if self.folds else [piece for factor in factors for piece in factor]
        if isinstance(expr, KroneckerProduct):
            factors = [self._inside(factor, MatAdd | MatMul) for factor in expr.args]
            pieces = factors[0] + [p for first, *rest in factors[1:] for p in (f"{self.times} {first}", *rest)]
            return [" ".join(pieces)] if len(pieces) < 8 else pieces
        if isinstance(expr, Transpose):
            return [f"({self(expr.arg)}){self.transposed}"]
        if isinstance(expr, MatrixSymbol):
            name, _, above = expr.name.partition("^")
            base, _, under = name.partition("_")
            above = re.sub(r"(?<=\.)[a-z]+|(?<=\d)-(?=\d)", lambda word: self.upright.format(word[0]), above)
            return [base + (self.subscript.format(under) if under else "") + (f"^{{{above}}}" if above else "")]
        return [self.identity if isinstance(expr, Identity) else "0"]

    def equations(self, sides: Sequence[tuple[str, MatrixExpr]], folded: bool) -> list[list[str]]:
        """An equation for each name and value. If `folded`, what every layer repeats is written once."""
        printer = replace(self, folds=folded)
        equations = [[f"{left} =", *printer.pieces(right)] for left, right in sides]
        if not folded:
            return equations
        return [
            [*equation, self.each_layer.format(*block.layers)] if block.layers else equation
            for block in fold(equations)
            for equation in block.items
        ]

    def _over_layers(self, factors: list[list[str]]) -> list[str]:
        pieces = []
        for block in fold(factors):
            inside = [piece for factor in block.items for piece in factor]
            if block.layers:
                inside[0] = f"{self.product.format(*block.layers)} [{inside[0]}"
                inside[-1] += "]"
            pieces += inside
        return pieces

    def _inside(self, expr: MatrixExpr, bracketed: type) -> list[str]:
        pieces = self.pieces(expr)
        if isinstance(expr, bracketed):
            glued = 2 if pieces[0] == self.identity else 1  # so that no line ends with "(Id"
            pieces[:glued] = ["(" + " ".join(pieces[:glued])]
            pieces[-1] += ")"
        return pieces

    def _addends(self, expr: MatAdd) -> Iterator[list[str]]:
        """The printed addends. Those that differ only in their head, and whose heads are in a row, become one Σ."""
        indices: dict[tuple[str, tuple[str, ...], int], list[int]] = {}  # by layer, and text with h for the head
        for i, addend in enumerate(expr.args):
            pieces = self.pieces(addend)
            if (heads := _heads_in(addend)) is None:
                indices["", tuple(pieces), i] = []
                continue
            layer, first, last = heads
            general = tuple(re.sub(r"\^\{(?:[^{}]|\{-\})*\}", "^{h}", piece) for piece in pieces)
            indices.setdefault((layer, general, 0), []).extend(range(first, last + 1))
        for (layer, general, _), members in indices.items():
            if not members:
                yield list(general)
            for _, numbered in groupby(enumerate(members), lambda pair: pair[1] - pair[0]):
                run = [index for _, index in numbered]
                if len(run) < LEAST_RUN:
                    yield from ([piece.replace("^{h}", f"^{{{layer}.{index}}}") for piece in general] for index in run)
                else:
                    yield [f"{self.sigma.format(layer, run[0], run[-1])} {' '.join(general)}"]


def _heads_in(addend: MatrixExpr) -> tuple[str, int, int] | None:
    """The layer, and the first and last index, if an addend is the operator of one head or of a range of heads."""
    symbols = addend.args if isinstance(addend, KroneckerProduct) else [addend]
    if not all(isinstance(symbol, MatrixSymbol) and symbol.name[0] not in "MmF" for symbol in symbols):
        return None  # M, m and F number neurons and features
    above, *others = {symbol.name.partition("^")[2] for symbol in symbols}
    match = re.fullmatch(r"(\d+)\.(\d+)(?:-(\d+))?", above)
    return (match[1], int(match[2]), int(match[3] or match[2])) if match and not others else None


TEXT = Printer("Id", "⊗", "_{}", "ᵀ", "Σ_{{h∈{}.{}-{}}}", "Π_{{L={}…{}}}", " for L = {}…{}")
LATEX = Printer(
    r"\mathrm{Id}",
    r"\otimes",
    "_{{{}}}",
    r"^{\top}",
    r"\sum_{{h={0}.{1}}}^{{{0}.{2}}}",
    r"\prod_{{L={}}}^{{{}}}",
    r"\quad (L = {}, \dots, {})",
    r"\text{{{}}}",
)


def text_lines(pieces: list[str], indent: int) -> list[str]:
    """Pieces as lines for a terminal, the later ones indented."""
    lines = [pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + 1 + len(piece) > TEXT_WIDTH:
            lines.append(" " * indent + piece)
        else:
            lines[-1] += " " + piece
    return lines


def latex_rows(left: str, pieces: list[str], note: str = "") -> list[str]:
    """Pieces as rows of an alignment that fit a page. A note goes beside the first."""

    def room(text: str) -> int:
        return len(re.sub(r"\\[a-z]+|[{}^_ ]", "", text)) + 2 * len(re.findall(r"\\[a-z]+|\+", text))

    lines = [pieces[0]]
    for piece in pieces[1:]:
        if room(lines[-1] + piece) > LATEX_WIDTH:
            lines.append(f"\\qquad {piece}")
        else:
            lines[-1] += " " + piece
    return [f"{left} &{lines[0]}" + (f" \\tag*{{{note}}}" if note else ""), *(f"&{line}" for line in lines[1:])]


def aligned(rows: list[str]) -> str:
    """Rows as one display, for a document that uses amsmath. A long one may break across pages."""
    return (
        "\\begin{align*}\n"
        + (" \\displaybreak[0]\\\\\n" if len(rows) > 12 else " \\\\\n").join(rows)
        + "\n\\end{align*}"
    )
