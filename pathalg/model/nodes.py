"""The kinds of node in a model's graph, and the steps and paths made of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from pathalg.model.rules import RULES

REST = -1  # the unit that holds what the numbered ones leave: a dictionary's miss, or a frozen MLP's output bias
Position = int | str  # a slot's number, or the name of a class of slots, such as "changed"


@dataclass(frozen=True)
class Source:
    """Where a path starts: an embedding, a recorded MLP output (`m`), or a constant (`b`, `bm`, `bU`)."""

    kind: Literal["tok", "pos", "m", "b", "bm", "bU", "chance"]
    layer: int | None = None

    def __str__(self) -> str:
        return self.kind if self.layer is None else f"{self.kind}{self.layer}"


TOK, POS, OUTPUT_BIAS, CHANCE = Source("tok"), Source("pos"), Source("bU"), Source("chance")
PAST_THE_STREAM = (OUTPUT_BIAS, CHANCE)  # their paths cross nothing


@dataclass(frozen=True, order=True)
class Head:
    layer: int
    index: int

    def __str__(self) -> str:
        return f"{self.layer}.{self.index}"


@dataclass(frozen=True)
class Mlp:
    layer: int

    def __str__(self) -> str:
        return f"m{self.layer}"


@dataclass(frozen=True)
class StreamSite:
    """A point of the residual stream that a dictionary splits. Every path that passes it takes one of its units."""

    layer: int

    def __str__(self) -> str:
        return f"f{self.layer}"


@dataclass(frozen=True)
class Unit:
    """A neuron (`m`) or a dictionary's feature (`f`), or a range of `count` of them that nothing tells apart."""

    whole: Mlp | StreamSite | Source
    kind: Literal["m", "f"]
    index: int
    count: int = 1

    @property
    def layer(self) -> int:
        return self.whole.layer or 0

    def __str__(self) -> str:
        if self.index == REST:
            return f"{self.kind}{self.layer}.{'rest' if self.kind == 'f' else 'bias'}"
        last = f"-{self.index + self.count - 1}" if self.count > 1 else ""
        return f"{self.kind}{self.layer}.{self.index}{last}"


@dataclass(frozen=True)
class Junction:
    """The residual stream just after a stage."""

    stage: int

    def __str__(self) -> str:
        return f"r{self.stage}"


@dataclass(frozen=True)
class Logits:
    def __str__(self) -> str:
        return "logits"


Origin = Source | Unit  # what a path can start from
Crossed = Head | Mlp | Unit  # what it can cross
Whole = Source | Head | Mlp | StreamSite
Node = Source | Head | Mlp | Unit | Junction | Logits


@dataclass(frozen=True)
class Step:
    """What a path crosses, and the port that it enters by. Only a head's ports have names."""

    node: Crossed
    port: str = ""

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else str(self.node)

    @property
    def is_head(self) -> bool:
        return isinstance(self.node, Head)

    @property
    def on_stream(self) -> bool:
        return isinstance(whole_of(self.node), StreamSite)


Item = Origin | Step  # one word of a path


def node_of(item: Item) -> Origin | Crossed:
    return item.node if isinstance(item, Step) else item


def whole_of(node: Origin | Crossed) -> Whole:
    return node.whole if isinstance(node, Unit) else node


def size_of(item: Item) -> int:
    """How many single items a range stands for."""
    node = node_of(item)
    return node.count if isinstance(node, Unit) else 1


def singles(item: Item) -> Iterator[Item]:
    node = node_of(item)
    if not isinstance(node, Unit):
        yield item
        return
    for index in range(node.index, node.index + node.count):
        one = replace(node, index=index, count=1)
        yield Step(one) if isinstance(item, Step) else one


def word(item: Item, rule: str, position: Position | None = None) -> str:
    """An item in the pattern notation. A port is written only under a rule that has a choice of them."""
    text = str(item if len(RULES[rule].ports) > 1 else node_of(item))
    return text if position is None else f"{text}@{position}"


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """One term of the expansion. It prints in the pattern notation, and equals that text."""

    source: Origin
    steps: tuple[Step, ...]
    rule: str
    positions: tuple[Position, ...] | None = None  # the position that each node writes, source first

    @property
    def nodes(self) -> tuple[Origin | Crossed, ...]:
        """The source, and then all that the path crosses."""
        return (self.source, *(step.node for step in self.steps))

    @property
    def order(self) -> int:
        """The number of heads."""
        return sum(step.is_head for step in self.steps)

    def __str__(self) -> str:
        return " ".join(word(item, self.rule, position) for item, position in placed_items(self))

    def __repr__(self) -> str:
        return f"<Path {self}>"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Path | str) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


def placed_items(path: Path) -> list[tuple[Item, Position | None]]:
    items: tuple[Item, ...] = (path.source, *path.steps)
    return list(zip(items, path.positions or [None] * len(items), strict=True))
