"""A small set's terms side by side: each path over its formula."""

import re
from itertools import groupby

import graphviz

from pathalg.errors import PathalgError
from pathalg.model.nodes import Path
from pathalg.paths.selection import PathSet
from pathalg.rendering import style
from pathalg.rendering.style import cell, small, table
from pathalg.symbolic.expansion import Expansion
from pathalg.symbolic.printers import TEXT
from pathalg.text import counted

MAX_TERMS, IN_ROW = 40, 4
STEP = 40  # points between a path's nodes


def expansion(paths: PathSet, caption: bool) -> graphviz.Digraph:
    if paths.count() > MAX_TERMS:
        raise PathalgError(
            f"the set has {counted(paths.count(), 'path')}, and over {MAX_TERMS} cannot be read side by side: "
            "narrow it with a pattern such as 'order 0-1', or draw the architecture"
        )
    listed = Expansion(paths)
    formulas = {path: _lines(TEXT(expr)) for path, expr in listed.terms}
    width = max([90.0, *(7.6 * _length(line) + 40 for lines in formulas.values() for line in lines)])
    dot = style.digraph("expansion", layout="neato", inputscale="72", splines="false")
    if caption:
        dot.graph_attr["label"] = style.caption(
            [f"{paths.graph.shape.name}, {paths.graph.rule} rule: {counted(listed.count, 'term')}"]
        )
    y, numbers = 0.0, {path: i for i, path in enumerate(formulas)}
    for order, members in groupby(formulas, lambda path: path.order):
        group = list(members)
        title = table(
            [
                [
                    cell(
                        f"<B>{listed.group(order)}</B>",
                        align="LEFT",
                        width=int(width * min(IN_ROW, len(formulas))),
                        border=1,
                        sides="B",
                        color=style.FAINT,
                    )
                ]
            ]
        )
        dot.node(f"g{order}", f"<{title}>", pos=f"{width * (min(IN_ROW, len(formulas)) - 1) / 2:.0f},{y:.0f}!")
        for start in range(0, len(group), IN_ROW):
            row = group[start : start + IN_ROW]
            top, bottom = y - 32, y - 32 - STEP * (1 + max(len(path.steps) for path in row))
            height = 24 * max(len(formulas[path]) for path in row)
            for i, path in enumerate(row):
                _chain(dot, f"t{numbers[path]}", path, i * width, bottom, top)
                formula = table([cell(_markup(line))] for line in formulas[path])
                dot.node(f"f{numbers[path]}", f"<{formula}>", pos=f"{i * width:.0f},{bottom - 18 - height / 2:.0f}!")
            y = bottom - 40 - height
    return dot


def _chain(dot: graphviz.Digraph, name: str, path: Path, x: float, bottom: float, top: float) -> None:
    texts = [*str(path).split(), "logits"]
    fills = [style.END, *(style.fill(step.node) for step in path.steps), style.END]
    for i, (text, fill) in enumerate(zip(texts, fills, strict=True)):
        box = table(
            [[cell(small(text, 13, style.INK), width=48)]], border=1, style="rounded", color=style.MUTED, bgcolor=fill
        )
        dot.node(f"{name}n{i}", f"<{box}>", pos=f"{x:.0f},{bottom + (top - bottom) * i / (len(texts) - 1):.0f}!")
        if i:
            dot.edge(f"{name}n{i - 1}", f"{name}n{i}", color=style.UNSIGNED, penwidth="1.6")


def _lines(formula: str) -> list[str]:
    return [formula] if _length(formula) < 16 else formula.replace(" ⊗", " ⊗\n", 1).split("\n")


def _length(text: str) -> float:
    """In letters, of which those above and below the line count less."""
    return len(re.sub(r"[_^{}]", "", text)) - 0.3 * sum(map(len, re.findall(r"[_^][\w.{}]+", text))) / 2


def _markup(text: str) -> str:
    return re.sub(r"\^\{(.*?)\}", r"<SUP>\1</SUP>", re.sub(r"_([A-Za-z]+)", r"<SUB>\1</SUB>", text.strip()))
