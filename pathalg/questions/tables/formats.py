"""Prompt files -> records: CSV, TSV, Excel, Parquet, JSON, JSON Lines, and text with a prompt on each line."""

import io
import re
from pathlib import Path

from pathalg.errors import PathalgError, brief
from pathalg.files import PathLike, parse_json, read_bytes, read_text, reason, shown
from pathalg.questions.tables.columns import Columns
from pathalg.questions.tables.objects import Records, as_record, object_records
from pathalg.questions.tables.sheets import QUOTED_CELL, delimited_records, find_header, no_header, workbook_records

_TABLES, _JSON, _TEXT = (".csv", ".tsv", ".tab"), (".json", ".jsonl", ".ndjson"), (".txt", ".text", "")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*[\[{]?|\{)\s*(\{\s*)?"')
_NAMES = re.compile(r"[^\W\d]\w*([,;|])\w+(\1\w+)*")  # such as sentence,word
_PROMPT_TITLE = re.compile(r"(?i)(prompt|text|sentence|input|question|query|context)s?\s*")


def file_records(file: PathLike, columns: Columns) -> Records:
    name, suffix = shown(file), Path(file).suffix.lower()
    if suffix == ".parquet":
        return _parquet(name, read_bytes(file))
    if suffix in (".xlsx", ".xlsm"):
        return workbook_records(name, read_bytes(file), columns)
    unknown = PathalgError(
        f"cannot read {name}: save it as .csv, .tsv, .xlsx, .parquet, .json, .jsonl, or .txt with a prompt a line"
    )
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".pkl", ".gz", ".zip"):
        raise unknown
    text = re.sub(r"\r+\n|\r", "\n", read_text(file)).rstrip("\x1a")  # DOS tools end a file with Ctrl-Z
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PathalgError(f"{name}, line {line}, has a NUL byte: save it as UTF-8 text (CSV, TSV or JSON)")
    if suffix in _JSON:
        return _json(name, text, suffix == ".json", columns)
    header = find_header(text, "," if suffix == ".csv" else "\t", columns)
    # Spreadsheets save tables as .txt too, but there a prompt that holds the word "text" must not pass for a header.
    if header and (suffix in _TABLES or header.is_certain or columns.mapped.keys() & {"prompt", "ids"}):
        return delimited_records(name, text, header, columns)
    if suffix in _TABLES:
        raise no_header(name, text.lstrip().partition("\n")[0])
    if suffix in _TEXT:
        return _lines(name, text)
    raise unknown


def _lines(file: str, text: str) -> Records:
    """A prompt on each line, unless the lines look like a table or like JSON."""
    lines = {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    as_typed = "If the lines are prompts just as they are written, save them as JSON"
    if _STARTS_AS_JSON.match(text) and text.rstrip().endswith(("}", "]")):
        raise PathalgError(f"{file} looks like JSON: end its name with .jsonl or .json")
    if lines and (sign := _sign_of_a_table(*lines.values())):
        raise PathalgError(f"{no_header(file, next(iter(lines.values())))}. {sign}. {as_typed}")
    wrapped = [n for n, line in lines.items() if QUOTED_CELL.fullmatch(line)]
    for n in wrapped:
        if len(wrapped) == len(lines) or re.search('[,;\t"]', lines[n][1:-1]):
            raise PathalgError(
                f"{file}, line {n}, is wrapped in quotes, as a spreadsheet saves a cell: {brief(lines[n])}. To read "
                f"the file as a table, without those quotes, add a first line that says prompt. {as_typed}"
            )
    return ((f"{file}, line {n}", [("prompt", line)]) for n, line in lines.items())


def _sign_of_a_table(first: str, *rest: str) -> str | None:
    if all(re.search(r"\S *\t", line) for line in (first, *rest)):
        return "Every line has a tab"
    names = _NAMES.fullmatch(first)
    if rest and (_PROMPT_TITLE.fullmatch(first) or (names and all(names[1] in line and " " in line for line in rest))):
        return "The first line looks like a header"
    return None


def _json(file: str, text: str, whole: bool, columns: Columns) -> Records:
    """JSON and JSON Lines are often saved under each other's ending, so the content decides."""
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    by_line = len(lines) > 1 and all(re.fullmatch(r"\s*(\{.*\}|\[.*\])\s*", line) for _, line in lines)
    if by_line or not (whole or text.lstrip().startswith("[")):
        places = ((f"{file}, line {n}", line) for n, line in lines)
        return ((where, as_record(where, parse_json(line, f"{where},"))) for where, line in places)
    return object_records(file, parse_json(text, file), columns)


def _parquet(file: str, data: bytes) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        batches = parquet.ParquetFile(io.BytesIO(data)).iter_batches()
        for n, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{file}, row {n}", list(row.items())
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise PathalgError(f"{file} cannot be read as Parquet ({reason(error)}): fetch or save it again") from None
