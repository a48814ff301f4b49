"""Signs that a model in memory computes something other than its config and weights say.

A probe cannot show that a hook is harmless, since it may act only on some tokens, positions or lengths. So any code
that is not the model's own library's counts as a change.
"""

# ruff: noqa: SLF001 (torch has no public way to list hooks)

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as torch_module

_LIBRARIES = ("torch.", "transformers.", "kernels.", "peft.", "transformer_lens.")
# These add hooks of their own that change no value.
_HARMLESS_HOOKS = (
    "transformers.utils.output_capturing",
    "transformers.modeling_utils",
    "transformer_lens.model_bridge.generalized_components",
    "transformer_lens.model_bridge.component_setup",
)


def hooks(model: torch.nn.Module) -> Iterator[str]:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        yield "a hook on every module"
    for name, module in model.named_modules():
        found = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not all(map(_is_harmless, found)):
            yield f"a hook on {_place(name)}"


def replaced_forwards(model: torch.nn.Module) -> Iterator[str]:
    for name, module in model.named_modules():
        if not _has_own_forward(module):
            yield f"a replaced forward in {_place(name)}"


def swapped_modules(model: Any) -> Iterator[str]:
    """Each way in which a transformers model's modules differ from those that its config makes."""
    from transformers import PreTrainedModel
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    attention = ALL_ATTENTION_FUNCTIONS.get(model.config.get_text_config()._attn_implementation)
    if attention is not None and not _home(attention).startswith("transformers."):
        yield "an attention function that is not transformers' own"
    kind = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    with torch.device("meta"):
        fresh = dict(kind(copy.deepcopy(model.config)).named_modules(remove_duplicate=False))
    for name, module in model.named_modules(remove_duplicate=False):
        expected = fresh.get(name)
        if not name or expected is None:  # a module that was added is called by no code of the library's
            continue
        if type(module) is not type(expected):
            if not isinstance(expected, torch.nn.Dropout) or not isinstance(module, torch.nn.Identity):
                yield f"a {type(module).__name__} in place of the {type(expected).__name__} at {name}"
        elif not isinstance(module, PreTrainedModel | torch.nn.Dropout):
            for key, value in vars(expected).items():
                if _is_setting(key, value) and getattr(module, key, None) != value:
                    yield f"a {key} at {name} that is not its config's"


def _is_harmless(hook: Any) -> bool:
    if _home(hook) == "transformer_lens.hook_points":  # which wraps every hook, whether a user's or the library's
        hook = inspect.getclosurevars(hook).nonlocals.get("hook")
    return _home(hook).startswith(_HARMLESS_HOOKS)


def _place(name: str) -> str:
    return name.replace("._original_component", "") or "the whole model"


def _is_setting(key: str, value: object) -> bool:
    """Whether an attribute is a plain one, such as a window or a scale, that matters outside training."""
    for_training = key in ("training", "gradient_checkpointing", "padding_idx") or "drop" in key
    return isinstance(value, int | float | None) and not key.startswith("_") and not for_training


def _has_own_forward(module: Any) -> bool:
    forward = vars(module).get("forward", type(module).forward)
    if "_orig_mod" in module._modules:  # torch.compile's wrapper, whose module is looked at in its turn
        return True
    if _home(type(vars(module).get("_hf_hook"))).startswith("accelerate.") and _home(forward).startswith("accelerate."):
        forward = module._old_forward  # accelerate only moves tensors between devices
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    own = type(module).forward
    is_own = forward is own or (getattr(forward, "__func__", None) is own and forward.__self__ is module)
    return is_own and _home(own).startswith(_LIBRARIES)


def _home(code: Any) -> str:
    """The Python module where a function or class was written. Unlike `__module__`, its globals survive `wraps`."""
    code = getattr(code, "func", code)  # of a functools.partial
    return str(code.__globals__.get("__name__") if hasattr(code, "__globals__") else getattr(code, "__module__", ""))
