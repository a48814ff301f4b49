"""Where nodes go when their row and their column are fixed: the lane that keeps edges clear of other nodes."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

N = TypeVar("N", bound=Hashable)

HALF_WIDTH, HALF_HEIGHT = 36, 0.4  # the room that a node needs, in points across and in rows
PASSES = 3
MAX_EDGES_WEIGHED = 120


def choose_lanes(
    row: Mapping[N, int], lanes: Mapping[N, Sequence[float]], edges: Sequence[tuple[N, N]]
) -> dict[N, float]:
    """Each node's x. A node moves, or swaps with a neighbour, whenever that lowers the cost.

    Give the most important edges first: only so many are weighed.
    """
    edges = edges[:MAX_EDGES_WEIGHED]
    x: dict[N, float] = {}
    in_row: dict[int, list[N]] = defaultdict(list)
    for node in row:
        middle, taken = sum(lanes[node]) / len(lanes[node]), {x[other] for other in in_row[row[node]]}
        x[node] = min((lane for lane in lanes[node] if lane not in taken), key=lambda lane: abs(lane - middle))
        in_row[row[node]].append(node)

    def cost(moved: list[N]) -> float:
        total = 0.0
        for a, b in edges:
            low, high = row[a] + HALF_HEIGHT, row[b] - HALF_HEIGHT
            own, slope = a in moved or b in moved, (x[b] - x[a]) / (high - low)
            total += own * abs(x[b] - x[a]) / 400 + own * abs(slope) / 800
            for r in range(row[a] + 1, row[b]):
                if own or r == row[moved[0]]:
                    passing, reach = x[a] + slope * (r - low), HALF_WIDTH + abs(slope) * HALF_HEIGHT
                    total += sum(abs(x[node] - passing) < reach for node in (in_row[r] if own else moved))
        return total

    for _ in range(PASSES):
        for node in row:
            for lane in lanes[node]:
                moved = [node, *(other for other in in_row[row[node]] if other != node and x[other] == lane)]
                before, places = cost(moved), {other: x[other] for other in moved}
                x.update(zip(moved, (lane, x[node]), strict=False))
                if cost(moved) >= before:
                    x.update(places)
    return x
