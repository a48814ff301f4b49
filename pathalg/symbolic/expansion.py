"""A set written out: its count, its factored form, and its terms grouped as in the paper."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby, islice
from typing import Any

from sympy import MatrixExpr

from pathalg.arguments import whole_number
from pathalg.errors import brief, warn
from pathalg.model.graph import ANY_QUESTION, lower
from pathalg.model.nodes import Path
from pathalg.model.rules import CONTRAST
from pathalg.paths.selection import MAX_TERMS, PathSet, select
from pathalg.symbolic.factored import factored
from pathalg.symbolic.printers import LATEX, TEXT, aligned, latex_rows, text_lines
from pathalg.symbolic.terms import is_applied, term
from pathalg.text import counted, magnitude, visible

LISTED_WHOLE, FIRST_TERMS = 200, 10
MAX_FACTORED_LINES = 400
ALIKE, LONGEST_EXAMPLE = 3, 8  # examples of one length and order, and the steps of the longest


def shortest(paths: PathSet) -> Iterator[Path]:
    """A few paths of each length and order, the shortest first."""
    yield from islice(paths.combined("-", "_+"), ALIKE)
    for length in range(1, LONGEST_EXAMPLE + 1):
        if of_length := paths.combined("&", " ".join("_" * length)):
            for order in range(min(length, paths.graph.shape.n_layers) + 1):
                yield from islice(of_length.combined("&", f"order {order}"), ALIKE)


class Expansion:
    def __init__(self, paths: PathSet, limit: int | None = None) -> None:
        self.paths, self.count = paths, paths.count()
        if not self.count and not paths.rule_given and select(lower(paths.graph.shape, CONTRAST, ANY_QUESTION), paths):
            warn(
                f"the set {brief(paths.pattern)} is empty under the frozen rule, but not under contrast, which a run "
                'with a baseline has: give --rule contrast (rule="contrast")'
            )
        self.limited = limit is not None
        default = self.count if self.count <= LISTED_WHOLE else FIRST_TERMS
        limit = default if limit is None else whole_number("the limit", limit, 0, MAX_TERMS)
        applied = is_applied(paths.graph)
        self.terms = [(path, term(path, applied)) for path in islice(paths, limit)]
        self.factored = factored(paths.lattice())
        self.unlisted = self.count - len(self.terms)

    @cached_property
    def shown(self) -> list[tuple[Path, MatrixExpr]]:
        """The terms that are printed: the first ones if a limit was given, and otherwise short ones of each kind."""
        if self.limited or not self.unlisted:
            return self.terms
        chosen = list(dict.fromkeys([*islice(shortest(self.paths), FIRST_TERMS), *(path for path, _ in self.terms)]))
        applied = is_applied(self.paths.graph)
        return [(path, term(path, applied)) for path in sorted(chosen[:FIRST_TERMS], key=lambda path: path.order)]

    def text(self) -> str:
        graph = self.paths.graph
        subset = "" if self.paths.is_everything else f" in '{self.paths.pattern}'"
        title = f"{visible(graph.shape.name)}, {graph.rule} rule: {counted(self.count, 'path')}{subset}"
        lines = [*text_lines(title.split(" "), 2), ""]
        product = [line for pieces in TEXT.equations("T", self.factored) for line in text_lines(pieces, 4)]
        lines += product[:MAX_FACTORED_LINES]
        if len(product) > MAX_FACTORED_LINES:
            lines.append(f"… and {len(product) - MAX_FACTORED_LINES:,} more lines, which --format json has")
        width = min(30, max((len(str(path)) for path, _ in self.shown), default=0))
        for order, group in groupby(self.shown, lambda pair: pair[0].order):
            lines += ["", self.group(order)]
            for path, expr in group:
                lines += text_lines([f"  {path:{width}} ", *TEXT.pieces(expr)], width + 6)
        if self.unlisted:
            advice = (
                f"… and {magnitude(self.unlisted)} more. Narrow the set with a pattern, such as 'order 0-1' or "
                "'through 0.0', or list more with --limit."
            )
            lines += ["", *text_lines(advice.split(" "), 2)]
        legend = self._legend()
        return "\n".join(lines + (["", *text_lines(legend.split(" "), 0)] if legend else []))

    def latex(self) -> str:
        """The factored form, and then the terms."""
        rows = []
        for left, first, *rest in LATEX.equations("T", self.factored):
            rows += latex_rows(left.removesuffix(" ="), [f"= {first}", *rest])
        for i, (path, expr) in enumerate(self.shown):
            first, *rest = LATEX.pieces(expr)
            note = self.group(path.order) if i == 0 or self.shown[i - 1][0].order != path.order else ""
            rows += latex_rows("" if i else "T", [f"{'{}+' if i else '='} {first}", *rest], note)
        if self.unlisted and self.terms:
            rows.append(f"&{{}}+ \\dots \\tag*{{{magnitude(self.unlisted)} more}}")
        return aligned(rows)

    def fields(self) -> dict[str, Any]:
        paths = self.paths
        return {
            "model": paths.graph.shape.name,
            "rule": paths.graph.rule.name,
            "pattern": paths.pattern,
            "count": self.count,
            "factored": "\n".join(" ".join(pieces) for pieces in TEXT.equations("T", self.factored, folded=False)),
            "paths": [
                {"path": str(path), "order": path.order, "term": TEXT(expr), "latex": LATEX(expr)}
                for path, expr in self.terms
            ],
        }

    def group(self, order: int) -> str:
        direct = "direct path" + "s" * (sum(path.order == 0 for path, _ in self.shown[:LISTED_WHOLE]) > 1)
        return {0: direct, 1: "heads", 2: "virtual heads"}.get(order, f"virtual heads of order {order}")

    def _legend(self) -> str:
        graph = self.paths.graph
        parts = []
        if graph.rule.mlps_are_steps:
            ports = "Q, K and V enter a head by that port" if graph.rule.uses_baseline else "V crosses a head"
            layers = dict.fromkeys(layer.kind for layer in graph.shape.layers if layer.kind.role != "head")
            crossings = [f"{kind.symbol} crosses {_one(kind.noun)}" for kind in layers]
            parts.append(", ".join(["E embeds", *[ports] * bool(graph.shape.n_heads), *crossings, "and U unembeds."]))
        if graph.split:
            parts.append("In M, m and F, a second number names a neuron or a feature, and a range is a sum.")
        if is_applied(graph):
            names = {
                "tok": "t is the one-hot tokens",
                "pos": "p the positions",
                "m": "m an MLP's output",
                "b": "b a layer's attention bias",
                "bm": "b_M an MLP's bias",
                "bU": "b_U the output's bias",
                "chance": "c the measure at equal logits",
            }
            kinds = {source.kind.letter: source.whole.kind for stage in graph.stages for source in stage.sources}
            others = [kind for letter, kind in kinds.items() if letter not in names]
            meanings = [text for letter, text in names.items() if letter in kinds]
            meanings += [
                f"{k.symbol} {_one(k.noun)}" if k.role != "layer" else f"{k.symbol.lower()} {_one(k.noun)}'s output"
                for k in others
            ]
            parts.append(", ".join(meanings) + ".")
        return " ".join(parts)


def _one(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiouM" else f"a {noun}"
