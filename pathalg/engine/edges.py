"""The dense method for edges: every sender's output into every later port, as one matrix.

A set of edges needs no automaton. One pass gives each port the sum of the senders that it is joined to.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.sweeps import Vectors, sweep_forward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.layers.contract import Linearised, LinearLayer, Sources
from pathalg.model.graph import Graph, lower
from pathalg.model.nodes import POS, TOK, Logits, Node
from pathalg.paths.automaton import EdgeAutomaton, Reader


class EdgeTable:
    """Numbers a graph's senders and readers from input to output, so that a set of edges is a matrix [sender,
    reader].

    Unless `pos_apart`, an unequal pair's `pos` is sent with `tok`, so that one circuit serves any pairs.
    """

    def __init__(self, graph: Graph, pos_apart: bool = False) -> None:
        graph = self.graph = lower(graph.shape, graph.rule, graph.extras if pos_apart else graph.extras - {POS})
        self.senders: list[Node] = list(graph.stage_of)
        self.readers: list[Reader] = [*(step for stage in graph.stages for step in stage.steps), Logits()]
        self.sender_of = {node: i for i, node in enumerate(self.senders)}
        self.reader_of = {reader: j for j, reader in enumerate(self.readers)}
        nodes = [len(self.senders) if isinstance(r, Logits) else self.sender_of[r.node.whole] for r in self.readers]
        self.node = torch.tensor(nodes)  # each reader's own number as a sender
        stages = torch.tensor([*graph.stage_of.values(), len(graph.stages)])
        self.exists = stages[:-1, None] < stages[self.node]  # a sender reaches every reader of a later stage
        # What a pass holds at each position: every sender's output, and every reader's input or covector.
        self.vectors = 2 * len(self.senders) + len(self.readers) + 4 * max(len(stage.steps) for stage in graph.stages)

    def mask(self, automaton: EdgeAutomaton) -> Tensor:
        mask = torch.zeros_like(self.exists)
        for reader, senders in automaton.senders.items():
            mask[[self.sender_of[sender] for sender in senders], self.reader_of[reader]] = True
        return mask & self.exists

    def automaton(self, mask: Tensor) -> EdgeAutomaton:
        senders = (frozenset(self.senders[i] for i in column.nonzero()[:, 0].tolist()) for column in mask.T)
        joined = {reader: some for reader, some in zip(self.readers, senders, strict=True) if some}
        return EdgeAutomaton(joined, pos_is_input=self.graph.rule.uses_baseline)

    def highest(self, scores: Tensor, count: int) -> Tensor:
        """The edges that score highest, less those that lead from no source or to no logits."""
        order = scores.masked_fill(~self.exists, -torch.inf).flatten().argsort(descending=True, stable=True)
        mask = torch.zeros_like(self.exists).flatten().index_fill_(0, order[:count], True).view_as(scores)
        mask &= self.exists
        starts = {source for stage in self.graph.stages for source in stage.sources}
        sources = torch.tensor([node in starts for node in self.senders])
        while True:
            fed = torch.zeros(len(sources) + 1).index_add_(0, self.node, mask.any(0).float())[:-1] > 0
            heard = torch.cat([mask.any(1), torch.tensor([True])])
            pruned = mask & (fed | sources)[:, None] & heard[self.node]
            if torch.equal(pruned, mask):
                return mask
            mask = pruned

    def span(self, block: LinearLayer) -> tuple[slice, slice]:
        """A block's senders, and its readers, which run over units and within each over ports."""
        first = self.sender_of[block.members[0].whole]
        reader, units = int((self.node == first).nonzero()[0]), len(block.members)
        return slice(first, first + units), slice(reader, reader + units * len(block.ports))

    def senders_before(self, stage: int) -> int:
        return sum(n < stage for n in self.graph.stage_of.values())

    def sent(self, vectors: Mapping[Node, Tensor]) -> Tensor:
        """[sender, batch, pos, d_model], with the sources' vectors in their places."""
        outputs = vectors[TOK].new_zeros(len(self.senders), *vectors[TOK].shape)
        for source, vector in vectors.items():
            outputs[self.sender_of.get(source, 0)] += vector
        return outputs


def through_edges(
    batch: Batch,
    table: EdgeTable,
    joined: Tensor,
    outputs: Tensor,
    act: Callable[[int, int, Linearised, Tensor], Tensor],
    carry: Callable[[int, Linearised, Tensor], Tensor],
    normed: Sequence[tuple[slice, Callable[[Tensor], Tensor]]] = (),
) -> Tensor:
    """What reaches the logits, where `joined` has each edge's weight and `outputs` the sources' vectors. `act` turns
    a stage's number, a component's number in it, the component and its inputs [port, unit, ...] into its outputs.
    `carry` takes what is on its way to some readers past a stage whose skip is not the identity.

    `normed` lists the spans of senders whose sum goes through a function on its way to each reader.
    """
    joined = joined.to(outputs)
    direct = joined.clone()
    for senders, _ in normed:
        direct[senders] = 0
    # Autograd copies the whole of a tensor for each write to a part of it, so under it the parts are kept apart.
    apart = list(outputs.split(1)) if joined.requires_grad else []

    stages = batch.stages(batch.graph)
    carries = [(table.senders_before(n), n) for n, stage in enumerate(stages) if stage.carry is not None]

    def received(readers: slice, count: int) -> Tensor:
        """What some readers receive from the first `count` senders."""
        sent = torch.cat(apart[:count]) if apart else outputs[:count]
        total, first = sent.new_zeros(()), 0
        for stop, n in [*(passed for passed in carries if passed[0] <= count), (count, 0)]:
            total = total + torch.tensordot(direct[first:stop, readers].T, sent[first:stop], 1)
            for senders, norm in normed:
                if first < senders.stop <= stop and (apart or joined[senders, readers].any()):
                    total = total + norm(torch.tensordot(joined[senders, readers].T, sent[senders], 1))
            total, first = carry(n, stages[n].parts[0], total) if n else total, stop
        return total

    for n, stage in enumerate(stages):
        for i, part in enumerate(stage.parts):
            for block in part.blocks:
                senders, readers = table.span(block)
                if apart or joined[:, readers].any():
                    inputs = received(readers, senders.start).unflatten(0, (len(block.members), -1))
                    written = act(n, i, part, inputs.transpose(0, 1))
                    if apart:
                        apart[senders] = written.split(1)
                    else:
                        outputs[senders] = written
    return received(slice(-1, None), len(outputs))[0]


