"""The residual stream with components reading and writing it, and a set of paths lit."""

from dataclasses import dataclass
from itertools import groupby
from math import ceil, isqrt

import graphviz

from pathalg.errors import PathalgError
from pathalg.model.graph import lower
from pathalg.model.nodes import Head
from pathalg.model.rules import PORTS
from pathalg.paths.lattice import DEAD
from pathalg.paths.selection import Selection
from pathalg.rendering import style
from pathalg.rendering.style import cell, small, table
from pathalg.text import counted

UNFOLDED, MAX_STAGES, BOXES_IN_ROW = 3, 60, 9
GAP, STAGE_HEIGHT, CELL_WIDTH, CELL_HEIGHT = 44, 40, 42, 26  # points


@dataclass(frozen=True)
class Lit:
    """What some path of the set uses in one stage, with no layer numbers, so that layers can be compared."""

    skip: bool
    heads: frozenset[int]
    ports: frozenset[str]
    others: frozenset[str]  # kinds of source, and "mlp"


def architecture(paths: Selection, highlight: bool) -> graphviz.Digraph:
    """Neurons and features light their MLP, and a dictionary on the stream is not drawn."""
    graph = lower(paths.graph.shape, paths.graph.rule, paths.graph.extras)
    lit = [
        _lit(paths, n) if highlight else Lit(False, frozenset(), frozenset(), frozenset())
        for n, stage in enumerate(paths.graph.stages)
        if stage.site is None
    ]
    per_layer = (len(graph.stages) - 2) // max(1, graph.shape.n_layers)

    def stages(layer: int) -> range:
        return range(1 + layer * per_layer, 1 + (layer + 1) * per_layer)

    # Layers that are lit alike fold into one, once a model is deep.
    deep = graph.shape.n_layers > UNFOLDED
    runs = [
        list(run)
        for _, run in groupby(range(graph.shape.n_layers), lambda i: [lit[n] for n in stages(i)] if deep else i)
    ]
    if len(runs) * per_layer > MAX_STAGES:
        raise PathalgError(
            f"this diagram would have {len(runs) * per_layer} stages even when folded, and over {MAX_STAGES} cannot "
            "be read: use a pattern that treats more layers alike"
        )
    dot = style.digraph("architecture", layout="neato", inputscale="72", splines="false")
    subset = f" in '{paths.text}', lit" if highlight else ""
    dot.graph_attr["label"] = style.caption(
        [f"{graph.shape.name}, {graph.rule} rule", counted(paths.count(), "path") + subset], width=48
    )
    drawing = _Drawing(dot, paths, highlight)
    drawing.end("in", [str(source) for source in graph.stages[0].sources], lit[0].others, "embed")
    for run in runs:
        bottom = drawing.y
        for n in stages(run[0]):
            drawing.stage(n, lit[n], str(run[0]) if len(run) == 1 else "L")
        side = table(
            [[cell("", width=5, height=int(drawing.y - bottom - 8), border=1, sides="LTB", color=style.MUTED)]]
        )
        dot.node(f"b{run[0]}", f"<{side}>", pos=f"-20,{(bottom + drawing.y) / 2 + 14:.0f}!")
        text = f"layer {run[0]}" if len(run) == 1 else f"layers L = {run[0]} to {run[-1]}"
        dot.node(
            f"l{run[0]}",
            f"<{small(text, 12)}>",
            pos=f"{-30 - 3.2 * len(text):.0f},{(bottom + drawing.y) / 2 + 14:.0f}!",
        )
    drawing.y += 40
    reached = {"logits"} if highlight and paths else set()
    drawing.end("out", ["logits", *map(str, graph.stages[-1].sources)], lit[-1].others | reached, "unembed")
    drawing.line(drawing.last, "out:p0:s", lit[-1].skip, arrow=True)
    return dot


def _lit(paths: Selection, n: int) -> Lit:
    stage, states = paths.lattice().stages[n], paths.lattice().states[n]
    steps = [step for i, step in enumerate(stage.steps) if any(c.steps[i] != DEAD for c in states)]
    kinds: set[str] = {source.kind for i, source in enumerate(stage.sources) if any(c.sources[i] for c in states)}
    return Lit(
        any(c.skip != DEAD for c in states),
        frozenset(step.node.index for step in steps if isinstance(step.node, Head)),
        frozenset(step.port for step in steps if step.port),
        frozenset(kinds | {"mlp" for step in steps if not step.is_head}),
    )


