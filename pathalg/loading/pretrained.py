"""A folder or hub name as transformers' own module."""

from importlib.util import find_spec
from typing import Any

import torch

from pathalg.errors import PathalgError, brief
from pathalg.files import reason
from pathalg.isolation import plain_torch
from pathalg.loading.source import Source
from pathalg.text import visible


@plain_torch()
def transformers_module(source: Source, dtype: torch.dtype, trust_remote_code: bool = False, **keywords: Any) -> Any:
    """The language model in a source, with its adapter if it has one, in evaluation mode and with eager attention.

    `open_source(name, hub_options(...))` makes a source. Further `keywords` go to `from_pretrained`.
    """
    has_config, adapter = source.find("config.json"), source.json("adapter_config.json")
    if not has_config and not adapter:
        raise source.missing("config.json", "name a folder or repository that holds a whole model")
    if adapter and find_spec("peft") is None:
        raise PathalgError(f"{source.name} holds an adapter, which takes peft to read: run 'pip install peft'")
    try:
        if has_config:
            module, missing = _from_pretrained(source, dtype, trust_remote_code, keywords)
        else:
            module = transformers_module(_base_of(source, adapter), dtype, trust_remote_code, **keywords)
            missing = _load_adapter(module, source)
    except PathalgError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise PathalgError(
            f"transformers cannot load {source.name} ({visible(reason(error))[:300]}): "
            "check that its from_pretrained reads it"
        ) from None
    if missing:  # transformers would go on with random values in their place
        raise PathalgError(
            f"of {source.name}'s tensors, {len(missing)} are missing ({brief(', '.join(sorted(missing)[:3]), 200)}). "
            "Use a whole language model with its own config"
        )
    return module.eval().requires_grad_(False)


def _from_pretrained(
    source: Source, dtype: torch.dtype, trust_remote_code: bool, keywords: dict[str, Any]
) -> tuple[Any, set[str]]:
    import transformers
    from transformers.models.auto import modeling_auto

    kind = str(source.json("config.json").get("model_type"))
    sees_images = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto: Any = transformers.AutoModelForCausalLM
    if sees_images and kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        auto = transformers.AutoModelForImageTextToText
    module, report = auto.from_pretrained(
        **source.for_transformers(),
        dtype=dtype,
        attn_implementation="eager",
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        **keywords,
    )
    return module, set(report["missing_keys"])


def _base_of(source: Source, adapter: dict[str, Any]) -> Source:
    name = adapter.get("base_model_name_or_path")
    if not name:
        raise PathalgError(f"{source.name}'s adapter_config.json names no model: set its base_model_name_or_path")
    base = source.named_in_config(str(name))
    if base.folder is None:
        base.options["revision"] = adapter.get("revision")
    if not base.find("config.json"):
        raise base.missing("config.json", f"correct base_model_name_or_path in {source.name}'s adapter_config.json")
    return base


def _load_adapter(module: Any, source: Source) -> set[str]:
    weights = source.find("adapter_model.safetensors") or source.find("adapter_model.bin")
    if weights is None:
        raise source.missing("adapter_model.safetensors", "fetch or save the adapter again")
    return set(module.load_adapter(str(weights.parent), "default").missing_keys)
