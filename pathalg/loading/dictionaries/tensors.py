"""A dictionary's weights file, mapped into memory. Each tensor is checked as it is taken, and none may be left over.

Matrices are not read here, so a NaN in one is found when it is used.
"""

import math
import struct
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pathalg.errors import PathalgError, brief
from pathalg.files import reason
from pathalg.loading.checkpoint import read_file

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Tensors:
    def __init__(self, file: Path, name: str, d_model: int) -> None:
        self.name, self.d_model = name, d_model
        if file.suffix not in (".npz", ".safetensors"):
            raise pickled(name)
        self.from_npz = file.suffix == ".npz"
        self.left = _read_npz(file) if self.from_npz else {k: s.tensor for k, s in read_file(file).items()}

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


def _read_npz(file: Path) -> dict[str, Tensor]:
    try:
        with zipfile.ZipFile(file) as archive:
            return {
                member.filename.removesuffix(".npy"): torch.from_numpy(_read_array(file, archive, member))
                for member in archive.infolist()
            }
    except PathalgError:
        raise
    except Exception as error:  # the readers raise many kinds
        raise PathalgError(f"{file} is truncated or damaged ({reason(error)}): fetch or save it again") from None


def _read_array(file: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """numpy maps no member of an archive, though one that is stored uncompressed is a plain stretch of the file."""
    npy = np.lib.format
    with archive.open(member) as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        header_size = stream.tell()
        if dtype.hasobject:
            raise pickled(str(file))
        if header_size + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"{brief(member.filename)} is not the size that its header gives")
        if member.compress_type != zipfile.ZIP_STORED or len(shape) < 2 or not dtype.isnative:
            stream.seek(0)
            return npy.read_array(stream, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
    with file.open("rb") as raw:
        raw.seek(member.header_offset + 26)  # a zip member's header ends with the lengths of two fields that follow it
        lengths = struct.unpack("<HH", raw.read(4))
        return np.memmap(file, dtype, "c", raw.tell() + sum(lengths) + header_size, shape, "F" if fortran else "C")
