"""Every route's value, from one backward sweep with a covector for each set of groups met so far.

A set of groups is an integer, whose bit j says whether group j is in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.nodes import all_prefixes
from pathalg.engine.readout import as_logits
from pathalg.engine.run import Run
from pathalg.engine.sweeps import Covectors, sweep_backward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.layers.contract import LinearLayer, Sources
from pathalg.layers.transformer import logits
from pathalg.model.nodes import Node, Step
from pathalg.paths.notation import PositionClass, Word
from pathalg.paths.selection import PathSet

GroupPort = tuple[int, str]  # a group, and a port that it is entered by


@dataclass(frozen=True)
class FirstRow:
    """What the words about a group are measured on."""

    by_slot: Tensor  # [group, slot]: the size of what passes its members there
    head_slots: dict[tuple[int, Node], int]  # for each group's heads, the slot at which most passes
    written: Tensor  # [group, d_vocab]: what its own output adds to the logits
    logits: Tensor  # [run, d_vocab]


@dataclass(frozen=True)
class Routes:
    values: Tensor  # [row, set of groups]
    entries: list[GroupPort]
    flows: Tensor  # [each group and then the input, the logits and then each entry]: from the one to the other
    direct: Tensor  # [each group and then the input]: of the paths that go from it to the logits with no further step
    first_row: FirstRow


class _ByGroups(Covectors):
    """Covectors in two sets of rows, each of which holds every suffix once.

    The first `n_flows` rows sort suffixes by the entry that they come to first, which gives the flows between groups.
    The others sort them by the set of groups that they cross, and double in number when the sweep meets a new group.
    """

    def __init__(
        self, transitions: Transitions, sets_of: list[Tensor], n_groups: int, entries: list[GroupPort]
    ) -> None:
        self.transitions, self.batch, self.sets_of, self.entries = transitions, transitions.batch, sets_of, entries
        self.n_groups, self.n_flows = n_groups, 1 + len(entries)
        self.sets = [0]
        self.prefixes = all_prefixes(transitions)
        zeros = self.batch.last.new_zeros
        self.values = zeros(len(self.batch.examples), 2**n_groups)
        self.flows = zeros(n_groups + 1, self.n_flows)
        self.written = zeros(n_groups + 1, *self.batch.stream_shape)  # by each group, and then by the input
        self.by_position = zeros(n_groups, self.batch.width)  # in the first example
        self.by_head: dict[tuple[int, Node], Tensor] = {}  # the same for each of a group's heads
        sweep_backward(transitions, self)

    def enter(self, n: int, g: Tensor) -> Tensor:
        self.stage = n
        if n == self.transitions.top:
            return torch.cat([_with_rows(g, self.n_flows), g], 1)
        for j in range(self.n_groups):
            if 1 << j not in self.sets and bool(_has(self.sets_of[n], j).any()):
                self.sets += [crossed | 1 << j for crossed in self.sets]
        return _with_rows(g, self.n_flows + len(self.sets))

    def source(self, sources: Sources, values: Tensor) -> None:
        by_row = values.sum((2, 3))
        self.flows[-1] += by_row[: self.n_flows].sum(1)
        self.values[:, self.sets] += by_row[self.n_flows :].T
        self.written[-1] += self._at_the_end(sources.write(values.new_ones(1, 1, 1, 1)))

    def step(self, n: int, block: LinearLayer, port: str, below: Tensor, gz: Tensor) -> Tensor:
        by_class = self.transitions.by_unit(n, self.sets_of[n].to(gz.device), block)[block.ports.index(port)]
        sets = by_class[self.transitions.classes].expand(gz.shape[2:5])  # [batch, pos, unit]: each step's groups
        if not bool(sets.any()):
            return gz
        self._record(block, port, sets, gz)
        new_rows = torch.cat([self._flow_rows(port, sets), self._set_rows(sets)])
        return torch.zeros_like(gz).scatter_add_(1, new_rows[None, ..., None].expand_as(gz), gz)

    def _record(self, block: LinearLayer, port: str, sets: Tensor, gz: Tensor) -> None:
        """What each group writes at this step, and where its paths go next."""
        z = self.prefixes[block, port][0]
        onward = torch.linalg.vecdot(gz[0, : self.n_flows], z)  # [next entry, batch, pos, unit]
        for j in range(self.n_groups):
            member = _has(sets, j)
            if bool(member.any()):
                self.written[j] += self._at_the_end(block.write(z * member[..., None]))
                self.flows[j] += (onward * _is_first(sets, j)).sum((1, 2, 3))
                self._locate(j, block, (onward.sum(0) * member)[0].abs())

    def _at_the_end(self, x: Tensor) -> Tensor:
        return self.batch.carried(self.transitions.lattice.graph, x, self.stage)[0]

    def _locate(self, j: int, block: LinearLayer, sizes: Tensor) -> None:
        """sizes [pos, unit] are of what passes group j in the first example."""
        self.by_position[j] += sizes.sum(-1)
        for unit in sizes.any(0).nonzero()[:, 0].tolist() if block.counts_towards_order else ():
            head = block.members[unit]
            self.by_head[j, head] = self.by_head.get((j, head), 0) + sizes[:, unit]

    def _flow_rows(self, port: str, sets: Tensor) -> Tensor:
        """[row, batch, pos, unit]: a suffix that gains a group's step now starts with that entry."""
        rows = torch.arange(self.n_flows, device=sets.device).view(-1, 1, 1, 1).expand(-1, *sets.shape)
        for row, (j, entered_by) in enumerate(self.entries, 1):
            if entered_by == port:
                rows = rows.masked_fill(_is_first(sets, j), row)
        return rows

    def _set_rows(self, sets: Tensor) -> Tensor:
        """[row, batch, pos, unit]: a suffix's set of groups gains those of the step."""
        crossed = sets.new_tensor(self.sets)
        row_of = sets.new_zeros(2**self.n_groups)
        row_of[crossed] = self.n_flows + torch.arange(len(crossed), device=sets.device)
        return row_of[crossed.view(-1, 1, 1, 1) | sets]

    def direct(self) -> Tensor:
        return torch.einsum("gbtd,btd->g", self.written, self.batch.covector)

    def first_row(self) -> FirstRow:
        batch, (examples, positions) = self.batch, self.batch.first_predictions()
        at = examples[:1], positions[:1]
        slots = torch.arange(batch.width) - batch.shifts[0]
        present = (slots >= 0) & (slots < len(batch.examples[0].prompt))
        by_slot = torch.zeros(self.n_groups, len(batch.examples[0].prompt), dtype=torch.float64)
        by_slot[:, slots[present]] = self.by_position.cpu().double()[:, present]
        last = batch.last[:, at[0], at[1]]
        written = as_logits(batch.network, batch.graph.rule, last, self.written[:, at[0], at[1]])[:-1, 0]
        head_slots = {key: int(slots[int(sizes.argmax())]) for key, sizes in self.by_head.items()}
        both_runs = logits(batch.network, last)[:, 0]
        return FirstRow(by_slot, head_slots, written.cpu(), both_runs.cpu())


