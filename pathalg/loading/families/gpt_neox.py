"""GPT-NeoX and Pythia. Q, K and V are interleaved by head, and rotary positions turn part of each head."""

from pathalg.layers.network import Attention, DecoderLayer, FeedForward, Linear, Network
from pathalg.loading.blueprint import Blueprint, Param, View, layer_norm, linear, unembedding
from pathalg.loading.rotary import rope_settings, rotary
from pathalg.loading.settings import Settings


def _rope(config: Settings) -> Settings:
    """This family has its own names for the base and the share, and transformers ignores the usual ones."""
    own = {"rope_theta": config.get("rotary_emb_base"), "partial_rotary_factor": config.get("rotary_pct")}
    return rope_settings(config.over({**config.fields, **own}), partial_rotary_factor=0.25)


def read(config: Settings) -> Blueprint:
    d, n_heads = config.size("hidden_size", 6144), config.heads("num_attention_heads", 64)
    d_head, d_mlp = config.d_head(d, n_heads), config.size("intermediate_size", 24576)
    d_vocab, n_ctx = config.size("vocab_size", 50432), config.size("max_position_embeddings", 2048)
    eps, bias = config.number("layer_norm_eps", 1e-5), config.flag("attention_bias", True)
    rope = _rope(config)
    turn = rotary(rope, d_head, n_ctx, partial=True)

    def third(j: int) -> View:
        return lambda w: w.unflatten(0, (n_heads, 3, d_head))[:, j].flatten(0, 1)

    def layer(i: int) -> DecoderLayer[Param]:
        at = f"layers.{i}"
        q, k, v = (linear(f"{at}.attention.query_key_value", 3 * d, d, bias, third(j)) for j in range(3))
        o = linear(f"{at}.attention.dense", d, d, bias)
        up, down = linear(f"{at}.mlp.dense_h_to_4h", d_mlp, d, True), linear(f"{at}.mlp.dense_4h_to_h", d, d_mlp, True)
        first, second = (layer_norm(f"{at}.{name}_layernorm", d, eps) for name in ("input", "post_attention"))
        return DecoderLayer(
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
