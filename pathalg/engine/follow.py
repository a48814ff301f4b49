"""Listed paths, followed forward from their sources. Paths that begin alike share that work."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pathalg.engine.batch import Batch, Labels
from pathalg.layers.members import Members
from pathalg.model.graph import Graph
from pathalg.model.nodes import Item, Path, Position, Step, node_of, placed_items

Prefix = tuple[int, Item, Position | None]  # the number of the prefix that it extends, and its last word


def follow(batch: Batch, graph: Graph, labels: Labels, paths: Sequence[Path], memory: int) -> Iterator[Tensor]:
    """What each path writes to the stream, [n, batch, pos, d_model], some paths at a time."""
    capacity = memory // (8 * batch.last[0].numel() * batch.last.element_size())
    prefixes: dict[Prefix, int] = {}
    ends: list[int] = []
    for i, path in enumerate(paths, 1):
        prefix = -1
        for item, position in placed_items(path):
            prefix = prefixes.setdefault((prefix, item, position), len(prefixes))
        ends.append(prefix)
        if len(prefixes) >= capacity or i == len(paths):
            yield _vectors(batch, graph, labels, list(prefixes))[ends]
            prefixes, ends = {}, []


def path_values(batch: Batch, graph: Graph, labels: Labels, paths: Sequence[Path], memory: int) -> Tensor:
    """[row, path]: the value of each path in each row of the batch."""
    parts = [torch.einsum("nbtd,btd->bn", x, batch.covector) for x in follow(batch, graph, labels, paths, memory)]
    values = torch.cat([batch.covector.new_zeros(len(batch.examples), 0), *parts], 1)
    constants = {sources.members[0]: sources.vector for sources in batch.stages(graph)[-1].sources}
    for i, path in enumerate(paths):
        if path.source in constants:
            values[:, i] = (constants[path.source] * _masks(batch, labels, path.positions or [None])[0]).sum((1, 2))
    return batch.by_row(values)


def _vectors(batch: Batch, graph: Graph, labels: Labels, prefixes: list[Prefix]) -> Tensor:
    """[prefix, batch, pos, d_model]: what each prefix writes to the stream. A prefix comes after the one that it
    extends."""
    vectors = batch.last.new_zeros(len(prefixes), *batch.stream_shape)
    by_stage: dict[int, dict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for i, (_, item, _) in enumerate(prefixes):
        by_stage[graph.stage_of[node_of(item).whole]][item.port if isinstance(item, Step) else None].append(i)

    def among(members: Members, ending: list[int]) -> tuple[list[int], Tensor, Tensor]:
        """Select the prefixes whose last step is one of these units. Returns them sorted by unit, then their units,
        and then a mask of the slots that each writes to.

        A feature that never fires in this batch is no unit here, and its prefixes stay zero.
        """
        unit_of = {node: members.unit_of(node) for node in {node_of(prefixes[i][1]) for i in ending}}
        found = sorted((unit, i) for i in ending if (unit := unit_of[node_of(prefixes[i][1])]) is not None)
        chosen = [i for _, i in found]
        masks = _masks(batch, labels, [prefixes[i][2] for i in chosen])
        return chosen, batch.row.new_tensor([unit for unit, _ in found]), masks

    for n, stage in enumerate(batch.stages(graph)[:-1]):
        if stage.carry is not None:
            begun = [i for m in range(n) for ending in by_stage[m].values() for i in ending]
            vectors[begun] = batch.carried(graph, vectors[begun], n - 1, n + 1)
        for sources in stage.sources if None in by_stage[n] else ():
            chosen, units, masks = among(sources.members, by_stage[n][None])
            vectors[chosen] = sources.each(units) * masks
        for block in stage.blocks:
            for port in filter(by_stage[n].__contains__, block.ports):
                chosen, units, masks = among(block.members, by_stage[n][port])
                if chosen:
                    z = block.step_each(block.read(vectors[[prefixes[i][0] for i in chosen]]), port, units)
                    vectors[chosen] = block.write_each(z, units) * masks
    return vectors


def _masks(batch: Batch, labels: Labels, positions: Sequence[Position | None]) -> Tensor:
    """[n, batch, pos, 1]: the slots with each label, or all for None."""
    number = {name: i for i, name in enumerate(labels.names)} | {None: -1}
    wanted = batch.row.new_tensor([number.get(position, -2) for position in positions])[:, None, None]
    return ((wanted == labels.index) | (wanted == -1))[..., None] * batch.active
