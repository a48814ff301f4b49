"""TransformerLens checkpoints: a config with no `model_type`, and matrices stored [head, in, out]."""

from dataclasses import replace
from typing import Any

from pathalg.layers.network import Attention, DecoderLayer, FeedForward, Linear, Network, Norm, RotarySettings
from pathalg.loading.blueprint import Blueprint, Param, View
from pathalg.loading.rotary import frequencies
from pathalg.loading.settings import MAX_D_HEAD, Settings

_UNSUPPORTED = {
    "use_qk_norm": "Q and K norms",
    "use_normalization_before_and_after": "norms on branch outputs",
    "post_embedding_ln": "a norm after the embedding",
    "use_NTK_by_parts_rope": "rescaled rotary positions",
    "use_yarn_rope": "rescaled rotary positions",
    "use_dynamic_ntk_rope": "rescaled rotary positions",
    "rotary_base_local": "a second rotary base",
    "use_logn_attn": "queries scaled by their position",
    "clip_qkv": "clipped queries, keys and values",
    "use_attention_sinks": "attention sinks",
    "rmsnorm_uses_offset": "gains that are stored less 1",
    "load_in_4bit": "quantised weights",
    "quantization_method": "quantised weights",
}


# A gated MLP of TransformerLens 2 and 3 has no b_gate, and computes (act(x W_gate) · x W_in + b_in) W_out + b_out,
# so its b_in belongs with b_out. Version 4 gives each projection an ordinary bias, and then stores b_gate too.
def _gated_b_in(b_in: Any, b_gate: Any) -> Any:
    return b_in.new_zeros(b_in.shape) if b_gate is None else b_in


def _gated_b_out(b_out: Any, b_gate: Any, b_in: Any, down: Any) -> Any:
    return b_out + down.to(b_in) @ b_in if b_gate is None and b_in is not None else b_out


def read(config: Settings) -> Blueprint:
    if config.get("d_model") is None:
        raise config.error(
            "there is no model_type, as Hugging Face models have, and no d_model, as TransformerLens's do"
        )
    d, indices = config.size("d_model"), config.layers("n_layers")
    d_head, d_vocab, n_ctx = config.size("d_head", most=MAX_D_HEAD), config.size("d_vocab"), config.size("n_ctx")
    n_heads = d // d_head if config.get("n_heads", -1) == -1 else config.heads("n_heads")
    n_shared, biases = config.shared_heads("n_key_value_heads", n_heads), config.flag("biases", True)
    for key, what in _UNSUPPORTED.items():
        config.refuse(f"{what} ({key})", bool(config.get(key)))
    config.refuse("rescaled rotary positions (rotary_scaling_factor)", config.get("rotary_scaling_factor", 1) != 1)
    post_norm = str(config.get("original_architecture")).startswith(("Olmo2", "Olmo3"))
    config.refuse("norms on branch outputs (original_architecture)", post_norm)
    config.refuse("attention in both directions", config.get("attention_dir", "causal") != "causal")
    config.refuse("an output vocabulary of its own", config.get("d_vocab_out", -1) not in (-1, d_vocab))

    norms = {"LN": "LN", "LNPre": "LNPre", "RMS": "RMS", "RMSPre": "RMSPre", None: ""}
    spelt = config.with_defaults(normalization_type=config.fields.get("normalization", "LN"))
    kind = spelt.option("normalization_type", None, norms, "norm")
    places = {name: name for name in ("standard", "shortformer", "rotary")}
    default = "shortformer" if config.flag("shortformer_pos") else "standard"
    placing = config.option("positional_embedding_type", default, places, "position type")
    turn = None
    if placing == "rotary":
        turned = frequencies(config, config.number("rotary_base", 10_000), config.size("rotary_dim", d_head), d_head)
        turn = RotarySettings(turned, config.flag("rotary_adjacent_pairs"))
    kinds = "attn_types" if config.flag("use_local_attn") else ""
    windows = config.windows(kinds, [False] * len(indices), config.optional_size("window_size") if kinds else None)

    def optional(key: str) -> float | None:
        """TransformerLens writes -1 for none."""
        return None if config.get(key, -1) in (-1, 0) else config.number(key)

    def norm(name: str, kind: str) -> Norm[Param] | None:
        gain = None if kind.endswith("Pre") else Param(f"{name}.w", (d,))
        bias = Param(f"{name}.b", (d,)) if kind == "LN" else None
        return Norm(config.number("eps", 1e-5), kind.startswith("LN"), gain, bias) if kind else None

    def linear(at: str, name: str, shape: tuple[int, ...], view: View, hidden: str = "") -> Linear[Param]:
        stored = (shape[0], shape[2]) if name in ("Q", "K", "V") else shape[-1:]
        bias = Param(f"{at}.{hidden}b_{name}", stored, lambda b: b.flatten(), optional=True)
        return Linear(Param(f"{at}.{hidden}W_{name}", shape, view), bias if biases else None)

    def attention(i: int) -> Attention[Param]:
        at, hidden = f"blocks.{i}.attn", "_" * (config.get("n_key_value_heads") is not None)
        q = linear(at, "Q", (n_heads, d, d_head), lambda w: w.mT.flatten(0, 1))
        k, v = (linear(at, p, (n_shared, d, d_head), lambda w: w.mT.flatten(0, 1), hidden) for p in "KV")
        o = linear(at, "O", (n_heads, d_head, d), lambda w: w.flatten(0, 1).T)
        scale = 1 / (optional("attn_scale") or d_head**0.5) if config.flag("use_attn_scale", True) else 1.0
        scale /= i + 1 if config.flag("scale_attn_by_inverse_layer_idx") else 1
        first, cap = norm(f"blocks.{i}.ln1", kind), optional("attn_scores_soft_cap")
        return Attention(first, q, k, v, o, n_heads, d_head, scale, turn, windows[i], cap)

    def mlp(i: int) -> FeedForward[Param]:
        at, d_mlp = f"blocks.{i}.mlp", config.size("d_mlp", 4 * d)
        up, down = linear(at, "in", (d, d_mlp), lambda w: w.T), linear(at, "out", (d_mlp, d), lambda w: w.T)
        gate = linear(at, "gate", (d, d_mlp), lambda w: w.T) if config.flag("gated_mlp") else None
        if gate and gate.bias and up.bias and down.bias:
            b_in = up.bias
            up = replace(up, bias=replace(b_in, view=_gated_b_in, others=(gate.bias,)))
            down = replace(down, bias=replace(down.bias, view=_gated_b_out, others=(gate.bias, b_in, down.weight)))
        return FeedForward(norm(f"blocks.{i}.ln2", kind), up, down, config.activation("act_fn", None), gate)

    attention_only = config.flag("attn_only")
    network = Network(
        Param("embed.W_E", (d_vocab, d)),
        tuple(DecoderLayer(attention(i), None if attention_only else mlp(i)) for i in indices),
        norm("ln_final", kind.replace("LN", "RMS") if config.flag("final_rms") else kind),
        linear("unembed", "U", (d, d_vocab), lambda w: w.T),
        d,
        d_vocab,
        n_ctx,
        pos=None if turn else Param("pos_embed.W_pos", (n_ctx, d)),
        shortformer=placing == "shortformer",
        parallel=config.flag("parallel_attn_mlp") and not attention_only,
        cap=optional("output_logits_soft_cap"),
    )
    unused = r"|blocks\.\d+\.ln2\..*" if attention_only else ""
    return Blueprint(network, bos=None, ignored=r"blocks\.\d+\.attn\.(mask|IGNORE|rotary_sin|rotary_cos)" + unused)
