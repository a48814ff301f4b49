"""What the engine asks of every component, and of the linear maps that it turns into.

    stream --read--> --project--> --mix--> z --write--> stream

Streams are [n, batch, pos, d_model] and z is [n, batch, pos, unit, d_unit]. A `step` is `project` and then `mix`, and
only `mix` moves anything between positions. Each `_back` is a transpose. Each `_each` gives vector i to the one unit
`units[i]`, so that its z is [n, batch, pos, d_unit]; it is fastest when equal units are next to one another.

No map changes its input. One that is the identity may return that input itself, so a caller must not change what
`read`, `write` or their transposes return.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.layers.members import Listed, Members
from pathalg.layers.patterns import ALL, Scores
from pathalg.layers.products import nonzero_rows
from pathalg.layers.slots import Slots
from pathalg.model.graph import Split
from pathalg.model.nodes import Node
from pathalg.model.rules import Rule
from pathalg.model.shape import LayerShape

VECTORS_AT_ONCE = 1024  # so that an MLP's hidden layer is small enough for the allocator to reuse


class LinearMap(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def back(self, g: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Transposable:
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.forward(x)

    def back(self, g: Tensor) -> Tensor:
        return self.backward(g)


IDENTITY = Transposable(lambda x: x, lambda g: g)


def padded_to(x: Tensor, width: int) -> Tensor:
    """With zeros in the stream's further channels, such as the position flag."""
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))


def reading(norm: LinearMap, slots: Slots) -> LinearMap:
    """A map from the stream that ignores the position flag."""
    if not slots.flagged:
        return norm
    return Transposable(lambda x: norm(x[..., :-1]), lambda g: F.pad(norm.back(g), (0, 1)))


def writing(norm: LinearMap, slots: Slots) -> LinearMap:
    """A map into the stream that leaves the position flag alone."""
    if not slots.flagged:
        return norm
    return Transposable(lambda x: F.pad(norm(x), (0, 1)), lambda g: norm.back(g[..., :-1]))


class LinearLayer(ABC):
    """A layer's heads, an MLP, its neurons or any other units, as a linear map for each port.

    `project` and `write`, with `mix` and `moves` if a port moves, are enough. The other methods have defaults that
    are right for any layer, and that a layer may override with something faster.
    """

    members: Members
    read: LinearMap = IDENTITY  # what all ports and units share, such as a norm
    width: int  # of the stream. Only the default transposes need it
    ports: tuple[str, ...] = ("",)
    counts_towards_order = False  # a path's order is its number of heads

    @abstractmethod
    def project(self, x: Tensor, port: str) -> Tensor:
        """The part of a step that acts at each position alone. x has been through `read`."""

    def mix(self, projected: Tensor, port: str) -> Tensor:
        return projected

    def moves(self, port: str) -> bool:
        """Whether `mix` takes this port's input from other positions than the one written."""
        return False

    def step(self, x: Tensor, port: str) -> Tensor:
        return self.mix(self.project(x, port), port)

    @abstractmethod
    def write(self, z: Tensor) -> Tensor:
        """The sum of what all units add to the stream."""

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        return _transposed(lambda x: self.step(x, port), gz.new_zeros(*gz.shape[:3], self.width), gz)

    def write_back(self, g: Tensor) -> Tensor:
        return _transposed(self.write, torch.zeros_like(self.step(self.read(g), self.ports[0])), g)

    def write_metric(self) -> Tensor | None:
        """[unit, d_unit, d_unit]: the Gram matrix of each unit's output weights, which tightens a proof's bound on a
        port that moves. None stands for the identity."""
        return None

    def step_each(self, x: Tensor, port: str, units: Tensor) -> Tensor:
        z = self.step(x, port)
        return z[..., 0, :] if z.shape[-2] == 1 else z[torch.arange(len(z), device=z.device), :, :, units]

    def step_back_each(self, gz: Tensor, port: str, units: Tensor) -> Tensor:
        return self.step_back(self._in_units(gz, units), port)

    def write_each(self, z: Tensor, units: Tensor) -> Tensor:
        return self.write(self._in_units(z, units))

    def from_position(self, first: int) -> LinearLayer:
        """The same maps, for vectors that hold only the positions from `first` on. Nothing comes from earlier ones,
        and what a transpose sends to them is left out."""
        return _Later(self, first)

    def _in_units(self, z: Tensor, units: Tensor) -> Tensor:
        """[n, batch, pos, d] -> [n, batch, pos, unit, d], with zero in all units but each vector's own."""
        if len(self.members) <= 1:
            return z[..., None, :]
        spread = z.new_zeros(*z.shape[:3], len(self.members), z.shape[-1])
        spread[torch.arange(len(z), device=z.device), :, :, units] = z
        return spread


