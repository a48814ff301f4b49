"""From what a user names, on this machine or on the hub, to a list of plain paths.

A hub repository's paths are in the hub's cache. Its configs are downloaded at once, and weights only by `fetch`.
"""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors

from pathalg.errors import PathalgError, brief
from pathalg.files import reason
from pathalg.model.shape import MAX_LAYERS
from pathalg.text import visible

CONFIGS = ("cfg.json", "config.json", "config.yaml")
MAX_DEPTH = 3  # of folders below the one named: Gemma Scope has layer, width and sparsity
_HUB_NAME = r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/+([^@?]*))?(?:(?:@|\?revision=)(\w[\w./-]*))?"

Fetch = Callable[[], Path]  # gives a file on this machine, downloading it if need be


@dataclass(frozen=True)
class Source:
    given: str  # as the user named it, less any revision
    path: Path  # the file or folder. It is absolute, since some formats record their site only in folders' names
    files: list[Path]  # those in the folder and a few folders below it; for a file, those beside it
    revision: str | None = None
    downloads: Mapping[Path, Fetch] = field(default_factory=dict)

    def name(self, path: Path) -> str:
        """What messages call a path in this source."""
        name = os.path.normpath(os.path.join(self.given, os.path.relpath(path, self.path)))
        return visible(f"{name}@{self.revision}" if self.revision else name)

    def fetch(self, file: Path) -> Path:
        if file in self.downloads:
            return self.downloads[file]()
        if not os.path.isfile(file):
            raise PathalgError(f"{self.name(file)} is missing: fetch the whole dictionary again")
        return file


def open_source(source: object, hub_options: Mapping[str, Any]) -> Source:
    """What is on this machine comes first. A Path is never taken for a hub name."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise PathalgError(f"{brief(source, 40)} names no dictionary: give a folder, a weights file or a hub name")
    given = os.path.expanduser(source)
    if os.path.exists(given):
        path = Path(os.path.abspath(given))  # links are not followed, since the hub's cache has no names behind them
        return Source(given, path, _files_under(path) if path.is_dir() else sorted(path.parent.glob("*")))
    named = re.fullmatch(_HUB_NAME, source, re.ASCII) if isinstance(source, str) else None
    if named is None or (os.path.isdir(named[1]) and not given.startswith("hf://")):
        raise PathalgError(
            f"no dictionary {brief(given, 200)}: it is no folder, no file and no hub name such as "
            "owner/repository/subfolder. Check the spelling"
        )
    return _open_on_hub(*_parse(named[0], hub_options))


def hub_file(name: str, hub_options: Mapping[str, Any]) -> Fetch:
    """For hf://owner/repository/path?revision=r."""
    repository, inside, options = _parse(name, hub_options)
    return partial(_download, repository, inside.as_posix(), options)


def _parse(name: str, hub_options: Mapping[str, Any]) -> tuple[str, PurePath, dict[str, Any]]:
    """The repository, the path in it, and the options with the name's own revision in place of the model's."""
    named = re.fullmatch(_HUB_NAME, name, re.ASCII)
    if named is None or ".." in name.split("/"):
        raise PathalgError(f"{brief(name, 200)} is no hub name: write owner/repository/subfolder")
    return named[1], PurePath(named[2] or ""), {**hub_options, "revision": named[3]}


def _open_on_hub(repository: str, inside: PurePath, options: dict[str, Any]) -> Source:
    given, revision = (repository / inside).as_posix(), options["revision"]
    listing, options = _list(repository, options)
    if inside in listing:
        files = [file for file in listing if file.parent == inside.parent]
    else:
        files = [file for file in listing if inside in list(file.parents)[: MAX_DEPTH + 1]]
    if not any(inside == file or inside in file.parents for file in listing):
        raise _not_in_repository(repository, inside, listing)
    configs = [glob.escape(file.as_posix()) for file in files if file.name in CONFIGS]
    if len(configs) > MAX_LAYERS:
        raise PathalgError(
            f"{visible(given)} holds {len(configs):,} dictionaries: name the folder of each that you want"
        )
    try:
        root = Path(hub.snapshot_download(repository, allow_patterns=configs, **options))
    except Exception as error:  # the library passes on those of its HTTP client
        raise _cannot_fetch(given, error) from None
    pinned = options | {"revision": root.name}  # the commit, so that weights and configs belong together
    downloads = {root / file: partial(_download, repository, file.as_posix(), pinned) for file in files}
    return Source(given, root / inside, sorted(downloads), revision, downloads)


def _list(repository: str, options: dict[str, Any]) -> tuple[list[PurePath], dict[str, Any]]:
    """A repository's files, and the options that get them. With no network, they are the files in the cache."""
    cause = "offline mode is on"
    if not (constants.HF_HUB_OFFLINE or options.get("local_files_only")):
        try:
            names = hub.list_repo_files(repository, revision=options["revision"], token=options.get("token"))
            return [PurePath(name) for name in names], options
        except errors.RevisionNotFoundError:
            cause = f"the repository has no revision {brief(options['revision'])}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = "it is no hub repository that you can read (a private one needs HF_TOKEN)"
        except Exception as error:  # the library passes on those of its HTTP client
            cause = f"the hub did not list its files ({reason(error)})"
    offline: dict[str, Any] = options | {"local_files_only": True}
    try:
        root = Path(hub.snapshot_download(repository, allow_patterns=[], **offline))
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        raise PathalgError(
            f"no dictionary {brief(repository)}: it is no folder, it is not in the cache, and {cause}. Check the name"
        ) from None
    return [file.relative_to(root) for file in root.rglob("*") if file.is_file()], offline


def _download(repository: str, file: str, options: dict[str, Any]) -> Path:
    try:
        return Path(hub.hf_hub_download(repository, file, **options))
    except Exception as error:  # the library passes on those of its HTTP client
        raise _cannot_fetch(f"{repository}/{file}", error) from None


def _files_under(folder: Path) -> list[Path]:
    """Hidden files and folders are left out."""
    found = (name for depth in range(MAX_DEPTH + 1) for name in glob.glob("*/" * depth + "*", root_dir=folder))
    return sorted(folder / name for name in found if os.path.isfile(folder / name))


def _not_in_repository(repository: str, inside: PurePath, listing: Iterable[PurePath]) -> PathalgError:
    """The message lists what is in the nearest folder that does exist."""
    entries = {entry for file in listing for entry in (file, *file.parents) if entry.name}
    near = next((folder for folder in inside.parents if folder in entries), PurePath())
    choices = ", ".join(sorted(entry.name for entry in entries if entry.parent == near))
    missing, folder = (visible((repository / path).as_posix()) for path in (inside, near))
    return PathalgError(f"there is no {missing}: choose from {brief(choices, 300)} in {folder}")


def _cannot_fetch(name: str, error: Exception) -> PathalgError:
    if isinstance(error, errors.GatedRepoError):
        repair = "accept its terms on its hub page, then run 'hf auth login' or set HF_TOKEN"
        return PathalgError(f"{visible(name)} is gated: {repair}")
    return PathalgError(f"cannot fetch {visible(name)} ({reason(error)}): check the name and the network")
