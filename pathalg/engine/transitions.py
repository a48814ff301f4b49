"""A set of paths bound to the positions of a question's rows, and its lattice as index tensors for one batch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pathalg.engine.batch import Batch, StageMaps
from pathalg.layers.contract import Component, LinearLayer, LinearMap, Sources
from pathalg.model.examples import Example
from pathalg.model.nodes import POS, Node, Step
from pathalg.model.shape import Shape
from pathalg.paths.lattice import DEAD, State, sweep
from pathalg.paths.notation import Name, PositionClass
from pathalg.paths.positions import Template, held, template
from pathalg.paths.selection import PathSet


class Binding:
    """A set of paths, made ready for the positions of a question's rows.

    Slots that the set's pattern cannot tell apart form one class, and the lattice has a transition for each class.
    The positions named in `also` are told apart too.
    """

    def __init__(self, paths: PathSet, templates: Collection[Template], also: Sequence[Name] = ()) -> None:
        places = paths.positions | {name.positions for name in also if name.positions}
        classes: dict[PositionClass, int] = {}
        self.class_of = {
            layout: [classes.setdefault(held(places, layout, slot), len(classes)) for slot in range(len(layout[1]))]
            for layout in sorted(templates)
        }
        self.classes = tuple(classes)
        self.lattice = paths.lattice(self.classes, also)

    def reaches(self, example: Example) -> bool:
        """Whether some path of the set leads from a source that is not zero to a position that is read.

        The sweep carries sets of slots, as bits.
        """
        lattice, layout = self.lattice, template(example)
        in_class = [0] * lattice.n_classes
        for slot, c in enumerate(self.class_of[layout]):
            in_class[c] |= 1 << slot
        changed = sum((name == "changed") << slot for slot, name in enumerate(layout[1]))
        moved = -1 << example.first_difference if example.unequal else 0

        def stage(n: int, states: Sequence[State], below: list[int]) -> list[int]:
            sources, steps = lattice.stages[n].sources, lattice.stages[n].steps
            everywhere = not lattice.graph.rule.uses_baseline
            starts = [-1 if everywhere or s.is_change else moved if s == POS else changed for s in sources]
            kinds = [(_moves(step, lattice.graph.shape), c) for step in steps for c in range(lattice.n_classes)]
            reached = []
            for state in states:
                bits = below[state.skip]
                for i, accepted in enumerate(state.sources):
                    source, c = divmod(i, lattice.n_classes)
                    bits |= starts[source] & in_class[c] if accepted else 0
                for (moves, c), i in set(zip(kinds, state.steps, strict=True)):
                    # Negating the lowest set bit gives that slot and every later one.
                    bits |= (-(below[i] & -below[i]) if moves else below[i]) & in_class[c]
                reached.append(bits)
            return [*reached, 0]  # the last entry is DEAD's

        last = sweep(lattice, stage, [0])[0]
        return any(last >> prediction.slot & 1 for prediction in example.predictions)


@dataclass(frozen=True)
class StageTable:
    skips: Tensor  # [state]: the state below
    sources: list[tuple[Sources, Tensor]]  # with [state, batch, pos, unit]: whether each is accepted
    blocks: list[tuple[LinearLayer, Tensor]]  # with [port, state, class, unit]: the state below
    carry: LinearMap | None = None

    def carried(self, x: Tensor, back: bool = False) -> Tensor:
        """Vectors [..., batch, pos, d_model] after the skip, or covectors before it."""
        if self.carry is None or not x.numel():
            return x
        return (self.carry.back if back else self.carry)(x.reshape(-1, *x.shape[-3:])).reshape(x.shape)


class Transitions:
    """The lattice as index tensors for one batch. For each state, step and position, they name the state of the
    stage below that the step reads from."""

    def __init__(self, binding: Binding, batch: Batch) -> None:
        self.batch, self.lattice, self.top = batch, binding.lattice, binding.lattice.top
        # A lattice may end early, at the stream that some head reads. Its last stage then has nothing in it.
        maps = batch.stages(batch.graph.splitting(self.lattice.graph.split))
        self.maps = maps if len(maps) == self.top + 1 else [*maps[: self.top], StageMaps([], [])]
        several = self.lattice.n_classes > 1
        # [batch, pos]: each slot's class. With only one class it is [1, 1], and broadcasts.
        self.classes = batch.row.new_tensor(batch.by_slot(binding.class_of.__getitem__, 0) if several else [[0]])

    @cached_property
    def tables(self) -> list[StageTable]:
        return [self._table(n) for n in range(self.top + 1)]

    def by_unit(self, n: int, values: Tensor, owner: LinearLayer | Component) -> Tensor:
        """Spread values over a component's units: [..., step, class], for the lattice's steps at stage n, becomes
        [port, ..., class, unit]. One step of the lattice may stand for a whole range of units."""
        steps = self.lattice.stages[n].steps
        places = torch.stack([owner.members.locate(_entered_by(steps, port)) for port in owner.ports])
        return values[..., places.to(values.device), :].movedim(-3, 0).transpose(-1, -2)

    def _table(self, n: int) -> StageTable:
        states, stage, like = self.lattice.states[n], self.lattice.stages[n], self.classes
        skips = like.new_tensor([state.skip for state in states])
        if not states:
            return StageTable(skips, [], [])
        accepted = like.new_tensor([state.sources for state in states], dtype=torch.bool)
        accepted = accepted.view(len(states), len(stage.sources), self.lattice.n_classes)
        below = like.new_tensor([state.steps for state in states])
        below = below.view(len(states), len(stage.steps), self.lattice.n_classes)
        sources = []
        for owner in self.maps[n].sources:
            by_unit = accepted[:, owner.members.locate(stage.sources).to(like.device)]  # [state, unit, class]
            sources.append((owner, by_unit.transpose(1, 2)[:, self.classes]))
        blocks = [(block, self.by_unit(n, below, block)) for block in self.maps[n].blocks]
        return StageTable(skips, sources, blocks, self.maps[n].carry)


def _moves(step: Step, shape: Shape) -> bool:
    layer = shape.layer_of(step.node)
    return layer is not None and step.port in layer.moving_ports


def _entered_by(steps: Sequence[Step], port: str) -> list[Node | None]:
    return [step.node if step.port == port else None for step in steps]


def needed(below: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct states that an index names, other than DEAD, and the same index as places in that list."""
    states = below.unique()
    states = states[states != DEAD]
    return states, torch.where(below == DEAD, DEAD, torch.searchsorted(states, below.contiguous()))


