"""Who computes which rows, and when: batches that fit the memory budget, shared among any ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pathalg.engine.batch import Batch, first_slot
from pathalg.engine.measures import Measure
from pathalg.engine.ranks import Ranks
from pathalg.errors import PathalgError
from pathalg.layers.network import Memory
from pathalg.layers.rebuilt import LAYERS_HELD
from pathalg.layers.weights import Weights
from pathalg.memory import device_memory, gigabytes
from pathalg.model.examples import Row
from pathalg.model.graph import Graph
from pathalg.paths.positions import Template, template
from pathalg.progress import track

# Work is sized in vectors of d_model that it holds at each position of the tail.
STATE_VECTORS = 12  # for each live state of a sweep
USUAL_VECTORS = 50  # for each stage: a search's, which all lighter work shares so that a batch is traced once
LOGIT_COPIES = 20  # of the vocabulary, that a measure holds for each prediction
FIRST_BATCH = 12  # rows; a ranking searches this one hardest
CPU_BATCH = 2**17  # numbers in one stream; larger batches fall out of the processor's cache


class _Size(NamedTuple):
    """How large a batch of some rows would be. Examples line up at their ends, and answers may run on past there."""

    examples: int = 0
    predictions: int = 0
    before_end: int = 0  # slots
    tail_before_end: int = 0  # those of them that the linear maps cover
    past_end: int = 0

    def joined(self, other: "_Size") -> "_Size":
        return _Size(
            self.examples + other.examples,
            self.predictions + other.predictions,
            max(self.before_end, other.before_end),
            max(self.tail_before_end, other.tail_before_end),
            max(self.past_end, other.past_end),
        )

    @property
    def length(self) -> int:
        return self.before_end + self.past_end

    @property
    def width(self) -> int:
        return self.tail_before_end + self.past_end


class Executor:
    """Cuts a run's rows into batches that fit the memory budget, and runs work on each.

    A quarter of the budget is for a batch's work, a quarter for keeping batches, and half for a search. In every
    method, `vectors` is how many vectors of d_model the work holds at each position, and `all_slots` asks for maps
    of every slot, and not of the tail alone. `by_row` and `mean` gather from all ranks, so all must call them
    together.
    """

    def __init__(
        self, weights: Weights, graph: Graph, rows: Sequence[Row], measure: Measure, memory: int, ranks: Ranks
    ) -> None:
        self.weights, self.graph, self.rows, self.measure = weights, graph, rows, measure
        self.memory, self.ranks = memory, ranks
        self._kept: dict[tuple[range, bool], Batch] = {}
        self._kept_bytes = 0
        self._known_sizes: dict[bool, list[_Size]] = {}

    def __getstate__(self) -> dict[str, object]:
        """A pickled run leaves its batches behind, and traces them again when it is used."""
        return vars(self) | {"_kept": {}, "_kept_bytes": 0}

    @cached_property
    def templates(self) -> frozenset[Template]:
        return frozenset(template(example) for row in self.rows for example in row.examples)

    def by_row(self, work: Callable[[Batch], Tensor], vectors: int = 0, all_slots: bool = False) -> Tensor:
        """[row, ...] in float64, from every batch of every rank."""
        return torch.cat(self.ranks.gather([work(batch).cpu().double() for batch in self.batches(vectors, all_slots)]))

    def mean(self, work: Callable[[Batch], Tensor], vectors: int = 0) -> Tensor:
        """The mean over rows, from each batch's sum."""
        mine: list[Tensor] = []  # one running sum, or none on a rank with no rows
        for batch in self.batches(vectors):
            mine = [sum(mine, work(batch).cpu().double())]
        return torch.stack(self.ranks.gather(mine)).sum(0) / len(self.rows)

    def batches(self, vectors: int = 0, all_slots: bool = False) -> Iterator[Batch]:
        for rows in track(self.shares(vectors, all_slots), "rows"):
            yield self.batch(rows, all_slots)

    def batch(self, rows: range, all_slots: bool = False) -> Batch:
        if (rows, all_slots) in self._kept:
            return self._kept[rows, all_slots]
        size, rebuilds = self._kept_by(reduce(_Size.joined, self._sizes(all_slots)[rows.start : rows.stop]))
        batch = Batch(self.weights, self.graph, self.rows[rows.start : rows.stop], self.measure, all_slots, rebuilds)
        if not self._kept or self._kept_bytes + size <= self.memory // 4:
            self._kept[rows, all_slots] = batch
            self._kept_bytes += size
        return batch

    def keeps(self, batch: Batch) -> bool:
        return batch in self._kept.values()

    def shares(self, vectors: int = 0, all_slots: bool = False) -> list[range]:
        """This rank's rows, cut into batches."""
        need = self.largest_row(vectors, all_slots)  # of any rank's rows, so that all ranks refuse together
        place = "the machine" if self.weights.device.type == "cpu" else f"the device {self.weights.device}"
        if need > max(device_memory(self.weights.device), self.memory):
            raise PathalgError(
                f"this needs about {gigabytes(need)} for one row, more than {place} "
                "has: use a shorter prompt, or a pattern with fewer states"
            )
        mine, sizes = self.ranks.share(len(self.rows)), self._sizes(all_slots)
        vectors = max(vectors, USUAL_VECTORS * len(self.graph.stages))
        shares: list[range] = []
        first, total = mine.start, _Size()
        for i in mine:
            total = total.joined(sizes[i])
            first_batch_ends = not shares and i - first == FIRST_BATCH and len(mine) > 2 * FIRST_BATCH
            if i > first and (first_batch_ends or not self._fits(total, vectors)):
                shares.append(range(first, i))
                first, total = i, sizes[i]
        return [*shares, range(first, mine.stop)] if mine else []

    def largest_row(self, vectors: int, all_slots: bool = False) -> int:
        """The bytes that one row can need for some work."""
        return max(self._bytes_needed(size, vectors) for size in set(self._sizes(all_slots)))

    def _sizes(self, all_slots: bool) -> list[_Size]:
        if all_slots not in self._known_sizes:
            self._known_sizes[all_slots] = [self._size(row, all_slots) for row in self.rows]
        return self._known_sizes[all_slots]

    def _size(self, row: Row, all_slots: bool) -> _Size:
        examples, end = row.examples, row.examples[0].end
        start = 0 if all_slots else min(first_slot(example, self.graph) for example in examples)
        return _Size(
            examples=len(examples),
            predictions=sum(len(example.predictions) for example in examples),
            before_end=end,
            tail_before_end=end - start,
            past_end=max(0, *(len(example.prompt) - end for example in examples)),
        )

    def _fits(self, size: _Size, vectors: int) -> bool:
        numbers_in_stream = size.examples * size.width * self.weights.network.width
        other = self.weights.baseline or self.weights
        if (self.weights.network.one_length or other.network.one_length) and size.examples > 1:
            return False
        if self.weights.device.type == "cpu" and numbers_in_stream > CPU_BATCH:
            return False
        return self._bytes_needed(size, vectors) <= self.memory // 4

    def _bytes_needed(self, size: _Size, vectors: int) -> int:
        """An estimate for a batch while it is at work."""
        work = size.examples * self._bytes_of_work(size.length, size.width, vectors)
        logits = size.predictions * LOGIT_COPIES * self.weights.network.d_vocab * self.weights.dtype.itemsize
        return self._kept_by(size)[0] + work + logits

    def _kept_by(self, size: _Size) -> tuple[int, int]:
        """The bytes that a batch keeps, and how many of its stages must keep only their input to stay within half of
        the budget. Only a batch of one long row is so large."""
        whole, stages = size.examples * self._bytes_kept(size.length, size.width), len(self.graph.stages) - 2
        if whole <= self.memory // 2 or stages <= LAYERS_HELD:
            return whole, 0
        one_input = (
            size.examples * (size.length + size.width) * self.weights.network.width * self.weights.dtype.itemsize
        )
        saved = max(1, whole // stages - one_input)  # by each stage
        rebuilds = min(stages, LAYERS_HELD + math.ceil((whole - self.memory // 2) / saved))
        return whole - (rebuilds - LAYERS_HELD) * saved, rebuilds

    def _bytes_kept(self, length: int, width: int) -> int:
        """An estimate of what a batch keeps for one example of `length` slots, `width` of them in the tail."""
        in_layers = sum(m.per_query * width + m.per_key * length + m.per_pair * width * length for m in self._memory)
        numbers = in_layers + 8 * self.weights.network.width * length + self._n_features * width // 2
        if self.graph.changes:  # each source's vectors, and what a patch keeps of the baseline's model
            numbers += (len(self.graph.changes) + 4 * len(self.graph.stages)) * self.weights.network.width * width
        return numbers * self.weights.dtype.itemsize

    def _bytes_of_work(self, length: int, width: int, vectors: int) -> int:
        """An estimate of what one example needs only for a while: the work's vectors, and one layer's scores."""
        at_each_position = vectors * self.weights.network.width + 4 * self._n_features
        scores = 8 * length**2  # the mask, as it is made
        if self.weights.network.is_derived:  # whose attention is not worked out in bands
            scores += 6 * max((layer.per_pair for layer in self._memory), default=0) * length**2
        return (at_each_position * width + scores) * self.weights.dtype.itemsize

    @cached_property
    def _memory(self) -> list[Memory]:
        return self.weights.network.memory()

    @cached_property
    def _n_features(self) -> int:
        return sum(dictionary.n_features for dictionary in self.graph.shape.dictionaries)


def sweep_vectors(graph: Graph, states: int, rows: int = 1) -> int:
    """How many vectors a sweep holds at each position. A split layer's z is wider than the stream, so it counts
    twice."""
    return STATE_VECTORS * states * rows * (2 if graph.split else 1)
