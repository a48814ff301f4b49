"""What the slots of an example are called: by number, and by how they stand to the tokens that differ."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pathalg.errors import PathalgError
from pathalg.model.examples import Example
from pathalg.model.nodes import Position
from pathalg.paths.notation import NAMED_POSITIONS, Name, Where
from pathalg.text import as_typed

Template = tuple[int, tuple[str, ...]]  # an example's end and its slots' names: all that its positions depend on


def template(example: Example) -> Template:
    """A slot is `changed` if its tokens differ, `before` if nothing differs yet, and `end` if it is the last.
    Of the others, those just past a changed slot are `after`, and the rest are `between`."""
    ids, others = example.prompt.ids, (example.baseline or example.prompt).ids
    names: list[str] = []
    for slot, (a, b) in enumerate(zip(ids, others, strict=True)):
        if a != b:
            names.append("changed")
        elif slot == example.end - 1:
            names.append("end")
        elif slot < example.first_difference:
            names.append("before")
        else:
            names.append("after" if names and names[-1] == "changed" else "between")
    return example.end, tuple(names)


def held(places: Collection[Where], layout: Template, slot: int) -> frozenset[Where]:
    """Which of a pattern's positions include a slot. For the last of five slots, @4, @-1 and @2-4 do."""
    end, names = layout

    def holds(where: Where) -> bool:
        if isinstance(where, str):
            return where in (names[slot], f"+{slot - end + 1}")
        low, high = (at + end if at < 0 else at for at in where)
        return low <= slot <= high

    return frozenset(filter(holds, places))


def check_position(name: Name, templates: Collection[Template], has_baseline: bool) -> None:
    where = name.positions
    longest, end = max(len(names) for _, names in templates), max(end for end, _ in templates)
    if isinstance(where, tuple) and not all(-end <= at < longest for at in where):
        raise name.excerpt.error(
            f"no such position: the prompt has {longest} tokens, @0 to @{longest - 1} or @-{end} to @-1"
        )
    if isinstance(where, str) and where not in NAMED_POSITIONS:
        fed_in = max(len(names) - end for end, names in templates)
        if int(where) > fed_in:
            repair = f"the last is @+{fed_in}" if fed_in else "the last is @-1, since no answer's token follows it"
            raise name.excerpt.error(f"no such position: {repair}")
    if where in NAMED_POSITIONS and not has_baseline:
        raise name.excerpt.error(f"@{where} is named by where a baseline differs: give one, or number the position")


@dataclass(frozen=True)
class Resolution:
    """How finely a result tells positions apart: by `number`, by `name`, or not at all (None)."""

    by: str | None
    templates: frozenset[Template]

    def labels(self, layout: Template) -> Sequence[Position | None]:
        """What each slot is called. Numbers count from 0 if all rows are equally long, and otherwise from the end."""
        end, names = layout
        if self.by is None:
            return [None] * len(names)
        if self.by == "name":
            return [-1 if name == "end" and self._ends_unchanged else name for name in names]
        if self._equally_long:
            return range(len(names))
        return [slot - end if slot < end else f"+{slot - end + 1}" for slot in range(len(names))]

    def classes(self, places: Collection[Where]) -> dict[Position | None, set[frozenset[Where]]]:
        """For each label, which of a pattern's positions include its slots: one set for each answer that occurs."""
        found = defaultdict(set)
        for layout in self.templates:
            for slot, label in enumerate(self.labels(layout)):
                found[label].add(held(places, layout, slot))
        return found

    def respects(self, places: Collection[Where]) -> bool:
        """Whether slots with one label are alike to a pattern, so that each labelled path is in its set or out."""
        return all(len(classes) == 1 for classes in self.classes(places).values())

    def columns(
        self, labels: Iterable[Position | None], layout: Template, tokens: Sequence[str]
    ) -> dict[Position | None, str]:
        """A map's heading for each label, in reading order, with the text that it stands for in one example."""
        texts: dict[Position | None, list[str]] = defaultdict(list)
        for label, token in zip(self.labels(layout), tokens, strict=True):
            texts[label].append(token)
        return {at: f"{at}: {as_typed(texts[at]).strip()}" for at in sorted(labels, key=label_order)}

    @cached_property
    def _equally_long(self) -> bool:
        return len({end for end, _ in self.templates}) == 1

    @cached_property
    def _ends_unchanged(self) -> bool:
        return all(names[end - 1 : end] != ("changed",) for end, names in self.templates)


UNRESOLVED = Resolution(None, frozenset())


def label_order(label: Position | None) -> tuple[int, int]:
    """A key that sorts labels from the start of a prompt to its end."""
    if isinstance(label, str):
        return (2, int(label)) if label.startswith("+") else (0, NAMED_POSITIONS.index(label))
    return 1, label or 0


def resolution_for(by: str | None, templates: frozenset[Template], names: Sequence[Name]) -> Resolution:
    """How a result labels positions: as `by` asks, or else just finely enough for the positions in a pattern."""
    places = {name.positions for name in names if name.positions}
    if by is None and not places:
        return Resolution(None, templates)
    for choice in ("name",) if by == "name" else ("number", "name"):
        resolution = Resolution(choice, templates)
        named = any(place in NAMED_POSITIONS for place in places)
        if (choice == "number" or by == "name" or named) and resolution.respects(places):
            return resolution
    if by == "name" or any(place in NAMED_POSITIONS for place in places):
        raise PathalgError(
            "these rows have named positions at different numbers, so one ranking cannot use both: "
            "write only @changed, @after, @between and @end, or only numbers"
        )
    counted_from_start = (n for n in names if isinstance(n.positions, tuple) and max(n.positions) >= 0)
    raise next(counted_from_start, names[0]).excerpt.error(
        "the rows differ in length, so a ranking counts from the end: write @-1, @-2, ..."
    )
