"""Where a loaded model's config, weights and tokenizer come from."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathalg.errors import PathalgError
from pathalg.layers.network import Network
from pathalg.loading.blueprint import Blueprint
from pathalg.loading.families import blueprint
from pathalg.loading.settings import Settings
from pathalg.loading.source import Source

if TYPE_CHECKING:
    import torch

    from pathalg.layers.weights import Weights
    from pathalg.loading.checkpoint import Stored


@dataclass(frozen=True)
class Origin:
    """Where a model's parts come from."""

    config: Settings
    weights: Source | Path | dict[str, Stored]  # a folder or repository, one file, or a copy in memory
    tokenizer: object  # a Source, the caller's own tokenizer, or None
    dtype: object
    device: object
    revision: str | None = None
    trust_remote_code: bool = False
    saved_at: dict[str, int] = field(default_factory=dict)  # what `times_saved` gave when the model was loaded
    rounded: dict[str, torch.dtype] = field(default_factory=dict)  # see `with_rounded_constants`

    @cached_property
    def plan(self) -> Blueprint:
        plan = blueprint(self.config)
        if not self.rounded:
            return plan
        from pathalg.loading.probe import with_rounded_constants

        return with_rounded_constants(plan, self.rounded)

    @property
    def network(self) -> Network[Any]:
        """Its sizes are known before any weight is read."""
        return self.plan.network

    @property
    def default_start_token(self) -> int | None:
        """The one that the family's config has if it names none."""
        return self.plan.bos

    def assembled(self, dtype: torch.dtype, device: torch.device) -> Weights:
        from pathalg.loading.checkpoint import assemble

        return assemble(self.plan, self.tensors(), self.config.name, dtype, device)

    def tensors(self) -> dict[str, Stored]:
        from pathalg.loading.checkpoint import read_file, stored_in

        if times_saved(self.weights) != self.saved_at:
            raise PathalgError(f"the weights of {self.config.name} have changed since it was loaded: load it again")
        if isinstance(self.weights, Path):
            return read_file(self.weights)
        return stored_in(self.weights) if isinstance(self.weights, Source) else self.weights

    def __getstate__(self) -> dict[str, Any]:
        """A blueprint holds functions, which cannot be pickled, so a copy makes its own."""
        return {key: value for key, value in vars(self).items() if key != "plan"}


def times_saved(weights: object) -> dict[str, int]:
    """When each local file of weights was written.

    Weights are read on first use, by when a training run may have saved a later checkpoint over them.
    """
    files = [weights] if isinstance(weights, Path) else []
    if isinstance(weights, Source) and weights.folder is not None:
        files = [
            file for pattern in ("model*", "pytorch_model*", "*final.pth") for file in weights.folder.glob(pattern)
        ]
    return {file.name: file.stat().st_mtime_ns for file in files if file.is_file()}
