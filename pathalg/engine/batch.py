"""Some rows, run once and turned into a linear map for each stage of the graph."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from pathalg.engine.measures import Measure
from pathalg.engine.readout import Readout
from pathalg.layers.ablation import baseline_weights
from pathalg.layers.changes import Change, Divergence, LayerChange
from pathalg.layers.contract import Cache, Layer, Linearised, LinearLayer, LinearMap, Sources, padded_to
from pathalg.layers.dictionary import split_mlp, split_stream
from pathalg.layers.mlp import Mlp
from pathalg.layers.network import Network
from pathalg.layers.rebuilt import Rebuilt, input_after, workshop
from pathalg.layers.slots import Slots
from pathalg.layers.transformer import Embedded, embed, forward
from pathalg.layers.weights import Weights
from pathalg.model.examples import Example, Row
from pathalg.model.graph import Graph, Split
from pathalg.model.kinds import MLP
from pathalg.model.nodes import OUTPUT_CHANGE, POS, TOK, Node, Position
from pathalg.model.rules import Rule
from pathalg.paths.positions import Resolution, Template, label_order, template

T = TypeVar("T")


@dataclass(frozen=True)
class StageMaps:
    sources: list[Sources]
    parts: list[Linearised]
    changes: Sequence[Change] = ()  # as a patch applies them

    @property
    def blocks(self) -> list[LinearLayer]:
        return [block for part in self.parts for block in part.blocks]

    @property
    def carry(self) -> LinearMap | None:
        """The map of the stage's skip, if that is not the identity. Such a stage has no blocks."""
        return self.parts[0].carry if self.parts else None


@dataclass(frozen=True)
class Labels:
    """The name by which a result calls each slot of a batch, such as @3 or @changed."""

    names: list[Position | None]
    index: Tensor  # [batch, pos], into `names`


class PastTheStream(Sources):
    """A source that goes straight to the output and never enters the stream: `bU`, `chance` or `dU`."""

    def read(self, g: Tensor) -> Tensor:
        return self.vector.expand(len(g), -1, -1, -1)


def first_slot(example: Example, graph: Graph) -> int:
    """The first slot that a path can touch. With a baseline, nothing flows before the first difference."""
    return min(example.first_difference, example.prompt_length - 1) if graph.rule.uses_baseline else 0


def _again(layer: Layer, x: Callable[[], Tensor], slots: Slots, rule: Rule, sources: Collection[Node]) -> Linearised:
    return layer.linearise(layer.forward(x(), slots), slots, rule, sources)


