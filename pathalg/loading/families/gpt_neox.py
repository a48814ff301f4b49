"""GPT-NeoX and Pythia. Q, K and V are interleaved by head, and rotary positions turn part of each head."""

from pathalg.errors import brief, warn
from pathalg.layers.network import Attention, FeedForward, Layer, Linear, Network
from pathalg.loading.blueprint import Blueprint, Param, View, layer_norm, linear, unembedding
from pathalg.loading.rotary import rope_settings, rotary
from pathalg.loading.settings import Settings


def _rope(config: Settings) -> Settings:
    aliased = config.with_aliases(rotary_emb_base="rope_theta", rotary_pct="partial_rotary_factor")
    rope = rope_settings(aliased, partial_rotary_factor=0.25)
    nested = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for key, own, default in (("rope_theta", "rotary_emb_base", 10_000), ("partial_rotary_factor", "rotary_pct", 0.25)):
        if config.get(key, default) != default and config.get(own) is None and nested.get(key) is None:
            warn(
                f"{config.name}'s config gives {key} only at its top level. pathalg uses its {brief(config.get(key))}, "
                f"but transformers 5 ignores it there and uses {default}: name it {own}, so that the two agree"
            )
    return rope


def read(config: Settings) -> Blueprint:
    d, n_heads = config.size("hidden_size", 6144), config.heads("num_attention_heads", 64)
    d_head, d_mlp = config.d_head(d, n_heads), config.size("intermediate_size", 24576)
    d_vocab, n_ctx = config.size("vocab_size", 50432), config.size("max_position_embeddings", 2048)
    eps, bias = config.number("layer_norm_eps", 1e-5), config.flag("attention_bias", True)
    rope = _rope(config)
    turn = rotary(rope, d_head, n_ctx, partial=True)

    def third(j: int) -> View:
        return lambda w: w.unflatten(0, (n_heads, 3, d_head))[:, j].flatten(0, 1)

    def layer(i: int) -> Layer[Param]:
        at = f"layers.{i}"
        q, k, v = (linear(f"{at}.attention.query_key_value", 3 * d, d, bias, third(j)) for j in range(3))
        o = linear(f"{at}.attention.dense", d, d, bias)
        up, down = linear(f"{at}.mlp.dense_h_to_4h", d_mlp, d, True), linear(f"{at}.mlp.dense_4h_to_h", d, d_mlp, True)
        first, second = (layer_norm(f"{at}.{name}_layernorm", d, eps) for name in ("input", "post_attention"))
        return Layer(
            Attention(first, q, k, v, o, n_heads, d_head, d_head**-0.5, turn),
            FeedForward(second, up, down, config.activation("hidden_act", "gelu")),
        )

    embed = Param("embed_in.weight", (d_vocab, d))
    layers = tuple(map(layer, config.layers("num_hidden_layers", 44)))
    in_memory = unembedding(embed, config.flag("tie_word_embeddings")).weight
    unembed = Linear(Param("embed_out.weight", embed.shape, tied=in_memory))
    norm, parallel = layer_norm("final_layer_norm", d, eps), config.flag("use_parallel_residual", True)
    network = Network(embed, layers, norm, unembed, d, d_vocab, n_ctx, parallel=parallel and bool(layers))
    return Blueprint(network, bos=0, prefix=r"gpt_neox\.", ignored=r".*(attention\.(masked_)?bias|\.inv_freq)")
