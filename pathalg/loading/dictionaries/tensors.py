"""A dictionary's weights file. Each tensor is checked as it is taken, and none may be left over.

A safetensors file is mapped into memory, and its matrices are not read here, so a NaN in one is found when it is used.
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from pathalg.errors import PathalgError, brief
from pathalg.files import reason

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Tensors:
    def __init__(self, file: Path, name: str, d_model: int) -> None:
        self.name, self.d_model = name, d_model
        if file.suffix not in (".npz", ".safetensors"):
            raise pickled(name)
        self.from_npz = file.suffix == ".npz"
        self.left = _read(file, name)

    def __contains__(self, key: str) -> bool:
        return key in self.left

    def count_features(self, decoder: str) -> int:
        """Every format stores its decoder as [feature, d_model]."""
        shape = self._peek(decoder).shape
        if len(shape) == 3:
            raise cross_layer(self.name)
        if len(shape) != 2 or not shape[0]:
            raise self.error(f"{decoder} has the shape {list(shape)}, and should be [features, {self.d_model}]")
        if shape[1] != self.d_model and self._peek("b_dec").shape == shape[1:]:
            raise wrong_width(self.name, shape[1], self.d_model)
        return shape[0]

    def take(self, key: str, *shape: int) -> Tensor:
        tensor = self._peek(key)
        if tensor.shape != shape:
            raise self.error(f"{key} has the shape {list(tensor.shape)}, and should be {list(shape)}")
        if tensor.dtype not in _FLOATS:
            raise self.error(f"{key} is quantised or not floating-point")
        del self.left[key]
        if tensor.ndim > 1:
            return tensor
        # An infinite threshold only switches a feature off.
        if tensor.isnan().any() or (tensor.isinf().any() and "threshold" not in key):
            raise self.error(f"{key} has NaN or infinite values")
        return tensor.clone()

    def take_threshold(self, key: str, n_features: int) -> Tensor:
        """[feature], from a file that has a threshold for each feature or one for all."""
        if self._peek(key).numel() == 1:
            self.left[key] = self.left[key].reshape(1).expand(n_features)
        return self.take(key, n_features)

    def check_all_taken(self) -> None:
        if self.left:
            raise self.error(f"the format and config have no place for {brief(', '.join(sorted(self.left)), 200)}")

    def error(self, fault: str) -> PathalgError:
        return PathalgError(f"in the weights of {self.name}, {fault}: fetch or save them again, with their own config")

    def _peek(self, key: str) -> Tensor:
        if key not in self.left:
            raise self.error(f"{key} is missing")
        return self.left[key]


def cross_layer(name: str) -> PathalgError:
    return PathalgError(
        f"{name} is a cross-layer transcoder or crosscoder, whose features belong to no one layer: "
        "use per-layer transcoders"
    )


def pickled(name: str) -> PathalgError:
    return PathalgError(
        f"{name} is in a format that may hold pickled classes, which are never run: "
        "load it with its maker's library, and save it in SAELens's format"
    )


def wrong_width(name: str, width: int, d_model: int) -> PathalgError:
    return PathalgError(
        f"{name} has a width of {width}, and the model's is {d_model}: use the model that it was trained on"
    )


def _read(file: Path, name: str) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            return {key: torch.from_numpy(array) for key, array in archive.items()}
    except Exception as error:  # the readers raise many kinds
        if "Object arrays" in str(error):
            raise pickled(name) from None
        cause = reason(error).split(". ")[0]
        raise PathalgError(f"{name} is truncated or damaged ({cause}): fetch or save it again") from None
