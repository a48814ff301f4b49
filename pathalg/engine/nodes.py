"""The sum of a set's paths through each node: ⟨the suffixes' covector, the prefixes' vector⟩ where the two meet."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.engine.batch import Batch, Labels
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.run import Run
from pathalg.engine.sweeps import Covectors, Vectors, sweep_backward, sweep_forward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.layers.contract import LinearLayer, Sources
from pathalg.layers.members import Listed, Members, Numbered
from pathalg.layers.mlp import Mlp
from pathalg.model.nodes import REST, Item, Node, Position, Step
from pathalg.paths.lattice import DEAD
from pathalg.paths.notation import LAST_UNIT, Word
from pathalg.paths.positions import Resolution

Key = tuple[Listed | Node, str | None, Position | None]  # a block's units, their port (None for sources), a label


@dataclass(frozen=True)
class NodeValue:
    item: Item
    position: Position | None
    value: float
    standard_error: float | None


class NodeSums:
    """The values through every node, summed over rows. They are held as tensors, since a split model has too many
    nodes to give each an object."""

    def __init__(self) -> None:
        self.sums: dict[Key, Tensor] = {}  # [3, unit]: of values, of their squares, and of whether the set crosses it

    def add(self, members: Members, port: str | None, label: Position | None, values: Tensor, used: Tensor) -> None:
        """Add the values [row, unit] through some units. `used` [unit] is nonzero where the set has paths through
        one."""
        values = values.cpu().double()
        sums = torch.stack([values.sum(0), values.square().sum(0), used.to(values)])
        if isinstance(members, Numbered):  # other batches have other features
            places = members.indices - REST
            sums = sums.new_zeros(3, int(places.max()) + 1).index_add_(1, places, sums)
        assert isinstance(members, Numbered | Listed)
        self._add((members.like if isinstance(members, Numbered) else members, port, label), sums)

    def without_embeddings(self, changes: bool = True) -> NodeSums:
        """The same sums without those of the model's inputs and biases, which are sources but not components. Unless
        `changes`, the sources at which a baseline's model differs are left out too."""
        kept = NodeSums()
        kept.sums = {
            (units, port, label): sums
            for (units, port, label), sums in self.sums.items()
            if port is not None or isinstance(units, Node) or units[0].is_component or (changes and units[0].is_change)
        }
        return kept

    def only(self, word: Word) -> NodeSums:
        """The sums of just those nodes that a word names. The word must have no positions."""

        @cache
        def named(units: Listed | Node, port: str | None, size: int) -> Tensor:
            if isinstance(units, Listed):
                return torch.tensor([word.matches(_item(node, port), True) for node in units.nodes])
            mask = torch.zeros(size, dtype=torch.bool)  # of many parts, a name takes a range
            for name in word.names:
                low, high = name.units or (REST, LAST_UNIT)
                mask[low - REST : high - REST + 1] |= name.matches(_item(replace(units, index=low), port), True)
            return mask

        kept = NodeSums()
        masks = ((key, sums, named(key[0], key[1], sums.shape[1])) for key, sums in self.sums.items())
        kept.sums = {key: sums * mask for key, sums, mask in masks if mask.any()}
        return kept

    def merge(self, other: NodeSums) -> NodeSums:
        for key, sums in other.sums.items():
            self._add(key, sums)
        return self

    def _add(self, key: Key, sums: Tensor) -> None:
        if (old := self.sums.get(key)) is not None:
            size = max(old.shape[1], sums.shape[1])
            sums = F.pad(old, (0, size - old.shape[1])) + F.pad(sums, (0, size - sums.shape[1]))
        self.sums[key] = sums


class NodeValues:
    """Each node's mean over rows, largest first or else from input to output. Indexing gives one as a `NodeValue`."""

    def __init__(self, sums: NodeSums, n_rows: int, by_magnitude: bool = True) -> None:
        self._keys, self._n_rows = list(sums.sums), n_rows
        self._starts = [0, *accumulate(part.shape[1] for part in sums.sums.values())]
        total, squares, used = torch.cat([torch.zeros(3, 0, dtype=torch.float64), *sums.sums.values()], 1)
        order = used.nonzero()[:, 0]
        if by_magnitude:
            order = order[total[order].abs().argsort(descending=True, stable=True)]
        self._order, self._squares = order.tolist(), squares[order].tolist()
        self.values: list[float] = (total[order] / n_rows).tolist()

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, i: int) -> NodeValue:
        place = self._order[i]
        k = bisect_right(self._starts, place) - 1
        (units, port, label), unit = self._keys[k], place - self._starts[k]
        node = replace(units, index=unit + REST) if isinstance(units, Node) else units[unit]
        n, mean = self._n_rows, self.values[i]
        error = math.sqrt(max(0.0, self._squares[i] / n - mean**2) / (n - 1)) if n > 1 else None
        return NodeValue(_item(node, port), label, mean, error)


def _item(node: Node, port: str | None) -> Item:
    """The step that enters a node by a port, or with no port, the node itself as a source."""
    return node if port is None else Step(node, port)


Prefixes = Mapping[tuple[LinearLayer, str], Tensor]  # each port's z [state below, 1, batch, pos, unit, d]


