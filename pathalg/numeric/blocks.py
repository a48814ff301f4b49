"""A layer's heads, or its MLP, as linear maps: what every rule turns a run into.

    stream --norm--> normed --project--> --mix--> z --write--> stream

Streams are [n, batch, pos, d_model] and z is [n, batch, pos, unit, d_unit]. Only `mix` moves anything
between positions. Each `_back` is a transpose.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from pathalg.graph.nodes import Component, Mlp
from pathalg.numeric.forward import MlpPass, Pass
from pathalg.numeric.norm import NormMap
from pathalg.numeric.products import affine, times
from pathalg.numeric.secants import ACTIVATIONS, secant

ALL = slice(None)
VECTORS_AT_ONCE = 1024  # so that an MLP's hidden layer is small enough for the allocator to reuse
WORTH_A_MATRIX = 0.6  # vectors at a position, for each dimension of the stream


class Block(ABC):
    ports: tuple[str, ...]
    nodes: tuple[Component, ...]

    def __init__(self, done: Pass, x: Tensor, start: int) -> None:
        """The maps cover the positions from `start` on: before it, two runs do not differ."""
        self.index = done.index
        self.norm = NormMap.at(done.layer.norm, x[:, :, start:])
        self.out_norm = NormMap.at(done.layer.out_norm, done.branch[:, :, start:])

    @abstractmethod
    def project(self, normed: Tensor, port: str, units: slice = ALL) -> Tensor: ...

    @abstractmethod
    def mix(self, projected: Tensor, port: str, units: slice = ALL) -> Tensor: ...

    @abstractmethod
    def step_back(self, gz: Tensor, port: str, units: slice = ALL) -> Tensor: ...

    @abstractmethod
    def write(self, z: Tensor, units: slice = ALL) -> Tensor: ...

    @abstractmethod
    def write_back(self, g: Tensor) -> Tensor: ...

    @abstractmethod
    def constant(self) -> Tensor:
        """What the block writes when the stream is zero, under a one-prompt rule."""

    def step(self, normed: Tensor, port: str, units: slice = ALL) -> Tensor:
        return self.mix(self.project(normed, port, units), port, units)

    def port_and_unit(self, step: int) -> tuple[str, slice]:
        """Of the block's step with this number. Steps run over units, and within each over ports."""
        unit, port = divmod(step, len(self.ports))
        return self.ports[port], slice(unit, unit + 1)

    # The `_each` forms give every unit a stream of its own, as edges need. With one unit they add nothing.

    def step_each(self, normed: Tensor, port: str) -> Tensor:
        """[unit, batch, pos, d_model] -> z, with n = 1"""
        return self.step(normed, port)

    def step_back_each(self, gz: Tensor, port: str) -> Tensor:
        """gz, with n = 1 -> [unit, batch, pos, d_model]"""
        return self.step_back(gz, port)

    def write_each(self, z: Tensor) -> Tensor:
        """z -> [unit · n, batch, pos, d_model]"""
        return self.write(z)


def where_nonzero(g: Tensor, width: int, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply a position-local map to the positions of g that hold anything: most suffixes live on few.

    `function` gets those vectors, and their indices into the flattened [batch, pos].
    """
    flat = g.flatten(0, 2)
    used = torch.linalg.vector_norm(flat, 1, -1).nonzero()[:, 0]
    result = flat.new_zeros(len(flat), width)
    for some in used.split(VECTORS_AT_ONCE):
        result.index_copy_(0, some, function(flat.index_select(0, some), some % (g.shape[1] * g.shape[2])))
    return result.view(*g.shape[:3], width)


class MlpMap(Block):
    """down(Σ slope ⊙ reader(x)), with one reader, or two for a gated MLP under `contrast`."""

    ports = ("",)

    def __init__(self, done: MlpPass, x: Tensor, start: int) -> None:
        super().__init__(done, x, start)
        self.layer, self.nodes = done.layer, (Mlp(done.index),)
        activation, up = ACTIVATIONS[done.layer.activation], done.up[:, :, start:]
        if done.gate is None or done.layer.gate is None:
            # φ(0) is 0, so one run's φ(z)/z is the secant from zero.
            other = up[1] if len(up) == 2 else torch.zeros_like(up[0])
            self.slopes = [(done.layer.up.weight, secant(activation, up[0], other))]
            return
        gate = done.gate[:, :, start:]
        self.slopes = [(done.layer.up.weight, activation(gate).mean(0))]
        if len(gate) == 2:
            self.slopes.append((done.layer.gate.weight, up.mean(0) * secant(activation, gate[0], gate[1])))

    def project(self, normed: Tensor, port: str, units: slice = ALL) -> Tensor:
        if len(normed) >= WORTH_A_MATRIX * normed.shape[-1]:
            return self._by_matrices(normed, back=False)[..., None, :]
        first, *others = (times(normed, weight).mul_(slope) for weight, slope in self.slopes)
        return times(sum(others, first), self.layer.down.weight)[..., None, :]

    def mix(self, projected: Tensor, port: str, units: slice = ALL) -> Tensor:
        return projected

    def step_back(self, gz: Tensor, port: str, units: slice = ALL) -> Tensor:
        def back(g: Tensor, places: Tensor) -> Tensor:
            hidden = times(g, self.layer.down.weight.T)
            first, *others = (
                times(s.flatten(0, 1).index_select(0, places).mul_(hidden), weight.T) for weight, s in self.slopes
            )
            return sum(others, first)

        g = gz[..., 0, :]
        many = WORTH_A_MATRIX * g.shape[-1]
        if len(g) >= many and g.any(-1).sum() >= many * g.shape[1] * g.shape[2]:
            return self._by_matrices(g, back=True)
        return where_nonzero(g, g.shape[-1], back)

    def write(self, z: Tensor, units: slice = ALL) -> Tensor:
        return self.out_norm(z[..., 0, :])

    def write_back(self, g: Tensor) -> Tensor:
        return self.out_norm.back(g)[..., None, :]

    def constant(self) -> Tensor:
        weight, slope = self.slopes[0]
        normed = self.norm.affine(slope.new_zeros(*slope.shape[:2], weight.shape[1]))
        return self.out_norm.affine(affine(self.layer.down, affine(self.layer.up, normed) * slope))

    def _by_matrices(self, x: Tensor, back: bool) -> Tensor:
        """For many vectors: form each position's d_model × d_model matrix, and apply that."""
        result = torch.empty_like(x)
        for b, at in product(*map(range, x.shape[1:3])):
            first, *others = (weight.to(x).T * slope[b, at] for weight, slope in self.slopes)
            matrix = times(self.layer.down.weight.to(x), sum(others, first))
            result[:, b, at] = times(x[:, b, at], matrix.T if back else matrix)
        return result
