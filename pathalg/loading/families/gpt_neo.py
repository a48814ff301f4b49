"""GPT-Neo and TinyStories. Scores are not scaled, and local layers alternate with global ones."""

from pathalg.layers.network import Attention, DecoderLayer, FeedForward, Network
from pathalg.loading.blueprint import Blueprint, Param, layer_norm, linear, unembedding
from pathalg.loading.settings import Settings


def read(config: Settings) -> Blueprint:
    config = config.with_aliases(num_attention_heads="num_heads", num_hidden_layers="num_layers")
    d, n_heads = config.size("hidden_size", 2048), config.heads("num_heads", 16)
    d_head, d_mlp = config.d_head(d, n_heads), config.size("intermediate_size", 4 * d)
    d_vocab, n_ctx = config.size("vocab_size", 50257), config.size("max_position_embeddings", 2048)
    eps, indices = config.number("layer_norm_epsilon", 1e-5), config.layers("num_layers", 24)
    try:
        runs = config.get("attention_types", [[["global", "local"], 12]])
        kinds = [kind for names, times in runs for _ in range(min(times, len(indices) + 1)) for kind in names]
    except (TypeError, ValueError):
        raise config.error('attention_types should be like [[["global", "local"], 12]]') from None
    # As in transformers, a list of each layer's kind overrides the runs that it was made from.
    listed = config.over({"attention_layers": config.get("attention_layers", kinds)})
    windows = listed.windows("attention_layers", [False] * len(indices), config.size("window_size", 256))

    def layer(i: int) -> DecoderLayer[Param]:
        q, k, v, o = (linear(f"h.{i}.attn.attention.{n}_proj", d, d, n == "out") for n in ("q", "k", "v", "out"))
        up, down = linear(f"h.{i}.mlp.c_fc", d_mlp, d, True), linear(f"h.{i}.mlp.c_proj", d, d_mlp, True)
        return DecoderLayer(
            Attention(layer_norm(f"h.{i}.ln_1", d, eps), q, k, v, o, n_heads, d_head, 1.0, window=windows[i]),
            FeedForward(
                layer_norm(f"h.{i}.ln_2", d, eps), up, down, config.activation("activation_function", "gelu_new")
            ),
        )

    embed, pos = Param("wte.weight", (d_vocab, d)), Param("wpe.weight", (n_ctx, d))
    unembed = unembedding(embed, config.flag("tie_word_embeddings", True))
    network = Network(embed, tuple(map(layer, indices)), layer_norm("ln_f", d, eps), unembed, d, d_vocab, n_ctx, pos)
    return Blueprint(network, bos=50256, prefix=r"transformer\.", ignored=r".*\.attention\.(masked_)?bias")
