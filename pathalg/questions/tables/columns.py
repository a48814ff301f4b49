"""Which of a record's cells is the prompt, which the target, and so on.

A flag or `--column` comes first, then a column with one of our own names, then a published layout, and last a column
with a common name such as `answer`.
"""

import difflib
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pathalg.arguments import choose
from pathalg.errors import PathalgError, brief, warn
from pathalg.questions.tables.cells import checked, is_chat, is_empty, plain, unwritten
from pathalg.questions.tables.layouts import LAYOUTS, Layout, derived_cells
from pathalg.questions.tables.names import AS_IDS, CELLS, COMMON, OWN
from pathalg.questions.tables.sources import columns_named, folded, has, is_template, listing, look_up

Record = list[tuple[str, Any]]  # not a dict, since a header may have a name twice
Plan = dict[str, str]  # our column -> its source

_PUBLISHED = {source for layout in LAYOUTS for source in layout.columns.values()}
_MASKS = ("attention_mask", "mask")
_ZEROS_AND_ONES = re.compile(r"(?i)(?:[\s\[\](),01]|true|false)+")
_ANSWER_TEXT = re.compile(
    r"(^|_)(answers?|labels?|targets?|completions?|continuation|output|response|gold|expected|next|chosen|truth)($|_)"
)
_ANSWER_IDS = ("_idx", "_token_id", "answer_id", "label_id")
_ROW_NUMBERS = re.compile(r"(row|example|sample|item|prompt|template|case|pair)_idx|unnamed:_\d+|")


@dataclass(frozen=True)
class RawRow:
    """One row of a question, before it is tokenised."""

    where: str  # starts any message about the row
    cells: dict[str, Any] = field(default_factory=dict)  # prompt, baseline, target, versus, position and the masks
    record: dict[str, Any] = field(default_factory=dict)  # every cell as it was given, under the user's own name
    sources: dict[str, str] = field(default_factory=dict)  # for each of `cells`, such as "the column correct_idx"
    columns: Plan = field(default_factory=dict)  # what was read, as `columns=` would say it
    unread: tuple[str, ...] = ()  # the names in `record` that were not read
    spaced: tuple[str, ...] = ()  # the answers to which a layout gives a leading space
    guessed: tuple[str, ...] = ()  # the answers that come from a column with a common name


