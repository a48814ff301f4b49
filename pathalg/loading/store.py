"""Where a model's files are: a folder, a bundled model, or a repository on the Hugging Face hub."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.files import Unchanged, changed, reason
from pathalg.model.shape import parse_shape
from pathalg.text import visible

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the weights inside the package. In a checkout they lie beside their recipes.
BUNDLE = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent / "models" / "weights"
BUNDLED = {
    "zero-layer": "embed and unembed alone, trained on English and some Python",
    "one-layer": "one layer of attention, trained likewise",
    "two-layer": "two layers, trained likewise, with induction heads",
    "induction": "an induction circuit set by formula, on the letters A to Z",
}
_WEIGHTS = (".safetensors", ".bin", ".pth", ".index.json")


class AccessToken(str):
    """A token for the hub. A pickle may be shared, so there it becomes None, which means the reader's own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "AccessToken":
        return self


class Store(ABC):
    name: str

    @abstractmethod
    def find(self, file: str) -> Path | None:
        """The file on this machine, fetched if need be."""

    @abstractmethod
    def listing(self) -> list[str]: ...

    @abstractmethod
    def beside(self, name: str) -> "Store":
        """The store that a config names for its tokenizer."""

    def missing(self, what: str, repair: str) -> PathalgError:
        return PathalgError(f"{self.name} has no {what}: {repair}")


class Folder(Store):
    """Its files are read when they are first needed, and must then be as they were when it was opened."""

    def __init__(self, path: Path, name: str, options: dict[str, Any]) -> None:
        self.path, self.name, self.options = path.absolute(), visible(name), options
        self._files = {file: Unchanged(self.path / file) for file in self.listing()}

    def find(self, file: str) -> Path | None:
        found = os.path.isfile(self.path / file)
        if file in self._files:
            self._files[file].verify()
        elif found and file.endswith(_WEIGHTS) and any(old.endswith(_WEIGHTS) for old in self._files):
            raise changed(self.path / file)  # it would be read in place of the weights that were there
        return self.path / file if found else None

    def listing(self) -> list[str]:
        return sorted(path.name for path in self.path.glob("*"))

    def beside(self, name: str) -> Store:
        return open_beside(self.path, name, self.options)


class Hub(Store):
    """A repository, or with a name such as org/repo/some/folder, a folder in one."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options = visible(name), dict(options)
        parts = name.split("/")
        self.repository, self.folder = "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:])
        self.pinned = False
        self.unreachable: PathalgError | None = None

    def find(self, file: str) -> Path | None:
        import huggingface_hub as hub

        file = self.folder + file
        if self.pinned:
            cached = hub.try_to_load_from_cache(
                self.repository, file, self.options.get("cache_dir"), self.options["revision"]
            )
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(hub.hf_hub_download(self.repository, file, **self.options))
        except Exception as error:
            return self._absent(error)
        commit = path.parents[file.count("/")].name
        if not self.pinned and re.fullmatch("[0-9a-f]{40}", commit):
            # Later files come from the same commit, and then need no request once they are cached.
            self.options["revision"], self.pinned = commit, True
        return path

    def listing(self) -> list[str]:
        import huggingface_hub as hub

        config = self.find("config.json")
        cached = sorted(path.name for path in config.parent.iterdir()) if config else []
        if self.options.get("local_files_only"):
            return cached
        try:
            files = hub.list_repo_files(
                self.repository, revision=self.options.get("revision"), token=self.options.get("token")
            )
        except Exception:  # what is cached will do, and a missing file is reported later
            return cached
        return [file.removeprefix(self.folder) for file in files if file.startswith(self.folder)]

    def beside(self, name: str) -> Store:
        return Hub(name, {key: value for key, value in self.options.items() if key != "revision"})

    def missing(self, what: str, repair: str) -> PathalgError:
        return self.unreachable or super().missing(what, repair)

    def _absent(self, error: Exception) -> Path | None:
        """Return if the file may just not exist. Otherwise say what went wrong."""
        from huggingface_hub import constants, errors

        if isinstance(error, errors.GatedRepoError):
            raise PathalgError(
                f"{self.name} is gated: accept its terms on its hub page, then run 'hf auth login' or set HF_TOKEN"
            ) from None
        if isinstance(error, errors.RevisionNotFoundError):
            raise PathalgError(f"{self.name} has no revision {brief(self.options.get('revision'))}: check it") from None
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise _unknown(self.name) from None
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        responses = (getattr(raised, "response", None) for raised in (error, error.__cause__))
        if any(getattr(response, "status_code", None) == 403 for response in responses):
            raise PathalgError(
                f"the hub refuses access to {self.name} (403): give your token permission to read this repository, "
                "and gated ones if it is gated, in the hub's token settings; or set HF_TOKEN to another token"
            ) from None
        offline = constants.HF_HUB_OFFLINE or self.options.get("local_files_only")
        cause = "offline mode is on" if offline else f"the hub cannot be reached ({reason(error.__cause__ or error)})"
        self.unreachable = self.unreachable or PathalgError(
            f"cannot fetch {brief(self.name)}: it is not in the cache, and {cause}. Check the name and the network, "
            f"or give a folder or a bundled model ({', '.join(BUNDLED)})"
        )
        if not isinstance(error, errors.LocalEntryNotFoundError):
            raise self.unreachable from None
        return None


def open_store(name: str, options: dict[str, Any]) -> Store:
    """A bundled name comes first; write ./two-layer for a folder of that name."""
    if name in BUNDLED:
        return Folder(BUNDLE / name, name, options)
    path = Path(os.path.expanduser(name))
    on_hub = _is_repository(name) and not (name.count("/") > 1 and os.path.isdir(path.parent))
    if name and os.path.isdir(path) and (os.path.isfile(path / "config.json") or not on_hub):
        return Folder(path, name, options)
    if os.path.isfile(path):
        raise PathalgError(f"{visible(name)} is a file: give the folder that holds it and its config.json")
    if name and os.path.isdir(path) and any(path.glob("*token*.json")):
        return Folder(path, name, options)
    if not on_hub:
        raise _unknown(name)
    return Hub(name, options)


def is_on_hub(model: object) -> bool:
    """Whether what `load` was given is a repository's name. Nothing is fetched."""
    if not isinstance(model, str) or parse_shape(model) or os.path.isfile(model):
        return False
    return isinstance(open_store(model, {}), Hub)


def open_beside(folder: Path, name: str, options: dict[str, Any]) -> Store:
    """The name is first tried as a path from the folder."""
    return Folder(folder / name, name, options) if os.path.isdir(folder / name) else open_store(name, options)


def _is_repository(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)*\w[\w.-]*", name, re.ASCII))


def _unknown(name: str) -> PathalgError:
    return PathalgError(
        f"no model {brief(name)}: it is no folder with a config.json, no hub repository that you can read, no "
        f"bundled model ({', '.join(BUNDLED)}) and no shape such as 2x4. Check the spelling, or set HF_TOKEN"
    )
