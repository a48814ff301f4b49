"""The nodes of a model's graph, and the steps and paths made of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pathalg.model.kinds import Kind
from pathalg.model.rules import RULES

if TYPE_CHECKING:
    import sympy

REST = -1  # the part that holds what the numbered ones leave: a dictionary's miss, or a frozen MLP's output bias

Position = int | str  # a slot's number, or the name of a class of slots, such as "changed"


@dataclass(frozen=True)
class Node:
    """Something that a path starts from or crosses. Its kind says which of `layer` and `index` it has.

    A part has the node that it is split from as its `holder`. One node can stand for `count` parts in a row that
    nothing tells apart, so that 3,072 neurons cost no more than one.
    """

    kind: Kind
    layer: int = 0
    index: int = 0
    count: int = 1
    holder: Node | None = None

    @property
    def whole(self) -> Node:
        """The node itself, or for a part, what it is split from."""
        return self.holder or self

    @property
    def is_head(self) -> bool:
        return self.kind.role == "head"

    @property
    def is_part(self) -> bool:
        return self.holder is not None

    @property
    def is_numbered_part(self) -> bool:
        return self.is_part and self.index != REST

    @property
    def is_component(self) -> bool:
        """Whether it is a layer of the model or lies inside one, as opposed to an input, a bias or the stream."""
        return self.whole.kind.role in ("head", "layer")

    @property
    def is_change(self) -> bool:
        return self.kind.role == "change"

    @property
    def on_stream(self) -> bool:
        return self.whole.kind.role == "site"

    def part(self, kind: Kind, index: int, count: int = 1) -> Node:
        return Node(kind, self.layer, index, count, self)

    def __str__(self) -> str:
        kind = self.kind
        if kind.numbers < 2:
            return f"{kind.letter}{self.layer}" if kind.numbers else kind.letter
        last = f"-{self.index + self.count - 1}" if self.count > 1 else ""
        return f"{kind.letter}{self.layer}." + (kind.rest if self.index == REST else f"{kind.mark}{self.index}{last}")

    def __repr__(self) -> str:
        return f"<{self.kind.noun} {self}>"

    def __hash__(self) -> int:
        return hash((self.kind.letter, self.layer, self.index))


TOK = Node(Kind("tok", "token embedding", "input", "t", numbers=0))
POS = Node(Kind("pos", "position embedding", "input", "p", numbers=0))
OUTPUT_BIAS = Node(Kind("bU", "output bias", "bias", "b_U", numbers=0))
CHANCE = Node(Kind("chance", "measure at equal logits", "input", "c", numbers=0))
EMBEDDING_CHANGE = Node(Kind("dE", "embedding change", "change", "d_E", numbers=0))
OUTPUT_CHANGE = Node(Kind("dU", "output change", "change", "d_U", numbers=0))
PAST_THE_STREAM = (OUTPUT_BIAS, CHANCE, OUTPUT_CHANGE)  # their paths cross nothing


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


Vertex = Node | Junction | Logits  # of the networkx graph


@dataclass(frozen=True)
class Step:
    """What a path crosses, and the port that it enters by. A layer with one input leaves that unnamed."""

    node: Node
    port: str = ""

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else str(self.node)

    @property
    def is_head(self) -> bool:
        return self.node.is_head


Item = Node | Step  # one word of a path: its source, or a step


def node_of(item: Item) -> Node:
    return item.node if isinstance(item, Step) else item


def singles(node: Node) -> Iterator[Node]:
    """Each part of a range."""
    return (replace(node, index=index, count=1) for index in range(node.index, node.index + node.count))


def word(item: Item, rule: str, position: Position | None = None) -> str:
    """An item in the pattern notation. Ports are written only with a baseline, since otherwise there is no choice."""
    text = str(item if RULES[rule].uses_baseline else node_of(item))
    return text if position is None else f"{text}@{position}"


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """One term of the expansion: a source, and the steps after it.

    It prints in the pattern notation, equals that text, and is accepted wherever a set of paths is.

    Attributes:
        source: Where it starts, such as `tok`.
        steps: What it crosses, from input to output, each with the port that it enters by.
        nodes: The source, and then the head, MLP, neuron or feature of each step.
        order: The number of heads.
        positions: The position that each node writes, or None if the path is summed over positions.
        rule: The name of the rule that it is a term of.
        applied: Whether its formula is applied to its source, as it is if the model has sources besides `tok`.

    Example:
        >>> path = next(iter(pa.expand("2x2", "0.1 1.0")))
        >>> str(path), path.order
        ('tok 0.1 1.0', 2)
    """

    source: Node
    steps: tuple[Step, ...]
    rule: str
    positions: tuple[Position, ...] | None = None  # the position that each node writes, source first
    applied: bool = False

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The source, and then all that the path crosses."""
        return (self.source, *(step.node for step in self.steps))

    @property
    def order(self) -> int:
        """The number of heads."""
        return sum(step.is_head for step in self.steps)

    @property
    def expr(self) -> sympy.MatrixExpr:
        """Its term as a sympy expression. The terms of a set's paths add up to the set's `expr`."""
        from pathalg.symbolic.terms import term  # sympy is slow to import

        return term(self, self.applied)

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

    def _repr_latex_(self) -> str:
        from pathalg.symbolic.printers import LATEX

        return f"${LATEX(self.expr)}$"


def placed_items(path: Path) -> list[tuple[Item, Position | None]]:
    items: tuple[Item, ...] = (path.source, *path.steps)
    return list(zip(items, path.positions or [None] * len(items), strict=True))
