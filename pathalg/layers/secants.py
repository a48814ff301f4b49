"""Activations, and the exact slopes of non-linear functions between two runs."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Elementwise = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Elementwise] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


def secant(function: Elementwise, a: Tensor, b: Tensor) -> Tensor:
    """Δφ / Δx.

    An interval too short to divide by is widened to ∛ε about its middle. That moves a smooth function's
    slope by ε^(2/3), and so Δφ by ε. ReLU is not smooth, but its differences lose no digits.
    """
    if function is F.relu:
        return torch.where(a == b, (a > 0).to(a), (F.relu(a) - F.relu(b)) / (a - b))
    middle = (a + b) / 2
    reach = middle.abs().clamp_(min=1).mul_(torch.finfo(a.dtype).eps ** (1 / 3))
    low, high = a.minimum(b).minimum(middle - reach), a.maximum(b).maximum(middle + reach)
    return (function(high) - function(low)).div_(high - low)


def cap_secant(x: Tensor, cap: float | None) -> Tensor | float:
    """The soft cap's slope between the two runs of x [run, ...]."""
    return 1.0 if cap is None else secant(torch.tanh, x[0] / cap, x[1] / cap)


def logarithmic_mean(log_p: Tensor) -> Tensor:
    """L = Δp / Δlog p between the two runs of log_p [run, ...], and 0 where either is masked."""
    gap = (log_p[0] - log_p[1]).abs_().nan_to_num_(0.0).clamp_(min=1e-20)
    return log_p[0].maximum(log_p[1]).exp_().mul_(torch.expm1(-gap).div_(-gap))


def log_sum_exp_secant(scores: Tensor) -> Tensor:
    """The weights L / ΣL, for which Δlog Σ exp s = Σ L Δs / Σ L. Scores are [run, ..., option]."""
    weights = logarithmic_mean(scores.log_softmax(-1))
    return weights / weights.sum(-1, keepdim=True)


def softmax_secant(L: Tensor, g: Tensor) -> Tensor:
    """Δp = L ⊙ (Δs − Σ L Δs / Σ L), applied to g. The map is symmetric, so it is its own transpose."""
    return L * (g - (L * g).sum(-1, keepdim=True) / L.sum(-1, keepdim=True))
