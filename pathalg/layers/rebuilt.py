"""Layers of a long prompt that keep only their input, and are run again whenever their maps or outputs are needed.

A layer's linear map holds about ten times as much as its input, and for heads a number for every pair of tokens too.
Sweeps visit the layers in order, so with room for the latest few, each sweep costs one more forward pass. A layer
that follows an MLP does not even keep its input, since the MLP is run again beside it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from pathalg.layers.contract import Linearised, LinearLayer, Transposable

LAYERS_HELD = 2  # the most that one stage has

Build = Callable[[], Linearised]


def input_after(before: Rebuilt, x: Tensor) -> Callable[[], Tensor]:
    """A function that gives the packed stream x again, from the one layer of the stage before it."""
    shared = x[:, : before.slots.start].clone()
    return lambda: torch.cat([shared, *(before.x + before.out)], 1)


def workshop() -> Callable[[Build], Linearised]:
    """A function that runs a build, unless that is one of the latest."""
    return lru_cache(LAYERS_HELD)(lambda build: build())


class Rebuilt(Linearised):
    """Stands for `first`, which `whole` gives again from the packed stream that `entering` gives."""

    def __init__(self, first: Linearised, entering: Callable[[], Tensor], whole: Build) -> None:
        self.component, self.slots, self.entering, self.whole = first.component, first.slots, entering, whole
        self.sources, self.shared = first.sources, first.shared
        self.blocks = [RebuiltMap(block, lambda i=i: whole().blocks[i]) for i, block in enumerate(first.blocks)]  # type: ignore[misc]

    @property
    def x(self) -> Tensor:  # type: ignore[override]
        return self.slots.tail(self.entering())

    @property
    def out(self) -> Tensor:  # type: ignore[override]
        return self.whole().out

    @property
    def z(self) -> Tensor:
        return self.whole().z


class RebuiltMap(LinearLayer):
    def __init__(self, first: LinearLayer, whole: Callable[[], LinearLayer]) -> None:
        self.members, self.ports, self.counts_towards_order = first.members, first.ports, first.counts_towards_order
        self.whole, self.moving = whole, set(filter(first.moves, first.ports))
        self.read = Transposable(lambda x: whole().read(x), lambda g: whole().read.back(g))

    def moves(self, port: str) -> bool:
        return port in self.moving

    def project(self, x: Tensor, port: str) -> Tensor:
        return self.whole().project(x, port)

    def mix(self, projected: Tensor, port: str) -> Tensor:
        return self.whole().mix(projected, port)

    def step(self, x: Tensor, port: str) -> Tensor:
        return self.whole().step(x, port)

    def write(self, z: Tensor) -> Tensor:
        return self.whole().write(z)

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        return self.whole().step_back(gz, port)

    def write_back(self, g: Tensor) -> Tensor:
        return self.whole().write_back(g)

    def write_metric(self) -> Tensor | None:
        return self.whole().write_metric()

    def step_each(self, x: Tensor, port: str, units: Tensor) -> Tensor:
        return self.whole().step_each(x, port, units)

    def step_back_each(self, gz: Tensor, port: str, units: Tensor) -> Tensor:
        return self.whole().step_back_each(gz, port, units)

    def write_each(self, z: Tensor, units: Tensor) -> Tensor:
        return self.whole().write_each(z, units)

    def from_position(self, first: int) -> LinearLayer:
        return self.whole().from_position(first)
