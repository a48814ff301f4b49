"""Which of a record's cells is the prompt, which the target, and so on.

A flag or `--column` comes first, then a column with one of our own names, and then a published layout.
"""

import difflib
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pathalg.arguments import choose
from pathalg.errors import PathalgError, brief, warn
from pathalg.questions.tables.cells import checked, is_empty
from pathalg.questions.tables.layouts import LAYOUTS
from pathalg.questions.tables.sources import columns_named, folded, has, is_template, listing, look_up

Record = list[tuple[str, Any]]  # not a dict, since a header may have a name twice

# Our columns, and the cell that each fills.
_AS_IDS = {"ids": "prompt", "baseline_ids": "baseline", "target_id": "target", "versus_id": "versus"}
CELLS = {name: name for name in (*_AS_IDS.values(), "position", "attention_mask", "mask")} | _AS_IDS

# What our columns may be called in a file.
_OWN = {name: name for name in CELLS} | {"clean": "prompt", "text": "prompt", "corrupted": "baseline"}
_OWN |= {"correct": "target", "incorrect": "versus", "correct_idx": "target_id", "incorrect_idx": "versus_id"}
_MASKS = ("attention_mask", "mask")


@dataclass(frozen=True)
class RawRow:
    """One row of a question, before it is tokenised."""

    where: str  # starts any message about the row
    cells: dict[str, Any] = field(default_factory=dict)  # prompt, baseline, target, versus, position and the masks
    record: dict[str, Any] = field(default_factory=dict)  # every cell as it was given, under the user's own name
    sources: dict[str, str] = field(default_factory=dict)  # for each of `cells`, such as "the column correct_idx"
    columns: dict[str, str] = field(default_factory=dict)  # what was read, as `columns=` would say it
    unread: tuple[str, ...] = ()  # the names in `record` that were not read


