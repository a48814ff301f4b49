"""Comparing our logits with a model's own, on random tokens and in float32."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from pathalg.errors import PathalgError
from pathalg.files import reason
from pathalg.layers.derived.recorder import NARROW
from pathalg.layers.derived.tracing import call
from pathalg.layers.network import Attention
from pathalg.layers.transformer import final_stream, logits
from pathalg.layers.weights import Weights
from pathalg.loading.blueprint import Blueprint, Param
from pathalg.loading.families.llama import each_attention
from pathalg.text import visible

PROBE_TOKENS = 32
TOLERANCE = 2e-3  # of the logits' standard deviation at a position, for every logit


class _InFloat32(TorchFunctionMode):
    """Runs a 16-bit model in float32 without changing or copying it, by widening each operator's arguments."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in (
            "__get__",
            "__getitem__",
        ):  # its shape, or one expert's part, needs no copy
            args, kwargs = tree_map(_widened, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _widened(value: object) -> object:
    if isinstance(value, Tensor) and value.dtype in NARROW:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value


def probe_ids(weights: Weights) -> list[int]:
    count = min(PROBE_TOKENS, weights.network.n_ctx)
    return torch.randint(weights.network.d_vocab, (count,), generator=torch.Generator().manual_seed(0)).tolist()


def own_logits(model: Any, ids: list[int], device: torch.device, rows: int = 1) -> Tensor:
    """[pos, d_vocab], from the model's own forward pass, with no dropout and nothing compiled. With several `rows`,
    it is the last of a batch of equal ones."""
    tokens = torch.tensor([ids] * rows, device=device)
    # Given no mask, TransformerLens takes a token with the id of its padding for padding.
    mask = {"attention_mask": torch.ones_like(tokens)} if hasattr(model, "cfg") else {}
    with _ready_to_compare(model), torch.compiler.set_stance("force_eager"), _InFloat32():
        output = model(tokens, **mask) if mask or not hasattr(model, "can_generate") else call(model, tokens)
    if not isinstance(output, Tensor):
        output = output[0] if isinstance(output, tuple) else output.logits
    return output[-1]


@contextmanager
def _ready_to_compare(model: Any) -> Iterator[None]:
    """For the moment, switch off dropout, and the kinds of attention that do not run in float32."""
    inner = getattr(model, "original_model", model)  # a TransformerLens bridge does not list it among its modules
    with ExitStack() as restore:

        def set_aside(owner: object, name: str, value: object) -> None:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for module in {*model.modules(), *inner.modules()}:
            set_aside(module, "training", False)
        with_plain_attention(inner, set_aside)
        yield


def with_plain_attention(model: Any, change: Callable[[object, str, object], None] = setattr) -> None:
    """Replace transformers' fused kernels by the plain code that computes the same. A user's own function stays."""
    for module in model.modules():
        config = vars(module).get("config")
        name = str(getattr(config, "_attn_implementation_internal", ""))
        if re.search("flash|flex", name):
            from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

            if name not in ALL_ATTENTION_FUNCTIONS or ALL_ATTENTION_FUNCTIONS[name].__module__.startswith(
                "transformers."
            ):
                change(config, "_attn_implementation_internal", "eager")


def disagreement(weights: Weights, ids: list[int], theirs: Tensor) -> float:
    return gap_between(logits(weights.network, final_stream(weights, [ids]))[0], theirs)


def gap_between(ours: Tensor, theirs: Tensor) -> float:
    """The largest gap between two sets of logits, as a share of the spread of the logits at its position."""
    if ours.shape != theirs.shape:
        return float("inf")
    gap = ours - theirs.to(ours)
    offset = gap.mean(-1, keepdim=True)
    # All the logits may share a large offset, whose rounding is in proportion to its own size.
    spread, size = ours.std(-1, keepdim=True), ours.square().mean(-1, keepdim=True).sqrt()
    shares = torch.cat([(gap - offset) / (spread + 1e-6), offset / (size + 1e-6)], -1)
    return float(shares.abs().nan_to_num(float("inf")).max())


def check_causal(model: Any, name: str) -> None:
    """Refuse a transformers model unless it gives logits for ids alone, and no position sees a later token."""
    try:
        first, second = (own_logits(model, [4, 5, 6, last], model.device) for last in (7, 8))
    except Exception as error:  # the model's own code can raise anything
        raise PathalgError(
            f"{name} gives no logits for token ids alone ({visible(reason(error))[:200]}): use a causal language model"
        ) from None
    change = (first - second).abs()
    if change[:-1].max() > 1e-3 * first.std():  # in a mixture of experts, a later token changes the rounding
        raise PathalgError(f"{name} lets a position see later tokens, as an encoder does: use a causal language model")


def rounded_constants(model: torch.nn.Module) -> dict[str, torch.dtype]:
    """The constants that a model keeps in 16 bits, as it does after `.to(torch.bfloat16)`, and the type of each."""
    names = ("inv_freq", "embed_scale", "embed_positions", "rotary_sin")
    narrow = [(key, buffer.dtype) for key, buffer in model.named_buffers() if buffer.dtype in NARROW]
    return {name: dtype for name in names for key, dtype in narrow if key.endswith(name)}


def with_rounded_constants(plan: Blueprint, rounded: Mapping[str, torch.dtype]) -> Blueprint:
    """The blueprint with its rotary frequencies and embedding scale rounded as the model's own are."""

    def as_held(name: str, values: object) -> Any:
        return torch.tensor(values, dtype=torch.float64, device="cpu").to(rounded.get(name, torch.float64)).tolist()

    def change(_: int, attention: Attention[Param]) -> Attention[Param]:
        if attention.rotary is None:
            return attention
        frequencies = tuple(as_held("inv_freq", attention.rotary.frequencies))
        return replace(attention, rotary=replace(attention.rotary, frequencies=frequencies))

    network = replace(plan.network, embed_scale=as_held("embed_scale", plan.network.embed_scale))
    return each_attention(replace(plan, network=network), change)
