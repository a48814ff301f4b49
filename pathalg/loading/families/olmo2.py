"""OLMo 2 is Llama with its norms on each branch's output instead of its input, and with a norm on Q and one on K
that each span all the heads."""

from dataclasses import replace

from pathalg.layers.network import DecoderLayer
from pathalg.loading.blueprint import Blueprint, Param
from pathalg.loading.families.llama import rms_norm, stack
from pathalg.loading.settings import Settings


def read(config: Settings) -> Blueprint:
    config = config.with_defaults(
        vocab_size=50304, intermediate_size=11008, max_position_embeddings=2048, rms_norm_eps=1e-5
    )
    plan = stack(config, None, "qkvo" * config.flag("attention_bias"), config.activation("hidden_act", "silu"))
    d = plan.network.d_model

    def layer(i: int, plain: DecoderLayer[Param]) -> DecoderLayer[Param]:
        at, attention = f"layers.{i}", plain.attention
        q_norm = rms_norm(config, f"{at}.self_attn.q_norm", attention.q.weight.shape[0])
        k_norm = rms_norm(config, f"{at}.self_attn.k_norm", attention.k.weight.shape[0])
        after, after_mlp = (rms_norm(config, f"{at}.post_{n}_layernorm", d) for n in ("attention", "feedforward"))
        return DecoderLayer(
            replace(attention, norm=None, q_norm=q_norm, k_norm=k_norm, norms_span_heads=True, out_norm=after),
            plain.mlp and replace(plain.mlp, norm=None, out_norm=after_mlp),
        )

    layers = tuple(layer(i, plain) for i, plain in enumerate(plan.network.layers))
    return replace(plan, network=replace(plan.network, layers=layers))
