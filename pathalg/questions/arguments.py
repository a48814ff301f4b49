"""The arguments of a question -> its rows, before they are tokenised."""

from collections.abc import Set
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.questions.tables import MAX_ROWS, RawRow, given_rows
from pathalg.questions.tables.cells import is_chat, is_id, parse_ids, plain

GIVEN = "(given apart)"  # stands for the source of a cell that a flag or an argument fills


def one_of(name: str, value: Any, other_name: str, other: Any) -> Any:
    """A part of the question, which may be given as text or as ids."""
    if value is not None and other is not None:
        raise PathalgError(f"give the {name} as text or as {other_name}, not both")
    return plain(value) if other is None else _as_ids(other_name, plain(other))


def _as_ids(name: str, given: Any) -> Any:
    """Ids may be written as they are on the command line. Text among them would otherwise be tokenised."""
    if isinstance(given, str):
        ids = parse_ids(given, name)
        return ids if name.endswith("ids") else dict.fromkeys(ids).keys()  # a set that keeps its order
    if _holds_text(given):
        raise PathalgError(f"{name} is {brief(given)}: give whole numbers, without quotes")
    return given


def _holds_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list | Set) and any(map(_holds_text, value)))


def asked_rows(
    given: dict[str, Any], data: Any, columns: object, mean_baseline: bool, needs_target: bool
) -> list[RawRow]:
    def is_column(name: str) -> bool:
        value = given[name]
        one_prompt = name in ("prompt", "baseline") and isinstance(value, list)
        return isinstance(value, list) and not (one_prompt and (all(map(is_id, value)) or is_chat(value)))

    if data is not None:
        if "prompt" in given:
            raise PathalgError("the data already gives the prompt: leave out the other")
        rows = given_rows(
            data, columns, {*given, "baseline"} if mean_baseline or "mask" in given else given.keys(), needs_target
        )
    elif columns:
        raise PathalgError("--column says how to read a file: give one (--data)")
    elif "prompt" not in given:
        raise PathalgError("there is no prompt: give one (--prompt), its ids (--ids), or a file of them (--data)")
    else:
        counts = [len(given[name]) for name in ("prompt", "baseline", "mask") if name in given and is_column(name)]
        if not counts:
            return [RawRow("", given, dict(given), {name: f"the {name} argument" for name in given})]
        if counts[0] > MAX_ROWS:
            raise PathalgError(f"{counts[0]:,} rows are over the limit of {MAX_ROWS:,}: split them")
        rows = [RawRow(f"row {i + 1}") for i in range(counts[0])]
    for name, value in given.items():
        if is_column(name) and len(value) != len(rows):
            raise PathalgError(
                f"there are {len(rows)} prompts and {len(value)} entries for the {name}: give one for each row, "
                "or a single one for all (a set of tokens goes in braces)"
            )
        for row, cell in zip(rows, value if is_column(name) else [value] * len(rows), strict=True):
            row.cells[name], row.sources[name] = cell, f"the {name} argument"
            row.record.setdefault(name, cell)
    return rows


def columns_read(first: RawRow, given: dict[str, Any]) -> dict[str, str] | None:
    """None if every column was read under its own name, since there is then nothing to tell."""
    columns = first.columns | dict.fromkeys(given, GIVEN)
    return None if columns == {name: name for name in first.record} else columns
