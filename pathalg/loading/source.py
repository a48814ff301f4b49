"""Where a model's files are: a folder, a bundled model, or a repository on the Hugging Face hub."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.files import read_object, reason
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


class _AccessToken(str):
    """A token for the hub. A pickle may be shared, so there it becomes None, which means the reader's own token."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "_AccessToken":
        return self


def hub_options(
    revision: object = None, token: object = None, cache_dir: object = None, local_files_only: bool = False
) -> dict[str, Any]:
    """The keywords that huggingface_hub and transformers both take."""
    token = _AccessToken(token) if isinstance(token, str) else token
    return {"revision": revision, "token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}


@dataclass
class Source:
    """A folder on this machine if `folder` is set, and otherwise a hub repository or a `subfolder` of one."""

    name: str
    options: dict[str, Any]
    folder: Path | None = None
    repository: str = ""
    subfolder: str = ""
    commit: str | None = field(default=None, init=False)  # of the first file found; the others then come from it too
    _unreachable: str | None = field(default=None, init=False)  # why the hub could not be asked for a file

    def find(self, file: str) -> Path | None:
        """The file on this machine, downloaded if need be, or None if there is no such file."""
        if self.folder is not None:
            return self.folder / file if os.path.isfile(self.folder / file) else None
        import huggingface_hub as hub

        file = f"{self.subfolder}/{file}".removeprefix("/")
        if self.commit is not None:  # the cache also remembers which files a commit lacks, which saves a request
            cached = hub.try_to_load_from_cache(self.repository, file, self.options["cache_dir"], self.commit)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(hub.hf_hub_download(self.repository, file, **self._pinned_options()))
        except (
            hub.errors.LocalEntryNotFoundError
        ) as error:  # with no network, the cache may still hold all that we need
            self._unreachable = self._unreachable or self._explain(error)
            return None
        except hub.errors.EntryNotFoundError:
            return None
        except Exception as error:  # the library passes on those of its HTTP client
            raise PathalgError(self._explain(error)) from None
        self.commit = path.parents[file.count("/")].name
        return path

    def json(self, file: str) -> dict[str, Any]:
        """The fields of a JSON file, of which a missing file has none."""
        found = self.find(file)
        return read_object(found) if found else {}

    def listing(self) -> list[str]:
        """The names of its files. With no network, those of them that have been downloaded."""
        if self.folder is not None:
            return sorted(os.listdir(self.folder))
        if self._unreachable or self.options["local_files_only"]:
            config = self.find("config.json")
            return sorted(os.listdir(config.parent)) if config else []
        import huggingface_hub as hub

        try:
            files = hub.list_repo_files(self.repository, revision=self.commit, token=self.options["token"])
        except Exception as error:  # as in `find`
            self._unreachable = self._explain(error)
            return self.listing()
        prefix = f"{self.subfolder}/".removeprefix("/")
        return [file.removeprefix(prefix) for file in files if file.startswith(prefix)]

    def named_in_config(self, name: str) -> "Source":
        """Another source that this one's config names, by a path from this folder or as `open_source` reads it."""
        options = self.options | {"revision": None}
        if self.folder is not None and os.path.isdir(self.folder / name):
            return Source(visible(name), options, self.folder / name)
        return open_source(name, options)

    def for_transformers(self) -> dict[str, Any]:
        """The arguments with which `from_pretrained` reads these same files."""
        if self.folder is not None:
            options = self.options | {"revision": None}
            return {"pretrained_model_name_or_path": str(self.folder), **options}
        return {"pretrained_model_name_or_path": self.repository, "subfolder": self.subfolder, **self._pinned_options()}

    def missing(self, what: str, repair: str) -> PathalgError:
        return PathalgError(self._unreachable or f"{self._described()} has no {what}: {repair}")

    def _pinned_options(self) -> dict[str, Any]:
        return self.options | {"revision": self.commit or self.options["revision"]}

    def _described(self) -> str:
        revision = self.options["revision"]
        return self.name if revision is None else f"{self.name} at the revision {brief(revision)}"

    def _explain(self, error: Exception) -> str:
        """Why a download failed, and what to do about it."""
        from huggingface_hub import constants, errors

        responses = [getattr(raised, "response", None) for raised in (error, error.__cause__)]
        status = next((response.status_code for response in responses if response is not None), None)
        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated: accept its terms on its hub page, then run 'hf auth login' or set HF_TOKEN"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {brief(self.options['revision'])}: see its branches on its hub page"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return _unknown(self.name)
        if status == 401:
            return f"the hub rejects your access token for {self.name} (401): run 'hf auth login', or correct HF_TOKEN"
        if status == 403:
            return (
                f"the hub refuses access to {self.name} (403): give your token permission to read this repository, "
                "and gated ones if it is gated, in the hub's token settings; or set HF_TOKEN to another token"
            )
        if constants.HF_HUB_OFFLINE or self.options["local_files_only"]:
            cause = "offline mode is on"
        elif status is not None:
            cause = f"the hub answers with the status {status}"
        else:
            cause = f"the hub cannot be reached ({reason(error.__cause__ or error)})"
        return (
            f"cannot fetch {self._described()}: it is not in the cache, and {cause}. Check the name and the network, "
            f"or give a folder or a bundled model ({', '.join(BUNDLED)})"
        )


def open_source(name: str | os.PathLike[str], options: dict[str, Any]) -> Source:
    """A bundled name comes first, then a path that exists. Only what is neither is looked up on the hub."""
    text, path = str(name), Path(os.path.expanduser(name))
    if name in BUNDLED:
        return Source(text, options, BUNDLE / text)
    if text and os.path.isdir(path):
        return Source(visible(text), options, path.absolute())
    if os.path.isfile(path):
        raise PathalgError(f"{visible(text)} is a file: give the folder that holds it and its config.json")
    parts = text.split("/")
    mistyped_folder = len(parts) > 2 and os.path.isdir(path.parent)
    if not isinstance(name, str) or mistyped_folder or not re.fullmatch(r"(\w[\w.-]*/)*\w[\w.-]*", text, re.ASCII):
        raise PathalgError(_unknown(text))
    return Source(text, options, repository="/".join(parts[:2]), subfolder="/".join(parts[2:]))


def _unknown(name: str) -> str:
    return (
        f"no model {brief(name)}: it is no folder, no hub repository that you can read, no bundled model "
        f"({', '.join(BUNDLED)}) and no shape such as 2x4. Check the spelling, or set HF_TOKEN"
    )
