"""What a deep model repeats for every layer, written once for a layer L."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

LEAST_LAYERS, LONGEST_BLOCK = 3, 24
LAYER = re.compile(r"(?:(?<=\^\{)|(?<=h[∈=]))\d+")  # in M^{3}, A^{3.1} and the range of a sum over heads
STREAM = re.compile(r"x_(?:(\d+)|\{(\d+)\})")

Pieces = list[str]  # a printed factor or equation


@dataclass(frozen=True)
class Block:
    items: Sequence[Pieces]
    layers: tuple[int, int] | None = None  # the first and last value of L, if the items are written for a layer L


def fold(items: Sequence[Pieces]) -> Iterator[Block]:
    """Group factors or equations, given from the last layer down, into blocks that repeat from layer to layer."""
    start = 0
    while start < len(items):
        sizes = range(1, min(LONGEST_BLOCK, (len(items) - start) // LEAST_LAYERS) + 1)
        block = next(filter(None, (_recurring(items[start:], size) for size in sizes)), Block([items[start]]))
        yield block
        first, last = block.layers or (0, 0)
        start += len(block.items) * (first - last + 1)


def _recurring(items: Sequence[Pieces], size: int) -> Block | None:
    layers = {int(layer) for item in items[:size] for layer in LAYER.findall(" ".join(item))}
    if not layers:
        return None
    first, count = max(layers), 1
    general = _for_any_layer(items[:size], first)
    while _for_any_layer(items[count * size : (count + 1) * size], first - count) == general:
        count += 1
    return Block(general, (first, first - count + 1)) if count >= LEAST_LAYERS else None


def _for_any_layer(items: Sequence[Pieces], layer: int) -> list[Pieces]:
    """One layer's items, with L for its number. If each layer defines n streams, x_k becomes x_{nL + c}."""

    def stream(match: re.Match[str]) -> str:
        offset = int(match[1] or match[2]) - len(items) * layer
        return f"x_{{{len(items) if len(items) > 1 else ''}L{f'{offset:+}' if offset else ''}}}"

    def relative(match: re.Match[str]) -> str:
        offset = int(match[0]) - layer
        return f"(L{offset:+})" if offset else "L"

    return [[STREAM.sub(stream, LAYER.sub(relative, piece)) for piece in item] for item in items]
