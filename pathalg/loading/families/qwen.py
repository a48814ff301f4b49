"""Qwen 2 has biases on Q, K and V. Qwen 3 has a norm on each head's Q and K instead."""

from dataclasses import replace

from pathalg.loading.blueprint import Blueprint
from pathalg.loading.families.llama import each_attention, stack, with_head_norms
from pathalg.loading.settings import Settings


def read_qwen2(config: Settings, biased: str = "qkv") -> Blueprint:
    config = config.with_defaults(
        vocab_size=151936,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        sliding_window=4096,
    )
    plan = stack(config, None, biased, config.activation("hidden_act", "silu"))
    config.ignore("sliding_window")  # unless it is switched on
    window = config.optional_size("sliding_window") if config.flag("use_sliding_window") else None
    first = config.size("max_window_layers", 28, least=0)
    sliding = [window is not None and i >= first for i in range(len(plan.network.layers))]
    windows = config.windows("layer_types", sliding, window)
    return each_attention(plan, lambda i, attention: replace(attention, window=windows[i]))


def read_qwen3(config: Settings) -> Blueprint:
    return with_head_norms(
        config, read_qwen2(config.with_defaults(head_dim=128), "qkvo" * config.flag("attention_bias"))
    )
