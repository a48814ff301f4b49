"""Between the shapes that a model gives its tensors and the engine's [batch, pos, ...]."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from pathalg.layers.contract import padded_to
from pathalg.layers.derived.tape import Tape, Underivable, Value, Values

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """One value's. Once it is reshaped to `split`, the permutation `order` puts its batch and positions first."""

    value: Value
    shape: tuple[int, ...]
    split: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def width(self) -> int:
        return math.prod(self.split[dimension] for dimension in self.order[2:])

    def pack(self, x: Tensor) -> Tensor:
        """[batch, pos, width]"""
        if self.order == tuple(range(len(self.order))):
            return x.reshape(*self.split[:2], self.width)
        return x.reshape(self.split).permute(self.order).reshape(*(self.split[d] for d in self.order[:2]), self.width)

    def unpack(self, x: Tensor) -> Tensor:
        if self.order == tuple(range(len(self.order))):
            return x.reshape(self.shape)
        back = sorted(range(len(self.order)), key=self.order.__getitem__)
        return x.reshape([self.split[dimension] for dimension in self.order]).permute(back).reshape(self.shape)


@dataclass(frozen=True)
class Channels:
    """Some values side by side, as [batch, pos, channel], and then shared equally among any units."""

    layouts: tuple[Layout, ...]
    units: int = 1

    @property
    def values(self) -> list[Value]:
        return [layout.value for layout in self.layouts]

    @property
    def width(self) -> int:
        return sum(layout.width for layout in self.layouts)

    def pack(self, values: Mapping[Value, Tensor], width: int | None = None) -> Tensor:
        parts = [layout.pack(values[layout.value]) for layout in self.layouts]
        return padded_to(parts[0] if len(parts) == 1 else torch.cat(parts, -1), width or self.width)

    def by_unit(self, values: Mapping[Value, Tensor]) -> Tensor:
        return self.pack(values).unflatten(-1, (self.units, -1))

    def unpack(self, x: Tensor) -> Values:
        """From [batch, pos, ...]. A value that is there twice is read from its first place."""
        x, found, start = x.flatten(2), Values(), 0
        for layout in self.layouts:
            if layout.value not in found:
                found[layout.value] = layout.unpack(
                    x if x.shape[-1] == layout.width else x.narrow(2, start, layout.width)
                )
            start += layout.width
        return found


class Surveyor:
    """Answers the questions that cutting a tape raises.

    Each size of batch has a tape of its own, and in most of them a dimension of 4 could be the positions or the heads.
    So the questions are answered once, on a tape whose sizes are unlike any of the model's, and the later tapes ask the
    same questions in the same order, and get the `earlier` answers.
    """

    def __init__(self, tape: Tape, batch: int, length: int, earlier: Sequence[Any] | None = None) -> None:
        self.tape, self.batch, self.length = tape, batch, length
        self.answers: list[Any] = []
        self._earlier = earlier

    def ask(self, question: Callable[[], T]) -> T:
        """A question must not ask others."""
        self.answers.append(question() if self._earlier is None else self._earlier[len(self.answers)])
        return self.answers[-1]

    def layout(self, value: Value) -> Layout | None:
        """None if the value is not one vector for each position."""
        shape, axes = self.tape.shapes[value], self.ask(lambda: self._axes(self.tape.shapes[value]))
        if axes is None:
            return None
        batch, pos = axes
        split = shape
        if batch == pos:
            split, pos = (*shape[:batch], self.batch, self.length, *shape[batch + 1 :]), batch + 1
        return Layout(value, shape, split, (batch, pos, *(d for d in range(len(split)) if d not in (batch, pos))))

    def channels(self, values: Sequence[Value], units: int = 1) -> Channels:
        layouts = []
        for value in values:
            if (layout := self.layout(value)) is None:
                raise Underivable(f"{self.tape.maker[value]} makes a tensor that does not hold a vector for each token")
            layouts.append(layout)
        return Channels(tuple(layouts), units)

    def _axes(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """The dimensions of the batch and the positions, which may be one."""
        if shape.count(self.length) == 1 and self.batch in shape:
            pos = shape.index(self.length)
            return pos - 1 if pos and shape[pos - 1] == self.batch else shape.index(self.batch), pos
        tokens = self.batch * self.length
        return (shape.index(tokens),) * 2 if tokens in shape and self.length not in shape else None
