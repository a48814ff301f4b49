"""A set written out: its count, its factored form, and its terms grouped as in the paper."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby, islice
from typing import Any

from sympy import MatrixExpr

from pathalg.arguments import whole_number
from pathalg.model.graph import Graph
from pathalg.model.kinds import Kind
from pathalg.model.nodes import Path
from pathalg.paths.selection import MAX_TERMS, PathSet
from pathalg.symbolic.factored import equations, factored
from pathalg.symbolic.printers import LATEX, TEXT, aligned, latex_rows, text_lines
from pathalg.symbolic.terms import symbol_of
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
        self.limited = limit is not None
        default = self.count if self.count <= LISTED_WHOLE else FIRST_TERMS
        limit = default if limit is None else whole_number("the limit", limit, 0, MAX_TERMS)
        self.terms = [(path, path.expr) for path in islice(paths, limit)]
        self.factored = factored(paths.outline)
        self.unlisted = self.count - len(self.terms)

    @cached_property
    def shown(self) -> list[tuple[Path, MatrixExpr]]:
        """The terms that are printed: the first ones if a limit was given, and otherwise short ones of each kind."""
        if self.limited or not self.unlisted:
            return self.terms
        chosen = list(dict.fromkeys([*islice(shortest(self.paths), FIRST_TERMS), *(path for path, _ in self.terms)]))
        return [(path, path.expr) for path in sorted(chosen[:FIRST_TERMS], key=lambda path: path.order)]

    def text(self) -> str:
        graph = self.paths.graph
        subset = "" if self.paths.is_everything else f" in '{self.paths.pattern}'"
        title = f"{visible(graph.shape.name)}, {graph.rule} rule: {counted(self.count, 'path')}{subset}"
        lines = [*text_lines(title.split(" "), 2), ""]
        product = [line for pieces in equations(TEXT, self.factored) for line in text_lines(pieces, 4)]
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
        for left, first, *rest in equations(LATEX, self.factored):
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
            "factored": "\n".join(" ".join(pieces) for pieces in equations(TEXT, self.factored, folded=False)),
            "paths": [
                {"path": str(path), "order": path.order, "term": TEXT(expr), "latex": LATEX(expr)}
                for path, expr in self.terms
            ],
        }

    def group(self, order: int) -> str:
        """The title of the listed terms of one order."""
        listed = {path for path, _ in (*self.terms, *self.shown) if path.order == order}
        if order < 2:
            return "heads" if order else "direct path" + "s" * (len(listed) > 1)
        if not all(map(_is_virtual_head, listed)):
            return f"compositions of {order} heads"
        return "virtual heads" + f" of order {order}" * (order > 2)

    def _legend(self) -> str:
        graph = self.paths.graph
        parts = []
        if graph.rule.mlps_are_steps:
            parts.append(", ".join(["E embeds", *_crossings(graph), "and U unembeds."]))
        if graph.split:
            nodes = [step.node for stage in graph.stages for step in stage.steps]
            nodes += [source for stage in graph.stages for source in stage.sources]
            nouns = dict.fromkeys(_one(node.kind.noun) for node in nodes if node.is_part)
            parts.append(
                f"In a superscript, what follows the dot is {' or '.join(['a head', *nouns])}, and a range is a sum."
            )
        if graph.many_sources:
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


def _is_virtual_head(path: Path) -> bool:
    """The paper keeps the name for heads that follow one another directly, through their values."""
    heads = [i for i, step in enumerate(path.steps) if step.is_head]
    return all(step.is_head and step.port == "v" for step in path.steps[heads[0] : heads[-1] + 1])


def _crossings(graph: Graph) -> Iterator[str]:
    """What the operator of each kind of layer, and of each of its ports, stands for."""
    ports: dict[Kind, dict[str, None]] = {}
    for layer in graph.shape.layers:
        ports.setdefault(layer.kind, {}).update(dict.fromkeys(layer.ports_under(graph.rule)))
    for kind, own in ports.items():
        *others, last = (symbol_of(kind, port) for port in own)
        if not others:
            yield f"{last} crosses {_one(kind.noun)}"
        elif "" in own:
            yield f"{kind.symbol} crosses {_one(kind.noun)}"
            yield from (f"{symbol_of(kind, port)} enters one by its port {port}" for port in own if port)
        else:
            yield f"{', '.join(others)} and {last} enter {_one(kind.noun)} by that port"


def _one(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiouM" else f"a {noun}"
