"""A config's fields, each checked as it is read."""

from collections.abc import Mapping
from typing import Any

from pathalg.arguments import whole_number
from pathalg.errors import PathalgError, brief
from pathalg.model.shape import MAX_HEADS, MAX_LAYERS

MAX_WIDTH = 2**24  # of any dimension
MAX_D_HEAD = 2**14

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Settings:
    """A getter's `default` stands in for a field that is missing or null; with none, the field is needed.

    What is unsupported is gathered in `refusals`, so that one message can list it all. `heeded` gathers the names
    of the fields that were read, so that any others can be found afterwards.
    """

    def __init__(self, fields: Mapping[str, Any], name: str) -> None:
        self.fields, self.name = fields, name
        self.refusals: list[str] = []
        self.heeded: set[str] = set()

    def over(self, fields: Mapping[str, Any]) -> "Settings":
        """Other fields of the same model, sharing its refusals."""
        other = Settings(fields, self.name)
        other.refusals, other.heeded = self.refusals, self.heeded
        return other

    def ignore(self, *keys: str) -> None:
        """Declare fields that transformers knows of, but that do not change what this family computes."""
        self.heeded.update(keys)

    def with_defaults(self, **defaults: object) -> "Settings":
        """Defaults for missing fields only: a null stays null."""
        return self.over({**defaults, **self.fields})

    def with_aliases(self, **aliases: str) -> "Settings":
        """Each keyword is another name for a field. As in transformers, it wins if both are given."""
        renamed = {key: self.fields[alias] for alias, key in aliases.items() if self.get(alias) is not None}
        return self.over({**self.fields, **renamed})

    def get(self, key: str, default: object = None) -> Any:
        self.heeded.add(key)
        value = self.fields.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = MAX_WIDTH) -> int:
        return whole_number(f"{key} in {self.name}'s config", self.get(key, default), least, most)

    def layers(self, key: str, default: int | None = None) -> range:
        return range(self.size(key, default, 0, MAX_LAYERS))

    def heads(self, key: str, default: int | None = None) -> int:
        return self.size(key, default, 1, MAX_HEADS)

    def shared_heads(self, key: str, n_heads: int) -> int:
        n_shared = self.heads(key, n_heads)
        if n_heads % n_shared:
            raise self.error(f"{n_heads} query heads do not divide among {n_shared} key and value heads")
        return n_shared

    def d_head(self, d_model: int, n_heads: int) -> int:
        if d_model % n_heads:
            raise self.error(f"a width of {d_model} does not divide into {n_heads} heads")
        return whole_number(f"{self.name}'s head size", d_model // n_heads, 1, MAX_D_HEAD)

    def optional_size(self, key: str) -> int | None:
        return None if self.get(key) is None else self.size(key, most=2**40)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            raise self.error(f"{key} is {brief(value)}, and should be a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def flag(self, key: str, default: bool = False) -> bool:
        """As in Python, a null is false."""
        self.heeded.add(key)
        value = self.fields.get(key, default)
        if value not in (True, False, None):
            raise self.error(f"{key} is {brief(value)}, and should be true or false")
        return bool(value)

    def section(self, key: str) -> "Settings":
        if not isinstance(self.get(key, {}), Mapping):
            raise self.error(f"{key} is {brief(self.get(key))}, and should be an object")
        return self.over(self.get(key, {}))

    def option(self, key: str, default: object, options: Mapping[Any, Any], what: str) -> Any:
        value = self.get(key, default)
        if isinstance(value, str | None) and value in options:
            return options[value]
        self.refuse(f"the {what} {brief(value)} (supported: {', '.join(map(str, options))})")
        return next(iter(options.values()))

    def activation(self, key: str, default: str | None) -> str:
        return str(self.option(key, default, _ACTIVATIONS, "activation"))

    def windows(self, key: str, sliding: list[bool], window: int | None) -> list[int | None]:
        """Each layer's window, by the config's list of layer kinds if it has one."""
        kinds = self.get(key)
        if kinds is not None:
            if not isinstance(kinds, list | tuple) or len(kinds) != len(sliding):
                raise self.error(f"{key} should have one entry for each of {len(sliding)} layers")
            names = {"full_attention": False, "sliding_attention": True, "global": False, "local": True}
            sliding = [self.over({key: k}).option(key, "", names, "layer kind") for k in kinds]
        if any(sliding) and window is None:
            raise self.error("some layers slide, but no window is given")
        return [window if slides else None for slides in sliding]

    def refuse(self, what: str, when: bool = True) -> None:
        if when and what not in self.refusals:
            self.refusals.append(what)

    def error(self, message: str) -> PathalgError:
        return PathalgError(f"in {self.name}'s config, {message}: mend the config, or fetch it again")
