"""Python objects -> records: what a JSON file holds, a data frame, a Hugging Face dataset, or anything like them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.questions.tables.cells import is_chat, plain
from pathalg.questions.tables.columns import Columns, Record
from pathalg.questions.tables.sources import listing

Records = Iterator[tuple[str, Record]]  # each with the place that a message about it names


def object_records(name: str, content: Any, columns: Columns) -> Records:
    if hasattr(content, "itertuples"):  # pandas, where two columns may share a name
        for n, cells in enumerate(content.itertuples(index=False, name=None), 1):
            yield f"{name}, row {n}", list(zip(map(str, content.columns), cells, strict=True))
    else:
        for n, item in enumerate(_items(name, content, columns), 1):
            yield f"{name}, row {n}", as_record(f"{name}, row {n}", item)


def as_record(where: str, item: Any) -> Record:
    if isinstance(item, Mapping):
        return [(str(key), value) for key, value in item.items()]
    if isinstance(item, str) or is_chat(item):
        return [("prompt", item)]
    raise PathalgError(f'{where} is {brief(item)}: give an object such as {{"prompt": "..."}}')


def _items(name: str, content: Any, columns: Columns) -> Iterable[Any]:
    if isinstance(content, Mapping):
        return _rows_of_mapping(name, {str(key): value for key, value in content.items()}, columns)
    for method in ("to_dicts", "to_pylist"):  # polars and Arrow
        if hasattr(content, method):
            return getattr(content, method)()
    if hasattr(content, "columns") and hasattr(content, "to_dict"):
        return content.to_dict("records")
    if hasattr(content, "items"):  # a series is a column of prompts, unless it is one row of a frame
        row = {str(key): value for key, value in content.items()}
        return content if columns.prompt_in(row) is None else [row]
    return content if isinstance(content, Iterable) and not isinstance(content, str) else [content]


def _rows_of_mapping(name: str, content: dict[str, Any], columns: Columns) -> list[Any]:
    """A mapping is a table of columns, a single row, or a wrapper round a list of rows."""
    lists = {key: cells for key, value in content.items() if (cells := _column(value)) is not None}
    if isinstance(columns.prompt_in({key: cells[0] for key, cells in lists.items() if cells}), str | list):
        if len({len(cells) for cells in lists.values()}) > 1:
            raise PathalgError(f"{name}'s columns differ in length: give each one entry for every row")
        return [content | dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    if columns.prompt_in(content) is not None:
        return [content]
    tables = [key for key, cells in lists.items() if cells and isinstance(cells[0], Mapping)] or list(lists)
    if len(tables) == 1:
        return lists[tables[0]]
    if len(tables) > 1 and all(lists[key] and isinstance(lists[key][0], Mapping) for key in tables):
        raise PathalgError(f"{name} has several lists of rows, {listing(tables)}: save the one to use by itself")
    if content and all(hasattr(split, "column_names") for split in content.values()):
        raise PathalgError(f"{name} has the splits {listing(content)}: give one, as in data[{next(iter(content))!r}]")
    return [content]


def _column(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):  # pandas writes a column as an object whose keys number the rows
        return list(value.values()) if value and all(str(key).isdecimal() for key in value) else None
    if isinstance(value, str | bytes | set | frozenset) or hasattr(value, "column_names"):
        return None
    value = plain(value) if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
