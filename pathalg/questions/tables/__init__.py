"""A file or a table in memory -> the rows of a question. Cells are kept as typed, leading spaces and all.

`formats`, `sheets` and `objects` give records, which hold a row's cells under the user's own names. `columns` decides
which of them is the prompt, the target and so on, with the help of `names` and `layouts`. `sources` looks them up, and
`cells` checks them.
"""

import os
from collections.abc import Collection, Iterable
from typing import Any

from pathalg.errors import PathalgError
from pathalg.files import PathLike, protect, shown
from pathalg.questions.tables.columns import Columns, RawRow
from pathalg.questions.tables.formats import file_records
from pathalg.questions.tables.objects import Records, object_records

__all__ = ["MAX_ROWS", "RawRow", "given_rows", "read_rows", "unread_columns"]

MAX_ROWS = 1_000_000


def given_rows(
    data: Any, columns: object = None, given: Collection[str] = (), needs_target: bool = True
) -> list[RawRow]:
    """The rows of a file or of a table in memory.

    `columns` maps our column names to sources. `given` names the cells that the caller fills, which are not read.
    A measure of the user's own may read any column, and then `needs_target` is false.
    """
    if isinstance(data, str | os.PathLike):
        return read_rows(data, columns, given, needs_target)
    reader = Columns(columns, given)
    return _rows("data", object_records("data", data, reader), reader, needs_target)


def read_rows(
    file: PathLike, columns: object = None, given: Collection[str] = (), needs_target: bool = True
) -> list[RawRow]:
    protect(file)
    reader = Columns(columns, given)
    return _rows(shown(file), file_records(file, reader), reader, needs_target)


def unread_columns(rows: Iterable[RawRow]) -> list[str] | None:
    """The columns, of any row, that give no part of the question."""
    return list(dict.fromkeys(name for row in rows for name in row.unread)) or None


def _rows(name: str, records: Records, reader: Columns, needs_target: bool) -> list[RawRow]:
    rows: list[RawRow] = []
    for where, record in records:
        rows.append(reader.read(where, record))
        if odd := rows[-1].cells.keys() ^ rows[0].cells.keys():
            raise PathalgError(f"{where} and the first row do not both have a {min(odd)}: give all or none one")
        if len(rows) > MAX_ROWS:
            raise PathalgError(f"{name} is over the limit of {MAX_ROWS:,} rows: split it")
    if not rows:
        raise PathalgError(f"{name} has no rows: give at least one prompt")
    if needs_target:
        reader.check_target(name, rows[0])
    return rows
