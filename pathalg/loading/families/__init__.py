"""One short file for each family. Each maps a config onto the shared layer kinds; docs/models.md shows how."""

from collections.abc import Callable

from pathalg.errors import NoFamily, brief
from pathalg.loading.blueprint import Blueprint
from pathalg.loading.families import (
    gemma,
    gpt2,
    gpt_neo,
    gpt_neox,
    gptj,
    lens,
    llama,
    olmo2,
    opt,
    phi,
    phi3,
    qwen,
    smollm3,
)
from pathalg.loading.settings import Settings
from pathalg.loading.unknown_fields import unknown_fields

FAMILIES: dict[str, Callable[[Settings], Blueprint]] = {
    "gpt2": gpt2.read,
    "gpt_neox": gpt_neox.read,
    "gpt_neo": gpt_neo.read,
    "gptj": gptj.read,
    "opt": opt.read,
    "llama": llama.read,
    "mistral": llama.read_mistral,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "gemma": gemma.read,
    "gemma2": gemma.read_gemma2,
    "gemma3_text": gemma.read_gemma3_text,
    "gemma3": gemma.read_gemma3,
    "smollm3": smollm3.read,
    "olmo2": olmo2.read,
    "phi": phi.read,
    "phi3": phi3.read,
}

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_ENCODERS = ("bert", "roberta", "distilbert", "albert", "electra", "deberta", "deberta-v2", "modernbert")


def blueprint(config: Settings) -> Blueprint:
    """Everything that is unsupported is refused at once, before any weight is read."""
    kind = config.get("model_type")
    config.refuse("quantised weights", bool(config.get("quantization_config") or config.get("quantization")))
    config.refuse("a mixture of experts", any(config.get(key) for key in _EXPERTS))
    config.refuse("an encoder", kind in _ENCODERS or config.flag("is_encoder_decoder"))
    config.refuse("cross-attention to an encoder", config.flag("add_cross_attention"))
    for text in (config, config.section("text_config")):
        two_way = bool(text.get("use_bidirectional_attention")) or not text.get("is_causal", True)
        config.refuse("attention in both directions", two_way)
        config.refuse("settings that differ by layer (per_layer_config)", bool(text.get("per_layer_config")))
    read = lens.read if kind is None else FAMILIES.get(str(kind))
    plan = None if read is None else read(config)
    config.refuse(f"the model type {brief(kind)} (supported: {', '.join(FAMILIES)})", plan is None)
    if plan is not None and kind is not None and not config.refusals:
        for key in unknown_fields(config, kind):
            config.refuse(f"the config field {brief(key)}")
    if plan is None or config.refusals:
        repair = "Load it by its folder or name, or as a transformers model, so that its own code can be followed"
        if kind is None:
            repair = "If TransformerLens converted this model, load it by its hub name instead"
        raise NoFamily(f"{config.name} has what no family file reads: {'; '.join(config.refusals)}. {repair}")
    return plan
