"""A folder or hub name as transformers' own module."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch

from pathalg import memory
from pathalg.errors import PathalgError, brief
from pathalg.files import reason
from pathalg.isolation import plain_torch
from pathalg.loading.probe import check_causal
from pathalg.loading.source import Source
from pathalg.text import visible


@plain_torch()
def transformers_module(source: Source, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    """The causal language model in a source, on the CPU, in evaluation mode and with eager attention and experts.

    It has its adapter if there is one, and quantised weights are dequantised. A multimodal model may keep its other
    parts, but gives logits for ids alone. `open_source(name, hub_options(revision))` makes a source.
    """
    has_config, adapter = source.find("config.json"), source.json("adapter_config.json")
    if not has_config and not adapter:
        raise source.missing("config.json", "name a folder or repository that holds a whole model")
    if adapter and find_spec("peft") is None:
        raise PathalgError(f"{source.name} holds an adapter, which takes peft to read: run 'pip install peft'")
    try:
        if has_config:
            module, missing = _from_pretrained(source, dtype, trust_remote_code)
        else:
            module = transformers_module(_base_of(source, adapter), dtype, trust_remote_code)
            missing = _load_adapter(module, source)
    except PathalgError:
        raise
    except Exception as error:  # transformers raises many kinds
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise PathalgError(
                f"{source.name} needs code of its own, which can do anything on this machine: "
                "read that code, and allow it with trust_remote_code"
            ) from None
        raise PathalgError(
            f"transformers cannot load {source.name} ({visible(reason(error))[:300]}): "
            "check that its from_pretrained reads it"
        ) from None
    if missing:  # transformers would go on with random values in their place
        raise PathalgError(
            f"of {source.name}'s tensors, {len(missing)} are missing ({brief(', '.join(sorted(missing)[:3]), 200)}). "
            "Use a whole language model with its own config"
        )
    check_causal(module, source.name)
    return module.eval().requires_grad_(False)


def _from_pretrained(source: Source, dtype: torch.dtype, trust_remote_code: bool) -> tuple[Any, set[str]]:
    import transformers

    where = source.for_transformers() | {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(**where)
    if config.is_encoder_decoder:  # AutoModelForCausalLM would load the decoder alone, which is another model
        raise PathalgError(f"{source.name} has an encoder and a decoder: use a decoder-only language model")
    _ask_for_plain_weights(config, source.name)
    auto: Any = transformers.AutoModelForCausalLM
    kind = type(config)
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        auto = transformers.AutoModelForMultimodalLM
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}

    def read(auto: Any, config: Any, **more: Any) -> Any:
        with torch.device("meta"):
            count = auto.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code).num_parameters()
        _check_size(count, source)
        fits = memory.fits(count * dtype.itemsize, torch.device("cpu"))
        stored_as = dtype if fits else "auto"  # as the files have them, and converted as they are used
        with _without_progress_bars() if not sys.stderr.isatty() else nullcontext():
            return auto.from_pretrained(
                **where, **eager, **more, config=config, dtype=stored_as, output_loading_info=True
            )

    try:
        module, report = read(auto, config)
    except ImportError:  # another part of a multimodal model needs a library, as Gemma 3n's needs timm
        if (text := config.get_text_config()) is config:
            raise
        module, report = read(transformers.AutoModelForCausalLM, text, key_mapping={r"^model\.language_model": "model"})
    if getattr(module, "is_quantized", False):  # some methods, such as bitsandbytes, dequantise only once loaded
        module = module.dequantize(dtype)
    return module, set(report["missing_keys"])


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _check_size(count: int, source: Source) -> None:
    """transformers makes up the weights that a folder lacks, and may fill all memory before it says so."""
    if source.folder is not None:
        held = sum(file.stat().st_size for file in source.folder.iterdir() if file.is_file())
        if count > 8 * held:
            raise PathalgError(
                f"{source.name}'s config describes {count:,} weights, and most of them are missing from its files: "
                "use a whole language model with its own config"
            )


def _ask_for_plain_weights(config: Any, name: str) -> None:
    """Change the config, so that transformers dequantises the weights as it reads them."""
    from transformers.quantizers import AutoHfQuantizer

    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            # transformers would skip a method that it does not know, and read the stored integers as weights.
            if not AutoHfQuantizer.supports_quant_method(settings):
                method = brief(settings["quant_method"])
                raise PathalgError(f"transformers cannot dequantise {name}'s {method} weights: use an unquantised copy")
            part.quantization_config = settings | {"dequantize": True}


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
