"""SAELens: cfg.json and sae_weights.safetensors. From version 6 the site is under `metadata`; before, all is flat."""

import re
from functools import partial
from pathlib import Path

import torch

from pathalg.errors import PathalgError
from pathalg.loading.dictionaries.description import Description, Weights
from pathalg.loading.dictionaries.sources import Source
from pathalg.loading.dictionaries.tensors import Tensors
from pathalg.loading.settings import Settings

_ACTIVATIONS = {
    "standard": "relu",
    "gated": "gated",
    "jumprelu": "jump",
    "topk": "topk",
    "abstopk": "abs_topk",
    "transcoder": "relu",
    "skip_transcoder": "relu",
    "topk_transcoder": "topk",
    "topk_skip_transcoder": "topk",
    "jumprelu_transcoder": "jump",
    "jumprelu_skip_transcoder": "jump",
}
_NORMALISATIONS = {"none": "none", "constant_norm_rescale": "constant_norm", "layer_norm": "layer_norm"}
_RENAMED = {"hook_point": "hook_name", "activation_fn_str": "activation_fn"}

# The releases of SAELens that changed what a hook holds.
_NO_PROCESSING = (3, 19, 2)  # before this, models were loaded with their weights centred and their norms folded
_ALLOWS_LENS_3 = (6, 32)
_NEEDS_LENS_3 = (6, 57)

# What SAELens knows of some repositories from a list of its own, and their configs need not say.
_CENTRED: dict[str, object] = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
_RELEASES: dict[str, dict[str, object]] = {
    "gpt2-small-saes-reformatted": _CENTRED,
    "gpt2-small-feature-splitting-experiment-layer-8": _CENTRED,
    "gpt2-small-mlp-out-saes": _CENTRED,
    "mistral-7b-residual-stream-saes": {"normalize_activations": "constant_norm_rescale"},
}


def describe(source: Source, file: Path, stated: Settings) -> Description:
    config = _flattened(stated, file)
    activation = config.option("architecture", "standard", _ACTIVATIONS, "architecture")
    if config.option("activation_fn", "relu", {"relu": False, "topk": True}, "activation"):
        activation = "abs_topk" if config.flag("signed") else "topk"
    setting = config.get("normalize_activations") or "none"
    if setting in (True, "expected_average_only_in", "covariance_whitening"):
        raise PathalgError(
            f"{config.name} was trained on rescaled inputs (normalize_activations is {setting}), and the scale is not "
            "folded into its weights: load it with SAELens's from_pretrained, and save it again"
        )
    normalisation = config.over({"setting": setting}).option("setting", None, _NORMALISATIONS, "normalisation")
    if config.refusals:
        raise PathalgError(f"{config.name} uses {' and '.join(config.refusals)}: use a dictionary of a supported kind")
    transcoder = "transcoder" in config.get("architecture", "")
    # SAELens labels Gemma Scope 2's input hook_mlp_in, though it comes after the norm. The module's name is right.
    by_module = config.get("hf_hook_name") and "hook_mlp_in" in str(config.get("hook_name", "hook_mlp_in"))
    keys = ["hf_hook_name", "hf_hook_name_out"] if by_module else ["hook_name", "hook_name_out"]
    for key in keys[: 1 + transcoder]:
        if not isinstance(config.get(key), str):
            raise config.error(
                f"{key} should name its site, such as blocks.3.hook_{'mlp_out' if transcoder else 'resid_pre'}"
            )
    if config.flag("is_transcoder") and not transcoder:
        raise config.error("is_transcoder is set, and the architecture is not a transcoder's")
    version, processing = _trainer_version(config), config.section("model_from_pretrained_kwargs")
    processed_by_default = version is not None and version < _NO_PROCESSING
    return Description(
        config.name,
        partial(source.fetch, file),
        partial(_read, config, activation, normalisation),
        config.get(keys[0]),
        config.get(keys[1]) if transcoder else None,
        width=config.size("d_in"),
        centred=processing.flag("center_writing_weights", processed_by_default),
        folded=processing.flag("fold_ln", processed_by_default),
        lens_version=config.optional_size("transformer_lens_version") or _lens_version(config),
    )


