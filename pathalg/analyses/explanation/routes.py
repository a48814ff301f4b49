"""The routes and flows of some groups over all rows, and what the words about each group are measured on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_

import torch
from torch import Tensor

from pathalg.analyses.explanation.meeting import GroupPort, Marks, Meeting, cheapest_cut, vectors_by_cut
from pathalg.analyses.explanation.survey import AllPaths, Survey
from pathalg.engine.batch import Batch
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.readout import as_logits
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding, Transitions
from pathalg.layers.transformer import logits
from pathalg.model.nodes import Node, Step
from pathalg.paths.notation import PositionClass, Word


@dataclass(frozen=True)
class FirstRow:
    """What the words about a group are measured on."""

    by_slot: Tensor  # [group, slot]: the size of what passes its members there
    # For each group's heads, the slot at which most passes, and their attention [run, key] from there.
    attention: dict[tuple[int, Node], tuple[int, Tensor]]
    written: Tensor  # [group, d_vocab]: what its own output adds to the logits
    logits: Tensor  # [run, d_vocab]


@dataclass(frozen=True)
class Routes:
    values: Tensor  # [row, set of groups], where bit j of a set says whether group j is in it
    entries: list[GroupPort]
    flows: Tensor  # [each group and then the input, the logits and then each entry]: from the one to the other
    direct: Tensor  # [each group and then the input]: of the paths that go from it to the logits with no further step
    first_row: FirstRow


def route_values(run: Run, survey: Survey, words: Sequence[Word]) -> Routes:
    binding = Binding(survey.everything, run.executor.templates, [name for word in words for name in word.names])
    n_groups, n_classes = len(words), len(binding.classes)
    sets_of: list[Tensor] = []  # for each stage, [step, class]
    in_class = [0] * n_classes  # the groups that have a step at each class of positions
    entered: set[GroupPort] = set()
    for stage in binding.lattice.stages:
        table = [_groups_of(step, binding.classes, words) for step in stage.steps]
        sets_of.append(torch.tensor(table, dtype=torch.long).view(len(table), n_classes))
        for step, sets in zip(stage.steps, table, strict=True):
            entered.update((j, step.port) for bits in filter(None, sets) for j in range(n_groups) if bits >> j & 1)
            in_class = list(map(or_, in_class, sets))
    entries = sorted(entered)
    by_row: list[Tensor] = []
    first_rows: list[FirstRow] = []

    def work(batch: Batch) -> Tensor:
        transitions = Transitions(binding, batch)
        total, marks = survey.all_paths(transitions), _marks(transitions, sets_of)
        classes = transitions.classes.expand(-1, batch.width).T.tolist()
        cut = cheapest_cut([reduce(or_, (in_class[c] for c in column)) for column in classes])
        found = Meeting(transitions, total, marks, n_groups, entries, cut)
        by_row.append(batch.by_row(found.values).cpu().double())
        written = _written(transitions, total, marks, n_groups)
        if batch.rows[0] is run.rows[0] and not first_rows:
            first_rows.append(_first_row(transitions, total, marks, written[:-1]))
        return torch.cat([found.flows, torch.einsum("gbtd,btd->g", written, batch.covector)[:, None]], 1)

    rows = _most_rows([[in_class[c] for c in classes] for classes in binding.class_of.values()], n_groups)
    means = run.executor.mean(work, sweep_vectors(binding.lattice.graph, 1, rows) + survey.vectors)
    gather = run.executor.ranks.gather
    return Routes(torch.cat(gather(by_row)), entries, means[:, :-1], means[:, -1], gather(first_rows)[0])


def _groups_of(step: Step, classes: Sequence[PositionClass], words: Sequence[Word]) -> list[int]:
    """For each class of positions, the set of groups that the step is in there."""
    somewhere = [(j, word) for j, word in enumerate(words) if word.matches(step, True)]
    return [sum(1 << j for j, word in somewhere if word.matches(step, held)) for held in classes]


def _most_rows(templates: Sequence[Sequence[int]], n_groups: int) -> int:
    """The vectors that a meeting holds at each position, on average, given the groups at each slot of each template.
    A batch of several templates may have no good cut."""
    if len(templates) > 1:
        return int(2**n_groups + n_groups)
    (sets,) = templates
    cut = cheapest_cut(sets)
    ahead, back = vectors_by_cut(sets)[cut]
    return ahead + -(-back * (len(sets) - cut) // len(sets))


def _marks(transitions: Transitions, sets_of: Sequence[Tensor]) -> Marks:
    batch, marks = transitions.batch, {}
    for n, maps in enumerate(transitions.maps):
        for block in maps.blocks if bool(sets_of[n].any()) else ():
            by_port = transitions.by_unit(n, sets_of[n].to(batch.row.device), block)
            for port, by_class in zip(block.ports, by_port, strict=True):
                if bool(by_class.any()):
                    marks[block, port] = by_class[transitions.classes].expand(*batch.stream_shape[:2], -1)
    return marks


def _members(marks: Tensor, n_groups: int) -> list[tuple[int, Tensor]]:
    """Each group that has any of a port's steps, with a mask of them."""
    return [(j, member) for j in range(n_groups) if bool((member := (marks >> j & 1).bool()).any())]


