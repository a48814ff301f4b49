"""From files of weights to the tensors that a blueprint names. No code in a checkpoint is ever run."""

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from pathalg import memory
from pathalg.arguments import choose
from pathalg.errors import PathalgError, brief
from pathalg.files import read_object, reason, shown
from pathalg.isolation import plain_torch
from pathalg.layers.network import Network, RotarySettings
from pathalg.layers.weights import Weights
from pathalg.loading.blueprint import Blueprint, Param
from pathalg.loading.source import Source

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}
_FLOATS = (*DTYPES.values(), torch.float16)
_LARGE = 2**23  # bytes. A smaller tensor is copied in about the time that it takes to open its file again


@dataclass(frozen=True)
class Stored:
    """A tensor as its checkpoint holds it. One that is mapped from a `file` costs no memory until it is read."""

    tensor: Tensor
    file: Path | None = None
    key: str = ""  # its name in the file

    def held(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The tensor in memory, where no later change to a file reaches it."""
        if self.file is None or self.file.suffix != ".safetensors" or self.tensor.nbytes < _LARGE:
            return self.tensor.to(device, dtype, copy=self.file is not None)
        # Pages that have been read count as memory until their mapping is closed, so a large tensor gets its own.
        with safe_open(self.file, "pt") as opened:
            tensor: Tensor = opened.get_tensor(self.key)
            return tensor.to(device, dtype, copy=True)


def stored_in(source: Source) -> dict[str, Stored]:
    """The tensors of a folder or repository, from the files that transformers or TransformerLens would read."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if file := source.find(name):
            return read_file(file)
        if index := source.find(f"{name}.index.json"):
            return _read_shards(source, index)
    if file := source.find("model_final.pth"):
        return read_file(file)
    finals = [name for name in source.listing() if name.endswith("final.pth")]
    if len(finals) == 1 and (file := source.find(finals[0])):
        return read_file(file)
    raise source.missing("weights", "it needs model.safetensors, pytorch_model.bin or one file ending in final.pth")


@plain_torch()
def read_file(path: Path) -> dict[str, Stored]:
    """The tensors of a safetensors or PyTorch file, mapped where its format allows."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as opened:
                return {key: Stored(opened.get_tensor(key), path, key) for key in list(opened.keys())}
        mapped = zipfile.is_zipfile(path)  # the format of torch 1.5 and before cannot be mapped
        state = torch.load(path, "cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # the readers raise many kinds
        if "unsupported global" in str(error).lower():
            raise PathalgError(
                f"{shown(path)} holds pickled objects, which are never run: save its state dict alone"
            ) from None
        cause = reason(error).split(". ")[0]
        raise PathalgError(f"{shown(path)} is truncated or damaged ({cause}): fetch or save it again") from None
    return {key: Stored(t, path if mapped else None, key) for key, t in _state_dict(state, shown(path)).items()}


@plain_torch()
def stored_from(state: object, name: str, copy: bool) -> dict[str, Stored]:
    copies: dict[object, Tensor] = {}  # tied weights stay one tensor

    def own(t: Tensor) -> Tensor:
        key = (t.device, t.data_ptr(), t.shape, t.stride())
        if key not in copies:
            copies[key] = t.clone() if copy else t
        return copies[key]

    return {key: Stored(own(t)) for key, t in _state_dict(state, name).items()}


def _state_dict(state: object, name: str) -> dict[str, Tensor]:
    if not isinstance(state, Mapping) or not all(isinstance(t, Tensor) for t in state.values()):
        raise PathalgError(f"{name} is not a state dict: it should map names to tensors, and hold nothing else")
    if any(t.is_meta for t in state.values()):
        raise PathalgError(f"{name} has weights that are not in memory: load it from its folder instead")
    return {str(key): t.detach() for key, t in state.items()}


def _read_shards(source: Source, index: Path) -> dict[str, Stored]:
    shards = read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise PathalgError(f"{shown(index)} has no weight_map from tensors to files: fetch it again")
    stored: dict[str, Stored] = {}
    for shard in sorted(set(shards.values())):
        file = source.find(shard) if PurePosixPath(shard).name == shard else None
        if file is None:
            raise source.missing(f"shard {brief(shard)}, which its index lists", "fetch the model again")
        stored |= read_file(file)
    return stored


def parse_dtype(dtype: object) -> torch.dtype:
    return DTYPES[choose("dtype", str(dtype).removeprefix("torch."), list(DTYPES))]


def parse_device(name: object) -> torch.device:
    try:
        device = torch.zeros(1, dtype=torch.float32, device=str(name)).device
        torch.zeros(1, dtype=torch.float32, device=device).item()
    except Exception as error:  # torch raises many kinds
        cause = reason(error).split(". ")[0][:120]
        raise PathalgError(f"cannot use the device {brief(str(name))} ({cause}): try cpu") from None
    return device


@plain_torch()
def assemble(
    plan: Blueprint, stored: dict[str, Stored], name: str, dtype: torch.dtype | None, device: torch.device
) -> Weights:
    """Weights that fit in memory become the model's own copy.

    Otherwise the matrices stay as the file has them, and are converted and moved as they are used. With no
    `dtype` they also stay as they are, and the arithmetic is in float32.
    """
    check_tensors(plan, stored, name)
    stored = _unprefixed(plan, stored)
    numbers = sum(entry.tensor.numel() for entry in stored.values())
    fits = dtype is not None and memory.fits(numbers * dtype.itemsize, device)
    arithmetic = torch.promote_types(dtype or torch.float32, torch.float32)
    whole: dict[str, Tensor] = {}
    uses = Counter(_present(param, stored).name for param in _params(plan.network))

    def converted(key: str) -> Tensor:
        entry = stored[key]
        if entry.tensor.ndim < 2:  # vectors are small, and keep the precision of the arithmetic
            result = entry.held(device, arithmetic)
        else:
            result = entry.held(device, dtype) if fits and dtype else entry.tensor
        if not bool(torch.stack(torch.aminmax(result)).isfinite().all()):
            raise PathalgError(
                f"{name}'s tensor {key} has NaN or infinite values: use an earlier or a fresh checkpoint"
            )
        return result

    def fetch(param: Param) -> Tensor:
        found = _present(param, stored)
        if found.name not in stored:
            whole[found.name] = torch.zeros(found.shape, dtype=arithmetic, device=device)
        elif found.name not in whole:
            whole[found.name] = converted(found.name)
        uses[found.name] -= 1
        tensor = whole[found.name] if uses[found.name] else whole.pop(found.name)
        others = [fetch(other) if other.name in stored else None for other in found.others]
        tensor = tensor if found.view is None else found.view(tensor, *others)
        gaps = tensor.ndim == 2 and not tensor.T.is_contiguous()  # as in a slice of a fused matrix
        return tensor.contiguous() if fits and gaps else tensor

    network: Network[Tensor] = _mapped(plan.network, fetch)
    return Weights(network, arithmetic, device)


def explained(plan: Blueprint, stored: dict[str, Stored]) -> dict[str, Stored]:
    """The tensors that the blueprint has a place for."""
    known = set()
    for param in _params(plan.network):
        alias: Param | None = param
        while alias is not None:
            known.add(alias.name)
            alias = alias.tied
    return {key: entry for key, entry in _unprefixed(plan, stored).items() if key in known}


def _unprefixed(plan: Blueprint, stored: dict[str, Stored]) -> dict[str, Stored]:
    return {re.sub(f"^(?:{plan.prefix})", "", key): entry for key, entry in stored.items()}


def _present(param: Param, stored: dict[str, Stored]) -> Param:
    """The parameter itself, or what it is tied to if it is absent or is the very same."""
    if param.tied is None:
        return param
    other = _present(param.tied, stored)
    if param.name not in stored:
        return other
    same = other.name in stored and stored[other.name].tensor.data_ptr() == stored[param.name].tensor.data_ptr()
    return other if same else param


def check_tensors(plan: Blueprint, stored: dict[str, Stored], name: str) -> None:
    """Refuse a checkpoint unless it has just the tensors that its config calls for."""
    known, stored = explained(plan, stored), _unprefixed(plan, stored)
    wanted = {found.name: found for found in (_present(param, stored) for param in _params(plan.network))}
    present = {key: stored[key].tensor for key in wanted if key in stored}
    faults = {
        "are quantised or not floating-point": [key for key, t in present.items() if t.dtype not in _FLOATS],
        "are missing": [key for key, param in wanted.items() if key not in stored and not param.optional],
        "have no place in its config": [k for k in stored if k not in known and not re.fullmatch(plan.ignored, k)],
        "differ from its config in shape": [
            f"{key} is {list(t.shape)}, not {list(wanted[key].shape)}"
            for key, t in present.items()
            if t.shape != wanted[key].shape
        ],
    }
    found = [f"{len(keys)} {fault} ({brief(', '.join(keys[:3]), 200)})" for fault, keys in faults.items() if keys]
    if found:
        raise PathalgError(
            f"of {name}'s tensors, {'; '.join(found)}. Use a whole, unquantised language model with its own config"
        )


def _params(network: Network[Param]) -> list[Param]:
    found: list[Param] = []
    _mapped(network, found.append)
    return found + [other for param in found for other in param.others]


def _mapped(tree: Any, function: Callable[[Param], object]) -> Any:
    if isinstance(tree, Param):
        return function(tree)
    if isinstance(tree, tuple):
        return tuple(_mapped(item, function) for item in tree)
    if is_dataclass(tree) and not isinstance(tree, type | RotarySettings):
        return replace(tree, **{field.name: _mapped(getattr(tree, field.name), function) for field in fields(tree)})
    return tree
