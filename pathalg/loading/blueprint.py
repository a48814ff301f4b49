"""What a family file returns: the shared layer kinds, holding the names of tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pathalg.layers.network import Linear, Network, Norm

View = Callable[..., Any]  # on a tensor, by its methods alone, so that no family imports torch


@dataclass(frozen=True)
class Param:
    name: str
    shape: tuple[int, ...]  # as stored
    view: View | None = None
    optional: bool = False  # zeros, if it is absent
    tied: Param | None = None  # what stands in, if it is absent
    others: tuple[Param, ...] = ()  # further arguments of `view`; one that is absent is given as None


@dataclass(frozen=True)
class Blueprint:
    network: Network[Param]
    bos: int | None  # if the config names none
    prefix: str = ""  # a regular expression: what stored names may begin with
    ignored: str = "$^"  # another: stored tensors that are no weights, such as masks


def linear(name: str, d_out: int, d_in: int, bias: bool, view: View | None = None) -> Linear[Param]:
    """A torch.nn.Linear. `view` picks outputs from the first dimension of its weight and bias."""
    return Linear(Param(f"{name}.weight", (d_out, d_in), view), Param(f"{name}.bias", (d_out,), view) if bias else None)


def layer_norm(name: str, d: int, eps: float) -> Norm[Param]:
    return Norm(eps, True, Param(f"{name}.weight", (d,)), Param(f"{name}.bias", (d,)))


def unembedding(embed: Param, tied: bool, bias: bool = False) -> Linear[Param]:
    weight = Param("lm_head.weight", embed.shape, tied=embed if tied else None)
    return Linear(weight, Param("lm_head.bias", embed.shape[:1]) if bias else None)
