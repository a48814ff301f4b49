"""A forward pass as a list of operators on numbered values, and the pieces of it that can be run again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pathalg.errors import PathalgError


class Value(int):
    """The number of a tensor on a tape."""


Values = dict[Value, Any]  # one run's tensors
IDS = Value(0)  # the token ids, or the first input of a tape that is not a model's
COPIES = Value(-1)  # for an unequal pair, what repeated tokens take off attention's scores. Otherwise None


class Opaque(ABC):
    """An operator that the tape does not look into, since it has a linear map of its own."""

    name: str

    @abstractmethod
    def run(self, arguments: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """The result for each run's arguments. They come together so that weights are read once."""

    @abstractmethod
    def result_shape(self, *arguments: Tensor) -> tuple[int, ...]: ...

    @abstractmethod
    def tangent(self, op: Op, runs: Sequence[Values], tangents: Values, mean: Tensor) -> Tensor:
        """A tensor whose autograd graph, from the tangents of the inputs, is the operator's secant between the runs."""

    def linear_inputs(self, op: Op) -> Sequence[Value]:
        return op.inputs


@dataclass(eq=False)
class Op:
    function: Callable[..., Any] | Opaque
    args: tuple[Any, ...]  # tensors are `Value`s, alone or in a list
    kwargs: dict[str, Any]
    outputs: tuple[Value, ...]
    order: float
    module: str = ""  # the name of the module that called it
    layer: int = -1  # the latest of the decoder's layers to have begun

    def __post_init__(self) -> None:
        flat = [item for arg in (*self.args, *self.kwargs.values()) for item in (arg if type(arg) is list else [arg])]
        self.inputs: tuple[Value, ...] = tuple(item for item in flat if type(item) is Value)
        opaque = isinstance(self.function, Opaque)
        self.name: str = self.function.name if opaque else self.function.__name__.partition(".")[0]  # type: ignore[union-attr]

    def call(self, values: Mapping[Value, Any]) -> Sequence[Tensor]:
        assert not isinstance(self.function, Opaque)
        kwargs = {key: _filled(arg, values) for key, arg in self.kwargs.items()} if self.kwargs else self.kwargs
        result = self.function(*[_filled(arg, values) for arg in self.args], **kwargs)
        return (result,) if isinstance(result, Tensor) else result

    def __str__(self) -> str:
        return f"the operator {self.name} in {self.module or 'the model’s own forward'}"


def _filled(arg: Any, values: Mapping[Value, Any]) -> Any:
    if type(arg) is Value:
        return values[arg]
    return [values[item] if type(item) is Value else item for item in arg] if type(arg) is list else arg


class Underivable(PathalgError):
    """Says what in a model cannot be derived. Loading adds the model's name and the repair."""


@dataclass
class Tape:
    """Only what depends on the input is an operator. Weights, masks and rotary angles are constants."""

    ops: list[Op] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # by value
    constants: dict[Value, Tensor] = field(default_factory=dict)
    maker: dict[Value, Op] = field(default_factory=dict)
    embedded: set[Value] = field(default_factory=set)  # the values that depend on an embedding, and not just on ids
    boundaries: list[Value] = field(default_factory=list)  # the stream as it enters each layer, and leaves the last
    first_in_layers: int = 0  # the number of operators before the first layer
    peeks: list[Op] = field(default_factory=list)  # where Python looked at a value, and may have branched on it

    def new_value(self, shape: Sequence[int]) -> Value:
        self.shapes.append(tuple(shape))
        return Value(len(self.shapes) - 1)

    def add(self, op: Op) -> Op:
        self.ops.append(op)
        self.maker.update(dict.fromkeys(op.outputs, op))
        if op.name in ("embedding", "token_embedding") or not self.embedded.isdisjoint(op.inputs):
            self.embedded.update(op.outputs)
        return op

    def append(self, function: Callable[..., Any] | Opaque, args: Sequence[Any], shape: Sequence[int]) -> Value:
        """One more operator, after all that it reads."""
        value = self.new_value(shape)
        latest = max((self.maker[a] for a in args if type(a) is Value and a in self.maker), key=lambda op: op.order)
        self.add(Op(function, tuple(args), {}, (value,), latest.order, latest.module, latest.layer))
        return value

    def order_of(self, value: Value) -> float:
        return self.maker[value].order if value in self.maker else -1


class Piece:
    """The operators that make some values, from those in `given` and from the ids and constants."""

    def __init__(self, tape: Tape, outputs: Iterable[Value], given: Container[Value]) -> None:
        self.tape, self.outputs = tape, list(outputs)
        self.inputs: list[Value] = []
        self.constants: list[Value] = []
        ops: set[Op] = set()
        seen, waiting = set(), self.outputs[::-1]
        while waiting:
            value = waiting.pop()
            if value in seen:
                continue
            seen.add(value)
            if value in given:
                self.inputs.append(value)
            elif value in tape.maker:
                ops.add(tape.maker[value])
                waiting += tape.maker[value].inputs
            elif value in tape.constants:
                self.constants.append(value)
        self.ops = sorted(ops, key=lambda op: (op.order, op.outputs[0]))

    def run(self, runs: Sequence[Values]) -> None:
        """Add every value that the piece makes to each run's own, which must hold its inputs and constants."""
        for op in self.ops:
            if isinstance(op.function, Opaque):
                results = op.function.run([[values[given] for given in op.inputs] for values in runs])
                for values, result in zip(runs, results, strict=True):
                    values[op.outputs[0]] = result
            else:
                for values in runs:
                    values.update(zip(op.outputs, op.call(values), strict=True))

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """The given values, and all that the piece makes from them."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def named(self, *names: str) -> list[Op]:
        return [op for op in self.ops if op.name in names]

    @property
    def largest(self) -> int:
        """The most numbers in any one value."""
        values = (*self.inputs, *(value for op in self.ops for value in op.outputs))
        return max((torch.Size(self.tape.shapes[value]).numel() for value in values), default=1)
