"""The end of a model's tape, as the engine reads logits: a norm, a matrix with its bias, and a cap."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pathalg.layers.derived.layouts import Channels
from pathalg.layers.derived.tape import Op, Piece, Tape, Underivable, Value
from pathalg.layers.derived.weight_products import Product
from pathalg.layers.network import Linear, Norm
from pathalg.layers.norm import normalise

_IN_A_NORM = {"reshape", "mean", "sum", "var", "sub", "add", "mul", "div", "pow", "sqrt", "rsqrt", "reciprocal"}


def unembedding(tape: Tape, head: Op, logits: Value) -> tuple[Linear[Tensor], float, float | None]:
    """The matrix and bias, a scale on what they read, and any soft cap, from the operators after the last product."""
    assert isinstance(head.function, Product)
    size = tape.shapes[logits][-1]
    weight, scale, cap = head.function.weight[:size], 1.0, None
    bias: Tensor | None = None
    for op in Piece(tape, [logits], head.outputs).ops:
        others = [tape.constants.get(a) if type(a) is Value else a for a in op.args]
        other: Any = next((each for each in others if each is not None), 1)
        scalar = not isinstance(other, Tensor) or other.numel() == 1
        by_token = cap is None and not scalar and other.numel() == other.shape[-1]
        if op.name in ("mul", "div") and scalar and sum(value in tape.embedded for value in op.inputs) == 1:
            factor = float(other) if op.name == "mul" else 1 / float(other)
            if cap is None:
                scale, bias = scale * factor, None if bias is None else bias * factor
            else:
                cap *= factor
        elif op.name == "mul" and by_token:
            factors = other.flatten()[:size]
            weight, bias = weight * factors[:, None], None if bias is None else bias * factors
        elif op.name == "add" and by_token:
            bias = other.flatten()[:size] + (0 if bias is None else bias)
        elif op.name == "tanh" and cap is None:
            cap = 1.0
        elif op.name not in ("reshape", "slice", "transpose"):
            raise Underivable(f"{op} changes the logits after the unembedding")
    inside = cap or 1.0  # cap · tanh(s) is the soft cap of cap · s
    return Linear(weight, None if bias is None else bias * inside), scale * inside, cap


def as_norm(piece: Piece, first: Channels, last: Channels, like: Tensor) -> Norm[Tensor] | None:
    """The norm that a piece computes, if it is one. Its gain shows on a large input, and its ε on a small one."""
    if not piece.ops or first.width != last.width or any(op.name not in _IN_A_NORM for op in piece.ops):
        return None

    def run(x: Tensor) -> Tensor:
        values = {value: piece.tape.constants[value].double() for value in piece.constants} | first.unpack(x)
        piece.run([values])
        return last.pack(values).double()

    size = (*first.layouts[0].pack(like.new_zeros(first.layouts[0].shape)).shape[:2], first.width)
    trial = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(like.device)
    signs = 1 - 2 * (torch.arange(first.width, device=like.device) % 2).double().expand(size)
    bias = run(1e-30 * signs)[0, 0]
    for centre in (False, True):
        unit = normalise(Norm(0.0, centre), signs)[0, 0]
        gain = (run(1e8 * signs)[0, 0] - bias) / unit
        at = int(gain.abs().argmax())
        shrunk = float((run(1e-4 * signs)[0, 0, at] - bias[at]) / (gain[at] * unit[at]))  # σ / sqrt(σ² + ε)
        variance = 1e-8 * float(signs[0, 0].var(correction=0) if centre else 1)
        norm = Norm(max(0.0, variance * (shrunk**-2 - 1)) if shrunk else 0.0, centre, gain, bias)
        if all(torch.allclose(normalise(norm, x), run(x), rtol=1e-7, atol=1e-8) for x in (trial + 1, trial / 300)):
            return replace(norm, gain=gain.to(like), bias=bias.to(like) if bias.abs().max() > 1e-15 else None)
    return None
