"""Layers that are written for whole sequences, and the adapter that fits them to the engine.

The engine pads a batch's shorter sequences, works only on the tail of slots in which two runs differ, and aligns an
unequal pair by repeating tokens. A `SequenceLayer` knows nothing of that: each sequence that it sees starts at 0.

A repeated token is harmless only to softmax. So for an unequal pair a layer is run twice: on each run's own tokens,
which gives what it really writes, and on the slots as they are, which gives its secant. What that secant misses enters
by the position flag, and so belongs to the paths from `pos`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.layers.contract import IDENTITY, Cache, Layer, Linearised, LinearLayer, Sources, Transposable, padded_to
from pathalg.layers.members import Listed, Members
from pathalg.layers.slots import Slots
from pathalg.model.graph import Split
from pathalg.model.nodes import REST, Node
from pathalg.model.rules import FROZEN, Rule
from pathalg.model.shape import LayerShape


class Sequences(NamedTuple):
    """One run's tokens. `positions` is given only if some of them are repeated to align an unequal pair."""

    ids: Tensor  # [batch, pos]
    positions: Tensor | None = None


@dataclass
class Record:
    """What a layer did on the streams of some runs. Tensors are [run, batch, pos, ...].

    For an unequal pair, `z` and `out` are replaced by the real ones, between which a map for `write` must be taken.
    """

    runs: Sequence[Sequences]
    x: Tensor
    inputs: dict[str, Tensor]  # what each port read
    z: Tensor
    out: Tensor
    patterns: Tensor | None = None  # [run, batch, head, query, key]
    reached: Tensor | None = None  # [batch, pos, 1]: 1 in the tail, and 0 where the runs have not yet differed
    kept: Any = field(default=None, repr=False)  # anything else that the layer's linear map needs


class SequenceLayer(ABC):
    """To add a kind of layer, give it a `LayerShape`, write `combine`, `write` and `linear`, and have its sublayer's
    `build` return `InSlots(layer, slots)`. Streams are [n, batch, pos, width], and z is [n, batch, pos, unit, d]."""

    finish: Callable[[Tensor, Sequences], Tensor] | None = None  # any function after the sum of the units' outputs

    checked = False  # its map is known to be exact on any input, and need not be checked on each

    def __init__(self, shape: LayerShape) -> None:
        self.shape = shape
        self.members: Members = Listed(shape.nodes)

    def read(self, x: Tensor, port: str, sequences: Sequences) -> Tensor:
        """What each unit takes from the stream by a port. By default that is the stream itself."""
        return x[..., None, :].expand(*x.shape[:-1], max(1, len(self.members)), -1)

    @abstractmethod
    def combine(self, inputs: dict[str, Tensor], sequences: Sequences) -> Tensor:
        """z, from what each port has read."""

    @abstractmethod
    def write(self, z: Tensor, sequences: Sequences) -> Tensor:
        """The sum of the units' outputs, before any `finish`."""

    @abstractmethod
    def linear(self, record: Record, rule: Rule) -> LinearLayer:
        """The map between the recorded runs, on whole sequences. Under a rule with no baseline there is one run."""

    def record(self, x: Tensor, runs: Sequence[Sequences]) -> Record:
        inputs = [{p: self.read(x[[r]], p, run) for p in self.shape.ports} for r, run in enumerate(runs)]
        z = [self.combine(read, run) for read, run in zip(inputs, runs, strict=True)]
        out = [self.written(each, run) for each, run in zip(z, runs, strict=True)]
        by_port = {port: torch.cat([read[port] for read in inputs]) for port in self.shape.ports}
        return Record(runs, x, by_port, torch.cat(z), torch.cat(out))

    def written(self, z: Tensor, sequences: Sequences) -> Tensor:
        branch = self.write(z, sequences)
        return branch if self.finish is None else self.finish(branch, sequences)

    def parts(self) -> SequenceLayer:
        """The same layer with its parts for units, if its shape names any."""
        raise NotImplementedError

    def fault(self, record: Record) -> str:
        """Why the linear map does not give the recorded change, as far as the layer can tell."""
        return "its map does not give the change in its output"


