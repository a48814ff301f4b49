"""Write tiny dictionaries with their makers' libraries, and record what those compute from one input.

    SPARSIFY_DISABLE_TRITON=1 python tests/data/dictionaries/make.py

Run it in an environment of its own, with sae-lens 6.60.9 and eai-sparsify 1.3.3. It does not import pathalg.
"""

import json
import shutil
from pathlib import Path

import torch
from sae_lens import SAE
from sae_lens.registry import get_sae_class, get_sae_training_class
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import save_file
from sparsify import SparseCoder, SparseCoderConfig

HERE = Path(__file__).parent
D_MODEL, N_FEATURES, K = 24, 40, 5
TRANSCODER = {"d_out": D_MODEL, "apply_b_dec_to_input": False}

# folder: architecture, hook read, hook written, settings
SAELENS = {
    "standard": ("standard", "0.hook_resid_pre", None, {}),
    "no-input-bias": ("standard", "1.hook_resid_pre", None, {"apply_b_dec_to_input": False}),
    "constant-norm": ("standard", "0.hook_resid_post", None, {"normalize_activations": "constant_norm_rescale"}),
    "gated": ("gated", "0.hook_resid_mid", None, {}),
    "jumprelu": ("jumprelu", "1.hook_resid_post", None, {}),
    "topk": ("topk", "0.hook_mlp_out", None, {"k": K}),
    "topk-rescaled": ("topk", "1.hook_mlp_out", None, {"k": K, "rescale_acts_by_decoder_norm": True}),
    "topk-layer-norm": ("topk", "1.hook_resid_mid", None, {"k": K, "normalize_activations": "layer_norm"}),
    "abstopk": ("abstopk", "0.hook_resid_post", None, {"k": K}),
    "abstopk-rescaled": ("abstopk", "1.hook_resid_pre", None, {"k": K, "rescale_acts_by_decoder_norm": True}),
    "batchtopk": ("batchtopk", "0.hook_resid_post", None, {"k": K}),
    "transcoder": ("transcoder", "0.mlp.hook_in", "0.hook_mlp_out", TRANSCODER),
    "skip-transcoder": ("skip_transcoder", "1.hook_resid_mid", "1.mlp.hook_out", TRANSCODER),
    "jumprelu-transcoder": ("jumprelu_transcoder", "1.ln2.hook_normalized", "1.hook_mlp_out", TRANSCODER),
    "jumprelu-skip-transcoder": (
        "jumprelu_skip_transcoder",
        "0.mlp.hook_in",
        "0.hook_mlp_out",
        TRANSCODER | {"normalize_activations": "constant_norm_rescale"},
    ),
}
LATER = {
    "topk-transcoder": ("topk_transcoder", "0.ln2.hook_out", "0.mlp.hook_out", TRANSCODER | {"k": K}),
    "topk-skip-transcoder": (
        "topk_skip_transcoder",
        "1.ln2.hook_in",
        "1.ln2_post.hook_out",
        TRANSCODER | {"k": K, "rescale_acts_by_decoder_norm": True},
    ),
}
# Folders are named for modules: `h` is GPT-2's list of blocks, and `layers` that of most other families.
SPARSIFY = {
    "topk/layers.0": {},
    "topk/layers.1": {},
    "groupmax/h.0.mlp": {"activation": "groupmax"},
    "transcoder/layers.1.mlp": {"transcode": True},
    "skip/layers.0.mlp": {"transcode": True, "skip_connection": True},
}


def scramble(module):
    """Noise on every parameter, so that none can be left out unnoticed. Some thresholds are negative."""
    for name, parameter in module.named_parameters():
        parameter.copy_(0.3 * torch.randn_like(parameter) + (0.3 if "threshold" in name else 0))
    return module


def write_saelens(folder, x, architecture, hook, hook_out, settings):
    metadata = SAEMetadata(hook_name=f"blocks.{hook}", hook_name_out=hook_out and f"blocks.{hook_out}")
    if "hook_normalized" in hook:
        metadata.model_from_pretrained_kwargs = {"fold_ln": True}
    training = architecture == "batchtopk"
    kind, config = (get_sae_training_class if training else get_sae_class)(architecture)
    sae = scramble(kind(config(d_in=D_MODEL, d_sae=N_FEATURES, metadata=metadata, **settings)))
    if training:
        sae.topk_threshold.fill_(0.7)
    (sae.save_inference_model if training else sae.save_model)(folder)
    sae = SAE.load_from_disk(folder)
    return sae.encode(x), sae(x)


def write_sparsify(folder, x, settings):
    scramble(SparseCoder(D_MODEL, SparseCoderConfig(num_latents=N_FEATURES, k=K, **settings))).save_to_disk(folder)
    coder = SparseCoder.load_from_disk(folder)
    result = coder(x)
    return torch.zeros(len(x), N_FEATURES).scatter(1, result.latent_indices, result.latent_acts), result.sae_out


def write_later_kinds(x):
    """These have a seed of their own."""
    torch.manual_seed(1)
    made = {f"saelens/{name}": write_saelens(HERE / "saelens" / name, x, *spec) for name, spec in LATER.items()}
    made["saelens/old-signed"] = write_old_saelens(
        HERE / "saelens/old-signed",
        x,
        "topk",
        hook_name="blocks.0.hook_resid_post",
        activation_fn_str="topk",
        activation_fn_kwargs={"k": 3, "signed": True},
    )
    return made


def write_old_saelens(folder, x, source, **fields):
    """A config in the flat form that came before version 6, which the library still reads but no longer writes."""
    shutil.copytree(HERE / "saelens" / source, folder)
    config = {"d_in": D_MODEL, "d_sae": N_FEATURES, "dtype": "torch.float32", **fields}
    (folder / "cfg.json").write_text(json.dumps(config))
    sae = SAE.load_from_disk(folder)
    return sae.encode(x), sae(x)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    x = 1.5 * torch.randn(8, D_MODEL) + 0.5
    x[0] *= 1e-4  # small enough for a normalisation's epsilon to matter, and for few features to fire
    for maker in ("saelens", "sparsify"):
        shutil.rmtree(HERE / maker, ignore_errors=True)
    made = {f"saelens/{name}": write_saelens(HERE / "saelens" / name, x, *spec) for name, spec in SAELENS.items()}
    made |= {f"sparsify/{name}": write_sparsify(HERE / "sparsify" / name, x, spec) for name, spec in SPARSIFY.items()}
    made["saelens/old-standard"] = write_old_saelens(
        HERE / "saelens/old-standard", x, "standard", hook_point="blocks.1.hook_resid_pre", normalize_activations=False
    )
    made["saelens/old-topk"] = write_old_saelens(
        HERE / "saelens/old-topk",
        x,
        "topk",
        architecture="standard",
        hook_name="blocks.0.hook_resid_post",
        activation_fn_str="topk",
        activation_fn_kwargs={"k": 3},
        normalize_activations="layer_norm",
        sae_lens_version="3.12.0",
    )
    made |= write_later_kinds(x)
    expected = {"x": x}
    for name, (activations, output) in made.items():
        expected |= {f"{name}:activations": activations.contiguous(), f"{name}:output": output.contiguous()}
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