class Batch:
    """Examples line up at their ends. Unless `all_slots`, the maps cover only the tail in which a path can be.

    The first `rebuilds` stages keep only their input, for want of memory, and are run again when they are needed.
    """

    def __init__(
        self, weights: Weights, graph: Graph, rows: Sequence[Row], measure: Measure, all_slots: bool, rebuilds: int = 0
    ) -> None:
        self.rebuilds, self._workshop = rebuilds, workshop()
        self.weights, self.network, self.graph, self.rows, self.measure = weights, weights.network, graph, rows, measure
        examples = self.examples = [example for row in rows for example in row.examples]
        end = max(example.end for example in examples)
        before = [end - example.end for example in examples]
        firsts = [pad + first_slot(example, graph) for pad, example in zip(before, examples, strict=True)]
        runs = [[example.prompt for example in examples]]
        if graph.rule.uses_baseline:
            runs.append([example.baseline or example.prompt for example in examples])
        embedded = embed(weights, runs, before, 0 if all_slots else min(firsts), graph.unequal)
        slots = self.slots = embedded.slots
        self.width = slots.width
        self.shifts = [pad - slots.start for pad in before]  # added to an example's slot, its place in the tail
        self.tok, self.pos = (x[:, :, slots.start :] for x in (embedded.tok, embedded.pos))
        # [batch]: the row that each example belongs to
        self.row = torch.tensor([r for r, row in enumerate(rows) for _ in row.examples], device=weights.device)
        tail = torch.arange(slots.start, slots.start + self.width, device=weights.device)
        reached = tail >= self.row.new_tensor(firsts)[:, None]
        # [batch, pos, 1]: 1 where a path can be, and 0 on padding and before an example's own first slot
        self.active = (reached & slots.present[:, slots.start :])[..., None].to(self.tok)

        self._layers: list[list[Linearised]] = []
        self._changes: list[list[Change]] = [[] for _ in graph.stages]
        if graph.changes:
            theirs = baseline_weights(weights, [example.baseline_length for example in examples])
            self.last = self._of_two_models(embedded, theirs.network, embed(theirs, runs, before, 0, graph.unequal))
        else:
            self.last = slots.tail(forward(self.network, embedded, self._linearise))  # [run, batch, pos, d_model]
        self._stages: dict[Split, list[StageMaps]] = {}
        self._dictionaries: dict[int, Linearised] = {}

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @property
    def stream_shape(self) -> tuple[int, int, int]:
        return len(self.examples), self.width, self.network.width + self.slots.flagged

    @property
    def end(self) -> Tensor:
        """`last`, without the channels that a change in the output adds to it."""
        return self.last[..., : self.network.width]

    @cached_property
    def templates(self) -> list[Template]:
        return [template(example) for example in self.examples]

    @cached_property
    def first_examples(self) -> list[int]:
        """Each row's first example, which is the one that has its target."""
        rows = self.row.tolist()
        return [rows.index(row) for row in range(self.n_rows)]

    def first_predictions(self) -> tuple[Tensor, Tensor]:
        """For each row, the example and the position of the tail at which its prompt ends."""
        slots = [self.examples[b].prompt_length - 1 + self.shifts[b] for b in self.first_examples]
        return self.row.new_tensor(self.first_examples), self.row.new_tensor(slots)

    def readout(self, measure: Measure) -> Readout:
        return Readout(self.network, self.rows, self.shifts, measure, self.last)

    @cached_property
    def _output_maps(self) -> tuple[Tensor, dict[Node, Tensor]]:
        """The covector, and the values of the sources past the stream. They are made on first use, since a measure
        that is only patched needs no gradient."""
        covector, constants = self.readout(self.measure).linear(self.last, self.graph.rule)
        return padded_to(covector, self.stream_shape[-1]), constants

    @property
    def covector(self) -> Tensor:
        """[batch, pos, d_model]: what the measure reads from the last stream."""
        return self._output_maps[0]

    def stages(self, graph: Graph) -> list[StageMaps]:
        """The maps of each stage of this batch's graph, or of the same with some layers split."""
        if graph.split not in self._stages:
            layers, (changes, *later) = list(self._layers), self._changes
            stages = [StageMaps([*self._embeddings(), *changes], [], changes)]
            for stage in graph.stages[1:-1]:
                if stage.site is None:
                    parts, changes = [self._split(part, graph.split) for part in layers.pop(0)], later.pop(0)
                else:
                    parts, changes = [self._on_stream(stage.site.layer, layers[0][0].x if layers else self.end)], []
                stages.append(
                    StageMaps([*(source for part in parts for source in part.sources), *changes], parts, changes)
                )
            last: list[Sources] = [
                PastTheStream(s, self._output_maps[1][s][..., None]) for s in graph.stages[-1].sources
            ]
            self._stages[graph.split] = [*stages, StageMaps(last, [], self._changes[-1])]
        return self._stages[graph.split]

    def attention_from(self, part: Linearised, position: int) -> Tensor | None:
        """[run, batch, head, key]: where some heads looked from one position of the tail, each run in its own model."""
        own = part.component.attention_from(part, position)
        for change in (change for changes in self._changes for change in changes if isinstance(change, LayerChange)):
            if change.part is part and change.theirs is not None and own is not None:
                other = change.theirs.layer.attention_from(change.theirs.part, position)
                return None if other is None else torch.stack([own[0], other[1]])
        return own

    def carried(self, graph: Graph, x: Tensor, after: int, to: int | None = None) -> Tensor:
        """Vectors [n, batch, pos, d_model] from the stream after one stage, as the skips bring them to a later one,
        or by default to the end."""
        for stage in self.stages(graph)[after + 1 : to]:
            x = x if stage.carry is None or not len(x) else stage.carry(x)
        return x

    def carried_back(self, graph: Graph, g: Tensor, after: int, to: int | None = None) -> Tensor:
        """The transpose of `carried`."""
        for stage in reversed(self.stages(graph)[after + 1 : to]):
            g = g if stage.carry is None else stage.carry.back(g)
        return g

    def with_flag(self, streams: Tensor) -> Tensor:
        """Both runs' streams [run, batch, pos, d_model], with the position flag if this run has one."""
        if streams.shape[-1] >= self.stream_shape[-1]:
            return streams
        flag = streams.new_tensor([0, 1]).view(2, 1, 1, 1).expand(*streams.shape[:-1], 1)
        return torch.cat([streams, flag], -1)

    def by_row(self, values: Tensor) -> Tensor:
        """[batch, ...] -> [row, ...]"""
        return values.new_zeros(self.n_rows, *values.shape[1:]).index_add_(0, self.row, values)

    def by_slot(self, values: Callable[[Template], Sequence[T]], padding: T) -> list[list[T]]:
        """Lay out something that is known for each slot of each example as [batch][pos] over the tail."""
        known = {layout: values(layout) for layout in set(self.templates)}
        return [
            [known[layout][at - shift] if 0 <= at - shift < len(layout[1]) else padding for at in range(self.width)]
            for layout, shift in zip(self.templates, self.shifts, strict=True)
        ]

    def labels(self, resolution: Resolution) -> Labels:
        if resolution.by is None:
            return Labels([None], self.row.new_zeros(self.stream_shape[:2]))
        table = self.by_slot(resolution.labels, None)
        names = sorted({label for row in table for label in row} - {None}, key=label_order)
        number = {name: i for i, name in enumerate(names)}
        return Labels(names, self.row.new_tensor([[number.get(label, 0) for label in row] for row in table]))

    def _linearise(self, caches: list[Cache]) -> None:
        """The forward pass calls this at each stage, so that only what the maps need outlives the stage."""
        sources, rule = self.graph.stages[len(self._layers) + 1].sources, self.graph.rule
        slots, parts = self.slots, []
        for cache in caches:
            part = cache.layer.linearise(cache, slots, rule, sources)
            if part.blocks and len(self._layers) < self.rebuilds:
                x = self._entering(cache)
                part = Rebuilt(part, x, partial(self._workshop, partial(_again, cache.layer, x, slots, rule, sources)))
            parts.append(part)
        self._layers.append(parts)

    def _entering(self, cache: Cache) -> Callable[[], Tensor]:
        """How a layer that is run again gets its input."""
        x, before = cache.x, self._layers[-1] if self._layers and not self.graph.changes else []
        if len(before) == 1 and isinstance(before[0], Rebuilt) and isinstance(before[0].component, Mlp):
            return input_after(before[0], x)
        return lambda: x

    def _of_two_models(self, embedded: Embedded, theirs: Network[Tensor], their_start: Embedded) -> Tensor:
        """The last streams, when the baseline's is that of another model."""

        def keep(changes: list[Change]) -> None:
            self._changes[len(self._layers)] = changes
            for change in changes:
                change.vectors = padded_to(change.vectors * self.active, self.stream_shape[-1])
                if isinstance(change, LayerChange):
                    change.part = self._layers[-1][change.number]

        course = Divergence(self.network, theirs, self.graph.changes, their_start, keep)
        x = course.forward(embedded, self._linearise)
        if OUTPUT_CHANGE not in self.graph.changes:
            return self.slots.tail(x)
        output = course.output(x)
        self._changes[-1], is_baseline = [output], x.new_tensor([0, 1]).view(2, 1, 1, 1)
        return output.joined(self.with_flag(self.slots.tail(x)), self.slots.tail(output.onward.out), is_baseline)

    def _embeddings(self) -> list[Sources]:
        if not self.graph.rule.uses_baseline:
            vectors = {TOK: self.tok[0], POS: self.pos[0]}
        else:
            pos, width = self.with_flag(self.pos), self.stream_shape[-1]
            vectors = {TOK: padded_to(self.tok[0] - self.tok[1], width), POS: (pos[0] - pos[1]) * self.active}
        return [Sources(source, vector) for source, vector in vectors.items() if source in self.graph.stage_of]

    def _split(self, part: Linearised, split: Split) -> Linearised:
        """A component as `split` wants it: by a dictionary's features, by its own neurons, or whole."""
        if isinstance(part, Rebuilt):
            named = any(layer == part.component.layer for _, layer in split)
            return self._split(part.whole(), split) if named else part
        assert isinstance(part.component, Layer)
        for dictionary in self.weights.dictionaries:
            wanted = ("f", dictionary.layer) in split and not dictionary.site.startswith("resid")
            if wanted and part.component.shape.nodes == (Node(MLP, dictionary.layer),):
                if dictionary.layer not in self._dictionaries:
                    self._dictionaries[dictionary.layer] = split_mlp(dictionary, part)
                return self._dictionaries[dictionary.layer]
        return part.component.split(part, split)

    def _on_stream(self, layer: int, stream: Tensor) -> Linearised:
        if layer not in self._dictionaries:
            (dictionary,) = (d for d in self.weights.dictionaries if d.layer == layer)
            self._dictionaries[layer] = split_stream(dictionary, self.with_flag(stream), self.slots)
        return self._dictionaries[layer]
