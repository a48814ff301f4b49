"""A branch of a tape, as a layer that the engine can run, linearise and patch."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pathalg.layers.contract import LinearLayer
from pathalg.layers.derived.branches import Branch
from pathalg.layers.derived.experts import Mixture
from pathalg.layers.derived.layouts import Channels
from pathalg.layers.derived.secants import GraphMap, tangents_of
from pathalg.layers.derived.tape import COPIES, IDS, Piece, Values
from pathalg.layers.members import Numbered
from pathalg.layers.sequences import Record, SequenceLayer, Sequences
from pathalg.model.nodes import REST
from pathalg.model.rules import Rule
from pathalg.model.shape import LayerShape

Constants = Callable[[Sequences], Values]  # the tape's, under a run's positions


class DerivedLayer(SequenceLayer):
    def __init__(self, shape: LayerShape, branch: Branch, constants: Constants, width: int) -> None:
        super().__init__(shape)
        self.branch, self.constants, self.width = branch, constants, width
        if branch.finish is not None:
            self.finish = self._finish

    def read(self, x: Tensor, port: str, sequences: Sequences) -> Tensor:
        runs = self.ran(self.branch.reads[port], map(self.branch.state.unpack, x), [sequences] * len(x))
        return torch.stack([self.branch.ports[port].by_unit(run) for run in runs])

    def combine(self, inputs: dict[str, Tensor], sequences: Sequences) -> Tensor:
        n = max(map(len, inputs.values()))
        given = [Values() for _ in range(n)]
        for port, read in inputs.items():
            for values, one in zip(given, read.expand(n, *read.shape[1:]), strict=True):
                values |= self.branch.ports[port].unpack(one)
        return torch.stack([self.branch.z.by_unit(run) for run in self.ran(self.branch.core, given, [sequences] * n)])

    def write(self, z: Tensor, sequences: Sequences) -> Tensor:
        return self._through(self.branch.write, self.branch.z, self.branch.summed, z, sequences)

    def _finish(self, summed: Tensor, sequences: Sequences) -> Tensor:
        assert self.branch.finish is not None
        return self._through(self.branch.finish, self.branch.summed, self.branch.out, summed, sequences)

    def _through(self, piece: Piece, first: Channels, last: Channels, x: Tensor, sequences: Sequences) -> Tensor:
        runs = self.ran(piece, map(first.unpack, x), [sequences] * len(x))
        return torch.stack([last.pack(run, self.width) for run in runs])

    def ran(self, piece: Piece, inputs: Any, runs: Sequence[Sequences]) -> list[Values]:
        """All the values of a piece in each run, from its inputs there."""
        found = []
        for given, sequences in zip(inputs, runs, strict=True):
            constants = self.constants(sequences)
            found.append({value: constants[value] for value in piece.constants} | given)
            found[-1] |= {IDS: sequences.ids, COPIES: constants.get(COPIES)}
        piece.run(found)
        return found

    def record(self, x: Tensor, runs: Sequence[Sequences]) -> Record:
        branch = self.branch
        values = self.ran(branch.whole, map(branch.state.unpack, x), runs)
        inputs = {name: torch.stack([port.by_unit(run) for run in values]) for name, port in branch.ports.items()}
        z = torch.stack([branch.z.by_unit(run) for run in values])
        out = torch.stack([branch.out.pack(run, self.width) for run in values])
        patterns = None
        if branch.pattern is not None:
            patterns = torch.stack([run[branch.pattern] for run in values]).unflatten(1, (x.shape[1], -1))
        return Record(runs, x, inputs, z, out, patterns, kept=values)

    def linear(self, record: Record, rule: Rule) -> LinearLayer:
        return DerivedMap(self, record, self.shape.ports_under(rule))

    def parts(self) -> SequenceLayer:
        assert self.branch.parts is not None and self.shape.part is not None
        kind = DerivedLayer if self.branch.mixture is None else _Experts
        parts = kind(self.shape, self.branch.parts, self.constants, self.width)
        indices = torch.tensor([*range(self.shape.n_parts), *[REST] * self.shape.has_rest])
        parts.members = Numbered(self.shape.nodes[0].part(self.shape.part, 0), indices)
        return parts

    @torch.enable_grad()
    def fault(self, record: Record) -> str:
        """The first operator whose change the map does not give."""
        piece, runs, x = self.branch.whole, record.kept, record.x.mean(0).requires_grad_()
        for op in piece.ops if len(runs) > 1 else ():
            for value in (value for value in op.outputs if runs[0][value].is_floating_point()):
                part = Piece(piece.tape, [value], self.branch.state.values)
                tangent = tangents_of(part, runs, self.branch.state.unpack(x)).get(value, runs[0][value])
                mapped = GraphMap(x, tangent, 1)(record.x[:1] - record.x[1:])[0]
                gap = (mapped - (runs[0][value] - runs[1][value])).nan_to_num(0.0, 0.0, 0.0)
                size = runs[0][value].nan_to_num(0.0, 0.0, 0.0).abs().clamp(max=1e6).max()
                if gap.abs().max() > torch.finfo(gap.dtype).eps ** 0.4 * size:
                    return f"{op} has no exact linear map between two runs"
        return f"{piece.ops[-1].module} does not split into linear maps under this rule"


class _Experts(DerivedLayer):
    """In a patch each expert has an input and a gate of its own. A shared expert's `x` is all that it computes."""

    def __init__(self, shape: LayerShape, branch: Branch, constants: Constants, width: int) -> None:
        super().__init__(shape, branch, constants, width)
        assert branch.mixture is not None
        apart, *self.shared = branch.mixture.inputs
        op = branch.tape.maker[apart]
        assert isinstance(op.function, Mixture)
        self.experts, (self.x, *self.routing, _) = op.function.experts, op.inputs

    def read(self, x: Tensor, port: str, sequences: Sequences) -> Tensor:
        piece = Piece(
            self.branch.tape, self.routing if port == "r" else [self.x, *self.shared], self.branch.state.values
        )
        runs = self.ran(piece, map(self.branch.state.unpack, x), [sequences] * len(x))
        return torch.stack([self._input(run, port) for run in runs]).unflatten(1, x.shape[1:3])

    def _input(self, run: Values, port: str) -> Tensor:
        """[token, unit, d]"""
        if port == "r":
            gates = self.experts.dense(*(run[value] for value in self.routing))
            return torch.nn.functional.pad(gates, (0, len(self.shared)))[..., None]
        x, *shared = (run[value].reshape(-1, 1, run[value].shape[-1]) for value in (self.x, *self.shared))
        return torch.cat([x.expand(-1, len(self.experts), -1), *shared], 1)

    def combine(self, inputs: dict[str, Tensor], sequences: Sequences) -> Tensor:
        x, gates = (t.flatten(0, 2) for t in torch.broadcast_tensors(inputs["x"], inputs["r"]))
        experts, tokens = gates[..., 0].T.nonzero().T
        z = torch.zeros_like(x)
        z[:, len(self.experts) :] = x[:, len(self.experts) :]
        z[tokens, experts] = self.experts.on_pairs(x[tokens, experts], gates[tokens, experts, 0], experts)
        return z.view(-1, *inputs["x"].shape[1:])

    def record(self, x: Tensor, runs: Sequence[Sequences]) -> Record:
        record = super().record(x, runs)
        for port in record.inputs:
            record.inputs[port] = torch.stack([self._input(run, port) for run in record.kept]).unflatten(
                1, x.shape[1:3]
            )
        return record


