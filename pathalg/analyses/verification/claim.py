"""What is asked of every kind of claim: which paths it means, and the sets that it is compared with."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from random import Random

from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding
from pathalg.paths.selection import PathSet


@dataclass(frozen=True)
class Candidate:
    """Something that a claim leaves out."""

    name: str
    value: float  # the sum of its paths that are outside the claim
    enlarged: PathSet  # the claim with it added


class Claim(ABC):
    paths: PathSet
    meaning: str  # the paths, in a sentence
    random_words: str  # how a random set is drawn
    missed_noun: str
    through: PathSet | None = None  # if it lists components, all the paths that cross any

    @abstractmethod
    def without_each(self) -> dict[str, PathSet]:
        """For each member, the claim's paths with that member left out."""

    @abstractmethod
    def random(self, draw: Random) -> PathSet | None:
        """A set of the same size from the same layers, or None if the claim is the only one."""

    @abstractmethod
    def largest_missed(self, count: int) -> list[Candidate]: ...


def carries_anything(run: Run, paths: PathSet) -> bool:
    binding = Binding(paths, run.executor.templates)
    return not binding.lattice.empty and any(binding.reaches(one) for row in run.rows for one in row.examples)
