"""One batch, run once and turned into a linear map for each stage of the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pathalg.graph.lower import Graph
from pathalg.graph.nodes import Source
from pathalg.numeric.attention import AttentionMap
from pathalg.numeric.blocks import Block, MlpMap
from pathalg.numeric.forward import AttentionPass, Machine, Pass, embed, forward
from pathalg.numeric.norm import NormMap
from pathalg.numeric.readout import Feed, Readout

Row = tuple[Feed, ...]  # one question; a target and its rival may each need a sequence of their own


@dataclass(frozen=True)
class Recording:
    """What both runs really held, stage by stage and block by block. Each tensor is [run, batch, pos, ...]."""

    streams: list[Tensor]  # after each stage
    z: list[list[Tensor]]
    out: list[list[Tensor]]

    def map(self, function: Callable[..., Tensor], *others: "Recording") -> "Recording":
        """Apply a function to each tensor, with its counterparts in other recordings."""
        alike = (self, *others)
        return Recording(
            list(map(function, *(r.streams for r in alike))),
            [list(map(function, *stage)) for stage in zip(*(r.z for r in alike), strict=True)],
            [list(map(function, *stage)) for stage in zip(*(r.out for r in alike), strict=True)],
        )


class Trace:
    """Under `contrast` it covers the positions from the first that differs, unless `whole` asks for all."""

    def __init__(self, machine: Machine, graph: Graph, rows: Sequence[Row], measure: str, whole: bool = False) -> None:
        self.network, self.graph, self.n_rows = machine.network, graph, len(rows)
        feeds = self.feeds = [feed for row in rows for feed in row]
        self.contrast = graph.rule == "contrast"
        runs = [[f.ids for f in feeds]] + [[f.baseline or f.ids for f in feeds]] * self.contrast
        tok, pos, self.all_places = embed(machine, runs)
        self.width = tok.shape[2] if whole else max(reach(feed, self.contrast) for feed in feeds)
        self.start = tok.shape[2] - self.width
        self.places = self.all_places.tail(self.start)
        self.row = self.places.positions.new_tensor([r for r, row in enumerate(rows) for _ in row])
        lengths = self.row.new_tensor([reach(feed, self.contrast) for feed in feeds])
        # [batch, pos, 1]: where a path can be. Elsewhere there is padding, or nothing differs yet.
        self.active = (torch.arange(self.width, 0, -1, device=tok.device) <= lengths[:, None])[..., None].to(tok)

        self.sources = {Source("tok"): (tok[0] - tok[1] if self.contrast else tok[0])[:, self.start :]}
        if pos is not None and not self.contrast:
            self.sources[Source("pos")] = pos
        self.blocks: list[list[Block]] = [[]]
        self.recording = Recording([], [[]], [[]])
        last = forward(self.network, tok if pos is None else tok + pos, self.all_places, self._visit)
        self.last = self._kept(last)
        self.recording.streams.append(self.last)
        self.final_norm = NormMap.at(self.network.norm, self.last)
        readout = Readout(self.network, feeds, measure, tok)
        self.covector, self.constant = readout.linear(self.last)
        self.outputs = self.by_row(readout.value(self.last, capped=self.contrast))  # [row, run]

    def by_row(self, values: Tensor) -> Tensor:
        """[n, batch] -> [row, n]"""
        return values.new_zeros(self.n_rows, len(values)).index_add_(0, self.row, values.T)

    def source_values(self, source: Source, g: Tensor) -> Tensor:
        """[n, batch, pos]: what covectors read from a source. `bU` is past the stream, and needs none."""
        if source.kind == "bU":
            return self.constant.expand(g.shape[:3])
        return torch.linalg.vecdot(g, self.sources[source])

    def _visit(self, x: Tensor, passes: list[Pass]) -> None:
        blocks: list[Block] = []
        wanted = self.graph.stages[len(self.blocks)].sources
        for done in passes:
            if isinstance(done, AttentionPass):
                blocks.append(AttentionMap(done, x, self.start, self.places))
                constant = Source("b", done.index)
            elif self.graph.rule == "frozen":
                self.sources[Source("m", done.index)] = done.out[0]
                continue
            else:
                blocks.append(MlpMap(done, x, self.start))
                constant = Source("bm", done.index)
            if constant in wanted:
                self.sources[constant] = blocks[-1].constant()
        self.blocks.append(blocks)
        if self.contrast:
            zs = (done.z if isinstance(done, AttentionPass) else done.branch[..., None, :] for done in passes)
            self.recording.streams.append(self._kept(x))
            self.recording.z.append([self._kept(z) for z in zs])
            self.recording.out.append([self._kept(done.out) for done in passes])

    def _kept(self, x: Tensor) -> Tensor:
        return x[:, :, self.start :].contiguous()


def reach(feed: Feed, contrast: bool) -> int:
    """How many positions, counted from the end, a feed's paths and reads can touch."""
    if not contrast or feed.baseline is None:
        return len(feed.ids)
    differing = (i for i, (a, b) in enumerate(zip(feed.ids, feed.baseline, strict=True)) if a != b)
    return max(len(feed.ids) - next(differing, len(feed.ids)), *(-read.position for read in feed.reads))
