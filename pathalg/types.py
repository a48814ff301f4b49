"""What the public functions take. Arrays, tensors and series are taken wherever a sequence is."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Protocol, TypeAlias


class Array(Protocol):
    """A numpy array, a tensor or a pandas series."""

    def tolist(self) -> Any: ...


class InMemory(Protocol):
    """A transformers model, or a TransformerLens model or bridge."""

    def state_dict(self) -> Any: ...


class Config(Protocol):
    def to_dict(self) -> Any: ...


class Tokenizer(Protocol):
    """From `tokenizers` or `transformers`."""

    def encode(self, *arguments: Any, **keywords: Any) -> Any: ...


class TorchDtype(Protocol):
    """Such as `torch.float64`. These types are described, not imported, so that expanding a model needs no torch."""

    @property
    def is_floating_point(self) -> bool: ...


class TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


class HeadScores(Protocol):
    """What `pathalg.heads` gives."""

    def labels(self) -> dict[str, str]: ...


File: TypeAlias = str | os.PathLike[str]
Ids: TypeAlias = Sequence[int] | Array
Chat: TypeAlias = Sequence[Mapping[str, str]]
Prompt: TypeAlias = str | Ids | Chat
Prompts: TypeAlias = Prompt | Sequence[Prompt]
Answer: TypeAlias = str | int | Set[str] | Set[int]
Answers: TypeAlias = Answer | Sequence[Answer] | Array
Data: TypeAlias = File | Mapping[str, object] | Iterable[Mapping[str, object] | str]
Splits: TypeAlias = str | Sequence[str]
Groups: TypeAlias = Mapping[str, str | Sequence[str]]
Names: TypeAlias = Groups | HeadScores
Dtype: TypeAlias = str | TorchDtype
Device: TypeAlias = str | TorchDevice
Record: TypeAlias = dict[str, Any]  # one row of a table, or one object of JSON
