"""Dataclasses as JSON. Annotations say what a saved field must hold, and pydantic checks that when a file is read.

Pydantic is imported only then, since it would slow the start of every command.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeVar, get_args

from pathalg.errors import PathalgError, brief

T = TypeVar("T")

LARGEST = 1e150  # sums and squares of saved numbers must not overflow


@dataclass(frozen=True, eq=False)
class Holds:
    """Annotates a record with the type of each of its keys. A key whose type allows None may be absent."""

    types: Mapping[str, Any]

    def __get_pydantic_core_schema__(self, _source: object, handler: Any) -> Any:
        from pydantic_core import core_schema

        keys = {
            key: core_schema.typed_dict_field(handler.generate_schema(kind), required=type(None) not in get_args(kind))
            for key, kind in self.types.items()
        }
        return core_schema.typed_dict_schema(keys, extra_behavior="allow")


@dataclass(frozen=True, eq=False)
class SavedAs:
    """Annotates a field that JSON has no type for, with the type that it is saved as and what turns that back."""

    kind: Any
    convert: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, _source: object, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(self.convert, handler.generate_schema(self.kind))


def to_json(value: Any) -> Any:
    """A copy made of dicts, lists, numbers and text. A dataclass's field that is marked `optional` is left out when
    it is None."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [to_json(item) for item in value]
    if is_dataclass(value):
        kept = (f.name for f in fields(value) if not f.metadata.get("optional") or getattr(value, f.name) is not None)
        return {name: to_json(getattr(value, name)) for name in kept}
    return value.tolist()  # a tensor


def from_json(kind: type[T], content: object) -> T:
    """The dataclass that some parsed JSON describes. Keys that it has no field for are ignored."""
    import json

    from pydantic import TypeAdapter, ValidationError

    _check_sizes(content, "")
    try:
        return TypeAdapter(kind).validate_json(json.dumps(content), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(str(part) for part in first["loc"] if part != "question")
        found = "missing" if first["type"] == "missing" else f"{brief(first['input'])} ({first['msg']})"
        raise PathalgError(f"its field {name!r} is {found}") from None


def _check_sizes(value: object, name: str) -> None:
    if isinstance(value, float) and not abs(value) < LARGEST:
        raise PathalgError(f"its field {name!r} is {value}")
    if isinstance(value, dict):
        for key, item in value.items():
            _check_sizes(item, key)
    elif isinstance(value, list):
        for item in value:
            _check_sizes(item, name)
