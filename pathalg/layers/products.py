"""Products with weights, which are nearly all of the work."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.layers.network import Linear
from pathalg.model.examples import MEAN_TOKEN

LEAST_FOR_ONEDNN = 2**18  # weights; below it, choosing a kernel costs more than the product
LEAST_WORK_FOR_ONEDNN = 2**26  # multiplications, in a product with no weights, whose shape is new each time
FEW_VECTORS = 8  # so few are multiplied twice as fast as columns, since the weights are then not rearranged
MAX_CONVERTED = 2**22  # weights converted at once: few enough to be used while they are still in cache


def times(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weightᵀ. Weights take the type and device of x as they are used, so they may be narrower, or on disk."""
    if (weight.dtype, weight.device) != (x.dtype, x.device):
        if weight.stride(0) >= weight.stride(1):
            return torch.cat([times(x, part.to(x)) for part in weight.split(MAX_CONVERTED // x.shape[-1] + 1)], -1)
        size = MAX_CONVERTED // len(weight) + 1
        first, *others = zip(x.split(size, -1), weight.split(size, 1), strict=True)
        return sum((times(a, part.to(x)) for a, part in others), times(first[0], first[1].to(x)))
    # oneDNN is very slow on a matrix with gaps.
    dense = weight.numel() >= LEAST_FOR_ONEDNN and (weight.is_contiguous() or weight.T.is_contiguous())
    if dense and (product := _faster_product(x)):
        return product(x.reshape(-1, x.shape[-1]).contiguous(), weight, None, "none", [], "").view(*x.shape[:-1], -1)
    if dense and _is_plain(x) and weight.is_contiguous() and x.numel() <= FEW_VECTORS * x.shape[-1]:
        return (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    return F.linear(x, weight)


def dot_products(x: Tensor, y: Tensor) -> Tensor:
    """x @ yᵀ, for two equal stacks of matrices that are not weights: [..., m, d] and [..., n, d]."""
    if x.shape[-2:].numel() * y.shape[-2] < LEAST_WORK_FOR_ONEDNN or not (product := _faster_product(x)):
        return x @ y.mT
    pairs = zip(x.flatten(0, -3), y.flatten(0, -3), strict=True) if x.ndim > 2 else [(x, y)]
    products = [product(a.contiguous(), b.contiguous(), None, "none", [], "") for a, b in pairs]
    return torch.stack(products).view(*x.shape[:-1], -1)


def affine(layer: Linear[Tensor], x: Tensor) -> Tensor:
    return times(x, layer.weight) if layer.bias is None else times(x, layer.weight).add_(layer.bias.to(x))


def _is_plain(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_cpu and not x.requires_grad and x.numel() > 0


def _faster_product(x: Tensor) -> Any:
    return _onednn() if _is_plain(x) and torch.backends.mkldnn.enabled and _mkl_is_slow() else None


@cache
def _mkl_is_slow() -> bool:
    """MKL, torch's default on x86, is the faster on Intel's processors and on those without AVX-512."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    intel = "Intel" in capabilities.get("cpu_name", "")
    return torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512" and not intel


@cache
def _onednn() -> Any:
    """torch's own binding, which is private, if it is there and multiplies as expected."""
    x, weight = torch.arange(12, dtype=torch.float32, device="cpu").view(4, 3).split([1, 3])
    try:
        product = torch.ops.mkldnn._linear_pointwise.default  # noqa: SLF001
        right = all(torch.equal(product(x, w, None, "none", [], ""), x @ w.T) for w in (weight, weight.T))
    except (AttributeError, RuntimeError):
        return None
    return product if right else None


def nonzero_rows(x: Tensor) -> Tensor:
    """The indices of the rows of a matrix that hold anything. This is several times faster than `any`."""
    return (x.amax(-1).bool() | x.amin(-1).bool()).nonzero()[:, 0]


def rows_of(weight: Tensor, index: Tensor, like: Tensor) -> Tensor:
    """Some rows of a weight, in the type and on the device of the arithmetic. No others are touched."""
    return weight[index.to(weight.device)].to(like)


def token_rows(table: Tensor, ids: Tensor, like: Tensor) -> Tensor:
    """The embeddings of some tokens, among which may be the mean of all tokens."""
    rows, blanked = rows_of(table, ids.clamp(min=0), like), ids == MEAN_TOKEN
    if bool(blanked.any()):
        rows[blanked] = torch.stack([part.to(like).sum(0) for part in table.split(4096)]).sum(0) / len(table)
    return rows
