"""GPT-J. A parallel block with one norm, rotary positions on adjacent pairs, and a bias on the logits."""

from pathalg.layers.network import Attention, DecoderLayer, FeedForward, Network, RotarySettings
from pathalg.loading.blueprint import Blueprint, Param, layer_norm, linear, unembedding
from pathalg.loading.families.gpt2 import ALIASES
from pathalg.loading.rotary import frequencies
from pathalg.loading.settings import Settings


def read(config: Settings) -> Blueprint:
    config = config.with_aliases(**ALIASES)
    d, n_heads = config.size("n_embd", 4096), config.heads("n_head", 16)
    d_head, d_mlp = config.d_head(d, n_heads), config.size("n_inner", 4 * d)
    d_vocab, n_ctx = config.size("vocab_size", 50400), config.size("n_positions", 2048)
    eps = config.number("layer_norm_epsilon", 1e-5)
    width = config.with_defaults(rotary_dim=64).size("rotary_dim", d)
    turn = RotarySettings(frequencies(config, 10_000.0, width, d_head), adjacent=True)

    def layer(i: int) -> DecoderLayer[Param]:
        norm = layer_norm(f"h.{i}.ln_1", d, eps)
        q, k, v, o = (linear(f"h.{i}.attn.{name}_proj", d, d, False) for name in ("q", "k", "v", "out"))
        up, down = linear(f"h.{i}.mlp.fc_in", d_mlp, d, True), linear(f"h.{i}.mlp.fc_out", d, d_mlp, True)
        return DecoderLayer(
            Attention(norm, q, k, v, o, n_heads, d_head, d_head**-0.5, turn),
            FeedForward(norm, up, down, config.activation("activation_function", "gelu_new")),
        )

    embed = Param("wte.weight", (d_vocab, d))
    layers = tuple(map(layer, config.layers("n_layer", 28)))
    unembed = unembedding(embed, config.flag("tie_word_embeddings"), bias=True)
    network = Network(embed, layers, layer_norm("ln_f", d, eps), unembed, d, d_vocab, n_ctx, parallel=True)
    return Blueprint(network, bos=50256, prefix=r"transformer\.", ignored=r".*\.attn\.((masked_)?bias|embed_positions)")
