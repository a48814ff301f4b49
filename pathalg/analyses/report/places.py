"""What the page calls positions, and which slots and groups each of them stands for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pathalg.engine.run import Run
from pathalg.model.nodes import Position
from pathalg.paths.notation import PositionClass, Word
from pathalg.paths.positions import Resolution, Template


@dataclass(frozen=True)
class Places:
    """`positions` is as the library takes it. `classes` says which of the groups' own positions each label lies in,
    and is None if one label is both inside a group and outside it."""

    positions: str
    resolution: Resolution
    classes: dict[Position | None, PositionClass] | None

    @staticmethod
    def of(run: Run, words: Sequence[Word]) -> "Places":
        """By name, unless there is no baseline, or the groups were given at positions that only numbers tell apart."""
        wanted = {name.positions for word in words for name in word.names if name.positions}
        choices = ["named", "numbered"] if run.graph.rule.uses_baseline else ["numbered"]
        resolutions = {positions: run.resolution(positions, run.select(None)) for positions in choices}
        for positions, resolution in resolutions.items():
            if resolution.respects(wanted):
                return Places(positions, resolution, {at: one for at, (one,) in resolution.classes(wanted).items()})
        return Places(choices[0], resolutions[choices[0]], None)


def slots_by_position(layout: Template, resolutions: Sequence[Resolution]) -> dict[Position, list[int]]:
    """In one example. A position that it lacks is absent."""
    slots: dict[Position, set[int]] = defaultdict(set)
    for resolution in resolutions:
        for slot, label in enumerate(resolution.labels(layout)):
            if label is not None:
                slots[label].add(slot)
    return {label: sorted(found) for label, found in slots.items()}
