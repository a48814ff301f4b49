"""Any of transformers' causal model types, shrunk, with random weights that make every part matter."""

import dataclasses
from functools import cache

import torch
import transformers

_NAMES = {
    64: "vocab_size vocab_size_per_layer_input unpadded_vocab_size max_position_embeddings n_positions max_seq_len "
    "max_target_positions context_length",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width embedding_dim "
    "attention_hidden_size input_embedding_size output_embedding_size moe_latent_size",
    24: "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    12: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size share_expert_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_kv_heads linear_num_key_heads linear_num_value_heads index_n_heads "
    "swa_num_attention_heads swa_num_key_value_heads "
    "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size time_step_rank "
    "mamba_dt_rank chunk_size mamba_chunk_size",
    8: "head_dim v_head_dim d_head kv_channels dim_head global_head_dim linear_key_head_dim linear_value_head_dim "
    "attention_head_dim index_head_dim swa_head_dim hidden_size_per_layer_input kv_lora_rank q_lora_rank o_lora_rank "
    "laurel_rank linear_head_dim",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    5: "sliding_window attention_window_size attention_chunk_size window_size",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts num_hidden_layers n_layer n_layers num_layers decoder_layers "
    "encoder_layers o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers bos_token_id eos_token_id",
    0: "pad_token_id num_nextn_predict_layers",
}
SMALL = {name: size for size, names in _NAMES.items() for name in names.split()}
SMALL |= {"is_decoder": True, "causal": True}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_GEMMA = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": _GEMMA | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA | {"enable_moe_block": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 4},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 12},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zamba": {"num_hidden_layers": 5, "attn_layer_period": 1, "attn_layer_offset": 0, "attention_hidden_size": 64},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


class TooLarge(Exception):
    pass


def config(kind, **changes):
    return _shrunk(transformers.CONFIG_MAPPING[kind], changes)


def _shrunk(made, changes):
    fields = {field.name for field in dataclasses.fields(made)}
    settings = {name: SMALL[name] for name in fields & SMALL.keys()}
    for name, part in made.sub_configs.items():
        if part is transformers.AutoConfig:
            default = getattr(made(), name)
            part = None if default is None else type(default)
        if part is not None:
            settings[name] = _shrunk(part, {})
    if "layer_types" in fields and len(kinds := list(dict.fromkeys(made().layer_types or ()))) == 2:
        settings["layer_types"] = kinds
    return made(**settings | OWN.get(made.model_type, {}) | changes)


def build(settings):
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").num_parameters()
    if size > 30_000_000:
        raise TooLarge(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").float().eval()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.nan_to_num(0.0).clamp(-4, 4) + 0.15 * torch.randn_like(parameter)
    return model.requires_grad_(False)


@cache
def oracle(kind):
    return build(config(kind))