def route(z: Tensor, index: Tensor) -> Tensor:
    """Give each state the output of the state below that `index` [state, batch, pos, unit] names, or zero for DEAD.
    z is [state below, n, batch, pos, unit, d]."""
    index = index[:, None, ..., None]
    dead = index == DEAD
    if len(z) > 1:
        z = z.gather(0, index.clamp(min=0).expand(-1, *z.shape[1:]))
    return z.masked_fill(dead, 0) if bool(dead.any()) else z.expand(len(index), *z.shape[1:])


def route_back(gz: Tensor, index: Tensor, n_below: int) -> Tensor:
    """The transpose of `route`."""
    if n_below == 1 == len(gz):
        return route(gz, index)
    where = (index % (n_below + 1))[:, None, ..., None].expand_as(gz)  # one more state takes what goes to DEAD
    return gz.new_zeros(n_below + 1, *gz.shape[1:]).scatter_add_(0, where, gz)[:-1]


def skipped(streams: Tensor, skips: Tensor) -> Tensor:
    """For each state, a fresh copy of the stream of the state that it comes from by the skip, or zero for DEAD."""
    if not len(streams):
        return streams.new_zeros(len(skips), *streams.shape[1:])
    return streams.index_select(0, skips.clamp(min=0)).index_fill_(0, (skips == DEAD).nonzero()[:, 0], 0)
