"""The exact linear map of any piece of a tape, between two runs.

An operator of degree two or less has its Jacobian at the mean of the two runs as its secant. That covers sums,
products, matrix products, convolutions, scans and all reshaping. So each value gets a tensor, its tangent, which holds
the mean of its two real values, and autograd over those is the transpose of the map. The rest have rules:

    a pointwise function of one input    Δy = (Δy / Δx) Δx
    softmax and log-sum-exp              as in layers/secants.py
    A x = B, with A triangular           Ā Δx = ΔB − ΔA x̄

With one run, gates are held fixed: softmax, any pointwise function that is not 0 at 0, such as a norm's scale, and
the smaller of the two factors of a product. Another pointwise function has its secant from 0.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pathalg.layers.derived.tape import IDS, Op, Opaque, Piece, Value, Values
from pathalg.layers.secants import log_sum_exp_secant, logarithmic_mean

SOFTMAXES = ("_softmax", "_safe_softmax")
PRODUCTS = ("mul", "mm", "bmm")
NUMBERS_AT_ONCE = 2**22  # in one value, for all the vectors that go through a map together
# These give the mean of their two results when they are given means, so their tangents need no correction.
_LINEAR = {"reshape", "add", "sub", "neg", "cat", "stack", "sum", "mean", "cumsum", "constant_pad_nd", "index_select"}
_ALSO_POINTWISE = {"_to_copy", "masked_fill", "where", "softplus", "gelu", "silu", "elu", "mish", "hardtanh"}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne", "logical_not", "logical_and", "logical_or", "isinf", "isnan"}
_AFFINE = {"add", "sub", "rsub", "neg", "_to_copy"}
_AFFINE_IN_ONE = {"mul", "div", "masked_fill", "where"}


@dataclass(frozen=True)
class _Pointwise:
    """A function that is not affine, of one value, number by number."""

    origin: Value
    ops: tuple[Op, ...]

    def slope(self, runs: Sequence[Values], means: _Means) -> Tensor | None:
        """In float64, where the difference of two float32 numbers loses nothing. An interval that is too short to
        divide by is widened about its middle."""
        a = runs[0][self.origin]
        b = runs[1][self.origin] if len(runs) > 1 else torch.zeros_like(a)
        if len(self.ops) == 1 and self.ops[0].name == "pow" and self.ops[0].args[1] == 2:
            return a + b
        if len(runs) == 1 and bool(self._at(b.double(), means).ne(0).any()):
            return None
        low, high = a.minimum(b).double(), a.maximum(b).double()
        middle = (low + high).div_(2)
        reach = middle.abs().clamp_(min=1e-3).mul_(1e-6)
        low, high = low.minimum(middle - reach), high.maximum(middle.add_(reach))
        change = self._at(high, means) - self._at(low, means)
        return change.div_(high.sub_(low)).nan_to_num_(0.0, 0.0, 0.0).to(a.dtype)

    def from_its_first_curve(self) -> _Pointwise:
        """Without any bias or scale that comes first, so that a biased activation is still 0 at 0."""
        first, *others = self.ops
        alone = not any(self.origin in op.inputs for op in others) and first.inputs.count(self.origin) == 1
        if others and alone and first.name in ("add", "sub", "mul"):
            return _Pointwise(first.outputs[0], tuple(others)).from_its_first_curve()
        return self

    def _at(self, x: Tensor, means: _Means) -> Tensor:
        values: Any = ChainMap({self.origin: x}, means)
        for op in self.ops:
            values[op.outputs[0]] = op.call(values)[0]
        return values[self.ops[-1].outputs[0]].double()


class _Means(dict[Value, Any]):
    """Each value's mean over the runs, worked out when it is asked for. What is not a number is the first run's."""

    def __init__(self, runs: Sequence[Values]) -> None:
        self.runs = runs

    def __missing__(self, value: Value) -> Any:
        a, b = self.runs[0][value], self.runs[-1][value]
        self[value] = a if a is b or not (a.is_floating_point() or a.is_complex()) else torch.add(a / 2, b, alpha=0.5)
        return self[value]


_Plan = list[tuple[Op, _Pointwise | None]]
_PLANS: WeakKeyDictionary[Piece, _Plan] = WeakKeyDictionary()


def _plan(piece: Piece) -> _Plan:
    """The operators that the linear map needs, with each chain of pointwise ones taken as one function."""
    tape = piece.tape
    chains: dict[Value, _Pointwise] = {}
    curved: set[Value] = set()
    for op in piece.ops:
        live = [value for value in op.inputs if value in tape.embedded]
        origins = {chains[value].origin if value in chains else value for value in live}
        pointwise = op.name in _ALSO_POINTWISE or torch.Tag.pointwise in getattr(op.function, "tags", ())
        if pointwise and len(origins) == 1 and tape.shapes[live[0]] == tape.shapes[op.outputs[0]]:
            before = {each for value in live if value in chains for each in chains[value].ops}
            chains[op.outputs[0]] = _Pointwise(origins.pop(), (*sorted(before, key=lambda each: each.order), op))
            if not curved.isdisjoint(live) or not (
                op.name in _AFFINE or (op.name in _AFFINE_IN_ONE and len(live) == 1)
            ):
                curved.add(op.outputs[0])
    plan: _Plan = []
    needed = set(piece.outputs)
    for op in reversed(piece.ops):
        if not needed.isdisjoint(op.outputs):
            chain = chains[op.outputs[0]].from_its_first_curve() if op.outputs[0] in curved else None
            plan.append((op, chain))
            needed.update([chain.origin] if chain else _linear_inputs(op))
    return plan[::-1]


def _linear_inputs(op: Op) -> Sequence[Value]:
    return op.function.linear_inputs(op) if isinstance(op.function, Opaque) else op.inputs


def always_exact(piece: Piece) -> bool:
    """Whether a map that is exact on one pair of runs is so on all. A top-k or a maximum, say, may only seem linear."""
    known = {*_LINEAR, *PRODUCTS, *_RULES, *_AFFINE, "product", "mixture", "with_copies"}
    for op, chain in _plan(piece):
        linear = (
            op.name in known or getattr(op.function, "is_view", False) or (op.name == "div" and len(op.inputs) == 1)
        )
        if op.name in _COMPARISONS or not (chain or linear):
            return False
    return not any(IDS in op.inputs for op in piece.ops)


def first_curved(piece: Piece) -> Op | None:
    """The first operator that is not affine in the piece's inputs."""
    for op, chain in _plan(piece):
        if chain is not None:
            return chain.ops[0]
        live = sum(value in piece.tape.embedded for value in op.inputs)
        known = op.name in _LINEAR or op.name == "product" or getattr(op.function, "is_view", False)
        if live and not known and not (op.name in _AFFINE | _AFFINE_IN_ONE and live == 1):
            return op
    return None