def _written(transitions: Transitions, total: AllPaths, marks: Marks, n_groups: int) -> Tensor:
    """[each group and then the input, batch, pos, d_model]: what it writes where the measure reads, as the skips bring
    that to the end."""
    first = total.first_read
    written = transitions.batch.last.new_zeros(n_groups + 1, *transitions.batch.stream_shape)
    for maps in transitions.maps[:-1]:
        written = written if maps.carry is None else maps.carry(written)
        for sources in maps.sources:
            written[-1:] += sources.write(written.new_ones(1, 1, 1, 1))
        for (block, port), sets in marks.items():
            for j, member in _members(sets, n_groups) if block in maps.blocks else ():
                z = total.z(block, port, first) * member[:, first:, :, None]
                written[j, :, first:] += block.from_position(first).write(z[None])[0]
    return written


def _first_row(transitions: Transitions, total: AllPaths, marks: Marks, written: Tensor) -> FirstRow:
    batch = transitions.batch
    n_groups, length = len(written), len(batch.examples[0].prompt)
    slots = torch.arange(batch.width) - batch.shifts[0]
    present = (slots >= 0) & (slots < length)
    by_slot = torch.zeros(n_groups, length, dtype=torch.float64)
    by_head: dict[tuple[int, Node], Tensor] = {}
    for (block, port), sets in marks.items():
        through = total.through[block, port][0].abs()
        for j, member in _members(sets[0], n_groups):
            sizes = (through * member).cpu().double()  # [pos, unit]
            by_slot[j, slots[present]] += sizes.sum(-1)[present]
            for unit in sizes.any(0).nonzero()[:, 0].tolist() if block.counts_towards_order else ():
                by_head[j, block.members[unit]] = by_head.get((j, block.members[unit]), 0) + sizes[:, unit]
    attention = _attention(transitions, {key: int(sizes.argmax()) for key, sizes in by_head.items()})

    examples, positions = (index[:1] for index in batch.first_predictions())
    last = batch.last[:, examples, positions]
    added = as_logits(batch.network, batch.graph.rule, last, written[:, examples, positions])[:, 0]
    return FirstRow(by_slot, attention, added.cpu(), logits(batch.network, last)[:, 0].cpu())


def _attention(
    transitions: Transitions, positions: dict[tuple[int, Node], int]
) -> dict[tuple[int, Node], tuple[int, Tensor]]:
    """From each head's position in the tail, in the first example's own slots. Heads with no pattern are left out."""
    batch, found = transitions.batch, {}
    parts = [part for maps in transitions.maps for part in maps.parts]
    padding = batch.shifts[0] + batch.slots.start
    look = cache(lambda i, position: batch.attention_from(parts[i], position))
    for (j, head), position in positions.items():
        i = next(i for i, part in enumerate(parts) if part.component.members.unit_of(head) is not None)
        if (weights := look(i, position)) is not None:
            found[j, head] = position - batch.shifts[0], weights[:, 0, head.index, padding:].cpu()
    return found
