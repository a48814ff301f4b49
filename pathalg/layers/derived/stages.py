"""Cuts a model's tape into stages, wherever something that has been through weights is added to the residual stream.

    state --carry--> state --branches--> state, with their sum added to its first value

The state is the stream, and then as extra channels whatever else later stages need, such as per-layer embeddings or
the input of keys that several layers share. A carry is all that happens to the state between two sums: usually
nothing, and otherwise a norm, a scale, a steering hook or the mixing of several streams.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pathalg.layers.derived.tape import Op, Piece, Tape, Underivable, Value

WEIGHING = ("product", "mixture", "mm", "bmm", "convolution")


@dataclass
class Sum:
    """One stage: `result` is `stream` plus the `terms`."""

    stream: Value
    result: Value
    terms: list[Value]
    layer: int
    state: list[Value] = field(default_factory=list)  # the stream, and then all else that is needed here or later

    @property
    def after(self) -> list[Value]:
        return [self.result, *self.state[1:]]


def uses_weights(op: Op, tape: Tape) -> bool:
    return op.name in ("product", "mixture") or (op.name in WEIGHING and not tape.embedded.issuperset(op.inputs))


def cut(tape: Tape, end: Value) -> list[Sum]:
    """The stages on the way to `end`, which is what the unembedding reads."""
    for each in _sums(tape, end):
        _set_aside_spreading(tape, each)
    sums = _sums(tape, end)
    if not sums:
        raise Underivable("no layer of it adds to a residual stream")
    early = {v for op in tape.ops[: tape.first_in_layers] for v in op.outputs if v in tape.embedded}
    anchors = early | {*tape.boundaries[:-1], *(v for each in sums for v in (each.stream, each.result))}

    def made_before(value: Value, inclusive: bool) -> Container[Value]:
        order = tape.order_of(value)
        return {a for a in anchors if tape.order_of(a) < order or (inclusive and a == value)}

    needed = Piece(tape, [end], made_before(sums[-1].result, True)).inputs
    for n, each in reversed(list(enumerate(sums))):
        read = Piece(tape, each.terms, made_before(each.result, False)).inputs
        kept = [value for value in needed if value != each.result]
        each.state = [each.stream, *kept, *(value for value in read if value != each.stream and value not in kept)]
        needed = Piece(tape, each.state, made_before(sums[n - 1].result, True)).inputs if n else []
    return sums


def passes_on(tape: Tape, before: list[Value], after: list[Value]) -> bool:
    """Whether a state is the one before it, but for reshaping, and for dropping its last values."""

    def reshaped(value: Value, target: Value) -> bool:
        while value != target and value in tape.maker and tape.maker[value].name == "reshape":
            value = tape.maker[value].inputs[0]
        return value == target

    return len(after) <= len(before) and all(map(reshaped, after, before))


def _set_aside_spreading(tape: Tape, each: Sum) -> None:
    """Rewrite `streams + gates * block(x)`, as hyper-connections have it, as `streams + gates * (0 + block(x))`.

    The inner sum is then the block's stage, in a channel of its own, and the outer one is part of the next carry.
    """
    op = tape.maker[each.terms[0]]
    op = tape.maker[op.inputs[0]] if op.name == "reshape" else op
    if len(each.terms) > 1 or op.name != "mul" or len(op.inputs) != 2 or not tape.embedded.issuperset(op.inputs):
        return
    gates, written = sorted(op.inputs, key=lambda value: tape.shapes[value][-1])
    shape = tape.shapes[written]
    if tape.shapes[gates][-1] == 1 and shape != tape.shapes[op.outputs[0]]:

        def empty(stream: Tensor) -> Tensor:
            return stream.new_zeros(shape)

        entering = max((v for v in tape.boundaries if tape.order_of(v) < op.order), key=tape.order_of)
        filled = tape.append(torch.ops.aten.add.Tensor, (tape.append(empty, [entering], shape), written), shape)
        op.args = (gates, filled)
        op.__post_init__()
        tape.boundaries.insert(0, each.result)  # so that the streams are carried on, and not worked out again


def _sums(tape: Tape, end: Value) -> list[Sum]:
    ops = Piece(tape, [end], ()).ops
    direct = set(tape.boundaries)  # the values that the stream reaches with no weights on the way
    for op in ops:
        if not direct.isdisjoint(op.inputs) and not uses_weights(op, tape):
            direct.update(op.outputs)
    onward = {end, *tape.boundaries}  # and those that reach a later stream in the same way
    for op in reversed(ops):
        if not onward.isdisjoint(op.outputs) and not uses_weights(op, tape):
            onward.update(value for value in op.inputs if value in direct)
    readers: dict[Value, int] = {}
    for op in ops:
        for value in op.inputs:
            readers[value] = readers.get(value, 0) + 1

    sums: list[Sum] = []
    for op in ops:
        if op.order < tape.first_in_layers or op.outputs[0] not in onward or not _is_plain_sum(op, tape):
            continue
        stream, added = sorted(op.inputs, key=lambda value: value not in direct)
        if stream in direct and added not in direct:
            # A term that does not read the sum before it is parallel to that sum's terms.
            if sums and stream == sums[-1].result and readers[stream] == 1 and op.layer == sums[-1].layer:
                sums[-1].result = op.outputs[0]
                sums[-1].terms += _terms(added, tape, direct)
            else:
                sums.append(Sum(stream, op.outputs[0], _terms(added, tape, direct), op.layer))
    return sums


def _is_plain_sum(op: Op, tape: Tape) -> bool:
    alike = len({tape.shapes[value] for value in (*op.inputs, *op.outputs)}) == 1
    two = len(op.inputs) == 2 and tape.embedded.issuperset(op.inputs)
    return op.function is torch.ops.aten.add.Tensor and two and alike and op.kwargs.get("alpha", 1) == 1


def _terms(value: Value, tape: Tape, direct: Container[Value]) -> list[Value]:
    op = tape.maker[value]
    if not _is_plain_sum(op, tape) or any(term in direct for term in op.inputs):
        return [value]
    return [term for part in op.inputs for term in _terms(part, tape, direct)]
