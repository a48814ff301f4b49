"""Sources: where in a record a cell is to be found.

attribute                   a column
metadata.subject            a path into a nested row; answers.0 is the first of a list
choices.label[answerKey]    the entry whose place or name another cell gives
" {attribute}"              a template, with any of these between its braces
"{template % subject}"      the text of one cell, with another in place of its {}
"""

import itertools
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.questions.tables.cells import is_empty, is_id, members, plain, unwritten

_FIELD = re.compile(r"\{([^{}]+)\}")
_INDEXED = re.compile(r"([^\[\]]+)\[([^\[\]]+)\]")


@lru_cache(4096)
def folded(name: str) -> str:
    """Names are matched whatever their case, and whether a space, a hyphen or an underscore parts their words."""
    return re.sub(r"[\s-]+", "_", name.strip().lstrip("\ufeff").casefold())


def listing(names: Iterable[str]) -> str:
    shown = [brief(name, 40) for name in names]
    return ", ".join(shown[:20]) + (f" and {len(shown) - 20} more" if len(shown) > 20 else "")


def is_template(source: str) -> bool:
    return bool(_FIELD.search(source))


def unescaped(source: str) -> str:
    r"""A template as it is typed in a shell, where \n stands for a newline, \t for a tab and \\ for a backslash."""
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    return re.sub(r"\\([nt\\])", lambda match: escapes[match[1]], source) if is_template(source) else source


def columns_named(source: str) -> set[str]:
    """The folded names of the columns that a source may read. A column's own name may have dots in it."""
    fields = _FIELD.findall(source) or [source]
    paths = [*fields, *(path for field in fields for path in re.split(r" % |[\[\]]", field))]
    return {folded(name) for path in paths for name in (path, path.partition(".")[0])} - {""}


def has(record: Mapping[str, Any], source: str) -> bool:
    try:
        look_up(record, source)
    except PathalgError:
        return False
    return True


def look_up(record: Mapping[str, Any], source: str, *, answer: bool = False) -> Any:
    """A template for an `answer` is filled once for each member of a set, and adds no space to one that is there."""
    if source in record or not is_template(source):
        return _at(record, source)
    choices = [
        _texts(record, part, answer) if i % 2 else [part] for i, part in enumerate(_FIELD.split(source))
    ]  # literal text and fields take turns
    if answer and choices[0] == [" "]:
        choices[1] = [text.removeprefix(" ") for text in choices[1]]
    filled = ["".join(parts) for parts in itertools.product(*choices)]
    return filled[0] if len(filled) == 1 else filled


def _texts(record: Mapping[str, Any], field: str, several: bool) -> list[str]:
    path, _, filler = field.partition(" % ")
    value = members(_at(record, path)) if several else _at(record, path)
    if is_empty(value):
        raise PathalgError(f"there is nothing under {path}: fill the cell, or remove the row")
    values = value if several and isinstance(value, list) else [value]
    if not all(isinstance(item, str) or is_id(item) for item in values):
        raise PathalgError(f"{path} is {brief(value)}: a template takes text or a whole number")
    return [str(item).replace("{}", _texts(record, filler, False)[0]) if filler else str(item) for item in values]


def _at(record: Mapping[str, Any], path: str) -> Any:
    if (name := _name_in(record, path)) is not None:
        return plain(record[name])
    if indexed := _INDEXED.fullmatch(path):
        outer, index = indexed.groups()
        return _entry(_at(record, outer), index if index.isdecimal() else str(_at(record, index)), outer)
    outer, dot, last = path.rpartition(".")
    if not dot:
        raise PathalgError(f"there is no column {brief(path)}: choose from {listing(record)}")
    return _entry(_at(record, outer), last, outer)


def _entry(holder: Any, key: str, path: str) -> Any:
    holder = unwritten(holder)
    if isinstance(holder, Mapping):
        if (name := _name_in(holder, key)) is None:
            raise PathalgError(f"{path} has no {brief(key)}: choose from {listing(holder)}")
        return plain(holder[name])
    if isinstance(holder, list) and re.fullmatch(r"[0-9]{1,9}", key) and int(key) < len(holder):
        return holder[int(key)]
    raise PathalgError(
        f"{path} is {brief(holder)}, which has no entry {brief(key)}: fill the cell, or name another source"
    )


def _name_in(holder: Mapping[Any, Any], name: str) -> Any:
    return name if name in holder else next((key for key in holder if folded(str(key)) == folded(name)), None)
