"""Edges: every sender's output into every later port, as one matrix.

A set of edges needs no automaton. One pass gives each port the sum of the senders that it is joined to.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pathalg.graph.lower import Graph
from pathalg.graph.nodes import Component, Logits, Source
from pathalg.numeric.blocks import Block
from pathalg.numeric.sweeps import Carrier, carry
from pathalg.numeric.trace import Trace
from pathalg.numeric.wiring import Binding, Wiring
from pathalg.paths.automaton import EdgeAutomaton, Reader


class EdgeTable:
    """Senders and readers are numbered from input to output. Matrices are [sender, reader]."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.senders: list[Source | Component] = list(graph.stage_of)
        self.readers: list[Reader] = [*(step for stage in graph.stages for step in stage.steps), Logits()]
        self.sender_of = {node: i for i, node in enumerate(self.senders)}
        self.reader_of = {reader: j for j, reader in enumerate(self.readers)}
        nodes = [len(self.senders) if isinstance(r, Logits) else self.sender_of[r.node] for r in self.readers]
        self.node = torch.tensor(nodes)  # each reader's own number as a sender
        stages = torch.tensor([*graph.stage_of.values(), len(graph.stages)])
        self.exists = stages[:-1, None] < stages[self.node]
        self.vectors = len(self.senders) + 4 * max(len(stage.steps) for stage in graph.stages)

    def mask(self, automaton: EdgeAutomaton) -> Tensor:
        mask = torch.zeros_like(self.exists)
        for reader, senders in automaton.senders.items():
            mask[[self.sender_of[sender] for sender in senders], self.reader_of[reader]] = True
        return mask & self.exists

    def automaton(self, mask: Tensor) -> EdgeAutomaton:
        senders = (frozenset(self.senders[i] for i in column.nonzero()[:, 0].tolist()) for column in mask.T)
        return EdgeAutomaton({r: s for r, s in zip(self.readers, senders, strict=True) if s})

    def largest(self, scores: Tensor, count: int) -> Tensor:
        """The edges of greatest magnitude, less those that lead from no source or to no logits."""
        order = scores.abs().masked_fill(~self.exists, -1).flatten().argsort(descending=True, stable=True)
        mask = torch.zeros_like(self.exists).flatten().index_fill_(0, order[:count], True).view_as(scores)
        mask &= self.exists
        sources = torch.tensor([isinstance(node, Source) for node in self.senders])
        while True:
            fed = torch.zeros(len(sources) + 1).index_add_(0, self.node, mask.any(0).float())[:-1] > 0
            heard = torch.cat([mask.any(1), torch.tensor([True])])
            pruned = mask & (fed | sources)[:, None] & heard[self.node]
            if torch.equal(pruned, mask):
                return mask
            mask = pruned

    def span(self, block: Block) -> tuple[int, slice]:
        """The number of a block's first sender, and its readers."""
        first = self.sender_of[block.nodes[0]]
        reader = int((self.node == first).nonzero()[0])
        return first, slice(reader, reader + len(block.nodes) * len(block.ports))


def through_edges(
    trace: Trace,
    table: EdgeTable,
    mask: Tensor,
    outputs: Tensor,
    act: Callable[[int, int, Block, Tensor], Tensor],
) -> Tensor:
    """What reaches the logits. `outputs` [sender, batch, pos, d_model] holds the sources', and `act` turns
    a stage's number, a block's number in it, the block and its inputs [port, unit, ...] into its own."""
    joined = mask.to(outputs)
    for n, blocks in enumerate(trace.blocks):
        for b, block in enumerate(blocks):
            first, readers = table.span(block)
            if mask[:, readers].any():
                inputs = torch.tensordot(joined[:first, readers].T, outputs[:first], 1)
                by_port = inputs.unflatten(0, (len(block.nodes), -1)).transpose(0, 1)
                outputs[first : first + len(block.nodes)] = act(n, b, block, by_port)
    return torch.tensordot(joined[:, -1], outputs, 1)


def source_outputs(trace: Trace, table: EdgeTable) -> Tensor:
    outputs = trace.covector.new_zeros(len(table.senders), *trace.covector.shape)
    for source, vector in trace.sources.items():
        outputs[table.sender_of[source]] = vector
    return outputs


def edge_set_values(trace: Trace, table: EdgeTable, mask: Tensor) -> Tensor:
    """[row, 1]: the sum of the paths that keep to the edges."""

    def act(_n: int, _b: int, block: Block, inputs: Tensor) -> Tensor:
        zs = [block.step_each(block.norm(x), port) for port, x in zip(block.ports, inputs, strict=True)]
        return block.write_each(sum(zs[1:], zs[0]))

    values = (through_edges(trace, table, mask, source_outputs(trace, table), act) * trace.covector).sum((1, 2))
    if Source("bU") in table.sender_of and mask[table.sender_of[Source("bU")], -1]:
        values += trace.constant.sum(1)
    return trace.by_row(values[None])


class _Outputs(Carrier):
    def __init__(self, trace: Trace, table: EdgeTable) -> None:
        self.table, self.outputs = table, source_outputs(trace, table)

    def written(self, n: int, block: Block, cells: Tensor, z: Tensor) -> None:
        first = self.table.sender_of[block.nodes[0]]
        self.outputs[first : first + len(block.nodes)] = block.write_each(z[0])


def edge_scores(trace: Trace, table: EdgeTable, everything: Binding) -> Tensor:
    """The sum of all paths over each edge, summed over the batch: ⟨what the sender writes, the port's covector⟩."""
    written = _Outputs(trace, table)
    carry(Wiring(everything, trace), written)
    outputs, g = written.outputs.flatten(1), trace.covector[None]
    scores = outputs.new_zeros(table.exists.shape)
    scores[:, -1] = outputs @ g.flatten()
    if Source("bU") in table.sender_of:
        scores[table.sender_of[Source("bU")], -1] = trace.constant.sum()
    for blocks in reversed(trace.blocks):
        above = g
        for block in blocks:
            gz, (first, readers) = block.write_back(above), table.span(block)
            ports = block.norm.back(torch.stack([block.step_back_each(gz, port) for port in block.ports], 1))
            scores[:first, readers] = outputs[:first] @ ports.flatten(0, 1).flatten(1).T
            g = g + ports.sum((0, 1))
    return scores * table.exists.to(scores)
