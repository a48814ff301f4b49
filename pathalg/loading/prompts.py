"""Prompt files -> rows of cells. Cells are kept as typed, leading spaces and all."""

import csv
import difflib
import io
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.files import PathLike, parse_json, read_text

MAX_ROWS = 1_000_000
MAX_TITLE_ROWS = 20
SEPARATORS = ",;\t|"

# What each column may be called, and whether it then holds text or ids.
_TEXT = {"prompt": "prompt", "clean": "prompt", "text": "prompt", "baseline": "baseline", "corrupted": "baseline"}
_TEXT |= {"target": "target", "correct": "target", "versus": "versus", "incorrect": "versus"}
_IDS = {"ids": "prompt", "baseline_ids": "baseline", "target_id": "target", "correct_idx": "target"}
_IDS |= {"versus_id": "versus", "incorrect_idx": "versus", "position": "position"}
_COLUMNS = _TEXT | _IDS


@dataclass(frozen=True)
class Asked:
    """One row of a question, before it is tokenised. `where` starts any message about it."""

    where: str
    cells: dict[str, Any] = field(default_factory=dict)  # prompt, baseline, target, versus, position


def read_rows(file: PathLike) -> list[Asked]:
    text, suffix = re.sub(r"\r+\n|\r", "\n", read_text(file)), Path(file).suffix.lower()
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PathalgError(f"{file}, line {line}, has a NUL byte: save it as UTF-8 text (CSV, TSV or JSON)")
    if suffix in (".json", ".jsonl", ".ndjson"):
        records = _json(str(file), text, suffix == ".json")
    elif suffix in (".csv", ".tsv", ".tab") or _has_header(text):
        records = _table(str(file), text, "\t" if suffix in (".tsv", ".tab") else ",")
    elif suffix in (".txt", ".text", ""):
        lines = enumerate(text.split("\n"), 1)
        records = ((f"{file}, line {n}", [("prompt", line)]) for n, line in lines if line.strip())
    else:
        raise PathalgError(f"cannot read {file}: save it as .csv, .tsv, .json, .jsonl, or .txt with a prompt a line")
    return _rows(str(file), records)


def given_rows(data: Any) -> list[Asked]:
    """From a file, or from what a JSON file would hold, or from a data frame."""
    if isinstance(data, str | os.PathLike):
        return read_rows(data)
    content = data.to_dict("records") if hasattr(data, "columns") and hasattr(data, "to_dict") else data
    return _rows("data", _records((f"data, row {n}", item) for n, item in enumerate(_listed("data", content), 1)))


def _rows(file: str, records: "Records") -> list[Asked]:
    rows: list[Asked] = []
    for where, record in records:
        rows.append(_row(where, record))
        if len(rows) > MAX_ROWS:
            raise PathalgError(f"{file} is over the limit of {MAX_ROWS:,} rows: split it")
    if not rows:
        raise PathalgError(f"{file} has no rows: give at least one prompt")
    return rows


Records = Iterator[tuple[str, list[tuple[str, Any]]]]


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lstrip("\ufeff").casefold())


def _header(text: str, usual: str) -> tuple[int, str, int] | None:
    """The line that names the most columns, its separator, and how many it names."""
    best = None
    lines = [(n, line) for n, line in enumerate(text[:100_000].split("\n")) if line.strip(SEPARATORS + ' "')]
    for n, line in lines[:MAX_TITLE_ROWS]:
        for separator in usual + SEPARATORS:
            names = {_key(cell.strip().strip('"')) for cell in line.split(separator)} & _COLUMNS.keys()
            if any(_COLUMNS[name] == "prompt" for name in names) and (best is None or len(names) > best[2]):
                best = n, separator, len(names)
    return best


def _has_header(text: str) -> bool:
    """Spreadsheets save tab-separated tables as .txt."""
    return (_header(text, "\t") or (0, "", 0))[2] > 1


def _table(file: str, text: str, usual: str) -> Records:
    found = _header(text, usual)
    if found is None:
        raise PathalgError(
            f"{file} has no header with a prompt column: row 1 is {brief(text.lstrip().partition(chr(10))[0])}. "
            "Name the columns prompt, baseline, target and versus (or clean, corrupted, correct, incorrect)"
        )
    skipped, separator, _ = found
    reader = csv.reader(io.StringIO(text.split("\n", skipped)[-1]), delimiter=separator, strict=True)
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            where, line = f"{file}, row {line}", skipped + reader.line_num + 1
            if not header:
                header = cells
                if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
                    raise PathalgError(
                        f"{where} has a space after each {separator!r}, and a space that starts a cell is part of "
                        "its token: remove those from the header, and from any cell that should not have one"
                    )
            elif list(map(_key, cells)) == list(map(_key, header)):
                raise PathalgError(f"{where} repeats the header: remove it")
            elif any(cell.strip() for cell in cells):
                named = max(i for i, name in enumerate(header) if name.strip()) + 1
                if len(cells) < named or any(cell.strip() for cell in cells[named:]):
                    raise PathalgError(
                        f"{where} has {len(cells)} cells, and the header has {named}: "
                        f"fill every column, and put double quotes round any cell with {separator!r} in it"
                    )
                yield where, list(zip(header, cells, strict=False))
    except csv.Error as error:
        raise PathalgError(
            f"{file}, row {line}, cannot be read ({error}): close its quotes, and double any quote inside a cell"
        ) from None


