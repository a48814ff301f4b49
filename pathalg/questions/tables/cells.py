"""What a cell may hold: text, ids, a set of tokens or chat messages, in Python's types or written out as text."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from pathalg.errors import PathalgError, brief

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SEVERAL = rf"\s*(?:{_QUOTED})(?:(?:\s*,\s*|\s+)(?:{_QUOTED}))*\s*(?:,\s*)?"  # numpy writes no commas
_WRITTEN_LIST = re.compile(rf"\[{_SEVERAL}\]|\{{{_SEVERAL}\}}|\((?=.*,){_SEVERAL}\)")


def plain(value: Any) -> Any:
    """Tensors, arrays and series as lists, and their scalars as numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [plain(item) for item in value] if isinstance(value, list | tuple | range) else value


def is_id(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, Mapping) and "role" in m for m in value)


def is_empty(value: object) -> bool:
    """A data frame marks a missing cell with NaN or NA."""
    if isinstance(value, str):
        return not value
    return value is None or (isinstance(value, float) and value != value) or type(value).__name__ == "NAType"


def members(value: Any) -> Any:
    """A set as a list, and likewise a list of quoted tokens that is written as text. Anything else is left alone."""
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if not isinstance(value, str) or not _WRITTEN_LIST.fullmatch(value):
        return value
    try:
        return [json.loads(q) if q[0] == '"' else ast.literal_eval(q) for q in re.findall(_QUOTED, value)]
    except (ValueError, SyntaxError):
        return value


def unwritten(value: Any) -> Any:
    """A nested row that was saved as CSV has its objects and lists written out as text."""
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return plain(value)
    if (listed := members(value)) is not value:  # numpy's lists have no commas, so Python would join their texts
        return listed
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about text that is no Python
            return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def parse_ids(value: Any, what: str) -> list[int]:
    """Whole numbers, as a list or as text such as 5,8,3. A spreadsheet may have written 5 as 5.0."""
    words = re.split(r"[\s,]+", value.strip(" \t[](){},")) if isinstance(value, str) else value
    matches = [
        re.fullmatch(r"(-?[0-9]{1,12})(\.0{1,2})?", str(w)) for w in (words if isinstance(words, list) else [words])
    ]
    if not matches or not all(matches):
        raise PathalgError(f"{what} is {brief(value)}: give whole numbers, such as 5,8,3")
    return [int(match[1]) for match in matches if match]


def checked(name: str, value: Any, source: str) -> Any:
    """The cell of our column `name`, from the value that was found under `source`."""
    if name in ("target", "versus", "target_id", "versus_id"):
        value = members(value)
    if name == "attention_mask" and isinstance(value, list):
        value = [int(kept) if isinstance(kept, bool) else kept for kept in value]
    if name in ("ids", "baseline_ids", "target_id", "versus_id", "attention_mask"):
        return parse_ids(value, source)
    if name == "position":
        position, *more = parse_ids(value, source)
        if more:
            raise PathalgError(f"{source} is {brief(value)}: give one whole number")
        return position
    if name in ("prompt", "baseline") and is_chat(messages := unwritten(value)):
        return messages
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        if name != "mask" and all(map(is_id, value)):
            return value
        if name not in ("prompt", "baseline") and all(isinstance(item, str) for item in value):
            return value
    as_ids = {"prompt": "ids", "baseline": "baseline_ids", "target": "target_id", "versus": "versus_id"}.get(name)
    repair = f"Put it in quotes, or give --column '{name}={{{source}}}'"
    repair += f". If it holds token ids, give --column {as_ids}={source}" if as_ids else ""
    raise PathalgError(f"{source} is {brief(value)}, not text. {repair}")
