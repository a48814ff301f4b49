"""Prompt files -> records: CSV, TSV, JSON, JSON Lines, and text with a prompt on each line."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from pathalg.errors import PathalgError, brief
from pathalg.files import PathLike, parse_json, read_text
from pathalg.questions.tables.columns import Columns
from pathalg.questions.tables.objects import Records, as_record, object_records
from pathalg.questions.tables.sources import folded

MAX_TITLE_ROWS = 20
SEPARATORS = ",;\t|"


class Header(NamedTuple):
    line: int
    separator: str
    known: int  # how many of its names mean something to us


def file_records(file: PathLike, columns: Columns) -> Records:
    text, suffix = re.sub(r"\r+\n|\r", "\n", read_text(file)), Path(file).suffix.lower()
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PathalgError(f"{file}, line {line}, has a NUL byte: save it as UTF-8 text (CSV, TSV or JSON)")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json(str(file), text, suffix == ".json", columns)
    header = _header(text, "," if suffix == ".csv" else "\t", columns)
    # Spreadsheets save tab-separated tables as .txt.
    if header and (suffix in (".csv", ".tsv", ".tab") or header.known > 1 or columns.mapped.keys() & {"prompt", "ids"}):
        return _table(str(file), text, header.line, header.separator)
    if suffix in (".csv", ".tsv", ".tab"):
        raise PathalgError(
            f"{file} has no header with a prompt column: row 1 is {brief(text.lstrip().partition(chr(10))[0], 200)}. "
            "Name the columns prompt, baseline, target and versus, or say which of the header's names is the prompt "
            "with --column prompt=SOURCE"
        )
    if suffix in (".txt", ".text", ""):
        lines = enumerate(text.split("\n"), 1)
        return ((f"{file}, line {n}", [("prompt", line)]) for n, line in lines if line.strip())
    raise PathalgError(f"cannot read {file}: save it as .csv, .tsv, .json, .jsonl, or .txt with a prompt a line")


def _header(text: str, usual: str, columns: Columns) -> Header | None:
    """Of the first lines that name a prompt column, the one that names the most columns."""
    best = None
    lines = [(n, line) for n, line in enumerate(text[:100_000].split("\n")) if line.strip(SEPARATORS + ' "')]
    for n, line in lines[:MAX_TITLE_ROWS]:
        for separator in usual + SEPARATORS:
            names = {folded(cell.strip().strip('"')) for cell in line.split(separator)} & columns.known_names
            if names & columns.prompt_names and (best is None or len(names) > best.known):
                best = Header(n, separator, len(names))
    return best


def _table(file: str, text: str, skipped: int, separator: str) -> Records:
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
            elif list(map(folded, cells)) == list(map(folded, header)):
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


def _json(file: str, text: str, whole: bool, columns: Columns) -> Records:
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    by_line = len(lines) > 1 and all(re.fullmatch(r"\s*\{.*\}\s*", line) for _, line in lines)
    if by_line or not (whole or text.lstrip().startswith("[")):
        places = ((f"{file}, line {n}", line) for n, line in lines)
        return ((where, as_record(where, parse_json(line, f"{where},"))) for where, line in places)
    return object_records(file, parse_json(text, file), columns)
