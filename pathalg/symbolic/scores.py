"""One head's attention score as a sum over pairs of a query path and a key path.

A side that starts from `tok` and crosses heads h1 then h2 is (A^{h2} A^{h1}) t (W_OV^{h2} W_OV^{h1} W_E)ᵀ,
so a pair is the paper's A_q ⊗ A_k ⊗ W, which is evaluated as A_q t W tᵀ A_kᵀ.
"""

from dataclasses import dataclass, replace
from itertools import takewhile

from sympy import Identity, MatrixExpr, Transpose

from pathalg.model.graph import Graph, lower
from pathalg.model.nodes import TOK, Node, Path
from pathalg.model.rules import FROZEN
from pathalg.model.shape import Shape
from pathalg.symbolic.matrices import KroneckerProduct, MatrixSymbol
from pathalg.symbolic.terms import W_E, D, N, ov, pattern, product

FAMILIES = ("no composition", "Q-composition", "K-composition", "Q- and K-composition")


@dataclass(frozen=True)
class Extra:
    """What reaches a query or key without crossing the stream: its bias, or a shortformer position."""

    name: str

    def __str__(self) -> str:
        return self.name


Side = Path | Extra


def below(shape: Shape, head: Node) -> Graph:
    """The graph whose paths end in the stream that the head reads."""
    earlier = takewhile(lambda stage: shape.layer_of(head) not in stage, shape.stages)
    return lower(replace(shape, stages=tuple(earlier), output_bias=False), FROZEN)


def extras(shape: Shape, port: str) -> list[Extra]:
    biased = any(port in layer.biased_ports for layer in shape.layers)
    return [Extra("pos")] * shape.shortformer + [Extra(f"b{port.upper()}")] * biased


def pair_term(head: Node, query: Side, key: Side) -> MatrixExpr:
    """A source other than `tok` stands in the place of W_E, with a column for each position."""
    across, within = [], []
    for side in (query, key):
        heads = [step.node for step in reversed(side.steps)] if isinstance(side, Path) else []
        across.append(product([pattern(h) for h in heads] or [Identity(N)]))
        within.append(product([*map(ov, heads), _source(side)]))
    return KroneckerProduct(*across, product([Transpose(within[0]), MatrixSymbol(f"W_QK^{head}", D, D), within[1]]))


def _source(side: Side) -> MatrixExpr:
    if isinstance(side, Path) and side.source == TOK:
        return W_E
    if isinstance(side, Path) and side.source.kind.numbers:
        return MatrixSymbol(f"{side.source.kind.letter}^{side.source.layer}", D, N)
    name = str(side.source if isinstance(side, Path) else side)
    return MatrixSymbol("W_pos" if name == "pos" else f"b_{name[1]}", D, N)
