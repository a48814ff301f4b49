"""OPT. Positions are stored from row 2 on, and a layer's `final_layer_norm` is its MLP's norm."""

from pathalg.layers.network import Attention, DecoderLayer, FeedForward, Network, Norm
from pathalg.loading.blueprint import Blueprint, Param, layer_norm, linear, unembedding
from pathalg.loading.settings import Settings


def read(config: Settings) -> Blueprint:
    d, n_heads = config.size("hidden_size", 768), config.heads("num_attention_heads", 12)
    d_head, d_mlp = config.d_head(d, n_heads), config.size("ffn_dim", 3072)
    d_vocab, n_ctx = config.size("vocab_size", 50272), config.size("max_position_embeddings", 2048)
    bias = config.flag("enable_bias", True)
    config.refuse("post-LN layers, which have no identity skip", not config.flag("do_layer_norm_before", True))
    config.refuse("embeddings of another width than the stream", config.size("word_embed_proj_dim", d) != d)

    def norm(name: str) -> Norm[Param]:
        return layer_norm(name, d, 1e-5) if config.flag("layer_norm_elementwise_affine", True) else Norm(1e-5, True)

    def layer(i: int) -> DecoderLayer[Param]:
        at = f"layers.{i}"
        q, k, v, o = (linear(f"{at}.self_attn.{name}_proj", d, d, bias) for name in ("q", "k", "v", "out"))
        up, down = linear(f"{at}.fc1", d_mlp, d, bias), linear(f"{at}.fc2", d, d_mlp, bias)
        return DecoderLayer(
            Attention(norm(f"{at}.self_attn_layer_norm"), q, k, v, o, n_heads, d_head, d_head**-0.5),
            FeedForward(norm(f"{at}.final_layer_norm"), up, down, config.activation("activation_function", "relu")),
        )

    embed = Param("embed_tokens.weight", (d_vocab, d))
    layers = tuple(map(layer, config.layers("num_hidden_layers", 12)))
    last = None if config.flag("_remove_final_layer_norm") else norm("final_layer_norm")
    unembed = unembedding(embed, config.flag("tie_word_embeddings", True))
    pos = Param("embed_positions.weight", (n_ctx + 2, d), lambda w: w[2:])
    return Blueprint(
        Network(embed, layers, last, unembed, d, d_vocab, n_ctx, pos), bos=2, prefix=r"(model\.)?decoder\."
    )