class Order:
    """Which slot stands at each position of the sequences that a layer sees, and the way back."""

    def __init__(self, slots: Slots, own_run: int | None = None) -> None:
        """Padding moves to the end. With `own_run`, that run's repeated tokens are left out too."""
        length, present = slots.present.shape[1], slots.present
        before, count = present.int().argmax(1, keepdim=True), torch.arange(length, device=present.device)
        self.start, self.moves = slots.start, own_run is not None or bool(before.any())
        self.slot_at, self.position_of = (count + before) % length, (count - before) % length
        if own_run is not None:
            self.position_of = slots.positions[own_run].long()
            firsts = torch.searchsorted(self.position_of, count.expand_as(present).contiguous())
            self.slot_at = firsts.maximum(before).clamp(max=length - 1)

    def inward(self, x: Tensor) -> Tensor:
        """From [n, batch, slot, ...]."""
        return _taken(x, self.slot_at) if self.moves else x

    def outward(self, x: Tensor) -> Tensor:
        return _taken(x, self.position_of) if self.moves else x

    def from_tail(self, tail: Tensor, before: Tensor | None = None) -> Tensor:
        """The slots before the tail hold `before`, or zero."""
        if self.start:
            size = (*tail.shape[:2], self.start, *tail.shape[3:])
            tail = torch.cat([(tail.new_zeros(()) if before is None else before).expand(size), tail], 2)
        return self.inward(tail)

    def to_tail(self, x: Tensor) -> Tensor:
        return self.outward(x)[:, :, self.start :]


def _taken(x: Tensor, index: Tensor) -> Tensor:
    return x[:, torch.arange(len(index), device=index.device)[:, None], index]


def sequences_in(slots: Slots, order: Order) -> list[Sequences]:
    """Each run's slots as they are, with any repeated tokens."""
    ids = order.inward(slots.ids)
    if not slots.unequal:
        return [Sequences(each) for each in ids]
    return list(map(Sequences, ids, order.inward(slots.positions).long()))


def in_own_order(slots: Slots) -> list[tuple[Order, Sequences]]:
    """For an unequal pair, each run without its repeated tokens."""
    orders = [Order(slots, run) for run in range(slots.runs)]
    return [(order, Sequences(order.inward(slots.ids[[run]])[0])) for run, order in enumerate(orders)]