def _flattened(stated: Settings, file: Path) -> Settings:
    """Old and new configs in one form."""
    fields = {**stated.fields, **{new: stated.fields[old] for old, new in _RENAMED.items() if old in stated.fields}}
    fields = {**stated.section("activation_fn_kwargs").fields, **fields, **stated.section("metadata").fields}
    for folder in file.parts:
        fields |= _RELEASES.get(folder.lower().rpartition("--")[2], {})  # the hub's cache writes owner--repository
    return stated.over(fields)


def _trainer_version(config: Settings) -> tuple[int, ...] | None:
    """The version of SAELens whose trainer loaded the model, if one did. It always records the model's name."""
    if not config.get("model_name"):
        return None
    if "hook_point" in config.fields:  # renamed in version 3
        return (2,)
    # A dictionary converted from another maker's has a null here, and the version that saved it says nothing.
    return _version(config.fields.get("sae_lens_training_version", config.get("sae_lens_version")))


def _lens_version(config: Settings) -> int | None:
    """The version of TransformerLens, where that of SAELens allows only one meaning of its hooks."""
    version = _version(config.get("sae_lens_training_version") or config.get("sae_lens_version"))
    if config.get("model_class_name") == "TransformerBridge" or (version and version >= _NEEDS_LENS_3):
        return 3
    return 2 if version and version < _ALLOWS_LENS_3 else None


def _version(text: object) -> tuple[int, ...] | None:
    return tuple(int(number) for number in re.findall(r"[0-9]{1,9}", str(text))[:3]) or None


def _read(config: Settings, activation: str, normalisation: str, tensors: Tensors) -> Weights:
    architecture = config.get("architecture", "standard")
    d_model, n_features = tensors.d_model, tensors.count_features("W_dec")
    if config.size("d_sae", n_features) != n_features:
        raise tensors.error(f"there are {n_features} features, and the config says {config.get('d_sae')}")
    for key in ("scaling_factor", "finetuning_scaling_factor"):
        if key in tensors and not torch.allclose(tensors.take(key, n_features).float(), torch.ones(())):
            raise PathalgError(f"{config.name} is fine-tuned (its {key} is not 1): use the SAE from before fine-tuning")
    weights: Weights = {
        "n_features": n_features,
        "activation": activation,
        "normalisation": normalisation,
        "W_enc": tensors.take("W_enc", d_model, n_features).T,
        "b_enc": tensors.take("b_mag" if activation == "gated" else "b_enc", n_features),
        "W_dec": tensors.take("W_dec", n_features, d_model),
        "b_dec": tensors.take("b_dec", d_model),
    }
    if "transcoder" not in architecture and config.flag("apply_b_dec_to_input", True):
        weights["b_in"] = weights["b_dec"]
    if "skip" in architecture:
        weights["W_skip"] = tensors.take("W_skip", d_model, d_model)
    if activation == "gated":
        weights["gate_bias"] = tensors.take("b_gate", n_features)
        weights["gain"] = tensors.take("r_mag", n_features).double().exp()
        tensors.left.pop("b_enc", None)  # some versions save one, and none uses it
    elif activation == "jump" and "log_threshold" in tensors:
        weights["threshold"] = tensors.take("log_threshold", n_features).double().exp()
    elif activation == "jump":
        weights["threshold"] = tensors.take_threshold("threshold", n_features).clamp(min=0)  # it has a ReLU too
    elif activation in ("topk", "abs_topk"):
        weights["k"] = config.size("k", most=n_features)
        if config.flag("rescale_acts_by_decoder_norm"):
            norms = torch.cat([rows.double().norm(dim=-1) for rows in weights["W_dec"].split(1024)])
            if not norms.isfinite().all():
                raise tensors.error("W_dec has NaN or infinite values")
            inverse = torch.where(norms > 0, 1 / norms, 0)
            weights |= {"gain": norms, "b_enc": weights["b_enc"] * norms, "decoder_gain": inverse}
    return weights