class DerivedMap(LinearLayer):
    """Each port has a tangent of the stream for itself, so that autograd keeps the ports apart."""

    @torch.enable_grad()
    def __init__(self, layer: DerivedLayer, record: Record, ports: tuple[str, ...]) -> None:
        branch, runs, mean = layer.branch, record.kept, record.x.mean(0)
        self.members, self.ports = layer.members, ports
        streams, inputs = {port: mean.detach().requires_grad_() for port in ports}, Values()
        for port, x in streams.items():
            tangents = tangents_of(branch.reads[port], runs, branch.state.unpack(x))
            for layout in (layout for layout in branch.ports[port].layouts if layout.value in tangents):
                tangent = inputs[layout.value] = tangents[layout.value]
                if record.reached is not None and port in ("k", "v"):  # then weights skip the earlier positions
                    inputs[layout.value] = tangent * layout.unpack(record.reached.expand(-1, -1, layout.width))
                    inputs[layout.value].data = tangent.data
        z = branch.z.by_unit(ChainMap(tangents_of(branch.core, runs, inputs), runs[0]))
        self.steps = {port: GraphMap(x, z, branch.largest) for port, x in streams.items()}
        if record.runs[0].positions is not None:
            runs = layer.ran(branch.writing, map(branch.z.unpack, record.z), record.runs)
        z = record.z.mean(0).requires_grad_()
        written = ChainMap(tangents_of(branch.writing, runs, branch.z.unpack(z)), runs[0])
        self.out = GraphMap(z, branch.out.pack(written, layer.width), max(z.numel(), mean.numel()))
        self.writes_z = not branch.writing.ops and z.shape[2:] == (1, layer.width)

    def project(self, x: Tensor, port: str) -> Tensor:
        return self.steps[port](x)

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        return self.steps[port].back(gz)

    def write(self, z: Tensor) -> Tensor:
        return z[..., 0, :] if self.writes_z else self.out(z)

    def write_back(self, g: Tensor) -> Tensor:
        return g[..., None, :] if self.writes_z else self.out.back(g)
