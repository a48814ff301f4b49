"""Attention patterns of heads and virtual heads, plain and value-weighted."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import matmul
from typing import Any

from torch import Tensor

from pathalg.graph.nodes import Head
from pathalg.loading.model import load
from pathalg.loading.questions import single_prompt
from pathalg.numeric.forward import AttentionPass, Machine, Pass, final_stream
from pathalg.paths.names import parse_heads
from pathalg.results.table import Record, Result, Table
from pathalg.text import quoted


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Result):
    head: str
    tokens: list[str]
    pattern: Tensor  # [destination, source]
    weighted: bool
    _model: str

    def records(self) -> list[Record]:
        return [
            {"destination": i, "source": j, "weight": weight}
            for i, row in enumerate(self.pattern.tolist())
            for j, weight in enumerate(row[: i + 1])
        ]

    def _title(self) -> str:
        return f"{self._model}: {'value-weighted ' * self.weighted}attention of {self.head}"

    def _fields(self) -> Record:
        return {"head": self.head, "tokens": self.tokens, "weighted": self.weighted, "pattern": self.pattern.tolist()}

    def _table(self) -> Table:
        rows = []
        for i, row in enumerate(self.pattern):
            weights, sources = (part.tolist() for part in row[: i + 1].topk(min(3, i + 1)))
            most = "  ".join(f"{j}:{quoted(self.tokens[j])} {w:.2f}" for j, w in zip(sources, weights, strict=True))
            rows.append({"destination": f"{i}:{quoted(self.tokens[i])}", "largest sources": most})
        return Table([self._title()], rows)


def attention(
    model: Any, head: str, prompt: Any = None, *, ids: Any = None, weighted: bool = False, bos: bool | None = None
) -> Attention:
    """A head's pattern on a prompt. A virtual head, such as "0.1 1.3", has the product of its heads'.

    `weighted` multiplies by the norm of each source's value, in the head that reads it.
    """
    model = load(model)
    heads = parse_heads(head, model._shape)
    tokens = single_prompt(model, prompt, ids, bos)
    patterns, sizes = head_patterns(model._machine(), [tokens], heads)
    pattern = virtual_pattern(patterns, heads)[0] * (sizes[heads[0]][0] if weighted else 1)
    return Attention(" ".join(map(str, heads)), model._tokens(tokens), pattern.cpu(), weighted, model.name)


def head_patterns(
    machine: Machine, sequences: Sequence[Sequence[int]], heads: Collection[Head]
) -> tuple[dict[Head, Tensor], dict[Head, Tensor]]:
    """Each head's pattern [batch, destination, source], and the norms of its values [batch, source]."""
    patterns, sizes = {}, {}

    def keep(_x: Tensor, passes: list[Pass]) -> None:
        for done in passes:
            for head in heads:
                if isinstance(done, AttentionPass) and done.index == head.layer:
                    patterns[head] = done.log_pattern[0, :, head.index].exp()
                    sizes[head] = done.placed["v"][0, :, :, head.index].norm(dim=-1)

    final_stream(machine, sequences, keep)
    return patterns, sizes


def virtual_pattern(patterns: dict[Head, Tensor], heads: Sequence[Head]) -> Tensor:
    return reduce(matmul, (patterns[head] for head in reversed(heads)))