class _Prefixes(Vectors):
    def __init__(self, transitions: Transitions) -> None:
        self.z: dict[tuple[LinearLayer, str], Tensor] = {}
        sweep_forward(transitions, self)

    def step(self, block: LinearLayer, port: str, below: Tensor, z: Tensor) -> Tensor:
        self.z[block, port] = z
        return z


class AllPrefixes(Prefixes):
    """All the prefixes that reach a layer add up to its input, or with a baseline to the change in it. So they need no
    sweep, and each port's z is worked out when it is asked for."""

    def __init__(self, transitions: Transitions) -> None:
        self.batch = transitions.batch
        self.parts = {block: part for maps in transitions.maps for part in maps.parts for block in part.blocks}

    def __iter__(self) -> Iterator[tuple[LinearLayer, str]]:
        return ((block, port) for block in self.parts for port in block.ports)

    def __contains__(self, step: object) -> bool:
        return isinstance(step, tuple) and step[0] in self.parts

    def __len__(self) -> int:
        return sum(len(block.ports) for block in self.parts)

    def __getitem__(self, step: tuple[LinearLayer, str]) -> Tensor:
        (block, port), part = step, self.parts[step[0]]
        if len(part.x) == 2 and isinstance(part.component, Mlp):
            z = (part.z[:1] - part.z[1:]) * self.batch.active[..., None]  # its one step makes all of its change
        else:
            x = self.batch.with_flag(part.x)
            z = block.step(block.read((x[:1] - x[1:] if len(x) == 2 else x) * self.batch.active), port)
        return z[None]


class _Meeting(Covectors):
    """Adds up the paths that start at each source, and given the prefixes' vectors, those that cross each step."""

    def __init__(self, transitions: Transitions, labels: Labels, sums: NodeSums, prefixes: Prefixes) -> None:
        self.transitions, self.batch, self.labels, self.sums = transitions, transitions.batch, labels, sums
        self.totals, self.prefixes = self.batch.last.new_zeros(len(self.batch.examples)), prefixes
        sweep_backward(transitions, self)

    def enter(self, n: int, g: Tensor) -> Tensor:
        self.table = self.transitions.tables[n]
        return g

    def source(self, sources: Sources, values: Tensor) -> None:
        self.totals += values[0].sum((1, 2))
        (accepted,) = (accepted for owner, accepted in self.table.sources if owner is sources)
        self.keep(sources.members, None, values[0], accepted.any(0))

    def step(self, n: int, block: LinearLayer, port: str, below: Tensor, gz: Tensor) -> Tensor:
        if (block, port) in self.prefixes:
            (index,) = (index[block.ports.index(port)] for owner, index in self.table.blocks if owner is block)
            values = torch.linalg.vecdot(gz, self.prefixes[block, port]).sum((0, 1))
            self.keep(block.members, port, values, (index != DEAD).any(0)[self.transitions.classes])
        return gz

    def keep(self, members: Members, port: str | None, values: Tensor, used: Tensor) -> None:
        """Add values [batch, pos, unit] to the sums. `used` says where the set has paths."""
        keep_by_label(self.sums, self.batch, self.labels, members, port, values, used)


def keep_by_label(
    sums: NodeSums, batch: Batch, labels: Labels, members: Members, port: str | None, values: Tensor, used: Tensor
) -> None:
    """Add values [batch, pos, unit] to the sums. `used` broadcasts to them, and says where the set has paths."""
    size, units = len(labels.names), values.shape[-1]
    cells = (batch.row[:, None] * size + labels.index).flatten()
    by_label = values.new_zeros(batch.n_rows * size, units).index_add_(0, cells, values.flatten(0, 1))
    crossed = values.new_zeros(size, units).index_add_(0, labels.index.flatten(), (used * batch.active).flatten(0, 1))
    for i, label in enumerate(labels.names):
        sums.add(members, port, label, by_label[i::size], crossed[i])


def node_sums(
    run: Run, binding: Binding, resolution: Resolution, steps: bool = True, everything: bool = False
) -> tuple[NodeSums, Tensor]:
    """The sums through every source, and unless told otherwise every step; and the set's total in each row.

    `everything` says that the set is all paths.
    """
    sums, lattice = NodeSums(), binding.lattice

    def work(batch: Batch) -> Tensor:
        transitions = Transitions(binding, batch)
        prefixes: Prefixes = {}
        if everything:
            prefixes = AllPrefixes(transitions)
        elif steps:
            prefixes = _Prefixes(transitions).z
        return batch.by_row(_Meeting(transitions, batch.labels(resolution), sums, prefixes).totals)

    vectors_for_each_state = 8 if lattice.graph.split else 2  # its prefixes' z wait for the backward sweep
    kept = vectors_for_each_state * sum(map(len, lattice.states)) if steps else 0
    totals = run.executor.by_row(work, sweep_vectors(lattice.graph, lattice.width) + kept)
    return gathered(run, sums), totals


def gathered(run: Run, sums: NodeSums) -> NodeSums:
    """The sums of all ranks, which must call this together."""
    whole = NodeSums()
    for part in run.executor.ranks.gather([sums]):
        whole.merge(part)
    return whole