class InSlots(Layer):
    """A `SequenceLayer` in one batch. For heads, its cache has the tensors `pattern`, `z`, and what each port read."""

    def __init__(self, layer: SequenceLayer, slots: Slots) -> None:
        super().__init__(layer.shape)
        self.real, self.members, self.slots, self.order = layer, layer.members, slots, Order(slots)
        self.runs = sequences_in(slots, self.order)
        self.flag_port = "k" if "k" in self.ports else self.ports[0]
        self.missed: Tensor | None = None  # [run, batch, pos, unit, d]: an unequal pair's real z, less that on slots
        if layer.finish is not None:
            self.after_branch = self._finish

    def forward(self, x: Tensor, slots: Slots) -> Cache:
        order, self.x = self.order, slots.unpack(x)
        record = self.real.record(order.inward(self.x), self.runs)
        if slots.start:
            record.reached = order.from_tail(x.new_ones(1, len(x), slots.width, 1))[0]
        z, out = order.outward(record.z), order.outward(record.out)
        if slots.unequal:
            on_slots, (z, out) = z, self._on_own_tokens()
            record = replace(record, z=order.inward(z), out=order.inward(out))
            missed = (z - on_slots) * slots.present[..., None, None]
            rounding = 64 * torch.finfo(z.dtype).eps * z.abs().amax((-2, -1), keepdim=True)
            self.missed = missed[:, :, slots.start :] if bool((missed.abs() > rounding).any()) else None
        tensors = {port: order.outward(read) for port, read in record.inputs.items()} | {"z": z}
        if record.patterns is not None:
            by_query = order.outward(record.patterns.transpose(2, 3))  # [run, batch, query, head, key]
            tensors["pattern"] = order.outward(by_query.transpose(2, 4)).permute(0, 1, 3, 4, 2)
        return Cache(self, x, slots.pack(out), tensors, record)

    def _on_own_tokens(self) -> tuple[Tensor, Tensor]:
        orders, runs = zip(*in_own_order(self.slots), strict=True)
        own = self.real.record(torch.cat([order.inward(self.x[[r]]) for r, order in enumerate(orders)]), runs)
        z, out = (torch.cat([order.outward(t[[r]]) for r, order in enumerate(orders)]) for t in (own.z, own.out))
        return z, out

    def read(self, x: Tensor, port: str, slots: Slots) -> Tensor:
        """For an unequal pair, what is read under each run's positions, side by side."""
        whole = self.order.from_tail(x[..., : self.x.shape[-1]], self.x[:1, :, : slots.start])
        runs = self.runs if slots.flagged else self.runs[:1]
        read = [self.order.to_tail(self.real.read(whole, port, run)) for run in runs]
        if slots.flagged and port == self.flag_port:
            read.append(x[..., None, -1:].expand(*read[0].shape[:-1], 1))
        return read[0] if len(read) == 1 else torch.cat(read, -1)

    def combine(self, inputs: dict[str, Tensor], slots: Slots, shared: dict[str, Tensor]) -> Tensor:
        """The position flag, as one port has it at each slot, says whose positions that slot sees."""

        def with_positions_of(run: int) -> Tensor:
            whole = {}
            for port, before in shared.items():
                width = before.shape[-1]
                whole[port] = self.order.from_tail(inputs[port][..., run * width : (run + 1) * width], before)
            z = self.order.to_tail(self.real.combine(whole, self.runs[run]))
            return z if self.missed is None else z + self.missed[run]

        if not slots.flagged:
            return with_positions_of(0)
        return torch.lerp(with_positions_of(0), with_positions_of(1), inputs[self.flag_port][..., -1:])

    def write(self, z: Tensor) -> Tensor:
        return self.order.to_tail(self.real.written(self.order.from_tail(z), self.runs[0]))

    def summed(self, z: Tensor) -> Tensor:
        return self.order.to_tail(self.real.write(self.order.from_tail(z), self.runs[0]))

    def _finish(self, branch: Tensor) -> Tensor:
        assert self.real.finish is not None
        return self.order.to_tail(self.real.finish(self.order.from_tail(branch), self.runs[0]))

    def linearise(self, cache: Cache, slots: Slots, rule: Rule, sources: Collection[Node]) -> Linearised:
        self.rule, self.sources = rule, sources
        x, out, z = slots.tail(cache.x), slots.tail(cache.out), cache.tensors["z"][:, :, slots.start :].contiguous()
        shared = {port: cache.tensors[port][:1, :, : slots.start].clone() for port in self.ports}
        found = Linearised(self, slots, x, out, [], [], shared, z)
        if not self.shape.carries and not self.shape.ports_under(rule):
            if isinstance(self.members, Listed):
                return replace(found, sources=[Sources(self.members[0], out[0])])
            writer = _TailMap(self.real.linear(cache.record, FROZEN), self)
            return replace(found, sources=[_RecordedParts(writer, z[0], out[0], self.shape)])
        block = _TailMap(self.real.linear(cache.record, rule), self)
        if rule.uses_baseline:
            if not self.real.checked:
                self._check(block, cache.record)
            if slots.flagged and (self.missed is not None or self.shape.moving_ports):
                mapped = block.all_ports(padded_to(x[:1] - x[1:], block.width))[0]
                present = slots.present[:, slots.start :, None, None]
                block.z_per_flag = (mapped - (z[0] - z[1])) * present  # the flag's own change is −1
        else:
            constant = out[0] - block.write(block.all_ports(x))[0]
            if self.shape.bias in sources:
                found.sources = [Sources(self.shape.bias, constant)]
            else:
                self._refuse_unless_rounding(self.order.from_tail(constant[None])[0], cache.record)
        if self.shape.carries:
            return replace(found, carry=block.as_carry())
        return replace(found, blocks=[block])

    def _check(self, block: _TailMap, record: Record) -> None:
        """The map must turn the change in the layer's input into the change in its output. Of an unequal pair's map
        that is not asked, so there the same streams are taken as two plain sequences."""
        whole = block.whole
        if self.slots.unequal:
            record = self.real.record(record.x, [Sequences(run.ids) for run in self.runs])
            whole = self.real.linear(record, self.rule)
        change = whole.read(record.x[:1] - record.x[1:])
        mapped = whole.write(torch.stack([whole.step(change, port) for port in whole.ports]).sum(0))[0]
        self._refuse_unless_rounding(mapped - (record.out[0] - record.out[1]), record)

    def _refuse_unless_rounding(self, gap: Tensor, record: Record) -> None:
        gap = gap * self.order.inward(self.slots.present[None, ..., None])[0]
        eps, out = torch.finfo(gap.dtype).eps, record.out
        size = out.norm(dim=-1).amax(0).maximum(record.x.norm(dim=-1).amax(0) * 1e-3)
        allowed = eps**0.4 * size
        if len(out) > 1:  # a small change must not hide under the rounding of a large output
            allowed = allowed.minimum(0.02 * (out[0] - out[1]).norm(dim=-1) + eps**0.55 * size)
        if not bool((gap.norm(dim=-1) <= allowed).all()):
            name = self.shape.nodes[0] if self.shape.n_units == 1 else f"layer {self.layer}"
            raise PathalgError(f"the paths through {name} cannot be exact: {self.real.fault(record)}")

    def attention_from(self, part: Linearised, position: int) -> Tensor | None:
        patterns = self.forward(self.slots.pack(self.x), self.slots).tensors.get("pattern")
        return None if patterns is None else patterns[..., self.slots.start + position, :]

    def activations(self, cache: Cache) -> Tensor:
        return InSlots(self.real.parts(), self.slots).forward(cache.x, self.slots).tensors["z"][0, ..., 0]

    def split(self, whole: Linearised, split: Split) -> Linearised:
        if self.shape.part is None or (self.shape.part.letter, self.layer) not in split:
            return whole
        parts = InSlots(self.real.parts(), self.slots)
        return parts.linearise(parts.forward(self.slots.pack(self.x), self.slots), self.slots, self.rule, self.sources)