class _Later(LinearLayer):
    """Any layer's maps from one position on, by way of zeros at the earlier ones."""

    def __init__(self, whole: LinearLayer, first: int) -> None:
        self.whole, self.first, self.members, self.ports = whole, first, whole.members, whole.ports
        self.read = Transposable(on_later_positions(whole.read, first), on_later_positions(whole.read.back, first))

    def project(self, x: Tensor, port: str) -> Tensor:
        return on_later_positions(lambda x: self.whole.step(x, port), self.first)(x)

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        return on_later_positions(lambda gz: self.whole.step_back(gz, port), self.first)(gz)

    def write(self, z: Tensor) -> Tensor:
        return on_later_positions(self.whole.write, self.first)(z)

    def write_back(self, g: Tensor) -> Tensor:
        return on_later_positions(self.whole.write_back, self.first)(g)


def on_later_positions(linear: Callable[[Tensor], Tensor], first: int) -> Callable[[Tensor], Tensor]:
    """A map of tensors [n, batch, pos, ...], for those that lack the positions before `first`."""

    def restricted(x: Tensor) -> Tensor:
        parts = x.split(max(1, 8 * VECTORS_AT_ONCE // (x.shape[1] * (first + x.shape[2]))))
        return torch.cat([linear(F.pad(part, (0, 0) * (x.ndim - 3) + (first, 0)))[:, :, first:] for part in parts])

    return restricted


def _transposed(linear: Callable[[Tensor], Tensor], zero: Tensor, g: Tensor) -> Tensor:
    with torch.enable_grad():
        return torch.autograd.grad(linear(zero.requires_grad_()), zero, g)[0]


class Sources:
    """Where paths start: one vector at each position. Subclasses have many units."""

    members: Members

    def __init__(self, node: Node, vector: Tensor) -> None:
        self.members, self.vector = Listed((node,)), vector

    def read(self, g: Tensor) -> Tensor:
        """[n, batch, pos, unit]: what covectors read from each unit."""
        return torch.linalg.vecdot(g, self.vector)[..., None]

    def write(self, weights: Tensor) -> Tensor:
        """The weighted sum of the units' vectors, for weights [..., batch, pos, unit]."""
        return weights * self.vector

    def each(self, units: Tensor) -> Tensor:
        """[n, batch, pos, d_model]"""
        return self.vector.expand(len(units), -1, -1, -1)

    def split(self, split: Split) -> Sources:
        return self


@dataclass(frozen=True)
class Cache:
    """What a component did in one forward pass. `x` and `out` are packed rows, and a carry's `out` replaces `x`."""

    layer: Layer
    x: Tensor
    out: Tensor
    tensors: dict[str, Tensor]  # by the field's names, such as "z"; each component lists its own
    record: Any = None  # anything else that the component keeps for its linear map
    scores: Scores | None = None  # of heads whose patterns are worked out only on request

    def pattern(self, heads: slice = ALL) -> Tensor | None:
        """[run, batch, head, query, key], if the component has heads with patterns."""
        if self.scores is not None:
            return self.scores.pattern(slice(0, self.scores.q.shape[2]), heads)
        return self.tensors["pattern"][:, :, heads] if "pattern" in self.tensors else None


class Component(ABC):
    """The real thing. Patching gives each port and unit an input of its own, so the pass comes in three parts."""

    members: Members
    layer: int
    ports: tuple[str, ...] = ("",)
    after_branch: Callable[[Tensor], Tensor] | None = None  # a norm or the like, on the sum of several units' outputs

    @abstractmethod
    def read(self, x: Tensor, port: str, slots: Slots) -> Tensor:
        """What a port makes of a stream, one position at a time: [..., unit, d]."""

    def combine(self, inputs: dict[str, Tensor], slots: Slots, shared: dict[str, Tensor]) -> Tensor:
        """z in the tail, from what each port has read there. `shared` is from the slots before it."""
        return inputs[""]

    @abstractmethod
    def write(self, z: Tensor) -> Tensor: ...

    def summed(self, z: Tensor) -> Tensor:
        """`write`, before any `after_branch`."""
        return self.write(z)

    def attention_from(self, part: Linearised, position: int) -> Tensor | None:
        """[run, batch, head, key]: where heads looked from one position of the tail, if this component has patterns."""
        return None

    def read_each(self, x: Tensor, port: str, slots: Slots) -> Tensor:
        """`read` with n = 1, where x [unit, batch, pos, d_model] has a stream for each unit."""
        return self.read(x, port, slots).diagonal(dim1=0, dim2=3).movedim(-1, 2)[None]

    def branch_each(self, z: Tensor) -> Tensor:
        """[unit, n, batch, pos, d_model]: each unit's share of `summed`. The units share any bias equally."""
        units = z.shape[-2]
        if units == 1:
            return self.summed(z)[None]
        alone = z * torch.eye(units, dtype=z.dtype, device=z.device)[:, None, None, None, :, None]
        written = self.summed(torch.cat([alone.flatten(0, 1), torch.zeros_like(z[:1])]))
        return (written[:-1] - written[-1] * (1 - 1 / units)).unflatten(0, (units, -1))


class Layer(Component):
    """A component of the model itself, as opposed to a way of splitting one."""

    def __init__(self, shape: LayerShape) -> None:
        self.shape, self.layer, self.ports, self.members = shape, shape.layer, shape.ports, Listed(shape.nodes)

    @abstractmethod
    def forward(self, x: Tensor, slots: Slots) -> Cache: ...

    @abstractmethod
    def linearise(self, cache: Cache, slots: Slots, rule: Rule, sources: Collection[Node]) -> Linearised:
        """`sources` are those that the graph has at this stage."""

    def split(self, whole: Linearised, split: Split) -> Linearised:
        """The same, with the units that `split` names told apart."""
        return whole

    def activations(self, cache: Cache) -> Tensor:
        """[batch, pos, neuron], from a pass over one run, if the layer's parts are neurons."""
        return cache.tensors["activations"]


@dataclass
class Linearised:
    """One component in one batch: its linear maps, and what it really did in the tail, as [run, batch, pos, ...]."""

    component: Component
    slots: Slots
    x: Tensor
    out: Tensor
    blocks: list[LinearLayer]
    sources: list[Sources] = field(default_factory=list)
    shared: dict[str, Tensor] = field(default_factory=dict)  # keys and values from the slots before the tail
    recorded_z: Tensor | None = None
    carry: LinearMap | None = None  # the map of a layer that every path passes, which has no blocks

    @cached_property
    def z(self) -> Tensor:
        """Neurons and features are many, so theirs is worked out again when a patch asks for it."""
        return self.compute(self.x) if self.recorded_z is None else self.recorded_z

    def compute(self, x: Tensor) -> Tensor:
        """z, with every port on the same streams."""
        inputs = {port: self.component.read(x, port, self.slots) for port in self.component.ports}
        return self.component.combine(inputs, self.slots, self.shared)


def where_nonzero(g: Tensor, width: int, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply a position-local map to the positions of g that hold anything: most suffixes live on few.

    `function` gets those vectors, and their indices into the flattened [batch, pos].
    """
    flat = g.flatten(0, 2)
    used = nonzero_rows(flat)
    places = used % (g.shape[1] * g.shape[2])
    if len(used) == len(flat) <= VECTORS_AT_ONCE:
        return function(flat, places).reshape(*g.shape[:3], width)
    result = flat.new_zeros(len(flat), width)
    for some, where in zip(used.split(VECTORS_AT_ONCE), places.split(VECTORS_AT_ONCE), strict=True):
        result.index_copy_(0, some, function(flat.index_select(0, some), where))
    return result.view(*g.shape[:3], width)
