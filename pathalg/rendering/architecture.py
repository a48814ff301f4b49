"""The residual stream with components reading and writing it, and a set of paths lit."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby
from math import ceil, isqrt

import graphviz

from pathalg.errors import PathalgError
from pathalg.model.graph import lower
from pathalg.model.kinds import MIXTURE
from pathalg.model.nodes import Node
from pathalg.paths.lattice import DEAD
from pathalg.paths.selection import PathSet
from pathalg.rendering import style
from pathalg.rendering.style import cell, small, table
from pathalg.text import counted

UNFOLDED, MAX_STAGES, BOXES_IN_ROW = 3, 60, 9
GAP, STAGE_HEIGHT, CELL_WIDTH, CELL_HEIGHT = 44, 40, 42, 26  # points
ROOMY = 4  # stages; with more, each is drawn as one low row, so that a deep model fits a page
BOXES_IN_LOW_ROW, LOW_CELL = 16, (39, 19)


@dataclass(frozen=True)
class Lit:
    """What some path of the set uses in one stage. Nodes are moved to layer 0, so that layers can be compared."""

    skip: bool = False
    crossed: frozenset[Node] = frozenset()
    ports: frozenset[str] = frozenset()
    sources: frozenset[Node] = frozenset()


def architecture(paths: PathSet, caption: bool) -> graphviz.Digraph:
    """Neurons and features light their MLP, and a dictionary on the stream is not drawn."""
    highlight = not paths.is_everything
    graph = lower(paths.graph.shape, paths.graph.rule, paths.graph.extras)
    lit = [_lit(paths, n) if highlight else Lit() for n, stage in enumerate(paths.graph.stages) if stage.site is None]
    stages: dict[int, list[int]] = defaultdict(list)  # by layer
    for n, layers in enumerate(graph.shape.stages, 1):
        stages[layers[0].layer].append(n)

    def look(layer: int) -> object:
        return [(lit[n], [replace(one, layer=0) for one in graph.shape.stages[n - 1]]) for n in stages[layer]]

    # Layers that are built and lit alike fold into one, once a model is deep.
    runs = [list(run) for _, run in groupby(stages, look if len(stages) > UNFOLDED else None)]
    drawn = sum(len(stages[run[0]]) for run in runs)
    if drawn > MAX_STAGES:
        raise PathalgError(
            f"this diagram would have {drawn} stages even when folded, and over {MAX_STAGES} cannot "
            "be read: use a pattern that treats more layers alike"
        )
    dot = style.digraph("architecture", layout="neato", inputscale="72", splines="false")
    subset = f" in '{paths.pattern}', lit" if highlight else ""
    if caption:
        dot.graph_attr["label"] = style.caption(
            [f"{graph.shape.name}, {graph.rule} rule", counted(paths.count(), "path") + subset], width=48
        )
    drawing = _Drawing(dot, paths, highlight, is_low=drawn > ROOMY)
    drawing.end("in", [str(source) for source in graph.stages[0].sources], set(map(str, lit[0].sources)), "embed")
    drawing.y += 14 * drawing.is_low
    for run in runs:
        bottom = drawing.y
        for n in stages[run[0]]:
            drawing.stage(n, lit[n], str(run[0]) if len(run) == 1 else "L")
        side = table(
            [[cell("", width=5, height=int(drawing.y - bottom - 8), border=1, sides="LTB", color=style.MUTED)]]
        )
        middle = (bottom + drawing.y) / 2 + (7 if drawing.is_low else 14)
        dot.node(f"b{run[0]}", f"<{side}>", pos=f"-20,{middle:.0f}!")
        text = f"layer {run[0]}" if len(run) == 1 else f"layers L = {run[0]} to {run[-1]}"
        dot.node(f"l{run[0]}", f"<{small(text, 12)}>", pos=f"{-30 - 3.2 * len(text):.0f},{middle:.0f}!")
    drawing.y += 40
    reached = {"logits"} if highlight and paths else set()
    drawing.end(
        "out", ["logits", *map(str, graph.stages[-1].sources)], set(map(str, lit[-1].sources)) | reached, "unembed"
    )
    drawing.line(drawing.last, "out:p0:s", lit[-1].skip, arrow=True)
    return dot


def _lit(paths: PathSet, n: int) -> Lit:
    stage, states = paths.lattice().stages[n], paths.lattice().states[n]
    steps = [step for i, step in enumerate(stage.steps) if any(c.steps[i] != DEAD for c in states)]
    sources = [source for i, source in enumerate(stage.sources) if any(c.sources[i] for c in states)]
    return Lit(
        any(c.skip != DEAD for c in states),
        frozenset(_in_any_layer(step.node) for step in steps),
        frozenset(step.port for step in steps if step.port or len(paths.graph.ports(step.node)) > 1),
        frozenset(map(_in_any_layer, sources)),
    )


def _in_any_layer(node: Node) -> Node:
    return replace(node.whole, layer=0)


class _Drawing:
    """The stream runs up the line x = 0, and each stage's components stand to its right."""

    def __init__(self, dot: graphviz.Digraph, paths: PathSet, highlight: bool, is_low: bool) -> None:
        self.dot, self.graph, self.highlight = (
            dot,
            lower(paths.graph.shape, paths.graph.rule, paths.graph.extras),
            highlight,
        )
        self.y, self.last = 0.0, "in:p0:n"
        self.is_low = is_low
        self.cell_width, self.cell_height = LOW_CELL if is_low else (CELL_WIDTH, CELL_HEIGHT)

    def end(self, name: str, texts: list[str], lit: set[str], role: str) -> None:
        cells = [self._box(text, text in lit, style.END, 54, port=f"p{i}") for i, text in enumerate(texts)]
        note = cell(small(role, 12), width=70, fixedsize="TRUE", height=CELL_HEIGHT)
        centre = (57 * (len(cells) - 1) + 73) / 2
        self.dot.node(name, f"<{table([[*cells, note]], cellspacing=3)}>", pos=f"{centre:.0f},{self.y:.0f}!")

    def stage(self, n: int, lit: Lit, layer: str) -> None:
        stage = self.graph.stages[n]
        nodes = dict.fromkeys(step.node for step in stage.steps)
        has_mixture = any(node.kind == MIXTURE for node in (*nodes, *stage.sources))
        is_mixture = has_mixture and not any(node.is_head for node in nodes)  # beside heads there is no room to say so
        cell_width = self.cell_width * (3 if is_mixture else 1)
        boxes = [
            self._box(
                self._name(node, layer, is_mixture),
                _in_any_layer(node) in lit.crossed | lit.sources,
                style.fill(node),
                cell_width,
            )
            for node in (*nodes, *stage.sources)
        ]
        most = BOXES_IN_LOW_ROW + 1 if self.is_low else max(BOXES_IN_ROW, isqrt(2 * len(boxes)))  # and a bias
        across = ceil(len(boxes) / ceil(len(boxes) / most))
        rows = [boxes[i : i + across] for i in range(0, len(boxes), across)]
        width, height = across * (cell_width + 3) + 5, len(rows) * (self.cell_height + 3) + 5
        fork = self.y + (13 if self.is_low else 30)
        join, x = fork + height + (-8 if self.is_low else STAGE_HEIGHT), GAP + width / 2
        turn = GAP if self.is_low else x  # a low row is read and written at its side
        label = table(rows, cellspacing=3, cellpadding=0, border=1, color=style.FAINT)
        self.dot.node(f"s{n}", f"<{label}>", pos=f"{x:.0f},{(fork + join) / 2:.0f}!")
        for name, at in ((f"f{n}", (0, fork)), (f"r{n}", (turn, fork)), (f"w{n}", (turn, join))):
            self.dot.node(name, "", shape="point", width="0.001", style="invis", pos=f"{at[0]:.0f},{at[1]:.0f}!")
        size = {"width": "0.17" if self.is_low else "0.24", "fixedsize": "shape"}
        self.dot.node(f"j{n}", "+", shape="circle", color=style.MUTED, pos=f"0,{join:.0f}!", **size)
        read, written = bool(lit.crossed), bool(lit.crossed or lit.sources)
        self.line(self.last, f"f{n}", lit.skip or read)
        self.line(f"f{n}", f"j{n}", lit.skip, arrow=not self.is_low)
        if stage.steps:
            self.line(f"f{n}", f"r{n}", read, arrow=self.is_low)
        if not self.is_low:
            self.line(f"s{n}", f"w{n}", written)
            if stage.steps:
                self.line(f"r{n}", f"s{n}", read, arrow=True)
        named = dict.fromkeys(port for node in nodes if len(ports := self.graph.ports(node)) > 1 for port in ports)
        if named:
            entered = " ".join(style.port_label(port) for port in named if port in (lit.ports or named))
            beside = (GAP + width + 26, (fork + join) / 2) if self.is_low else (x + 26, fork + 6)
            self.dot.node(f"p{n}", f"<{small(entered, 12)}>", pos=f"{beside[0]:.0f},{beside[1]:.0f}!")
        self.line(f"w{n}", f"j{n}", written, arrow=True)
        self.y, self.last = join, f"j{n}"

    def _name(self, node: Node, layer: str, with_experts: bool) -> str:
        name, shape = f"{node.kind.letter}{layer}", self.graph.shape.layer_of(node)
        if with_experts and node.kind == MIXTURE and shape is not None and shape.n_parts:
            return f"{name}: {counted(shape.n_parts, 'expert')}"
        return name + f".{node.index}" * (node.kind.numbers == 2)

    def line(self, tail: str, head: str, lit: bool, arrow: bool = False) -> None:
        colour = style.UNSIGNED if lit else style.FAINT if self.highlight else style.MUTED
        self.dot.edge(
            tail, head, color=colour, penwidth="2.4" if lit else "1.2", arrowhead="normal" if arrow else "none"
        )

    def _box(self, text: str, lit: bool, fill: str, width: int, **attributes: str) -> str:
        dim = self.highlight and not lit
        look = {
            "color": style.UNSIGNED if lit else style.FAINT if dim else style.MUTED,
            "bgcolor": style.LIT if lit else fill,
        }
        content = small(text, min(13, int(1.65 * width / len(text))), style.MUTED if dim else style.INK)
        return cell(
            content,
            border=1,
            width=width,
            height=self.cell_height,
            fixedsize="TRUE",
            cellpadding=0,
            **look,
            **attributes,
        )
