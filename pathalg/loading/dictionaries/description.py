"""All that is known of a dictionary before its weights are fetched, whoever made it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pathalg.loading.dictionaries.sources import Fetch
from pathalg.loading.dictionaries.tensors import Tensors

Weights = dict[str, Any]  # the fields of a Dictionary that its weights file decides


@dataclass(frozen=True)
class Description:
    name: str
    fetch: Fetch  # its weights file
    read: Callable[[Tensors], Weights]
    hook: str  # what it reads, as a TransformerLens hook or as the path of a transformers module
    hook_out: str | None = None  # what it writes, if it is a transcoder
    width: int | None = None
    centred: bool = False  # trained on a model loaded with center_writing_weights
    folded: bool = False  # trained on a model loaded with fold_ln
    lens_version: int | None = None  # the major version of the TransformerLens that named its hooks, if that is known
