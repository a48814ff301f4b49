"""TransformerLens 4's bridges.

A bridge may wrap a transformers model or one of its own, and may have split or folded the weights since.
So each way to read it is tried against the bridge's own output, and one that differs is never used.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.layers.weights import Weights
from pathalg.loading.blueprint import Blueprint
from pathalg.loading.checkpoint import Stored, assemble, explained, stored_from
from pathalg.loading.families import blueprint
from pathalg.loading.settings import Settings

TRIAL_TOKENS = 32
ForwardPass = Callable[[Weights, list[int]], torch.Tensor]  # our own, from ids to logits [pos, d_vocab]


@plain_torch()
def read_bridge(bridge: Any, name: str, forward: ForwardPass) -> tuple[dict[str, Any], dict[str, Stored]]:
    fault = "no way of reading its weights gives its own output"
    for fields, state in _readings(bridge):
        plan = blueprint(Settings(fields, name))
        stored = explained(plan, stored_from(state, name, copy=False))
        try:
            if _agrees(bridge, plan, stored, name, forward):
                fields["default_prepend_bos"] = getattr(bridge.cfg, "default_prepend_bos", True)
                return fields, stored_from({key: entry.tensor for key, entry in stored.items()}, name, copy=True)
        except PathalgError as error:
            fault = str(error).partition(". ")[0]
    raise PathalgError(f"cannot read the bridge {name}: {fault}. Remove its hooks, or load the model by name")


def _readings(bridge: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    inner: Any = getattr(bridge.original_model, "config", None)
    kind = getattr(inner, "model_type", None)
    if inner is not None and kind is not None:
        state = bridge.original_model.state_dict()
        yield inner.to_dict(), {key.replace("._original_component", ""): tensor for key, tensor in state.items()}
    # Only where Q, K and V are one tensor does the bridge keep weights of its own.
    if kind in (None, "gpt2", "gpt_neox"):
        state = bridge.tl_parameters()
        fields: dict[str, Any] = {**vars(bridge.cfg), "n_key_value_heads": None}  # tl_parameters repeats shared heads
        if fields.get("normalization_type") in ("LN", "RMS") and "ln_final.w" not in state:
            fields["normalization_type"] += "Pre"
        if kind == "gpt_neox":
            turn = blueprint(Settings(inner.to_dict(), "")).network.layers[0].attention.rotary
            fields["rotary_dim"] = turn and 2 * len(turn.frequencies)
        yield fields, state
        if fields.get("positional_embedding_type") == "rotary":  # its own models do not all heed this setting
            yield fields | {"rotary_adjacent_pairs": not fields.get("rotary_adjacent_pairs")}, state


def _agrees(bridge: Any, plan: Blueprint, stored: dict[str, Stored], name: str, forward: ForwardPass) -> bool:
    network, own = plan.network, next(iter(stored.values())).tensor
    count = min(TRIAL_TOKENS, network.n_ctx)
    ids = torch.randint(network.d_vocab, (1, count), generator=torch.Generator().manual_seed(0))
    ours = forward(assemble(plan, stored, name, own.dtype, own.device), ids[0].tolist()).log_softmax(-1)
    modes = [(module, module.training) for module in (*bridge.modules(), *bridge.original_model.modules())]
    try:
        for module, _ in modes:
            module.training = False
        with torch.no_grad():
            theirs = bridge(ids.to(own.device), attention_mask=torch.ones_like(ids).to(own.device))
    finally:
        for module, mode in modes:
            module.training = mode
    theirs = theirs.to(ours).log_softmax(-1)
    return bool((ours - theirs).abs().mean() <= max(1e-3, 32 * torch.finfo(own.dtype).eps) * theirs.std())
