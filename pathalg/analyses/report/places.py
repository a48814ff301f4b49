"""Which slots a position stands for, and whether a group holds a step there."""

from collections import defaultdict
from collections.abc import Sequence

from pathalg.model.nodes import Item, Position
from pathalg.paths.notation import Word
from pathalg.paths.positions import Resolution, Template


class Membership:
    """Which groups hold a step at a position, where positions are called as `resolution` calls them."""

    def __init__(self, words: Sequence[Word], resolution: Resolution) -> None:
        self.words, self.resolution = words, resolution
        places = {name.positions for word in words for name in word.names if name.positions}
        self.is_exact = resolution.respects(places)  # each position lies wholly inside or outside every group
        self._classes = resolution.classes(places)

    @staticmethod
    def coarsest(words: Sequence[Word], templates: frozenset[Template]) -> "Membership":
        """By name, unless the groups were given at positions that only numbers tell apart."""
        named, numbered = (Membership(words, Resolution(by, templates)) for by in ("name", "number"))
        return numbered if numbered.is_exact and not named.is_exact else named

    def groups(self, item: Item, position: Position | None) -> frozenset[int] | None:
        """Their numbers, or None if the position's slots disagree."""
        answers = {
            frozenset(j for j, word in enumerate(self.words) if word.matches(item, where))
            for where in self._classes[position]
        }
        return answers.pop() if len(answers) == 1 else None


def slots_by_position(layout: Template, resolutions: Sequence[Resolution]) -> dict[Position, list[int]]:
    """In one example. A position that it lacks is absent."""
    slots: dict[Position, set[int]] = defaultdict(set)
    for resolution in resolutions:
        for slot, label in enumerate(resolution.labels(layout)):
            if label is not None:
                slots[label].add(slot)
    return {label: sorted(found) for label, found in slots.items()}