class Columns:
    """Reads the records of one data set. `given` names the cells that the caller fills."""

    def __init__(self, mapped: object, given: Collection[str]) -> None:
        self.mapped, self.given = _checked_mapping(mapped, given), given
        self.mapped_names = _names_in(self.mapped.values())
        self._plans: dict[tuple[str, ...], Plan] = {}
        published = [(name, source) for layout in LAYOUTS for name, source in layout.columns.items()]
        published += [(name, source) for source, name in (OWN | COMMON).items()]
        # Any one of these columns may hold the prompt, so a header has one of them.
        self._prompt_names = _names_in(
            [source for name, source in self.mapped.items() if CELLS[name] == "prompt"]
            or [source.partition(" % ")[0].lstrip("{") for name, source in published if CELLS[name] == "prompt"]
        )
        self._known_names = self.mapped_names | _names_in(source for _, source in published)

    def header_score(self, names: Iterable[str]) -> int:
        """How many of a row's cells are the names of columns, or 0 if none is the name of a prompt column."""
        known = set(map(folded, names)) & self._known_names
        return len(known) if known & self._prompt_names else 0

    def read(self, where: str, record: Record) -> RawRow:
        names, row = tuple(name for name, _ in record), dict(record)
        try:
            derived = derived_cells(row)
            if (key := (*names, *derived)) not in self._plans:
                self._plans[key] = self._plan(names, row | derived)
                self._check_plan(names, self._plans[key])
            plan = self._plans[key]
            values = {name: look_up(row | derived, plan[name], answer=name in ("target", "versus")) for name in plan}
            cells = {CELLS[n]: checked(n, value, plan[n]) for n, value in values.items() if not is_empty(value)}
        except PathalgError as error:
            raise PathalgError(f"{where}: {error}") from None
        for name, source in plan.items():
            if CELLS[name] not in cells:
                raise PathalgError(f"{where} has nothing under {source.strip()}: fill the cell, or remove the column")
        read = _names_in(plan.values())
        unread = [name for name, value in record if folded(name) not in read and (name.strip() or not is_empty(value))]
        answers = [name for name in ("target", "versus") if name in plan and name not in self.mapped]
        return RawRow(
            where,
            cells,
            row,
            {CELLS[name]: _phrase(source) for name, source in plan.items()},
            plan,
            unread=tuple(name.strip() or "(unnamed)" for name in unread),
            spaced=tuple(name for name in answers if plan[name].startswith(" {")),
            guessed=tuple(name for name in answers if folded(plan[name]) in COMMON and plan[name] not in _PUBLISHED),
        )

    def prompt_in(self, row: dict[str, Any]) -> Any:
        """What would be the prompt if this were a row, or None."""
        try:
            names, row = tuple(row), row | derived_cells(row)
            plan = self._plan(names, row)
            if "ids" in plan:
                ids = look_up(row, plan["ids"])
                return None if str(ids).isdecimal() else ids  # one id is a part of a prompt
            return look_up(row, plan["prompt"]) if "prompt" in plan else None
        except PathalgError:
            return None

    def check_target(self, data: str, first: RawRow) -> None:
        """With no target the top prediction is explained, which is another question if a column holds the answers."""
        if "target" in first.cells or "target" in self.given:
            return
        unread = [name for name in first.record if name in first.unread and not _ROW_NUMBERS.fullmatch(folded(name))]
        unread = [name for name in unread if not _labels_each_id(first.record[name], first.cells["prompt"])]
        if flags := _likely_flags(unread, first.record):
            raise PathalgError(
                f"{data} has no column called target, and one of {listing(unread)} seems to hold the answers: name "
                f"it, as in {flags}. To explain the model's top prediction, remove that column"
            )
        if unread := [name for name in unread if folded(name) not in OWN and not folded(name).endswith("id")]:
            warn(
                f"{data} gives no target, so the model's top prediction is explained. If one of {listing(unread)} "
                "holds the answers, name it with --column target=COLUMN"
            )

    def _plan(self, names: Sequence[str], row: dict[str, Any]) -> Plan:
        plan = self.mapped | self._named(names, OWN, self.mapped)
        plan |= self._from_layout(names, row, plan)
        texts = [name for name in names if _is_text(row[name]) and folded(name) not in _names_in(plan.values())]
        common = self._named(texts, COMMON, plan)
        plan = {name: source for name, source in (plan | common).items() if self._applies(name, plan | common, row)}
        if "target" in self.given and "versus" in common:
            del plan["versus"]
        order = list(CELLS)
        return dict(sorted(plan.items(), key=lambda item: order.index(CELLS[item[0]])))

    def _from_layout(self, names: Sequence[str], row: dict[str, Any], plan: Plan) -> Plan:
        layout, filled = _layout(row), self._filled(plan)
        if layout is None:
            return {}
        if "target" in filled:
            filled.add("versus")  # a layout's versus is the rival of its own target, and of no other
        if layout.continued and ("target" in map(CELLS.get, plan) or {"prompt", "target"} <= filled):
            return {} if "prompt" in filled else {"prompt": layout.continued}
        if "prompt" in plan and folded(plan["prompt"]) in columns_named(layout.columns.get("prompt", "")):
            filled.remove("prompt")  # the layout says how to read that same column
        present = set(map(folded, names))
        return {
            name: source
            for name, source in layout.columns.items()
            if CELLS[name] not in filled and columns_named(source) & present
        }

    def _applies(self, name: str, plan: Plan, row: dict[str, Any]) -> bool:
        """Data sets use the masks' names for other things too, so a mask is taken unasked only beside what it masks."""
        if name not in _MASKS or name in self.mapped:
            return True
        prompt = look_up(row, plan["prompt"]) if "prompt" in plan else None
        is_text = isinstance(prompt, str) or is_chat(prompt)
        if name == "attention_mask":
            return not is_text
        mask = row[plan["mask"]]
        is_flags = isinstance(mask, str) and _ZEROS_AND_ONES.fullmatch(mask) and mask not in str(prompt)
        return is_text and _is_text(mask) and not is_flags and "baseline" not in self._filled(plan)

    def _filled(self, plan: Plan) -> set[str]:
        return {*self.given, *(CELLS[name] for name in plan)}

    def _named(self, names: Sequence[str], spellings: Mapping[str, str], plan: Plan) -> Plan:
        """The columns that have one of these spellings, and fill a cell that the plan leaves empty."""
        filled = self._filled(plan)
        found: Plan = {}
        for source in sorted(names, key=lambda name: folded(name) in self.mapped_names):
            name = spellings.get(folded(source))
            if name is None or CELLS[name] in filled:
                continue
            if name not in found:
                found[name] = source
            elif folded(source) not in self.mapped_names:
                raise PathalgError(
                    f"there are two columns for the {CELLS[name]}, {found[name]} and {source}: "
                    "keep one, or choose with --column"
                )
        exact = {AS_IDS[name] for name in found if name in AS_IDS}  # ids win over text for the same thing
        return {name: source for name, source in found.items() if name not in exact}

    def _check_plan(self, names: Sequence[str], plan: Plan) -> None:
        filled, read = self._filled(plan) | set(_MASKS), _names_in(plan.values())
        for name in names:
            if folded(name) in read and names.count(name) > 1:
                raise PathalgError(f"there are two columns called {brief(name)}: rename one")
            if folded(name) not in read and folded(name) not in OWN:
                for close in difflib.get_close_matches(folded(name)[:40], OWN, 1, 0.82):
                    if CELLS[OWN[close]] not in filled:
                        raise PathalgError(
                            f"the column {brief(name)} looks like {close}: "
                            f"give {column_flag(OWN[close], name)} if it is, and otherwise rename or remove it"
                        )
        if "prompt" not in filled:
            raise PathalgError(
                f"there is no prompt among {listing(names)}: name a field prompt, clean or ids, "
                "or say which it is with --column prompt=SOURCE"
            )