class _TailMap(LinearLayer):
    """A map on whole sequences, as a map on the tail. `Order` permutes the slots, so its inverse is its transpose."""

    read = IDENTITY

    def __init__(self, whole: LinearLayer, real: InSlots) -> None:
        self.whole, self.order, self.shape, self.flag_port = whole, real.order, real.shape, real.flag_port
        self.members, self.ports = real.members, whole.ports
        self.counts_towards_order = real.shape.kind.role == "head"
        self.own_width = real.x.shape[-1]
        self.width = self.own_width + real.slots.flagged
        self.z_per_flag: Tensor | None = None

    def moves(self, port: str) -> bool:
        return port in self.shape.moving_ports

    def project(self, x: Tensor, port: str) -> Tensor:
        """The layer does not say which part of a moving step is local, so all of it is left to `mix`."""
        return x[..., None, :] if self.moves(port) else self.step(x, port)

    def mix(self, projected: Tensor, port: str) -> Tensor:
        return self.step(projected[..., 0, :], port) if self.moves(port) else projected

    def step(self, x: Tensor, port: str) -> Tensor:
        read = self.whole.read(self.order.from_tail(x[..., : self.own_width]))
        z = self.order.to_tail(self.whole.step(read, port))
        return z + x[..., None, -1:] * self.z_per_flag if self.z_per_flag is not None and port == self.flag_port else z

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        g = self.order.to_tail(self.whole.read.back(self.whole.step_back(self.order.from_tail(gz), port)))
        if self.z_per_flag is not None and port == self.flag_port:
            return torch.cat([g, (gz * self.z_per_flag).sum((-2, -1))[..., None]], -1)
        return padded_to(g, self.width).contiguous()

    def write(self, z: Tensor) -> Tensor:
        return padded_to(self.order.to_tail(self.whole.write(self.order.from_tail(z))), self.width)

    def write_back(self, g: Tensor) -> Tensor:
        return self.order.to_tail(self.whole.write_back(self.order.from_tail(g[..., : self.own_width])))

    def all_ports(self, x: Tensor) -> Tensor:
        first, *others = (self.step(x, port) for port in self.ports)
        return sum(others, first)

    def as_carry(self) -> Transposable:
        """The map from stream to stream, which passes any position flag on."""

        def with_flag(carried: Tensor, x: Tensor) -> Tensor:
            return carried + F.pad(x[..., -1:], (self.own_width, 0)) if self.width > self.own_width else carried

        return Transposable(
            lambda x: with_flag(self.write(self.step(x, "")), x),
            lambda g: with_flag(self.step_back(self.write_back(g), ""), g),
        )


class _RecordedParts(Sources):
    """Where a layer is no step, what each of its parts wrote is a source. Any bias goes with the rest."""

    def __init__(self, writer: LinearLayer, z: Tensor, out: Tensor, shape: LayerShape) -> None:
        self.writer, self.z, self.members = writer, z, writer.members
        self.bias = out - writer.write(z[None])[0] if shape.biased else None
        if self.bias is not None and not shape.has_rest:
            indices = torch.cat([torch.arange(shape.n_parts), torch.tensor([REST])])
            self.members, self.z = replace(self.members, indices=indices), F.pad(z, (0, 0, 0, 1))  # type: ignore[type-var]

    def read(self, g: Tensor) -> Tensor:
        gz = self.writer.write_back(g)
        values = torch.linalg.vecdot(F.pad(gz, (0, 0, 0, self.z.shape[2] - gz.shape[3])), self.z)
        if self.bias is not None:
            values[..., -1] += torch.linalg.vecdot(g, self.bias)
        return values

    def write(self, weights: Tensor) -> Tensor:
        z = (weights[..., None] * self.z)[..., : len(self.writer.members), :]
        out = self.writer.write(z.reshape(-1, *z.shape[-4:])).view(*z.shape[:-2], -1)
        return out if self.bias is None else out + weights[..., -1:] * self.bias

    def each(self, units: Tensor) -> Tensor:
        return self.write(F.one_hot(units, len(self.members))[:, None, None].to(self.z))
