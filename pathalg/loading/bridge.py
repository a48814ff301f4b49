"""The config and weights of a TransformerLens 4 bridge."""

from typing import Any

from pathalg.loading.checkpoint import Stored, explained, stored_from
from pathalg.loading.families import blueprint
from pathalg.loading.settings import Settings


def is_bridge(model: Any) -> bool:
    return hasattr(model, "tl_parameters") and hasattr(model, "original_model")


def read_bridge(bridge: Any, name: str) -> tuple[dict[str, Any], dict[str, Stored]]:
    """A bridge is read from the transformers model inside it, unless it computes with weights of its own.

    It does so if it wraps no such model, and in GPT-2 and GPT-NeoX, whose fused Q, K and V it splits.
    """
    inner: Any = getattr(bridge.original_model, "config", None)
    kind = getattr(inner, "model_type", None)
    if kind in (None, "gpt2", "gpt_neox"):
        state = bridge.tl_parameters()
        fields: dict[str, Any] = {**vars(bridge.cfg), "n_key_value_heads": None}  # tl_parameters repeats shared heads
        if fields.get("normalization_type") in ("LN", "RMS") and "ln_final.w" not in state:
            fields["normalization_type"] += "Pre"
        fields["rotary_adjacent_pairs"] = kind is None  # whatever the config says
        if kind == "gpt_neox":  # transformers' code turns the heads, so its settings are the ones that hold
            rope = inner.rope_parameters
            fields["rotary_base"] = rope["rope_theta"]
            fields["rotary_dim"] = int(fields["d_head"] * rope["partial_rotary_factor"])
    else:
        fields = inner.to_dict() | {"default_prepend_bos": getattr(bridge.cfg, "default_prepend_bos", True)}
        state = {key.replace("._original_component", ""): t for key, t in bridge.original_model.state_dict().items()}
    # A bridge lists most tensors under several names.
    return fields, explained(blueprint(Settings(fields, name)), stored_from(state, name, copy=False))