class Columns:
    """Reads the records of one data set. `given` names the cells that the caller fills."""

    def __init__(self, mapped: object, given: Collection[str]) -> None:
        self.mapped, self.given = _checked_mapping(mapped, given), given
        self.mapped_names = {name for source in self.mapped.values() for name in columns_named(source)}
        self._plans: dict[tuple[str, ...], dict[str, str]] = {}
        # Any one of these columns may hold the prompt, so a header has one of them.
        chosen = [source for name, source in self.mapped.items() if CELLS[name] == "prompt"]
        published = [source for layout in LAYOUTS for n, source in layout.columns.items() if CELLS[n] == "prompt"]
        self.prompt_names = {name for source in chosen or published for name in columns_named(source)}
        self.prompt_names |= set() if chosen else {name for name in _OWN if CELLS[_OWN[name]] == "prompt"}
        self.known_names = _OWN.keys() | self.prompt_names | self.mapped_names
        for layout in LAYOUTS:
            if "prompt" in layout.columns:
                self.known_names |= {name for source in layout.columns.values() for name in columns_named(source)}

    def read(self, where: str, record: Record) -> RawRow:
        names, row = tuple(name for name, _ in record), dict(record)
        try:
            if names not in self._plans:
                self._plans[names] = self._plan(names, row)
                self._check_plan(names, self._plans[names])
            plan = self._plans[names]
            values = {name: look_up(row, plan[name], answer=name in ("target", "versus")) for name in plan}
            cells = {CELLS[n]: checked(n, value, plan[n]) for n, value in values.items() if not is_empty(value)}
        except PathalgError as error:
            raise PathalgError(f"{where}: {error}") from None
        for name, source in plan.items():
            if CELLS[name] not in cells:
                raise PathalgError(f"{where} has nothing under {source.strip()}: fill the cell, or remove the column")
        read = {name for source in plan.values() for name in columns_named(source)}
        unread = tuple(name for name in names if name.strip() and folded(name) not in read)
        return RawRow(where, cells, row, {CELLS[name]: _phrase(source) for name, source in plan.items()}, plan, unread)

    def prompt_in(self, row: dict[str, Any]) -> Any:
        """What would be the prompt if this were a row, or None."""
        try:
            plan = self._plan(tuple(row), row)
            if "ids" in plan:
                ids = look_up(row, plan["ids"])
                return None if str(ids).isdecimal() else ids  # one id is a part of a prompt
            return look_up(row, plan["prompt"]) if "prompt" in plan else None
        except PathalgError:
            return None

    def warn_of_unread(self, data: str, first: RawRow) -> None:
        """A column that is passed over may be the one that the user meant."""
        for name in first.record:
            if (cell := CELLS.get(_OWN.get(folded(name), ""))) in self.given:
                warn(f"the {cell} that you gave is used in place of {data}'s column {brief(name)}")
        read = {name for source in first.columns.values() for name in columns_named(source)} | _OWN.keys()
        unused = [n for n in first.record if folded(n) not in read and not re.fullmatch(r"(Unnamed: \d+)?\s*", n)]
        if unused and "target" not in first.cells and "target" not in self.given:
            warn(
                f"{data} gives no target, so the model's top prediction is explained. These columns went unused: "
                f"{listing(unused)}. If one holds the answer, name it, as in {_likely_flags(unused)}"
            )

    def _plan(self, names: Sequence[str], row: dict[str, Any]) -> dict[str, str]:
        """Our column -> its source."""
        plan = self.mapped | self._own(names)
        filled = {*self.given, *(CELLS[name] for name in plan)}
        if "target" in filled:
            filled.add("versus")  # a layout's versus is the foil of its own target, and of no other
        layout = next((layout for layout in LAYOUTS if all(has(row, mark) for mark in layout.marks)), None)
        for name, source in layout.columns.items() if layout else ():
            if CELLS[name] not in filled and columns_named(source) & set(map(folded, names)):
                plan[name] = source
        plan = {name: source for name, source in plan.items() if name in self.mapped or self._applies(name, plan, row)}
        order = list(CELLS)
        return dict(sorted(plan.items(), key=lambda item: order.index(CELLS[item[0]])))

    def _applies(self, name: str, plan: dict[str, str], row: dict[str, Any]) -> bool:
        """Data sets use the masks' names for other things too, so a mask is taken unasked only where it fits."""
        prompt = row.get(plan["prompt"], "") if "prompt" in plan else None
        if name == "attention_mask":
            return not isinstance(prompt, str)
        if name == "mask":
            mask, filled = row[plan["mask"]], {*self.given, *(CELLS[other] for other in plan)}
            return isinstance(mask, str) and isinstance(prompt, str) and mask in prompt and "baseline" not in filled
        return True

    def _own(self, names: Sequence[str]) -> dict[str, str]:
        filled = {*self.given, *(CELLS[name] for name in self.mapped)}
        found: dict[str, str] = {}
        for source in sorted(names, key=lambda name: folded(name) in self.mapped_names):
            name = _OWN.get(folded(source))
            if name is None or CELLS[name] in filled:
                continue
            if name not in found:
                found[name] = source
            elif folded(source) not in self.mapped_names:
                raise PathalgError(
                    f"there are two columns for the {CELLS[name]}, {found[name]} and {source}: "
                    "keep one, or choose with --column"
                )
        exact = {_AS_IDS[name] for name in found if name in _AS_IDS}  # ids win over text for the same thing
        return {name: source for name, source in found.items() if name not in exact}

    def _check_plan(self, names: Sequence[str], plan: dict[str, str]) -> None:
        filled = {*self.given, *(CELLS[name] for name in plan), *_MASKS}
        read = {name for source in plan.values() for name in columns_named(source)}
        for name in names:
            if folded(name) in read and names.count(name) > 1:
                raise PathalgError(f"there are two columns called {brief(name)}: rename one")
            if folded(name) not in read and folded(name) not in _OWN:
                for close in difflib.get_close_matches(folded(name)[:40], _OWN, 1, 0.82):
                    if CELLS[_OWN[close]] not in filled:
                        raise PathalgError(
                            f"the column {brief(name)} looks like {close}: "
                            f"give {_flag(_OWN[close], name)} if it is, and otherwise rename or remove it"
                        )
        if "prompt" not in filled:
            raise PathalgError(
                f"there is no prompt among {listing(names)}: name a field prompt, clean or ids, "
                "or say which it is with --column prompt=SOURCE"
            )


def _checked_mapping(mapped: object, given: Collection[str]) -> dict[str, str]:
    if mapped is None:
        return {}
    if not isinstance(mapped, Mapping):
        raise PathalgError(f'columns is {brief(mapped)}: give a dict, such as {{"target": " {{attribute}}"}}')
    filled = set(given)
    for name, source in mapped.items():
        cell = CELLS[choose("column", name, list(CELLS))]
        if not isinstance(source, str) or not source.strip():
            raise PathalgError(f"the source of {name} is {brief(source)}: give a column's name, a path or a template")
        if cell in filled:
            raise PathalgError(f"the {cell} is given twice, once by --column {name}: leave one out")
        filled.add(cell)
    return dict(mapped)


def _phrase(source: str) -> str:
    return f'the template "{source}"' if is_template(source) else f"the column {source.strip()}"


def _flag(name: str, source: str) -> str:
    return f"--column {shlex.quote(f'{name}={source}')}"


def _likely_flags(unused: list[str]) -> str:
    """An example that can be pasted. Files name a foil after its answer, as with country_idx and wrong_country_idx."""
    ids = [name for name in unused if folded(name).endswith(("_idx", "_token_id", "answer_id", "label_id"))]
    if not ids:
        likely = (name for name in unused if re.search("answer|label|target|completion|output", folded(name)))
        name = next(likely, unused[0] if len(unused) == 1 else "COLUMN")
        return f"{_flag('target', name)}, or {_flag('target', f' {{{name}}}')} to put a space before it"
    target = min(ids, key=len)
    foils = [name for name in ids if name != target and name.endswith(target)]
    return " ".join([_flag("target_id", target), *(_flag("versus_id", foil) for foil in foils[:1])])