def edge_set_values(batch: Batch, table: EdgeTable, mask: Tensor) -> Tensor:
    """[row]: the sum of the paths that keep to the edges."""

    def act(_n: int, _i: int, part: Linearised, inputs: Tensor) -> Tensor:
        (block,) = part.blocks
        units = _all_units(block, batch)
        zs = [block.step_each(block.read(x), port, units) for port, x in zip(block.ports, inputs, strict=True)]
        return block.write_each(sum(zs[1:], zs[0]), units)

    def carry(n: int, _: Linearised, x: Tensor) -> Tensor:
        return batch.carried(batch.graph, x, n - 1, n + 1)

    last = through_edges(batch, table, mask, _source_outputs(batch, table), act, carry)
    values = (last * batch.covector).sum((1, 2))
    for constant in _past_the_stream(batch):
        values += constant.vector.sum((1, 2)) * bool(mask[table.sender_of[constant.members[0].whole], -1])
    return batch.by_row(values)


def edge_scores(batch: Batch, table: EdgeTable, everything: Binding) -> tuple[Tensor, Tensor]:
    """The sum of all paths over each edge, summed over the batch: ⟨what the sender writes, the port's covector⟩.

    With it comes the total of all paths for each row, from the same covectors.
    """
    outputs, stages = _source_outputs(batch, table), batch.stages(batch.graph)

    def keep(block: LinearLayer, z: Tensor) -> None:
        outputs[table.span(block)[0]] = block.write_each(z.movedim(2, 0), _all_units(block, batch))

    if batch.graph.rule.uses_baseline:  # all the paths into a unit add up to the change that was recorded there
        for part in (part for stage in stages for part in stage.parts if part.blocks):
            keep(part.blocks[0], part.z[0] - part.z[1])
    else:
        sweep_forward(Transitions(everything, batch), _Written(keep))

    g, totals = batch.covector[None], outputs.new_zeros(len(batch.examples))
    covectors: dict[LinearLayer, Tensor] = {}  # of each block's readers
    for stage in reversed(stages):
        above, g = g, g if stage.carry is None else stage.carry.back(g)
        for sources in stage.sources:
            totals += sources.read(above).sum((0, 2, 3))
        for block in stage.blocks:
            gz, units = block.write_back(above)[0].movedim(2, 0), _all_units(block, batch)  # [unit, batch, pos, d]
            by_port = torch.stack([block.step_back_each(gz, port, units) for port in block.ports], 1)
            covectors[block] = block.read.back(by_port.flatten(0, 1))
            g = g + covectors[block].sum(0)

    flat, scores = outputs.flatten(1), outputs.new_zeros(table.exists.shape)
    for n, stage in enumerate(stages):
        if stage.carry is not None:
            outputs[: table.senders_before(n)] = stage.carry(outputs[: table.senders_before(n)])
        for block in stage.blocks:
            senders, readers = table.span(block)
            scores[: senders.start, readers] = flat[: senders.start] @ covectors.pop(block).flatten(1).T
    scores[:, -1] = flat @ batch.covector.flatten()
    for constant in _past_the_stream(batch):
        scores[table.sender_of[constant.members[0].whole], -1] = constant.vector.sum()
    return scores * table.exists.to(scores), batch.by_row(totals)


class _Written(Vectors):
    def __init__(self, keep: Callable[[LinearLayer, Tensor], None]) -> None:
        self.keep = keep

    def written(self, n: int, block: LinearLayer, states: Tensor, z: Tensor, out: Tensor) -> None:
        self.keep(block, z[0, 0])


def _source_outputs(batch: Batch, table: EdgeTable) -> Tensor:
    in_stream = (sources for stage in batch.stages(batch.graph)[:-1] for sources in stage.sources)
    each = ((sources.members, sources.each(torch.arange(len(sources.members)))) for sources in in_stream)
    return table.sent({members[i].whole: x for members, vectors in each for i, x in enumerate(vectors)})


def _past_the_stream(batch: Batch) -> list[Sources]:
    return batch.stages(batch.graph)[-1].sources


def _all_units(block: LinearLayer, batch: Batch) -> Tensor:
    return torch.arange(len(block.members), device=batch.row.device)