class _Drawing:
    """The stream runs up the line x = 0, and each stage's components stand to its right."""

    def __init__(self, dot: graphviz.Digraph, paths: Selection, highlight: bool) -> None:
        self.dot, self.graph, self.highlight = (
            dot,
            lower(paths.graph.shape, paths.graph.rule, paths.graph.extras),
            highlight,
        )
        self.y, self.last = 0.0, "in:p0:n"

    def end(self, name: str, texts: list[str], lit: frozenset[str], role: str) -> None:
        cells = [self._box(text, text in lit, style.END, 54, port=f"p{i}") for i, text in enumerate(texts)]
        note = cell(small(role, 12), width=70, fixedsize="TRUE", height=CELL_HEIGHT)
        centre = (57 * (len(cells) - 1) + 73) / 2
        self.dot.node(name, f"<{table([[*cells, note]], cellspacing=3)}>", pos=f"{centre:.0f},{self.y:.0f}!")

    def stage(self, n: int, lit: Lit, layer: str) -> None:
        stage = self.graph.stages[n]
        heads = sorted({step.node.index for step in stage.steps if isinstance(step.node, Head)})
        boxes = [self._box(f"{layer}.{h}", h in lit.heads, style.HEAD) for h in heads]
        if any(not step.is_head for step in stage.steps):
            boxes.append(self._box(f"m{layer}", "mlp" in lit.others, style.MLP))
        boxes += [
            self._box(f"{s.kind}{layer}", s.kind in lit.others, style.MLP if s.kind == "m" else style.END)
            for s in stage.sources
        ]
        across = ceil(len(boxes) / ceil(len(boxes) / max(BOXES_IN_ROW, isqrt(2 * len(boxes)))))
        rows = [boxes[i : i + across] for i in range(0, len(boxes), across)]
        width, height = across * (CELL_WIDTH + 3) + 5, len(rows) * (CELL_HEIGHT + 3) + 5
        fork, join, x = self.y + 30, self.y + 30 + height + STAGE_HEIGHT, GAP + width / 2
        label = table(rows, cellspacing=3, cellpadding=0, border=1, color=style.FAINT)
        self.dot.node(f"s{n}", f"<{label}>", pos=f"{x:.0f},{(fork + join) / 2:.0f}!")
        for name, at in ((f"f{n}", (0, fork)), (f"r{n}", (x, fork)), (f"w{n}", (x, join))):
            self.dot.node(name, "", shape="point", width="0.001", style="invis", pos=f"{at[0]:.0f},{at[1]:.0f}!")
        self.dot.node(
            f"j{n}", "+", shape="circle", width="0.24", fixedsize="true", color=style.MUTED, pos=f"0,{join:.0f}!"
        )
        read, written = bool(lit.heads or "mlp" in lit.others), bool(lit.heads or lit.others)
        self.line(self.last, f"f{n}", lit.skip or read)
        self.line(f"f{n}", f"j{n}", lit.skip, arrow=True)
        if stage.steps:
            self.line(f"f{n}", f"r{n}", read)
            self.line(f"r{n}", f"s{n}", read, arrow=True)
        if heads and self.graph.rule.uses_baseline:
            ports = " ".join(port for port in PORTS if port in (lit.ports or PORTS))
            self.dot.node(f"p{n}", f"<{small(ports, 12)}>", pos=f"{x + 26:.0f},{fork + 6:.0f}!")
        self.line(f"s{n}", f"w{n}", written)
        self.line(f"w{n}", f"j{n}", written, arrow=True)
        self.y, self.last = join, f"j{n}"

    def line(self, tail: str, head: str, lit: bool, arrow: bool = False) -> None:
        colour = style.POSITIVE if lit else style.FAINT if self.highlight else style.MUTED
        self.dot.edge(
            tail, head, color=colour, penwidth="2.4" if lit else "1.2", arrowhead="normal" if arrow else "none"
        )

    def _box(self, text: str, lit: bool, fill: str, width: int = CELL_WIDTH, **attributes: str) -> str:
        dim = self.highlight and not lit
        look = {
            "color": style.POSITIVE if lit else style.FAINT if dim else style.MUTED,
            "bgcolor": style.LIT if lit else fill,
        }
        content = small(text, min(13, int(1.8 * width / len(text))), style.MUTED if dim else style.INK)
        return cell(
            content, border=1, width=width, height=CELL_HEIGHT, fixedsize="TRUE", cellpadding=0, **look, **attributes
        )
