"""Reading and writing users' files: bounded in size, never half-written, and never written over an input."""

import json
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.text import visible

MAX_FILE_BYTES = 256 * 2**20
PathLike = str | os.PathLike[str]


@dataclass
class _Command:
    """The files that one command has read, and those that it is going to write."""

    inputs: set[str] = field(default_factory=set)
    outputs: set[str] = field(default_factory=set)


_command: ContextVar[_Command | None] = ContextVar("command", default=None)
_protected: set[str] = set()  # outside any command


@contextmanager
def one_command() -> Iterator[None]:
    """Inside, every file that is read is protected, even a saved result, which a program may read and save again."""
    token = _command.set(_Command())
    try:
        yield
    finally:
        _command.reset(token)


def protect(file: PathLike) -> None:
    """Refuse to write over this input, by any name or link, for the rest of the command or the program."""
    if not os.path.isfile(file):
        return
    command, path = _command.get(), os.path.realpath(file)
    (_protected if command is None else command.inputs).add(path)
    for output in command.outputs if command else ():  # now, so that no work is wasted
        _check_not_input(output, {path})


def read_bytes(file: PathLike) -> bytes:
    path = _path(file)
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise PathalgError(f"cannot read {shown(file)}: {reason(error)}. Check the file's name") from None
    if len(data) > MAX_FILE_BYTES:
        raise PathalgError(f"{shown(file)} is over the limit of {MAX_FILE_BYTES >> 20} MiB: split it")
    if _command.get() is not None:
        protect(file)
    return data


def read_text(file: PathLike) -> str:
    """A text file in UTF-8, Windows-1252, or the encoding that its byte-order mark names. Line ends are kept."""
    data = read_bytes(file)
    try:
        text = data.decode()  # A detector is not asked about valid UTF-8, since it misreads short texts with symbols.
    except UnicodeDecodeError as error:
        from charset_normalizer import from_bytes

        if (found := from_bytes(data, cp_isolation=["cp1252", "utf_16", "utf_32"]).best()) is None:
            line = data.count(b"\n", 0, error.start) + 1
            raise PathalgError(f"{shown(file)}, line {line}, is in an unknown encoding: save it as UTF-8") from None
        text = str(found)
    if "\0" in text[:4]:
        raise PathalgError(f"{shown(file)} looks like UTF-16 without a byte-order mark: save it as UTF-8")
    return text.lstrip("\ufeff")


def parse_json(text: str, where: str) -> Any:
    if not text.strip():
        raise PathalgError(f"{where} is empty, and so is not valid JSON: save or fetch it again")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise PathalgError(
            f"{where} is not valid JSON at {place}, near {brief(near)} ({error.msg}). Remove any comment, code fence "
            "or comma after a last item, or fetch it again"
        ) from None
    except (ValueError, RecursionError) as error:
        raise PathalgError(f"{where} is not valid JSON: {error}. Mend it or fetch it again") from None


def read_object(file: PathLike) -> dict[str, Any]:
    content = parse_json(read_text(file), shown(file))
    if not isinstance(content, dict):
        raise PathalgError(f"{shown(file)} should hold one JSON object, between {{ and }}")
    return content


def check_output(file: PathLike, suffixes: Sequence[str]) -> str:
    """The file's type, once it is known that it can be written. Call this before the work."""
    path = _path(file)
    suffix = path.suffix.lower().lstrip(".")
    if suffix not in suffixes:
        endings = ", ".join(f".{ending}" for ending in suffixes)
        raise PathalgError(f"cannot write {shown(file)}: unknown file type. End the name with one of {endings}")
    if not _is_stream(path):
        _check_replaceable(path)
        _write_beside(path, b"").unlink()
        if command := _command.get():
            command.outputs.add(str(file))
    if os.path.isdir(path):
        raise PathalgError(f"cannot write {shown(file)}: it is a folder. Name a file")
    return suffix


def write(file: PathLike, content: str | bytes) -> None:
    """A file is replaced whole or not at all, and keeps its permissions. A pipe or a device is written to."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    if _is_stream(Path(file)):
        try:
            Path(file).write_bytes(data)
        except OSError as error:
            raise _unwritable(Path(file), error) from None
        return
    _check_replaceable(Path(file))
    path = Path(os.path.realpath(file))
    _protected.discard(str(path))  # an input of this name has been deleted since it was read
    draft = _write_beside(path, data)
    try:
        draft.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        draft.unlink(missing_ok=True)


def shown(file: PathLike) -> str:
    """A file's name as a message gives it, with nothing that a terminal would obey."""
    return visible(str(file))


def reason(error: BaseException) -> str:
    """The first line of what an exception says."""
    return (getattr(error, "strerror", None) or str(error).strip() or type(error).__name__).splitlines()[0]


def _path(file: object) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise PathalgError(f"{brief(file, 40)} is no file name: give text or a Path")
    return Path(file)


def _is_stream(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _check_replaceable(path: Path) -> None:
    if not os.path.isfile(path):
        return
    command = _command.get()
    _check_not_input(path, _protected if command is None else command.inputs)
    # Renaming a draft over a file needs no permission to write to that file, and root has it anyway.
    if not os.access(path, os.W_OK) or not path.stat().st_mode & 0o222:
        raise PathalgError(f"cannot write {shown(path)}: it is read-only. Name another file, or make it writable")


def _check_not_input(output: PathLike, inputs: set[str]) -> None:
    if os.path.isfile(output) and any(os.path.isfile(read) and os.path.samefile(output, read) for read in inputs):
        raise PathalgError(f"cannot write {shown(output)}: it is also read as an input. Name another file")


def _write_beside(path: Path, data: bytes) -> Path:
    draft = path.with_name(f".pathalg-{secrets.token_hex(6)}")
    try:
        with draft.open("xb") as stream:
            if os.path.isfile(path):  # first, so that private content is never readable by others
                with suppress(PermissionError):  # some file systems have no permissions
                    draft.chmod(stat.S_IMODE(path.stat().st_mode))
            stream.write(data)
    except BaseException as error:
        if os.path.exists(draft):
            draft.unlink()
        if isinstance(error, OSError | ValueError):
            raise _unwritable(path, error) from None
        raise
    return draft


def _unwritable(path: Path, error: Exception) -> PathalgError:
    return PathalgError(f"cannot write {shown(path)}: {reason(error)}. Name a file in a folder that you can write to")
