"""The sweep with the real components as its algebra: the treeified model, without unrolling the tree.

Each path takes its input from one of two recorded runs. In a recording here, run 0 feeds the paths
outside the set, and run 1 those inside. A state with no path in the set is run 0's stream, and one with
every path is run 1's, so neither is computed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pathalg.numeric.attention import AttentionMap
from pathalg.numeric.blocks import Block, MlpMap
from pathalg.numeric.edges import EdgeTable, through_edges
from pathalg.numeric.forward import attend, head_readers, head_writers, mlp_pass, per_head, place, project
from pathalg.numeric.norm import NormMap, normalise
from pathalg.numeric.products import affine
from pathalg.numeric.trace import Recording, Trace
from pathalg.numeric.wiring import Wiring, needed, route
from pathalg.paths.lattice import DEAD, Cell, sweep

OUTSIDE, INSIDE = 0, 1
Streams = tuple[Tensor, list[int]]  # the two runs' streams and then the mixed ones; each cell's place among them


def patched_stream(wiring: Wiring, runs: Recording) -> Tensor:
    """[batch, pos, d_model]"""

    def stage(n: int, cells: Sequence[Cell], below: Streams) -> Streams:
        streams, places = below
        mixed = [
            i
            for i, cell in enumerate(cells)
            if not all(cell.sources) or (n and any(places[c] != INSIDE for c in (cell.skip, *cell.steps)))
        ]
        if n == 0:
            inside = wiring.accepted(0)[0, mixed, ..., None]
            new = torch.where(inside, runs.streams[0][INSIDE], runs.streams[0][OUTSIDE])
        else:
            new = streams[[places[cells[i].skip] for i in mixed]]
        for b, (block, _, table) in enumerate(wiring.blocks(n) if mixed else ()):
            table = table.new_tensor(places)[table[:, mixed]]
            new += _outputs(wiring, block, table, streams, runs.z[n][b], runs.out[n][b])
        place_of = {cell: 2 + i for i, cell in enumerate(mixed)}
        return torch.cat([runs.streams[n], new]), [*(place_of.get(i, INSIDE) for i in range(len(cells))), OUTSIDE]

    start: Streams = runs.streams[0], []
    streams, places = sweep(wiring.lattice, stage, start, wiring.top)
    return streams[places[DEAD if wiring.lattice.empty else wiring.lattice.cells[-1][0].skip]]


def _outputs(wiring: Wiring, block: Block, table: Tensor, streams: Tensor, zs: Tensor, outs: Tensor) -> Tensor:
    """What a block writes for each mixed cell. `table` [port, cell, class, unit] indexes `streams`."""
    low, high = table.amin(0), table.amax(0)
    recorded = (low == high) & (high <= INSIDE)  # all of a unit's ports read one run, so its output is known
    side = high.clamp(max=INSIDE)
    result = outs[side[:, 0, 0]]
    uneven = ~(recorded & (side == side[:, :1, :1])).flatten(1).all(1)
    if bool(uneven.any()):
        table, recorded, side = table[:, uneven], recorded[uneven], side[uneven]
        z = route(zs[:, None], side[:, wiring.classes])[:, 0]
        if not bool(recorded.all()):
            z = torch.where(recorded[:, wiring.classes, :, None], z, _computed(wiring, block, table, streams))
        assert isinstance(block, AttentionMap | MlpMap)
        branch = affine(block.layer.o, z.flatten(-2)) if isinstance(block, AttentionMap) else z[..., 0, :]
        result[uneven] = normalise(block.layer.out_norm, branch)
    return result


def _computed(wiring: Wiring, block: Block, table: Tensor, streams: Tensor) -> Tensor:
    """z [cell, batch, pos, unit, d], by the real component."""
    if isinstance(block, MlpMap):
        read, index = needed(table[0])
        branch = mlp_pass(block.index, block.layer, streams[read]).branch
        return route(branch[:, None, ..., None, :], index[:, wiring.classes])[:, 0]
    assert isinstance(block, AttentionMap)
    layer, ports = block.layer, {}
    for port, cells in zip(block.ports, table, strict=True):
        read, index = needed(cells)
        x = project(layer, port, normalise(layer.norm, streams[read]), block.places)
        ports[port] = place(layer, port, x, block.places)[:, None], index
    # Keys and values depend on the class of the position that is written, not on their own.
    z = streams.new_zeros(())
    for c in wiring.classes.unique().tolist():
        qkv = {port: route(x, index[:, c, None, None])[:, 0] for port, (x, index) in ports.items()}
        z = torch.where((wiring.classes == c)[..., None, None], _attended(wiring.trace, block, qkv), z)
    return z


def _attended(trace: Trace, block: AttentionMap, qkv: dict[str, Tensor]) -> Tensor:
    """Keys and values from before the first differing token are those of either run."""
    for port, recorded in (("k", block.k), ("v", block.v)):
        early = recorded[:, : trace.start].expand(len(qkv[port]), -1, -1, -1, -1)
        qkv[port] = torch.cat([early, qkv[port]], 2)
    return attend(block.layer, qkv, trace.all_places.hidden(trace.start, block.layer.window))[2]


def edge_patched_stream(trace: Trace, table: EdgeTable, mask: Tensor, runs: Recording) -> Tensor:
    """The same for a set of edges, in one pass: a port reads run 0's stream, plus the change in each
    sender that it is joined to. A head's output is taken after any norm on the branch."""

    def act(n: int, b: int, block: Block, changes: Tensor) -> Tensor:
        inputs = runs.streams[n - 1][OUTSIDE] + changes
        if isinstance(block, MlpMap):
            return mlp_pass(block.index, block.layer, inputs[0]).out - runs.out[n][b][OUTSIDE]
        assert isinstance(block, AttentionMap)
        layer, qkv = block.layer, {}
        for port, x in zip(block.ports, normalise(layer.norm, inputs), strict=True):
            x = x if port == "v" or block.places.shortformer is None else x + block.places.shortformer
            x, bias = torch.einsum("hbtm,mhd->bthd", x, head_readers(layer, port).to(x)), getattr(layer, port).bias
            qkv[port] = place(layer, port, x if bias is None else x + per_head(layer, bias.to(x)), block.places)[None]
        z = torch.cat([_attended(trace, block, qkv), runs.z[n][b][OUTSIDE][None]])
        heads = torch.einsum("nbthd,mhd->hnbtm", z, head_writers(layer).to(z))
        heads = heads if layer.o.bias is None else heads + layer.o.bias.to(z) / layer.n_heads
        heads = NormMap.at(layer.out_norm, heads.sum(0)[None])(heads)
        return heads[:, 0] - heads[:, 1]

    changes = trace.covector.new_zeros(len(table.senders), *trace.covector.shape)
    changes[0] = runs.streams[0][INSIDE] - runs.streams[0][OUTSIDE]
    return runs.streams[-1][OUTSIDE] + through_edges(trace, table, mask, changes, act)
