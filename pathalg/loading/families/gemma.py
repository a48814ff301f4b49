"""Gemma scales its embeddings, and stores each gain less 1. Gemma 2 adds a norm on each branch's output,
caps and sliding layers. Gemma 3 adds Q and K norms and a second rotary base, and drops the score cap."""

from dataclasses import replace
from typing import Any

from pathalg.layers.network import DecoderLayer
from pathalg.loading.blueprint import Blueprint, Param
from pathalg.loading.families.llama import each_attention, rms_norm, stack, with_head_norms
from pathalg.loading.rotary import rotary
from pathalg.loading.settings import Settings


def _gain(stored: Any) -> Any:
    return 1 + stored


def _stack(config: Settings, activation: str) -> Blueprint:
    config = config.with_defaults(
        vocab_size=256000, head_dim=256, max_position_embeddings=8192, tie_word_embeddings=True
    )
    plan = stack(config, 2, "qkvo" * config.flag("attention_bias"), activation, _gain)
    return replace(plan, network=replace(plan.network, embed_scale=plan.network.d_model**0.5))


def read(config: Settings) -> Blueprint:
    config = config.with_defaults(
        hidden_size=3072, intermediate_size=24576, num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=16
    )
    activation = config.activation("hidden_act", "gelu")
    return _stack(config, "gelu_tanh" if activation == "gelu" else activation)


def read_gemma2(config: Settings, period: int = 2) -> Blueprint:
    config = config.with_defaults(
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        sliding_window=4096,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    plan = _stack(config, config.activation("hidden_activation", "gelu_pytorch_tanh"))
    network = plan.network
    sliding = [(i + 1) % period != 0 for i in range(len(network.layers))]
    windows = config.windows("layer_types", sliding, config.optional_size("sliding_window"))
    scale, cap = config.number("query_pre_attn_scalar", 256) ** -0.5, config.optional_number("attn_logit_softcapping")

    def layer(i: int, plain: DecoderLayer[Param]) -> DecoderLayer[Param]:
        names = ("post_attention", "pre_feedforward", "post_feedforward")
        after, before_mlp, after_mlp = (
            rms_norm(config, f"layers.{i}.{n}_layernorm", network.d_model, _gain) for n in names
        )
        attention = replace(plain.attention, scale=scale, cap=cap, window=windows[i], out_norm=after)
        return DecoderLayer(attention, plain.mlp and replace(plain.mlp, norm=before_mlp, out_norm=after_mlp))

    layers = tuple(layer(i, plain) for i, plain in enumerate(network.layers))
    return replace(plan, network=replace(network, layers=layers, cap=config.optional_number("final_logit_softcapping")))


def read_gemma3_text(config: Settings) -> Blueprint:
    config = config.with_defaults(vocab_size=262208, max_position_embeddings=131072, final_logit_softcapping=None)
    unturned = {"rope_parameters": None, "rope_scaling": None, "attn_logit_softcapping": None}
    plain = config.over({**config.fields, **unturned})
    plan = with_head_norms(config, read_gemma2(plain, config.size("sliding_window_pattern", 6)), _gain)
    by_kind = config.section("rope_parameters")
    stated = {**by_kind.section("full_attention").fields, **config.section("rope_scaling").fields}
    full = config.over(stated).with_defaults(rope_theta=config.get("rope_theta", 1e6))
    local = by_kind.section("sliding_attention").with_defaults(rope_theta=config.get("rope_local_base_freq", 1e4))
    n_ctx = plan.network.n_ctx
    return each_attention(plan, lambda _, a: replace(a, rotary=rotary(local if a.window else full, a.d_head, n_ctx)))


def read_gemma3(config: Settings) -> Blueprint:
    """The text model inside the one that also sees images. In transformers, that one never caps its logits."""
    outer = {"tie_word_embeddings": config.flag("tie_word_embeddings", True), "final_logit_softcapping": None}
    text = config.over({**config.section("text_config").fields, **outer})
    config.ignore("vision_config", "mm_tokens_per_image")
    prefix = r"model\.(language_model\.)?|language_model\.(model\.)?"
    return replace(read_gemma3_text(text), prefix=prefix, ignored=r"(vision_tower|multi_modal_projector)\..*")
