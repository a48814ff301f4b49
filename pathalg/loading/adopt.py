"""Models that are already in memory. Each is checked against its own output and then copied, and is never changed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from pathalg.errors import NoFamily, PathalgError, brief
from pathalg.files import reason
from pathalg.isolation import plain_torch
from pathalg.loading import probe
from pathalg.loading.adapters import unwrapped
from pathalg.loading.blueprint import Blueprint
from pathalg.loading.bridge import is_bridge, read_bridge
from pathalg.loading.checkpoint import Stored, assemble, check_tensors, stored_from
from pathalg.loading.families import blueprint
from pathalg.loading.settings import Settings
from pathalg.loading.tampering import hooks, replaced_forwards, swapped_modules
from pathalg.text import visible


class Adopted(NamedTuple):
    config: Settings
    stored: dict[str, Stored]
    rounded: dict[str, torch.dtype]  # the constants that it keeps in 16 bits
    tokenizer: object  # its own, or the name that it was loaded by, or None


@plain_torch()
def adopt(model: Any, name: str | None = None, fields: Mapping[str, Any] | None = None) -> Adopted:
    """`fields` stand in for the model's own config. A model that no family describes exactly raises `NoFamily`."""
    own: Any = getattr(model, "cfg", None) or getattr(model, "config", None)
    if not isinstance(model, torch.nn.Module) or (own is None and fields is None):
        raise PathalgError(
            f"cannot load {brief(model, 40)}: give a name, a folder, a shape such as '2x4', "
            "a transformers causal language model or a TransformerLens model"
        )
    plain = getattr(model, "_orig_mod", model) if hasattr(model, "cfg") else unwrapped(model)
    loaded_by = getattr(own, "_name_or_path", None)
    name = name or visible(str(loaded_by or getattr(own, "model_name", None) or type(plain).__name__))
    stored = None
    if is_bridge(plain):
        own, stored = read_bridge(plain, name)
    fields = _fields(own) if fields is None else fields
    config, rounded = Settings(dict(fields), name), probe.rounded_constants(plain)
    plan = probe.with_rounded_constants(blueprint(config), rounded)
    stored = stored or stored_from(plain.state_dict(), name, copy=False)

    if fault := _changes(model, plain) or _mismatch(model, plan, stored, name, rounded):
        repair = "Undo the change, or load the model by name"
        if getattr(plain, "compatibility_mode", False):
            repair = "Compatibility mode may have rewritten its weights: load the model by name"
        raise NoFamily(f"{name} is not the model that its config describes: {fault}. {repair}")
    copies = stored_from({key: entry.tensor for key, entry in stored.items()}, name, copy=True)
    return Adopted(config, copies, rounded, getattr(model, "tokenizer", None) or loaded_by or None)


def _fields(config: Any) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    return config.to_dict() if hasattr(config, "to_dict") else vars(config)


def _changes(model: torch.nn.Module, plain: Any) -> str | None:
    from_transformers = any(kind.__name__ == "PreTrainedModel" for kind in type(plain).__mro__)
    if from_transformers and plain.get_output_embeddings() is None:
        raise PathalgError(f"a {type(plain).__name__} gives no logits for tokens: load it with AutoModelForCausalLM")
    found = list(swapped_modules(plain)) if from_transformers else []
    found += hooks(model)
    # In a model of the user's own design every forward is theirs, and only the probe can judge it.
    if from_transformers or type(plain).__module__.startswith("transformer_lens."):
        found += replaced_forwards(model)
    if not found:
        return None
    return f"it has {visible(found[0])}" + (f", and {len(found) - 1} more such changes" if len(found) > 1 else "")


def _mismatch(
    model: Any, plan: Blueprint, stored: dict[str, Stored], name: str, rounded: Mapping[str, torch.dtype]
) -> str | None:
    try:
        check_tensors(plan, stored, name)
    except PathalgError as error:
        return str(error).rpartition(". ")[0]
    weights = assemble(plan, stored, name, None, next(iter(stored.values())).tensor.device)
    ids = probe.probe_ids(weights)
    try:
        theirs = probe.own_logits(model, ids, weights.device)
    except Exception as error:  # the model's own code can raise anything
        raise NoFamily(
            f"{name} cannot be checked, since it fails on a tensor of ids ({visible(reason(error))[:200]}): "
            "load it by name, or pass its state_dict() with config="
        ) from None
    gap = probe.disagreement(weights, ids, theirs)
    # We can round frequencies as the model does, but not a table of sines.
    tolerance = probe.TOLERANCE * (10 if rounded.keys() & {"embed_positions", "rotary_sin"} else 1)
    if gap <= tolerance:
        return None
    return f"its own output differs from that of its weights, by {gap:.1%} of the logits' spread"