def column_flag(name: str, source: str) -> str:
    return f"--column {shlex.quote(f'{name}={source}')}"


def _layout(row: dict[str, Any]) -> Layout | None:
    for layout in LAYOUTS:
        if all(has(row, mark) for mark in layout.marks) and not any(has(row, mark) for mark in layout.unless):
            return layout
    return None


def _names_in(sources: Iterable[str]) -> set[str]:
    return {name for source in sources for name in columns_named(source)}


def _is_text(value: Any) -> bool:
    """Text or a list of texts. An empty cell counts, so that a gap in the first row does not hide its column."""
    if is_empty(value):
        return True
    if isinstance(value := plain(value), list | set):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, str)


def _checked_mapping(mapped: object, given: Collection[str]) -> Plan:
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


def _labels_each_id(value: Any, prompt: Any) -> bool:
    """Training data has columns, such as `labels`, with an entry for each token. They hold no answer."""
    return isinstance(prompt, list) and isinstance(value := unwritten(value), list) and len(value) == len(prompt) > 1


def _likely_flags(unread: list[str], record: dict[str, Any]) -> str | None:
    """Flags that can be pasted, if a column's name suggests answers. A rival is named after its answer, as with
    country_idx and wrong_country_idx."""
    if ids := [name for name in unread if folded(name).endswith(_ANSWER_IDS)]:
        target = min(ids, key=len)
        rivals = [name for name in ids if name != target and name.endswith(target)]
        return " ".join([column_flag("target_id", target), *(column_flag("versus_id", name) for name in rivals[:1])])
    for name in unread:
        if _ANSWER_TEXT.search(folded(name)):
            source = f"choices[{name}]" if "choices" in unread and str(record[name]).isdecimal() else name
            spaced = column_flag("target", f" {{{source}}}")
            return f"{column_flag('target', f'{{{source}}}')}, or {spaced} to put a space before it"
    return None