def _json(file: str, text: str, whole: bool) -> Records:
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    by_line = len(lines) > 1 and all(re.fullmatch(r"\s*\{.*\}\s*", line) for _, line in lines)
    items: list[tuple[str, Any]]
    if by_line or not (whole or text.lstrip().startswith("[")):
        items = [(f"{file}, line {n}", parse_json(line, f"{file}, line {n},")) for n, line in lines]
    else:
        items = [(f"{file}, row {n}", item) for n, item in enumerate(_listed(file, parse_json(text, file)), 1)]
    return _records(items)


def _records(items: Iterable[tuple[str, Any]]) -> Records:
    for where, item in items:
        if not isinstance(item, str | dict):
            raise PathalgError(f'{where} is {brief(item)}: give an object such as {{"prompt": "..."}}')
        yield where, [("prompt", item)] if isinstance(item, str) else [(str(key), value) for key, value in item.items()]


def _listed(file: str, content: Any) -> list[Any]:
    """A list of rows, an object that holds one, an object of columns, or a single row."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    if not any(_key(str(key)) in _COLUMNS for key in content) and len(lists) == 1:
        return next(iter(lists.values()))
    if not any(_TEXT.get(_key(str(key))) == "prompt" for key in lists):
        return [content]
    if len({len(column) for column in lists.values()}) > 1:
        raise PathalgError(f"{file}'s columns differ in length: give each one entry for every row")
    return [content | dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]


def _row(where: str, record: list[tuple[str, Any]]) -> Asked:
    cells: dict[str, Any] = {}
    names: dict[str, str] = {}
    for name, value in record:
        key = _key(name)
        if key not in _COLUMNS:
            continue
        column = _COLUMNS[key]
        if column in names and (key in _IDS) == (names[column] in _IDS):
            raise PathalgError(f"{where} has two columns for the {column}, {names[column]} and {key}: keep one")
        if value is None or (isinstance(value, str) and not value):
            raise PathalgError(f"{where} has nothing under {name.strip()}: fill the cell, or remove the column")
        if column not in names or key in _IDS:  # ids are exact, so they win over text for the same thing
            names[column] = key
            cells[column] = _ids(where, key, value) if key in _IDS else _text(where, key, value)
    for name, _ in record:
        close = () if _key(name) in _COLUMNS else _nearest(_key(name))
        if close and _COLUMNS[close[0]] not in cells:
            raise PathalgError(f"{where}: the column {brief(name)} looks like {close[0]}: rename it, or remove it")
    if "prompt" not in cells:
        raise PathalgError(f"{where} has no prompt: name a field prompt, clean or ids")
    return Asked(where, cells)


@cache
def _nearest(key: str) -> list[str]:
    return difflib.get_close_matches(key[:40], _COLUMNS, 1, 0.82)


def _text(where: str, key: str, value: Any) -> Any:
    tokens = _COLUMNS[key] in ("target", "versus") and isinstance(value, list)
    if not all(isinstance(item, str) for item in (value if tokens else [value])):
        named = next(name for name, column in _IDS.items() if column == _COLUMNS[key])
        raise PathalgError(f"{where}: {key} is {brief(value)}, not text. Put it in quotes, or call ids {named}")
    return value


def _ids(where: str, key: str, value: Any) -> Any:
    ids = parse_ids(value, f"{where}: {key}")
    if key == "position" and len(ids) != 1:
        raise PathalgError(f"{where}: position is {brief(value)}: give one whole number")
    return ids[0] if key == "position" else ids


def parse_ids(value: Any, what: str) -> list[int]:
    """Whole numbers, as a list or as text such as 5,8,3. A spreadsheet may have written 5 as 5.0."""
    words = re.split(r"[\s,]+", value.strip(" \t[]")) if isinstance(value, str) else value
    matches = [
        re.fullmatch(r"(-?[0-9]{1,12})(\.0{1,2})?", str(w)) for w in (words if isinstance(words, list) else [words])
    ]
    if not matches or not all(matches):
        raise PathalgError(f"{what} is {brief(value)}: give whole numbers, such as 5,8,3")
    return [int(match[1]) for match in matches if match]
