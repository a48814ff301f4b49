"""Weight files -> the tensors that a blueprint names. No code in a checkpoint is ever run."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from pathalg.arguments import choose
from pathalg.errors import PathalgError, brief
from pathalg.files import Unchanged, read_object, reason, shown
from pathalg.isolation import plain_torch
from pathalg.layers.network import Network, RotarySettings
from pathalg.layers.weights import Weights
from pathalg.loading.blueprint import Blueprint, Param
from pathalg.loading.store import Store
from pathalg.memory import physical_memory

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}
_FLOATS = (*DTYPES.values(), torch.float16)


# Pages of a mapped file count as memory until the mapping is closed, so it is renewed after this many bytes.
_REMAP_BYTES = 2**27


class WeightsFile:
    """A file whose tensors are mapped where its format allows, and then cost nothing until they are read."""

    def __init__(self, path: Path) -> None:
        self.path, self.unchanged = path, Unchanged(path)
        self._open: dict[str, Tensor] = {}
        self._bytes_read = 0

    def tensors(self) -> tuple[dict[str, Tensor], bool]:
        """The tensors, and whether they are mapped."""
        try:
            if self.path.suffix == ".safetensors":
                with safe_open(self.path, "pt") as opened:
                    return {name: opened.get_tensor(name) for name in list(opened.keys())}, True
            with self.path.open("rb") as stream:
                zipped = stream.read(2) == b"PK"
            state = torch.load(self.path, "cpu", weights_only=True, mmap=zipped)
        except Exception as error:  # the readers raise many kinds
            if "unsupported global" in str(error).lower():
                raise PathalgError(
                    f"{shown(self.path)} holds pickled objects, which are never run: save its state dict alone"
                ) from None
            cause = reason(error).split(". ")[0]
            raise PathalgError(
                f"{shown(self.path)} is truncated or damaged ({cause}): fetch or save it again"
            ) from None
        return _state_dict(state, shown(self.path)), zipped

    def copy(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        self.unchanged.verify()
        self._open = self._open or self.tensors()[0]
        source = self._open[name]
        self._bytes_read += source.nbytes
        if self._bytes_read > _REMAP_BYTES:
            self._open, self._bytes_read = {}, 0
        return source.to(device, dtype, copy=True)


@dataclass(frozen=True)
class Stored:
    tensor: Tensor
    file: WeightsFile | None = None  # if the tensor is mapped from one
    key: str = ""  # its name there

    def held(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """In memory, where no change to a file reaches it."""
        return self.tensor.to(device, dtype) if self.file is None else self.file.copy(self.key, device, dtype)


def stored_in(store: Store) -> dict[str, Stored]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if file := store.find(name):
            return read_file(file)
        if index := store.find(f"{name}.index.json"):
            return _read_shards(store, index)
    if file := store.find("model_final.pth"):
        return read_file(file)
    finals = [name for name in store.listing() if name.endswith("final.pth")]
    if len(finals) == 1 and (file := store.find(finals[0])):
        return read_file(file)
    raise store.missing("weights", "it needs model.safetensors, pytorch_model.bin or one file ending in final.pth")


@plain_torch()
def read_file(path: Path) -> dict[str, Stored]:
    file = WeightsFile(path)
    tensors, mapped = file.tensors()
    file.unchanged.verify()
    return {key: Stored(tensor, file if mapped else None, key) for key, tensor in tensors.items()}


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


def _read_shards(store: Store, index: Path) -> dict[str, Stored]:
    shards = read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise PathalgError(f"{shown(index)} has no weight_map from tensors to files: fetch it again")
    stored: dict[str, Stored] = {}
    for shard in sorted(set(shards.values())):
        file = store.find(shard) if PurePosixPath(shard).name == shard else None
        if file is None:
            raise store.missing(f"shard {brief(shard)}, which its index lists", "fetch the model again")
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
    plan: Blueprint, stored: dict[str, Stored], name: str, dtype: torch.dtype, device: torch.device
) -> Weights:
    """Weights that fit in memory become the model's own copy.

    Otherwise the matrices stay as the file has them, and are converted and moved as they are used.
    """
    stored = _unprefixed(plan, stored)
    _check(plan, stored, name)
    size = sum(s.tensor.numel() for s in stored.values()) * dtype.itemsize
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else physical_memory()
    fits, arithmetic = size < 0.6 * room, torch.promote_types(dtype, torch.float32)
    whole: dict[str, Tensor] = {}
    uses = Counter(_present(param, stored).name for param in _params(plan.network))

    def converted(key: str) -> Tensor:
        entry = stored[key]
        if entry.tensor.ndim < 2:  # vectors are small, and keep the precision of the arithmetic
            result = entry.held(device, arithmetic)
        else:
            result = entry.held(device, dtype) if fits else entry.tensor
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
    files = tuple({entry.file.unchanged: None for entry in stored.values() if entry.file})
    _verify(files)
    return Weights(network, arithmetic, device, partial(_verify, () if fits else files))


def _verify(files: tuple[Unchanged, ...]) -> None:
    for file in files:
        file.verify()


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


def _check(plan: Blueprint, stored: dict[str, Stored], name: str) -> None:
    wanted = {found.name: found for found in (_present(param, stored) for param in _params(plan.network))}
    known = explained(plan, stored)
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
