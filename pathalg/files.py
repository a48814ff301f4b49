"""Reading and writing users' files: bounded, and never half-written."""

import codecs
import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pathalg.errors import PathalgError, brief

MAX_FILE_BYTES = 256 * 2**20
PathLike = str | os.PathLike[str]

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(file: PathLike) -> str:
    """A text file in UTF-8, or in the encoding that its byte-order mark names. Line ends are kept."""
    path = _path(file)
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise PathalgError(f"cannot read {file}: {reason(error)}. Check the file's name") from None
    if len(data) > MAX_FILE_BYTES:
        raise PathalgError(f"{file} is over the limit of {MAX_FILE_BYTES >> 20} MiB: split it")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PathalgError(f"{file}, line {line}, is not {encoding.upper()} text: save it as UTF-8") from None
    if "\0" in text[:4]:
        raise PathalgError(f"{file} looks like UTF-16 without a byte-order mark: save it as UTF-8")
    return text.lstrip("\ufeff")


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PathalgError(f"{where} is not valid JSON: {error}. Mend it or fetch it again") from None


def read_object(file: PathLike) -> dict[str, Any]:
    content = parse_json(read_text(file), str(file))
    if not isinstance(content, dict):
        raise PathalgError(f"{file} should hold one JSON object, between {{ and }}")
    return content


def check_output(file: PathLike, suffixes: Sequence[str]) -> str:
    """The file's type, once it is known that it can be written. Call this before the work."""
    path = _path(file)
    suffix = path.suffix.lower().lstrip(".")
    if suffix not in suffixes:
        endings = ", ".join(f".{ending}" for ending in suffixes)
        raise PathalgError(f"cannot write {file}: unknown file type. End the name with one of {endings}")
    _write_beside(path, b"").unlink()
    if os.path.isdir(path):
        raise PathalgError(f"cannot write {file}: it is a folder. Name a file")
    return suffix


def write(file: PathLike, content: str | bytes) -> None:
    path = Path(os.path.realpath(file))
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    draft = _write_beside(path, data)
    try:
        draft.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        draft.unlink(missing_ok=True)


def reason(error: BaseException) -> str:
    """The first line of what an exception says."""
    return (getattr(error, "strerror", None) or str(error).strip() or type(error).__name__).splitlines()[0]


def _path(file: object) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise PathalgError(f"{brief(file, 40)} is no file name: give text or a Path")
    return Path(file)


def _write_beside(path: Path, data: bytes) -> Path:
    draft = path.with_name(f".pathalg-{secrets.token_hex(6)}")
    try:
        draft.write_bytes(data)
    except BaseException as error:
        if os.path.exists(draft):
            draft.unlink()
        if isinstance(error, OSError | ValueError):
            raise _unwritable(path, error) from None
        raise
    return draft


def _unwritable(path: Path, error: Exception) -> PathalgError:
    return PathalgError(f"cannot write {path}: {reason(error)}. Name a file in a folder that you can write to")
