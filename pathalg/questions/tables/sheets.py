"""Tables as spreadsheets save them -> records: delimited text and workbooks, whose header may lie under a title."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pathalg.errors import PathalgError, brief
from pathalg.files import reason
from pathalg.questions.tables.columns import Columns
from pathalg.questions.tables.names import cell_named
from pathalg.questions.tables.objects import Records
from pathalg.questions.tables.sources import folded, listing

MAX_TITLE_ROWS = 20
SEPARATORS = ",;\t|"
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')

NumberedRow = tuple[int, list[Any]]


class Header(NamedTuple):
    line: int  # from 0
    separator: str
    known: int  # how many of its names mean something to us
    is_certain: bool  # whether it is surely a header, and not a prompt that holds a column's name


def no_header(file: str, first_row: str) -> PathalgError:
    if not first_row:
        return PathalgError(f"{file} has no rows: give a header and at least one prompt")
    return PathalgError(
        f"{file} has no header with a prompt column: row 1 is {brief(first_row, 200)}. Name the columns prompt, "
        "baseline, target and versus, or say which of the header's names is the prompt with --column prompt=SOURCE"
    )


def find_header(text: str, usual_separator: str, columns: Columns) -> Header | None:
    """Of the first lines that name a prompt column, the one that names the most columns."""
    best = None
    lines = [(n, line) for n, line in enumerate(text[:100_000].split("\n")) if line.strip(SEPARATORS + ' "')]
    for n, line in lines[:MAX_TITLE_ROWS]:
        for separator in usual_separator + SEPARATORS:
            names = [name.strip().strip('"') for name in line.split(separator)]
            known = columns.header_score(names)
            if known > (best.known if best else 0):
                only_names = separator == "\t" or not any(" " in name for name in names)
                best = Header(n, separator, known, known > 1 or (n == lines[0][0] and only_names))
    return best


def delimited_records(file: str, text: str, header: Header, columns: Columns) -> Records:
    separator = header.separator
    rows = _delimited_rows(file, text, header)
    line, names = next(rows)
    if not columns.header_score(names) and not all(name.startswith(" ") for name in names[1:] or [""]):
        raise PathalgError(
            f"{file}, row {line}, has the whole header inside one pair of quotes, as when a spreadsheet has put each "
            f"line in one cell: split that column at {separator!r} (Text to Columns), and save it again"
        )
    body = [(n, cells) for n, cells in rows if not _is_blank(cells)]
    if _is_spaced(names) or _has_spaced_prompts(names, [cells for _, cells in body]):
        raise PathalgError(
            f"{file}, row {line if _is_spaced(names) else body[0][0]} has a space after each {separator!r}, and a "
            "space that starts a cell is part of its token: remove those spaces, except where an answer needs one"
        )
    # After a space, a quote opens no cell and stays in the text. In a cell that is properly quoted it is doubled.
    half_quoted = set(re.findall(re.escape(separator) + r'( +"[^"\n]+")', text))
    for n, cell in ((n, cell) for n, cells in body for cell in cells if cell in half_quoted):
        raise PathalgError(
            f"{file}, row {n} has a space before the quotes of {brief(cell)}, which would make them part of the text: "
            f"put the quotes right after the {separator!r}, and double any that belong inside"
        )
    repair = f"fill every column, and put double quotes round any cell with {separator!r} in it"
    return _under_header(file, names, body, repair)


def workbook_records(file: str, data: bytes, columns: Columns) -> Records:
    """The one sheet that has a prompt column. A formula gives the value that was saved with it."""
    sheets = _sheets(file, data)
    tables = {}
    for title, rows in sheets.items():
        scores = [columns.header_score(map(str, cells)) for _, cells in islice(rows, MAX_TITLE_ROWS)]
        if any(scores):
            tables[title] = rows[scores.index(max(scores)) :]
    if not tables:
        first = next((rows[0][1] for rows in sheets.values() if rows), [])
        raise no_header(file, ",".join(map(str, first)))
    if len(tables) > 1:
        raise PathalgError(f"{file} has prompts in the sheets {listing(tables)}: save the one to use by itself")
    (((_, names), *body),) = tables.values()
    filled = [(n, cells + [""] * (len(names) - len(cells))) for n, cells in body]
    return _under_header(file, list(map(str, names)), filled, "give every column a name")


def _delimited_rows(file: str, text: str, header: Header) -> Iterator[NumberedRow]:
    lines = io.StringIO(text.split("\n", header.line)[-1])
    reader = csv.reader(lines, delimiter=header.separator, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise PathalgError(
            f"{file}, row {line}, cannot be read ({error}): close its quotes, put no space outside them, and double "
            "any quote inside a cell"
        ) from None


def _sheets(file: str, data: bytes) -> dict[str, list[NumberedRow]]:
    """Each sheet's rows that are not blank."""
    import openpyxl

    sheets = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no cell's value
            for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs save too small a size, which would hide rows
                rows = ([_value(cell) for cell in row] for row in sheet.iter_rows())
                sheets[sheet.title] = [(n, cells) for n, cells in enumerate(rows, 1) if not _is_blank(cells)]
    except Exception as error:  # the library raises many kinds
        raise PathalgError(
            f"{file} cannot be read as a workbook ({reason(error)}): save it as .xlsx again, with no password"
        ) from None
    return sheets


def _value(cell: Any) -> Any:
    """A whole number is its digits, as in CSV. The text of a date or a fraction is lost, so it is left as no text."""
    from openpyxl.utils.escape import unescape

    if cell.value is None or cell.data_type == "e":  # an error such as #NAME?
        return ""
    if isinstance(cell.value, str):
        return re.sub(r"\r+\n|\r", "\n", unescape(cell.value))
    return str(int(cell.value)) if cell.data_type == "n" and cell.value == int(cell.value) else cell.value


def _under_header(file: str, names: list[str], rows: Iterable[NumberedRow], repair: str) -> Records:
    width = max(i for i, name in enumerate(names) if name.strip()) + 1
    folded_names = list(map(folded, names[:width]))
    for n, cells in rows:
        where = f"{file}, row {n}"
        if [folded(str(cell)) for cell in cells[:width]] == folded_names:
            raise PathalgError(f"{where} repeats the header: remove it")
        if len(cells) < width or not _is_blank(cells[width:]):
            raise PathalgError(
                f"{where} has {len(cells)} cells, and the header has {width}. It ends in {brief(cells[-1])}: {repair}"
            )
        yield where, list(zip(names, cells, strict=False))


def _is_blank(cells: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)


def _is_spaced(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:] if cell) and any(cells[1:])


def _has_spaced_prompts(names: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Answers do start with a space. If a later prompt or baseline always does too, the spaces were typed for looks."""
    later_prompt = any(cell_named(name) in ("prompt", "baseline") for name in names[1:])
    return later_prompt and bool(rows) and all(_is_spaced(cells) and not cells[0].startswith(" ") for cells in rows)
