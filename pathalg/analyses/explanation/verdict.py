"""Whether groups and routes explain an effect, judged by their sums and by what patching the groups does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathalg.analyses.explanation.result import Group

EXPLAINED, NEAR_ZERO, SPREAD_THIN = "explained", "near zero", "spread thin"
CANCELLING, NOT_BORNE_OUT = "cancelling", "not borne out"
REPAIRED = "repaired"  # later components make up for most of what is taken out

FOLD = 3  # two figures disagree if they differ in sign, or by this factor
# These are shares of the effect.
DOUBTED = 0.2  # in groups whose patches disagree with their values
ONE_SIDED = 0.15  # in a group whose two patches disagree with each other
THIN = 0.5  # in no group, or outside the largest routes
AGAINST = 2.0  # in the routes that oppose the effect
FEW_ROUTES = 8


def disagree(first: float, second: float) -> bool:
    small, large = sorted((abs(first), abs(second)))
    return first * second < 0 or (large >= FOLD * small and large > 0)


def doubted(groups: Sequence[Group]) -> list[Group]:
    """The groups whose patches do not bear their values out, largest first."""
    return sorted((group for group in groups if disagree(group.value, group.patched)), key=lambda group: -size(group))


def size(group: Group) -> float:
    return max(abs(group.value), abs(group.patched))


def in_series(groups: Sequence[Group], total: float) -> list[Group]:
    """The groups that the effect needs, but that do little when they are put back alone."""
    return [group for group in groups if _one_sided(-group.patch_effect, group.restore_effect, group, total)]


def backed_up(groups: Sequence[Group], total: float) -> list[Group]:
    """The groups that do much when they are put back alone, but are hardly missed when they are taken out."""
    return [group for group in groups if _one_sided(group.restore_effect, -group.patch_effect, group, total)]


def _one_sided(large: float, small: float, group: Group, total: float) -> bool:
    """Both figures are of a group that adds to the effect."""
    return group.value / total >= ONE_SIDED and large / total >= max(ONE_SIDED, FOLD * abs(small / total))


def opposing(routes: Sequence[float], total: float) -> float:
    """The sum of the routes that go against the effect."""
    return sum(value for value in routes if value * total < 0)


def verdict(groups: Sequence[Group], routes: Sequence[float], direct: float, total: float, listed: int) -> str:
    """Of an effect that is not near zero. `routes` has every route's value, and the first is that of no group. The
    `direct` path needs no group to explain it."""
    if abs(opposing(routes, total)) > AGAINST * abs(total):
        return CANCELLING
    if sum(map(size, doubted(groups))) >= DOUBTED * abs(total):
        return NOT_BORNE_OUT
    in_no_group = routes[0] - direct
    unlisted = sum(sorted(routes[1:], key=abs, reverse=True)[max(listed, FEW_ROUTES) :])
    return SPREAD_THIN if max(abs(in_no_group), abs(in_no_group + unlisted)) > THIN * abs(total) else EXPLAINED