def tangents_of(piece: Piece, runs: Sequence[Values], given: Values) -> Values:
    """The tangents of a piece's values, from those of some of its inputs. A value that is held fixed has none."""
    if piece not in _PLANS:
        _PLANS[piece] = _plan(piece)
    tangents, means, frozen = dict(given), _Means(runs), len(runs) == 1
    values: Any = ChainMap(tangents, means)
    for op, chain in _PLANS[piece]:
        live = [value for value in ([chain.origin] if chain else _linear_inputs(op)) if value in tangents]
        results: Sequence[Tensor]
        if not live or (frozen and op.name in (*SOFTMAXES, "logsumexp")):
            continue
        if chain is not None:
            slope = chain.slope(runs, means) if means[op.outputs[0]].is_floating_point() else None
            results = [] if slope is None else [tangents[chain.origin] * slope]
        elif isinstance(op.function, Opaque):
            results = [op.function.tangent(op, runs, values, means[op.outputs[0]])]
        elif op.name in _RULES:
            results = [_RULES[op.name](op, runs, values, means)]
        elif frozen and op.name in PRODUCTS and len(live) == 2:
            held = min(reversed(live), key=lambda value: tangents[value].numel())
            results = op.call(ChainMap({held: means[held]}, values))
        else:
            results = op.call(values)
        is_mean = chain is None and (op.name in _LINEAR or getattr(op.function, "is_view", False))
        for value, result in zip(op.outputs, results, strict=False):
            if result.requires_grad:
                if not is_mean:
                    result.data = means[value]
                tangents[value] = result
    return tangents


def _both(runs: Sequence[Values], value: Value, dimension: int) -> Tensor:
    return torch.stack([run[value].movedim(dimension, -1) for run in runs])


def _softmax(op: Op, runs: Sequence[Values], values: Values, means: _Means) -> Tensor:
    scores, dimension = op.args[:2]
    L = logarithmic_mean(_both(runs, scores, dimension).log_softmax(-1)).nan_to_num_(0.0).movedim(-1, dimension)
    weighed = values[scores] * L
    share = L / L.sum(dimension, keepdim=True).clamp_(min=torch.finfo(L.dtype).tiny)
    return weighed - share * weighed.sum(dimension, keepdim=True)


def _log_sum_exp(op: Op, runs: Sequence[Values], values: Values, means: _Means) -> Tensor:
    scores, (dimension,), *keep = op.args
    weights = log_sum_exp_secant(_both(runs, scores, dimension)).movedim(-1, dimension)
    return (values[scores] * weights).sum(dimension, keepdim=any(keep))


def _triangular_solve(op: Op, runs: Sequence[Values], values: Values, means: _Means) -> Tensor:
    (A, B), x, off = op.args, means[op.outputs[0]], int(op.kwargs.get("unitriangular", False))
    used = values[A].triu(off) if op.kwargs["upper"] else values[A].tril(-off)
    product = used @ x if op.kwargs.get("left", True) else x @ used
    return torch.linalg.solve_triangular(means[A], values[B] - product, **op.kwargs)


_RULES: dict[str, Callable[[Op, Sequence[Values], Values, _Means], Tensor]] = {
    **dict.fromkeys(SOFTMAXES, _softmax),
    "logsumexp": _log_sum_exp,
    "linalg_solve_triangular": _triangular_solve,
}


class GraphMap:
    """The linear map from one tangent to another, for vectors [n, ...]. Autograd gives its transpose, and the map
    itself is the transpose of that. `largest` is the most numbers that one vector becomes on its way."""

    def __init__(self, x: Tensor, y: Tensor, largest: int) -> None:
        self.x, self.y, self.at_once = x, y, max(1, NUMBERS_AT_ONCE // largest)

    def __call__(self, x: Tensor) -> Tensor:
        return self._pulled_back(*self._transposed, x)

    def back(self, g: Tensor) -> Tensor:
        return self._pulled_back(self.x, self.y, g)

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            g = torch.zeros_like(self.y, requires_grad=True)
            return g, _gradient(self.x, self.y, g, create_graph=True)

    def _pulled_back(self, x: Tensor, y: Tensor, vectors: Tensor) -> Tensor:
        if len(vectors) <= 1:
            return _gradient(x, y, vectors[0])[None] if len(vectors) else vectors.new_zeros(0, *x.shape)
        parts = [torch.vmap(lambda g: _gradient(x, y, g))(part) for part in vectors.split(self.at_once)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _gradient(x: Tensor, y: Tensor, g: Tensor, create_graph: bool = False) -> Tensor:
    if not y.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(y, x, g, retain_graph=True, create_graph=create_graph, materialize_grads=True)[0]