def _has(sets: Tensor, j: int) -> Tensor:
    return (sets >> j & 1).bool()


def _is_first(sets: Tensor, j: int) -> Tensor:
    """In the flows, a step that is in several groups counts for the first of them."""
    return sets & -sets == 1 << j


def _with_rows(g: Tensor, rows: int) -> Tensor:
    return g if g.shape[1] == rows else F.pad(g, (0, 0, 0, 0, 0, 0, 0, rows - g.shape[1]))


def _groups_of(step: Step, classes: Sequence[PositionClass], words: Sequence[Word]) -> list[int]:
    """For each class of positions, the set of groups that the step is in there."""
    somewhere = [(j, word) for j, word in enumerate(words) if word.matches(step, True)]
    return [sum(1 << j for j, word in somewhere if word.matches(step, held)) for held in classes]


def route_values(run: Run, everything: PathSet, words: Sequence[Word]) -> Routes:
    binding = Binding(everything, run.executor.templates, [name for word in words for name in word.names])
    n_groups, n_classes = len(words), len(binding.classes)
    sets_of: list[Tensor] = []  # for each stage, [step, class]
    entered: set[GroupPort] = set()
    for stage in binding.lattice.stages:
        table = [_groups_of(step, binding.classes, words) for step in stage.steps]
        sets_of.append(torch.tensor(table, dtype=torch.long).view(len(table), n_classes))
        for step, sets in zip(stage.steps, table, strict=True):
            entered.update((j, step.port) for bits in filter(None, sets) for j in range(n_groups) if bits >> j & 1)
    entries = sorted(entered)
    by_row: list[Tensor] = []
    first_rows: list[FirstRow] = []

    def work(batch: Batch) -> Tensor:
        found = _ByGroups(Transitions(binding, batch), sets_of, n_groups, entries)
        by_row.append(batch.by_row(found.values).cpu().double())
        if batch.rows[0] is run.rows[0] and not first_rows:
            first_rows.append(found.first_row())
        return torch.cat([found.flows, found.direct()[:, None]], 1)

    means = run.executor.mean(work, sweep_vectors(binding.lattice.graph, 1, 2**n_groups + len(entries)))
    gather = run.executor.ranks.gather
    return Routes(torch.cat(gather(by_row)), entries, means[:, :-1], means[:, -1], gather(first_rows)[0])
