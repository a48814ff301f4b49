"""Phi-1, 1.5 and 2. A parallel block with one norm, rotary positions on part of each head, and biases throughout."""

from pathalg.layers.network import Attention, DecoderLayer, FeedForward, Network
from pathalg.loading.blueprint import Blueprint, Param, layer_norm, linear, unembedding
from pathalg.loading.rotary import rope_settings, rotary
from pathalg.loading.settings import MAX_D_HEAD, Settings


def read(config: Settings) -> Blueprint:
    d, n_heads = config.size("hidden_size", 2048), config.heads("num_attention_heads", 32)
    d_head = config.size("head_dim", d // n_heads, most=MAX_D_HEAD)
    d_mlp, n_shared = config.size("intermediate_size", 8192), config.shared_heads("num_key_value_heads", n_heads)
    d_vocab, n_ctx = config.size("vocab_size", 51200), config.size("max_position_embeddings", 2048)
    eps = config.number("layer_norm_eps", 1e-5)
    turn = rotary(rope_settings(config, partial_rotary_factor=0.5), d_head, n_ctx, partial=True)
    config.refuse("a LayerNorm on Q and K (qk_layernorm)", config.flag("qk_layernorm"))

    def layer(i: int) -> DecoderLayer[Param]:
        at = f"layers.{i}"
        norm = layer_norm(f"{at}.input_layernorm", d, eps)
        counts = {"q": n_heads, "k": n_shared, "v": n_shared}
        q, k, v = (linear(f"{at}.self_attn.{p}_proj", n * d_head, d, True) for p, n in counts.items())
        o = linear(f"{at}.self_attn.dense", d, n_heads * d_head, True)
        up, down = linear(f"{at}.mlp.fc1", d_mlp, d, True), linear(f"{at}.mlp.fc2", d, d_mlp, True)
        return DecoderLayer(
            Attention(norm, q, k, v, o, n_heads, d_head, d_head**-0.5, turn),
            FeedForward(norm, up, down, config.activation("hidden_act", "gelu_new")),
        )

    embed = Param("embed_tokens.weight", (d_vocab, d))
    layers = tuple(map(layer, config.layers("num_hidden_layers", 24)))
    unembed = unembedding(embed, config.flag("tie_word_embeddings"), bias=True)
    last = layer_norm("final_layernorm", d, eps)
    network = Network(embed, layers, last, unembed, d, d_vocab, n_ctx, parallel=bool(layers))
    return Blueprint(network, bos=1, prefix=r"model\.", ignored=r".*\.inv_freq")
