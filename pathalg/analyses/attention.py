"""Attention patterns of heads and virtual heads, plain and value-weighted."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import matmul
from typing import Any

from torch import Tensor

from pathalg.arguments import flag
from pathalg.engine.run import Run
from pathalg.facade import Facade
from pathalg.layers.contract import Cache
from pathalg.layers.transformer import Embedded, embed, forward
from pathalg.layers.weights import Weights
from pathalg.loading.model import Model
from pathalg.model.examples import Tokens
from pathalg.model.nodes import Node
from pathalg.paths.names import parse_heads
from pathalg.questions.reader import single_prompt
from pathalg.results.table import Result, Table
from pathalg.text import quoted
from pathalg.types import Record


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Result, Facade[str]):
    """The attention pattern of a head or a virtual head on one prompt.

    Attributes:
        head: Its name.
        tokens: The prompt's tokens.
        pattern: The weights, as a tensor [destination, source].
        weighted: Whether each weight is multiplied by the norm of the value at its source.

    Example:
        >>> pa.attention("induction", "1.0", "A B C A").pattern.shape
        torch.Size([5, 5])
    """

    head: str
    tokens: list[str]
    pattern: Tensor
    weighted: bool
    _inner: str  # the title

    def records(self) -> list[Record]:
        """One dict for each destination and source, with its weight."""
        return [
            {"destination": i, "source": j, "weight": weight}
            for i, row in enumerate(self.pattern.tolist())
            for j, weight in enumerate(row[: i + 1])
        ]

    def _fields(self) -> Record:
        return {"head": self.head, "tokens": self.tokens, "weighted": self.weighted, "pattern": self.pattern.tolist()}

    def _table(self) -> Table:
        rows = []
        for i, row in enumerate(self.pattern):
            weights, sources = (part.tolist() for part in row[: i + 1].topk(min(3, i + 1)))
            most = "  ".join(f"{j}:{quoted(self.tokens[j])} {w:.2f}" for j, w in zip(sources, weights, strict=True))
            rows.append({"destination": f"{i}:{quoted(self.tokens[i])}", "largest sources": most})
        return Table([self._inner], rows)


def attention(
    model: Model,
    head: str,
    prompt: Any = None,
    *,
    ids: Any = None,
    weighted: bool = False,
    bos: bool | None = None,
) -> Attention:
    """A head's pattern on a prompt. A virtual head, such as "0.1 1.3", has the product of its heads'.

    `weighted` multiplies by the norm of each source's value, in the head that reads it.
    """
    heads, weighted = parse_heads(head, model.shape), flag("weighted", weighted)
    tokens = single_prompt(model, prompt, ids, bos)
    patterns, sizes = head_patterns(model.weights(), [tokens], heads)
    pattern = virtual_pattern(patterns, heads)[0] * (sizes[heads[0]][0] if weighted else 1)
    name = " ".join(map(str, heads))
    title = f"{model.name}: {'value-weighted ' * weighted}attention of {name}"
    return Attention(name, model.tokens(tokens), pattern.cpu(), weighted, title)


def head_patterns(
    weights: Weights, sequences: Sequence[Sequence[int]], heads: Collection[Node]
) -> tuple[dict[Node, Tensor], dict[Node, Tensor]]:
    """Each head's pattern [batch, destination, source], and the norms of its values [batch, source], on sequences of
    one length."""
    runs = [[Tokens.plain(tuple(ids)) for ids in sequences]]
    patterns, sizes = _attend(weights, embed(weights, runs, [0] * len(sequences)), heads)
    return {head: patterns[head][0] for head in heads}, {head: sizes[head][0] for head in heads}


def row_patterns(run: Run, row: int, heads: Collection[Node]) -> dict[Node, Tensor]:
    """Each head's pattern in one row, as [run, query, key] over its slots."""
    example, weights = run.rows[row].examples[0], run.executor.weights
    runs = [[example.prompt], [example.baseline]] if example.baseline else [[example.prompt]]
    start = min(example.first_difference, len(example.prompt) - 1) if example.baseline else 0
    patterns, _ = _attend(weights, embed(weights, runs, [0], start), heads)
    return {head: pattern[:, 0].cpu() for head, pattern in patterns.items()}


def _attend(
    weights: Weights, embedded: Embedded, heads: Collection[Node]
) -> tuple[dict[Node, Tensor], dict[Node, Tensor]]:
    """A forward pass as far as the last of the heads. Their patterns are [run, batch, query, key], and the norms of
    their values [run, batch, key]."""
    patterns, sizes = {}, {}

    def keep(caches: list[Cache]) -> None:
        for cache in caches:
            for head in heads:
                if cache.layer.members.unit_of(head) is not None:
                    patterns[head] = cache.tensors["pattern"][:, :, head.index].clone()
                    sizes[head] = cache.tensors["v"][..., head.index, :].norm(dim=-1)

    needed = max((head.layer + 1 for head in heads), default=0)
    forward(replace(weights.network, layers=weights.network.layers[:needed]), embedded, keep)
    return patterns, sizes


def virtual_pattern(patterns: dict[Node, Tensor], heads: Sequence[Node]) -> Tensor:
    return reduce(matmul, (patterns[head] for head in reversed(heads)))
