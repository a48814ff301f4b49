"""GPT-2. Its matrices are stored [in, out], and `c_attn` holds all Q, then all K, then all V."""

from pathalg.layers.network import Attention, DecoderLayer, FeedForward, Linear, Network
from pathalg.loading.blueprint import Blueprint, Param, layer_norm, unembedding
from pathalg.loading.settings import Settings

ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def read(config: Settings) -> Blueprint:
    config = config.with_aliases(**ALIASES)
    d, n_heads = config.size("n_embd", 768), config.heads("n_head", 12)
    d_head, d_mlp = config.d_head(d, n_heads), config.size("n_inner", 4 * d)
    d_vocab, n_ctx = config.size("vocab_size", 50257), config.size("n_positions", 1024)
    eps = config.number("layer_norm_epsilon", 1e-5)

    def conv(name: str, d_in: int, d_out: int, part: slice = slice(None)) -> Linear[Param]:
        weight = Param(f"{name}.weight", (d_in, d_out), lambda w: w.T[part])
        return Linear(weight, Param(f"{name}.bias", (d_out,), lambda b: b[part]))

    def layer(i: int) -> DecoderLayer[Param]:
        scale = d_head**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        scale /= i + 1 if config.flag("scale_attn_by_inverse_layer_idx") else 1
        q, k, v = (conv(f"h.{i}.attn.c_attn", d, 3 * d, slice(j * d, (j + 1) * d)) for j in range(3))
        o = conv(f"h.{i}.attn.c_proj", d, d)
        up, down = conv(f"h.{i}.mlp.c_fc", d, d_mlp), conv(f"h.{i}.mlp.c_proj", d_mlp, d)
        return DecoderLayer(
            Attention(layer_norm(f"h.{i}.ln_1", d, eps), q, k, v, o, n_heads, d_head, scale),
            FeedForward(
                layer_norm(f"h.{i}.ln_2", d, eps), up, down, config.activation("activation_function", "gelu_new")
            ),
        )

    embed = Param("wte.weight", (d_vocab, d))
    layers = tuple(map(layer, config.layers("n_layer", 12)))
    unembed = unembedding(embed, config.flag("tie_word_embeddings", True))
    pos = Param("wpe.weight", (n_ctx, d))
    network = Network(embed, layers, layer_norm("ln_f", d, eps), unembed, d, d_vocab, n_ctx, pos)
    return Blueprint(network, bos=50256, prefix=r"transformer\.", ignored=r"h\.\d+\.attn\.(masked_)?bias")
