"""A layered layout in which boxes keep to given columns, which Graphviz cannot be asked for.

Boxes are on even rows. An edge has a point on every row that it passes, and its label is one of its points on an odd
row. First each row is put in order, for few crossings. Then everything is given an x that keeps that order and leaves
room for it, so no edge is behind a box and no two labels meet.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

TRIES, PASSES, FINALISTS = 16, 3, 4
WRONG_SIDE, NOISE = 0.1, 0.02  # costs, where a crossing costs from 1 to 2
SPACE, CORNER = 7.0, 12.0  # points: between neighbours, and from a box's side to the first edge that meets it
NARROWNESS, CENTRING = 0.4, 0.15  # the pulls on columns and on the ends of edges, where an edge's own pull is 1 to 3
LANE = 150  # an edge is this much stiffer while it passes boxes, so that it bends near its ends

Item = tuple[str, int]  # ("box", i) or ("edge", i)
Rows = list[list[Item]]


@dataclass(frozen=True)
class Block:
    row: int
    column: int
    width: float


@dataclass(frozen=True)
class Wire:
    low: int  # the blocks at its two ends
    high: int
    weight: float  # from 0 to 1: heavier edges are kept straighter
    thickness: float
    label_width: float


@dataclass(frozen=True)
class Layout:
    columns: list[float]  # the x of each column
    wires: list[dict[int, float]]  # each edge's x by row, its two ends included
    label_rows: list[int]
    crossings: int
    untidiness: float


def lay_out(blocks: Sequence[Block], wires: Sequence[Wire], spacing: Sequence[float]) -> Layout:
    """`spacing` is the least distance from each column to the next. A row has at most one block in each column."""
    unsized = tuple(replace(b, width=0) for b in blocks), tuple(replace(w, label_width=0) for w in wires)
    problem = _Problem(blocks, wires, spacing)
    layouts = [problem.place(rows) for rows in _best_orders(*unsized)]
    return min(layouts, key=lambda layout: (layout.crossings, layout.untidiness))


@lru_cache(maxsize=16)
def _best_orders(blocks: tuple[Block, ...], wires: tuple[Wire, ...]) -> list[Rows]:
    """Orders do not depend on widths, so a figure that is drawn again with other words keeps them."""
    problem, chance = _Problem(blocks, wires, []), random.Random(0)
    tried: list[tuple[int, Rows]] = []
    while len(tried) < TRIES and sum(not crossings for crossings, _ in tried) < FINALISTS:
        rows = problem.order(chance)
        tried.append((problem.crossings(rows), rows))
    return [rows for _, rows in sorted(tried, key=lambda pair: pair[0])[:FINALISTS]]


class _Problem:
    def __init__(self, blocks: Sequence[Block], wires: Sequence[Wire], spacing: Sequence[float]) -> None:
        self.blocks, self.wires, self.spacing = blocks, wires, spacing
        self.spans = [range(blocks[wire.low].row, blocks[wire.high].row + 1) for wire in wires]
        self.height = max(block.row for block in blocks) + 1
        # Short edges choose first. A label goes where there is most room, and failing that near its upper end.
        # An edge bends in its first and last gaps, and a label there is nearer to its neighbours.
        load, self.label_rows = [0.0] * self.height, [0] * len(wires)
        for i in sorted(range(len(wires)), key=lambda i: len(self.spans[i])):
            gaps = self.spans[i][-2::-2]
            self.label_rows[i] = min(gaps[1:-1] or gaps, key=lambda row: load[row])
            load[self.label_rows[i]] += 1

    def item(self, wire: int, row: int) -> Item:
        span, ends = self.spans[wire], self.wires[wire]
        return ("box", ends.low) if row == span[0] else ("box", ends.high) if row == span[-1] else ("edge", wire)

    def order(self, chance: random.Random) -> Rows:
        """Take each edge out in turn, and put it back where it crosses least."""
        rows: Rows = [[] for _ in range(self.height)]
        for i in sorted(range(len(self.blocks)), key=lambda i: self.blocks[i].column):
            rows[self.blocks[i].row].append(("box", i))
        placed: set[int] = set()
        for _ in range(PASSES):
            for wire in chance.sample(range(len(self.wires)), len(self.wires)):
                for row in self.spans[wire][1:-1] if wire in placed else ():
                    rows[row].remove(("edge", wire))
                self._thread(rows, wire, sorted(placed - {wire}), chance)
                placed.add(wire)
        return rows

    def _thread(self, rows: Rows, wire: int, others: list[int], chance: random.Random) -> None:
        """The cheapest way up through the rows, by dynamic programming over the places between their items."""
        span, ends = self.spans[wire], self.wires[wire]
        middle = (self.blocks[ends.low].column + self.blocks[ends.high].column) / 2
        middle += chance.choice((-0.1, 0.1))
        places = [
            np.arange(len(rows[row]) + 1) - 0.5
            if row in span[1:-1]
            else np.array([rows[row].index(self.item(wire, row))])
            for row in span
        ]
        total, came_from = np.zeros(1), []
        for row, below, above in zip(span, places, places[1:], strict=False):
            low, high, weight = self._segments(rows, row, others)
            crossed = (below[:, None, None] - low) * (above[None, :, None] - high) < 0
            ways = total[:, None] + crossed @ (1 + weight * ends.weight)
            came_from.append(ways.argmin(0))
            total = ways.min(0) + [NOISE * chance.random() for _ in above]
            for at, (kind, i) in enumerate(rows[row + 1]):
                if kind == "box":
                    away = self.blocks[i].column - middle
                    total += WRONG_SIDE * abs(away) * ((above - at) * away > 0)
        slot = 0
        for row, step in zip(span[-2:0:-1], came_from[::-1], strict=False):
            slot = int(step[slot])
            rows[row].insert(slot, ("edge", wire))

    def _segments(self, rows: Rows, row: int, wires: Sequence[int]) -> Any:
        """For the edges between a row and the next: their places in the two rows, and their weights."""
        segments = [
            (rows[row].index(self.item(i, row)), rows[row + 1].index(self.item(i, row + 1)), self.wires[i].weight)
            for i in wires
            if row in self.spans[i][:-1]
        ]
        return np.array(segments).reshape(-1, 3).T

    def crossings(self, rows: Rows) -> int:
        segments = (self._segments(rows, row, range(len(self.wires))) for row in range(self.height - 1))
        return sum(int(((low[:, None] - low) * (high[:, None] - high) < 0).sum()) for low, high, _ in segments) // 2

    def place(self, rows: Rows) -> Layout:
        """The x of each column and each point, with edges as upright as the order allows."""
        n_columns = len(self.spacing) + 1
        points = [(i, row) for i, span in enumerate(self.spans) for row in span]
        point = {key: n_columns + n for n, key in enumerate(points)}
        springs = [(c, c + 1, NARROWNESS) for c in range(n_columns - 1)]
        apart = [(c, c + 1, least) for c, least in enumerate(self.spacing)]
        for i, (wire, span) in enumerate(zip(self.wires, self.spans, strict=True)):
            for a, b in pairwise(span):
                passing = a >= span[0] + 2 and b <= span[-1] - 2
                springs.append((point[i, a], point[i, b], (1 + 2 * wire.weight) * (LANE if passing else 1)))
        for row, items in enumerate(rows):
            extents = [
                (self.blocks[i].column, self.blocks[i].width + 2 * SPACE)
                if kind == "box"
                else (
                    point[i, row],
                    self.wires[i].label_width if self.label_rows[i] == row else self.wires[i].thickness,
                )
                for kind, i in items
            ]
            space = SPACE * (1.5 if row % 2 else 1)  # edges slope on odd rows
            apart += [(a, b, (wide + next_wide) / 2 + space) for (a, wide), (b, next_wide) in pairwise(extents)]
        for b, block in enumerate(self.blocks):
            for beside in {block.row - 1, block.row + 1} & set(range(self.height)):
                meeting = [i for _, i in rows[beside] if self.item(i, block.row) == ("box", b)]
                ends, reach = [point[i, block.row] for i in meeting], block.width / 2 - CORNER
                step = min(3 * SPACE, 2 * reach / max(1, len(ends)))
                apart += [(a, c, step) for a, c in pairwise(ends)]
                apart += [(a, c, -reach) for end in ends for a, c in ((block.column, end), (end, block.column))]
                springs += [(block.column, end, CENTRING * (1 + 20 * (len(ends) == 1))) for end in ends]
        x = _settle(n_columns + len(points), springs, apart)
        wires = [{row: x[point[i, row]] for row in span} for i, span in enumerate(self.spans)]
        untidiness = sum(pull * (x[a] - x[b]) ** 2 for a, b, pull in springs) + (max(x) - min(x)) ** 2
        return Layout(x[:n_columns], wires, self.label_rows, self.crossings(rows), untidiness)


def _settle(size: int, springs: list[tuple[int, int, float]], apart: list[tuple[int, int, float]]) -> list[float]:
    """Minimise Σ pull (x[b] − x[a])² subject to x[b] − x[a] ≥ least, by ever stiffer penalties on what is too close."""

    def differences(pairs: list[tuple[int, int, float]]) -> tuple[Any, Any]:
        unit = np.eye(size)
        return np.array([unit[b] - unit[a] for a, b, _ in pairs]).reshape(-1, size), np.array([p[2] for p in pairs])

    (stretch, pull), (gap, least) = differences(springs), differences(apart)
    energy, x = stretch.T * pull @ stretch + 1e-6 * np.eye(size), np.zeros(size)
    for stiffness in np.geomspace(1, 1e6, 14):
        for _ in range(6):
            tight = gap @ x < least
            x = np.linalg.solve(energy + stiffness * gap[tight].T @ gap[tight], stiffness * least[tight] @ gap[tight])
            if np.array_equal(tight, gap @ x < least):
                break
    return [float(value) for value in x]
