"""Files and folders on this machine or in a hub repository, behind one interface. Only `fetch` downloads."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.files import reason
from pathalg.text import visible

_HUB_NAME = r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/+([^@?]*))?(?:(?:@|\?revision=)(\w[\w./-]*))?"


class Location(ABC):
    @property
    @abstractmethod
    def path(self) -> PurePath:
        """In full, the repository's name included: some formats record their site only in the names of folders."""

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def children(self) -> list[str]: ...

    @abstractmethod
    def fetch(self) -> Path:
        """The file on this machine."""

    @abstractmethod
    def follow(self, reference: str) -> Location:
        """What a config in this folder means by a path, or by hf://owner/repository/path?revision=r."""


@dataclass(frozen=True)
class OnDisk(Location):
    given: Path
    hub_options: Mapping[str, Any]

    def __str__(self) -> str:
        return visible(str(self.given))

    @property
    def path(self) -> Path:
        return Path(os.path.abspath(self.given))  # links are not followed: the hub's cache has no names behind them

    @property
    def parent(self) -> Location:
        return replace(self, given=Path(os.path.normpath(self.given / "..")))

    def __truediv__(self, name: str) -> Location:
        return replace(self, given=self.given / name)

    def is_file(self) -> bool:
        return os.path.isfile(self.given)

    def children(self) -> list[str]:
        try:
            return sorted(os.listdir(self.given)) if os.path.isdir(self.given) else []
        except OSError as error:
            raise PathalgError(f"cannot read {self}: {reason(error)}. Name a folder that you can read") from None

    def fetch(self) -> Path:
        if not self.is_file():
            raise PathalgError(f"{self} is missing: fetch the whole dictionary again")
        return self.given.absolute()

    def follow(self, reference: str) -> Location:
        if reference.startswith("hf://"):
            return _on_hub(reference, self.hub_options)
        return self / reference if (self / reference).is_file() else replace(self, given=Path(reference))


class Repository:
    def __init__(self, name: str, revision: str | None, options: Mapping[str, Any]) -> None:
        self.name, self.revision = name, revision
        self.options: dict[str, Any] = {**options, "revision": revision}

    @cached_property
    def files(self) -> frozenset[str]:
        """Those on the hub, or those in the cache if the hub cannot be reached."""
        import huggingface_hub as hub
        from huggingface_hub import constants, errors

        cause = "offline mode is on"
        if not (constants.HF_HUB_OFFLINE or self.options.get("local_files_only")):
            try:
                return frozenset(
                    hub.list_repo_files(self.name, revision=self.revision, token=self.options.get("token"))
                )
            except errors.RevisionNotFoundError:
                cause = f"the repository has no revision {brief(self.revision)}"
            except (errors.RepositoryNotFoundError, errors.HFValidationError):
                cause = "it is no hub repository that you can read (a private one needs HF_TOKEN)"
            except Exception as error:  # the network raises many kinds
                cause = f"the hub did not list its files ({reason(error)})"
        if cached := self._cached(Path(self.options.get("cache_dir") or constants.HF_HUB_CACHE)):
            return cached
        raise PathalgError(
            f"no dictionary {brief(self.name)}: it is no folder, it is not in the cache, and {cause}. Check the name"
        )

    def _cached(self, cache: Path) -> frozenset[str]:
        folder, revision = cache.expanduser() / f"models--{self.name.replace('/', '--')}", self.revision or "main"
        reference = folder / "refs" / revision
        snapshot = folder / "snapshots" / (reference.read_text().strip() if os.path.isfile(reference) else revision)
        return frozenset(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())


@dataclass(frozen=True)
class OnHub(Location):
    repository: Repository
    inside: PurePosixPath

    def __str__(self) -> str:
        return visible(f"{self.path}@{self.repository.revision}" if self.repository.revision else str(self.path))

    @property
    def path(self) -> PurePath:
        return self.repository.name / self.inside

    @property
    def parent(self) -> Location:
        return replace(self, inside=self.inside.parent)

    def __truediv__(self, name: str) -> Location:
        return replace(self, inside=self.inside / name)

    def is_file(self) -> bool:
        return str(self.inside) in self.repository.files

    def children(self) -> list[str]:
        prefix = "".join(f"{part}/" for part in self.inside.parts)
        return sorted({f.removeprefix(prefix).split("/")[0] for f in self.repository.files if f.startswith(prefix)})

    def fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repository.name, str(self.inside), **self.repository.options))
        except Exception as error:  # the network raises many kinds
            raise PathalgError(f"cannot fetch {self} ({reason(error)}): check the name and the network") from None

    def follow(self, reference: str) -> Location:
        if reference.startswith("hf://"):
            return _on_hub(reference, self.repository.options)
        if not (self / reference).is_file():
            raise PathalgError(f"{self} has no file {brief(reference, 200)}, which its config lists: use another set")
        return self / reference


def locate(source: object, hub_options: Mapping[str, Any]) -> Location:
    """What is on this machine comes first. A Path is never taken for a hub name."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise PathalgError(f"{brief(source, 40)} names no dictionary: give a folder, a weights file or a hub name")
    path = os.path.expanduser(source)
    if os.path.exists(path):
        return OnDisk(Path(path), hub_options)
    named = re.fullmatch(_HUB_NAME, source, re.ASCII) if isinstance(source, str) else None
    if named is None or (os.path.isdir(named[1]) and not path.startswith("hf://")):
        raise PathalgError(
            f"no dictionary {brief(path, 200)}: it is no folder, no file and no hub name such as "
            "owner/repository/subfolder. Check the spelling"
        )
    location = _on_hub(named[0], hub_options)
    if not location.is_file() and not location.children():
        near = location.parent
        while not near.children() and near != near.parent:
            near = near.parent
        raise PathalgError(f"there is no {location}: choose from {brief(', '.join(near.children()), 300)} in {near}")
    return location


def _on_hub(name: str, hub_options: Mapping[str, Any]) -> OnHub:
    named = re.fullmatch(_HUB_NAME, name, re.ASCII)
    if named is None or ".." in name.split("/"):
        raise PathalgError(f"{brief(name, 200)} is no hub name: write owner/repository/subfolder")
    return OnHub(Repository(named[1], named[3], hub_options), PurePosixPath(named[2] or ""))
