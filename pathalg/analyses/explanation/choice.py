"""Choosing an explanation's groups by their values, and keeping those that the real model needs.

Where a layer is far from linear between the two runs, its nodes can get large values that later nodes only undo. Their
sums are exact, but patching them does next to nothing, so they would fill the account and explain none of it.
"""

from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase

from pathalg.analyses.explanation.groups import LAST, LEAST_SHARE, NodeGroup
from pathalg.analyses.explanation.patches import group_patches
from pathalg.analyses.explanation.verdict import DOUBTED, FOLD
from pathalg.engine.run import Run

WORTH_A_PASS = 0.1  # the share of the effect for which a group is tested in the place of one that was set aside


def with_patches(run: Run, groups: Sequence[NodeGroup]) -> list[NodeGroup]:
    patches = group_patches(run, [group.pattern for group in groups])
    return [replace(group, patches=both) for group, both in zip(groups, patches, strict=True)]


def tested_groups(
    run: Run, candidates: Sequence[NodeGroup], count: int, total: float | None
) -> tuple[list[NodeGroup], list[NodeGroup]]:
    """The heaviest groups that matter, lettered from input to output, and those that were set aside. `total` is the
    effect, or None if that is near zero, and then all are kept."""
    kept, idle = with_patches(run, candidates[:count]), []
    if total is not None:
        spare = [group for group in candidates[count:] if abs(group.claim) >= WORTH_A_PASS * abs(total)]
        kept += with_patches(run, spare[: sum(is_idle(group, total) for group in kept)])
        idle = [group for group in kept if is_idle(group, total)]
        kept = [group for group in kept if not is_idle(group, total)]
    kept.sort(key=lambda group: (group.nodes[0].position in LAST, group.depth))
    return [replace(group, name=letter) for letter, group in zip(ascii_uppercase, kept, strict=False)], idle


def is_idle(group: NodeGroup, total: float) -> bool:
    """Whether both its patches are small, and far smaller than its nodes' values. A group that moves the model by
    much is always kept, so that the verdict sees it."""
    moved = max(map(abs, group.patches)) / abs(total)
    return moved < min(DOUBTED, max(LEAST_SHARE / 2, abs(group.claim / total) / FOLD))
