"""The kinds of node in a model's graph, and the steps and paths made of them."""

from dataclasses import dataclass
from typing import Literal

PORTS = ("q", "k", "v")


@dataclass(frozen=True)
class Source:
    """Where a path starts: an embedding, a recorded MLP output (`m`), or a constant (`b`, `bm`, `bU`)."""

    kind: Literal["tok", "pos", "m", "b", "bm", "bU"]
    layer: int | None = None

    def __str__(self) -> str:
        return self.kind if self.layer is None else f"{self.kind}{self.layer}"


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
class Junction:
    """The residual stream just after a stage."""

    stage: int

    def __str__(self) -> str:
        return f"r{self.stage}"


@dataclass(frozen=True)
class Logits:
    def __str__(self) -> str:
        return "logits"


Component = Head | Mlp
Node = Source | Head | Mlp | Junction | Logits


@dataclass(frozen=True)
class Step:
    """A component, and the port that it is entered by. An MLP's one port has no name."""

    node: Component
    port: str = ""

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else str(self.node)

    @property
    def is_head(self) -> bool:
        return isinstance(self.node, Head)


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """One term of the expansion. It prints in the pattern notation, and equals that text."""

    source: Source
    steps: tuple[Step, ...]
    rule: str
    positions: tuple[int, ...] | None = None  # the position that each node writes, source first

    @property
    def nodes(self) -> tuple[Source | Component, ...]:
        return (self.source, *(step.node for step in self.steps))

    @property
    def order(self) -> int:
        """The number of heads."""
        return sum(step.is_head for step in self.steps)

    def __str__(self) -> str:
        words = [str(self.source), *(str(s if self.rule == "contrast" else s.node) for s in self.steps)]
        if self.positions is not None:
            words = [f"{word}@{at}" for word, at in zip(words, self.positions, strict=True)]
        return " ".join(words)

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
        from pathalg.symbolic.terms import term

        return f"${LATEX(term(self))}$"
