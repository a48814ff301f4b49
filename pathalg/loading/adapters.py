"""A model without the wrappers of peft and torch.compile."""

import copy
import sys
from typing import Any

import torch

from pathalg.errors import NoFamily, PathalgError
from pathalg.files import reason


def unwrapped(module: Any) -> Any:
    """A module that computes the same, with each active adapter merged into the weights that it adapts.

    The given module is not changed. The two share every tensor that no adapter touches.
    """
    if "_orig_mod" in module._modules:  # noqa: SLF001 (torch.compile's wrapper)
        return unwrapped(module._orig_mod)  # noqa: SLF001
    if "peft" in sys.modules:  # or else the model cannot have an adapter
        from peft import PeftMixedModel, PeftModel
        from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
        from peft.utils import AuxiliaryTrainingWrapper

        if isinstance(module, PeftModel) and module.active_peft_config.is_prompt_learning:
            raise PathalgError(
                "this adapter adds tokens of its own to every prompt: use one that changes weights, such as LoRA"
            )
        if isinstance(module, PeftModel | PeftMixedModel):
            return unwrapped(module.base_model)
        if isinstance(module, BaseTuner):
            return unwrapped(module.model)
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            return _merged(module)
    twin = copy.copy(module)
    children = module._modules.items()  # noqa: SLF001
    twin._modules = {name: None if child is None else unwrapped(child) for name, child in children}  # noqa: SLF001
    return twin


def _merged(layer: Any) -> Any:
    """An adapter's change is small beside the weights, and would be rounded away in a type narrower than float32."""
    twin = copy.deepcopy(layer)
    twin.to(torch.float64 if any(p.dtype == torch.float64 for p in twin.parameters()) else torch.float32)
    try:
        if not hasattr(twin, "get_base_layer"):  # a whole module that was trained, and that stands in for the original
            return twin.unload_and_optionally_merge_module(not twin.disable_adapters, False, None)
        if twin.disable_adapters and twin.merged:
            twin.unmerge()
        elif not twin.disable_adapters and not twin.merged:
            twin.merge()
    except Exception as error:  # each kind of adapter has its own
        raise NoFamily(
            f"this adapter cannot be merged into the model's weights ({reason(error)}): use one that can, such as LoRA"
        ) from None
    return twin.get_base_layer()
