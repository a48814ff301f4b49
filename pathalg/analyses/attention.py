"""Attention patterns of heads and virtual heads, plain and value-weighted."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import matmul
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch
from torch import Tensor

from pathalg.analyses.result import ModelResult
from pathalg.arguments import flag
from pathalg.engine.run import Run
from pathalg.isolation import plain_torch
from pathalg.layers.ablation import baseline_weights
from pathalg.layers.contract import Cache
from pathalg.layers.transformer import Embedded, embed, forward
from pathalg.layers.weights import Weights
from pathalg.loading.load import ModelLike, load
from pathalg.model.examples import Tokens
from pathalg.model.nodes import Node
from pathalg.paths.names import parse_heads
from pathalg.questions.reader import single_prompt
from pathalg.records import SavedAs
from pathalg.rendering import charts
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.text import quoted
from pathalg.types import Ids, Prompt, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attention(ModelResult):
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

    kind: ClassVar = "attention"

    head: str
    tokens: list[str]
    pattern: Annotated[Tensor, SavedAs(list[list[float]], partial(torch.tensor, dtype=torch.float64))]
    weighted: bool

    def records(self) -> list[Record]:
        """One dict for each destination and source, with its weight."""
        return [
            {"destination": i, "source": j, "weight": weight}
            for i, row in enumerate(self.pattern.tolist())
            for j, weight in enumerate(row[: i + 1])
        ]

    def table(self) -> Table:
        rows = []
        for i, row in enumerate(self.pattern.double()):
            weights, sources = (part.tolist() for part in row[: i + 1].topk(min(3, i + 1)))
            most = "  ".join(f"{j}:{quoted(self.tokens[j])} {w:.2f}" for j, w in zip(sources, weights, strict=True))
            rows.append({"destination": f"{i}:{quoted(self.tokens[i])}", "largest sources": most})
        return Table(self.notes, rows)

    def _map(self) -> Figure:
        count = len(self.tokens)
        side = min(10, max(charts.WIDTH, 1.6 + 0.15 * count))
        figure, axes = charts.new_figure(side * 0.88, "".join(self.notes[:1]), side)
        image = axes.imshow(self.pattern.tolist(), cmap=charts.colour_map(signed=False), vmin=0)
        ticks = range(0, count, math.ceil(count / charts.MAX_TICKS))
        labels = charts.tick_labels(self.tokens)[:: ticks.step]
        axes.set_xticks(ticks, labels, rotation=90)
        axes.set_yticks(ticks, labels)
        axes.set(xlabel="source", ylabel="destination")
        figure.colorbar(image, shrink=0.7)
        return figure

    views: ClassVar = {"pattern": Plot(_map)}


@plain_torch()
def attention(
    model: ModelLike,
    head: str,
    prompt: Prompt | None = None,
    *,
    ids: Ids | None = None,
    weighted: bool = False,
    bos: bool | None = None,
) -> Attention:
    """A head's attention pattern on a prompt.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        head: A head such as "1.3", or a virtual head such as "0.1 1.3", whose pattern is the product of its heads'.
        prompt: Text, token ids or a chat.
        ids: The prompt as token ids, which are taken as given.
        weighted: Whether to multiply each weight by the norm of the value at its source.
        bos: True puts the start token before text, and False leaves it out. The default is what the model expects.

    Returns:
        An `Attention`.

    Example:
        >>> found = pa.attention("two-layer", "1.5", "She saw the green ship. It was a green")
        >>> found.tokens[found.pattern[-1].argmax()]
        ' ship'
    """
    model = load(model)
    heads, weighted = parse_heads(head, model.shape), flag("weighted", weighted)
    tokens = single_prompt(model, prompt, ids, bos)
    patterns, sizes = head_patterns(model.weights(), [tokens], heads)
    pattern = virtual_pattern(patterns, heads)[0] * (sizes[heads[0]][0] if weighted else 1)
    name = " ".join(map(str, heads))
    title = f"{model.name}: {'value-weighted ' * weighted}attention of {name}"
    return Attention(
        model=model.name,
        revision=model.revision,
        notes=[title],
        head=name,
        tokens=model.tokens(tokens),
        pattern=pattern.cpu(),
        weighted=weighted,
    )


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
    if weights.baseline is not None:
        other = baseline_weights(weights, [example.baseline_length])
        for head, pattern in _attend(other, embed(other, runs, [0]), heads)[0].items():
            patterns[head] = torch.stack([patterns[head][0], pattern[1]])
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
                    pattern = cache.pattern(slice(head.index, head.index + 1))
                    assert pattern is not None
                    patterns[head] = pattern[:, :, 0].clone()
                    sizes[head] = cache.tensors["v"][..., head.index, :].norm(dim=-1)

    needed = max((head.layer + 1 for head in heads), default=0)
    forward(weights.network, embedded, keep, needed)
    return patterns, sizes


def virtual_pattern(patterns: dict[Node, Tensor], heads: Sequence[Node]) -> Tensor:
    return reduce(matmul, (patterns[head] for head in reversed(heads)))
