"""Llama and Mistral, and the stack that other families vary: RMS norms, grouped heads, gated MLPs."""

from collections.abc import Callable
from dataclasses import replace

from pathalg.layers.network import Attention, DecoderLayer, FeedForward, Network, Norm
from pathalg.loading.blueprint import Blueprint, Param, View, linear, unembedding
from pathalg.loading.rotary import rope_settings, rotary
from pathalg.loading.settings import MAX_D_HEAD, Settings


def rms_norm(config: Settings, name: str, d: int, view: View | None = None) -> Norm[Param]:
    return Norm(config.number("rms_norm_eps", 1e-6), False, Param(f"{name}.weight", (d,), view))


def stack(
    config: Settings, bos: int | None, biased: str, activation: str, gain: View | None = None, partial: bool = False
) -> Blueprint:
    """`biased` has a letter for each of q, k, v, o and the MLP (m) that has a bias.

    `partial` says whether the family heeds partial_rotary_factor.
    """
    d, n_heads = config.size("hidden_size", 4096), config.heads("num_attention_heads", 32)
    d_head = config.size("head_dim", d // n_heads, most=MAX_D_HEAD)
    d_mlp, n_shared = config.size("intermediate_size"), config.shared_heads("num_key_value_heads", n_heads)
    d_vocab, n_ctx = config.size("vocab_size"), config.size("max_position_embeddings", most=2**40)
    turn = rotary(rope_settings(config), d_head, n_ctx, partial)

    def layer(i: int) -> DecoderLayer[Param]:
        at = f"layers.{i}"
        counts = {"q": n_heads, "k": n_shared, "v": n_shared}
        q, k, v = (linear(f"{at}.self_attn.{p}_proj", n * d_head, d, p in biased) for p, n in counts.items())
        o = linear(f"{at}.self_attn.o_proj", d, n_heads * d_head, "o" in biased)
        up, gate = (linear(f"{at}.mlp.{name}_proj", d_mlp, d, "m" in biased) for name in ("up", "gate"))
        down = linear(f"{at}.mlp.down_proj", d, d_mlp, "m" in biased)
        first, second = (rms_norm(config, f"{at}.{name}_layernorm", d, gain) for name in ("input", "post_attention"))
        attention = Attention(first, q, k, v, o, n_heads, d_head, d_head**-0.5, turn)
        return DecoderLayer(attention, FeedForward(second, up, down, activation, gate))

    embed = Param("embed_tokens.weight", (d_vocab, d))
    layers = tuple(map(layer, config.layers("num_hidden_layers", 32)))
    unembed = unembedding(embed, config.flag("tie_word_embeddings"))
    network = Network(embed, layers, rms_norm(config, "norm", d, gain), unembed, d, d_vocab, n_ctx)
    return Blueprint(network, bos, prefix=r"model\.", ignored=r".*\.inv_freq")


def each_attention(plan: Blueprint, change: Callable[[int, Attention[Param]], Attention[Param]]) -> Blueprint:
    layers = tuple(replace(x, attention=change(i, x.attention)) for i, x in enumerate(plan.network.layers))
    return replace(plan, network=replace(plan.network, layers=layers))


def with_head_norms(config: Settings, plan: Blueprint, gain: View | None = None) -> Blueprint:
    def change(i: int, attention: Attention[Param]) -> Attention[Param]:
        q, k = (rms_norm(config, f"layers.{i}.self_attn.{p}_norm", attention.d_head, gain) for p in "qk")
        return replace(attention, q_norm=q, k_norm=k)

    return each_attention(plan, change)


def read(config: Settings) -> Blueprint:
    config = config.with_defaults(vocab_size=32000, intermediate_size=11008, max_position_embeddings=2048)
    biased = "qkvo" * config.flag("attention_bias") + "m" * config.flag("mlp_bias")
    return stack(config, 1, biased, config.activation("hidden_act", "silu"))


def read_mistral(config: Settings) -> Blueprint:
    config = config.with_defaults(
        vocab_size=32000,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    )
    plan, window = stack(config, 1, "", config.activation("hidden_act", "silu")), config.optional_size("sliding_window")
    config.refuse("Mistral layers of several kinds", config.get("layer_types") is not None)
    return each_attention(plan, lambda _, attention: replace(attention, window=window))
