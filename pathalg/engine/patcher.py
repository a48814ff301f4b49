"""The sweep with the real components as its algebra: the treeified model, without unrolling the tree.

Each path takes its input from one of two recorded runs: INSIDE if it is in the set, and otherwise OUTSIDE. A state
with no path in the set has the one run's stream, and a state with every path has the other's, so only the mixed states
between them are computed. A set of edges takes the dense method, with the same components.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.edges import EdgeTable, through_edges
from pathalg.engine.replacements import INSIDE, OUTSIDE, Recording, after_carry
from pathalg.engine.transitions import Transitions, needed, route
from pathalg.layers.contract import Component, Linearised, padded_to
from pathalg.model.nodes import TOK
from pathalg.paths.lattice import State, sweep

VECTORS_AT_ONCE = 2048  # through one component. With more, it is no faster for each, and takes more memory


class _Streams(NamedTuple):
    """The streams after one stage."""

    streams: Tensor  # [stream, batch, pos, d_model]: those of the two runs, and then the mixed ones
    places: list[int]  # each state's among them; the last entry is DEAD's


def patched_stream(transitions: Transitions, runs: Recording) -> Tensor:
    """[batch, pos, d_model]: the last stream of the patched model."""
    return runs.streams[-1][OUTSIDE] if transitions.lattice.empty else patched_streams(transitions, runs)[0]


def patched_streams(transitions: Transitions, runs: Recording) -> Tensor:
    """The last stream for each of several sets, patched in one sweep. The lattice's last stage has one state for
    each."""
    lattice, at_once = transitions.lattice, max(1, VECTORS_AT_ONCE // math.prod(transitions.batch.stream_shape[:2]))

    def stage(n: int, states: Sequence[State], below: _Streams) -> _Streams:
        has_skip = n > 0 and lattice.stages[n].site is None
        mixed = [i for i, state in enumerate(states) if not _all_inside(state, has_skip, below.places)]
        place_of = {state: 2 + i for i, state in enumerate(mixed)}
        places = [*(place_of.get(i, INSIDE) for i in range(len(states))), OUTSIDE]
        if not mixed:
            return _Streams(runs.streams[n], places)
        if has_skip:
            new = below.streams[[below.places[states[i].skip] for i in mixed]]
        else:
            new = below.streams.new_zeros(len(mixed), *below.streams.shape[1:])
        entering = new.clone() if transitions.maps[n].changes else new
        steps = transitions.classes.new_tensor([[below.places[j] for j in states[i].steps] for i in mixed])
        steps = steps.view(len(mixed), len(lattice.stages[n].steps), lattice.n_classes)
        if n == 0:
            for (_, inside), source in zip(transitions.tables[0].sources, runs.sources, strict=False):  # less any dE
                new += torch.where(inside[mixed], source[INSIDE], source[OUTSIDE])
        elif transitions.maps[n].carry is not None:
            new = after_carry(transitions.maps[n].parts[0], new)
        else:
            for part, z, out in zip(transitions.maps[n].parts, runs.z[n], runs.out[n], strict=True):
                table = transitions.by_unit(n, steps, part.component)
                for first in range(0, len(mixed), at_once):
                    some = slice(first, first + at_once)
                    new[some] += _outputs(part, table[:, some], transitions.classes, below.streams, z, out)
        new = _with_changes(transitions, n, mixed, runs, new, entering, steps, below.streams)
        return _Streams(torch.cat([runs.streams[n], new]), places)

    streams, places = sweep(lattice, stage, _Streams(runs.streams[0], []), lattice.top)
    last = streams[[places[state.skip] for state in lattice.states[-1]]]
    return _with_changes(transitions, lattice.top, list(range(len(last))), runs, last, last, last[:0], streams)


def _with_changes(
    transitions: Transitions,
    n: int,
    states: list[int],
    runs: Recording,
    x: Tensor,
    entering: Tensor,
    steps: Tensor,
    below: Tensor,
) -> Tensor:
    """Some states' streams x after stage n. Where the baseline is another model, a source that differs says which
    model's component runs, as a step says which input it has. `steps` [state, step, class] indexes `below`."""
    maps = transitions.maps[n]

    def compute(number: int, whole: Linearised) -> Tensor:
        table = transitions.by_unit(n, steps, maps.parts[number].component)
        if table.shape[-1] != len(whole.component.members):  # a split layer is swapped on what most of its parts read
            table = table.mode(-1, keepdim=True).values
        # The two runs have recorded only the prompt's model, so their streams are given new places.
        return _computed(whole, table + 2, transitions.classes, torch.cat([below[:2], below]))

    for change in maps.changes:
        (inside,) = (inside for owner, inside in transitions.tables[n].sources if owner.members == change.members)
        share = torch.where(inside[states], runs.share[INSIDE], runs.share[OUTSIDE])
        x = change.applied(x, share, entering, compute) if change.alters(share) else x
    return x


def _all_inside(state: State, has_skip: bool, places_below: list[int]) -> bool:
    """Whether every path that reaches a state is in the set."""
    drawn_on = (state.skip, *state.steps) if has_skip else state.steps
    return all(state.sources) and all(places_below[below] == INSIDE for below in drawn_on)


def _outputs(part: Linearised, table: Tensor, classes: Tensor, streams: Tensor, zs: Tensor, outs: Tensor) -> Tensor:
    """What a component writes for each mixed state. `table` [port, state, class, unit] indexes `streams`, and `zs` and
    `outs` are what the two runs recorded."""
    low, high = table.amin(0), table.amax(0)
    recorded = (low == high) & (high <= INSIDE)  # all of a unit's ports read one run, so its z is known
    side = high.clamp(max=INSIDE)
    # Where all units read one run, the output is the recorded one. Elsewhere it is put together from z.
    even = (recorded & (side == side[..., :1])).all(-1)  # [state, class]
    result = torch.where(side[:, classes, :1] == INSIDE, outs[INSIDE], outs[OUTSIDE])
    uneven = ~even.all(1)
    if bool(uneven.any()):
        table, recorded, side = table[:, uneven], recorded[uneven], side[uneven]
        z = route(zs[:, None], side[:, classes])[:, 0]
        if not bool(recorded.all()):
            z = torch.where(recorded[:, classes, :, None], z, _computed(part, table, classes, streams))
        written = padded_to(part.component.write(z), outs.shape[-1])
        result[uneven] = torch.where(even[uneven][:, classes, None], result[uneven], written)
    return result


def _computed(part: Linearised, table: Tensor, classes: Tensor, streams: Tensor) -> Tensor:
    """z [state, batch, pos, unit, d], by the real component, where the two runs have not recorded it.

    Keys and values depend on the class of the position that is written, not on their own. So the component runs once
    for each distinct choice of inputs, [port, unit], that some state makes at some class.
    """
    recorded = (table == table[0]).all(0) & (table[0] <= INSIDE)
    present = torch.zeros_like(recorded[0, :, 0]).index_fill_(0, classes.flatten(), True)
    wanted = ~recorded.all(-1) & present  # [state, class]
    if not bool(wanted.any()):
        return streams.new_zeros(())
    choices, which = table.movedim(0, 2)[wanted].unique(dim=0, return_inverse=True)
    inputs = {}
    for port, places in zip(part.component.ports, choices.unbind(1), strict=True):
        read, index = needed(places)
        inputs[port] = route(part.component.read(streams[read], port, part.slots)[:, None], index[:, None, None])[:, 0]
    z = part.component.combine(inputs, part.slots, part.shared)
    choice = torch.zeros_like(table[0, ..., 0]).masked_scatter_(wanted, which)
    return route(z[:, None], choice[:, classes, None])[:, 0]


def edge_patched_stream(batch: Batch, table: EdgeTable, joined: Tensor, runs: Recording) -> Tensor:
    """The last stream for a set of edges, in one pass. A port reads the OUTSIDE run's stream, plus the change in each
    sender that it is joined to.

    Where a norm follows the sum of a layer's heads, each port has its own sum and so its own scale, just as it does
    in `patched_stream`.
    """

    def act(n: int, i: int, part: Linearised, changes: Tensor) -> Tensor:
        component, streams = part.component, runs.streams[n - 1][OUTSIDE] + changes
        inputs = {
            port: component.read_each(x, port, part.slots) for port, x in zip(component.ports, streams, strict=True)
        }
        z = component.combine(inputs, part.slots, part.shared)
        written = component.branch_each(torch.cat([z, runs.z[n][i][OUTSIDE][None]]))
        return padded_to(written[:, 0] - written[:, 1], changes.shape[-1])

    normed = [
        (table.span(part.blocks[0])[0], _change_after_norm(part.component, runs.z[n][i][OUTSIDE]))
        for n, stage in enumerate(batch.stages(batch.graph))
        for i, part in enumerate(stage.parts)
        if part.component.after_branch is not None
    ]
    changes = table.sent({TOK: runs.streams[0][INSIDE] - runs.streams[0][OUTSIDE]})

    def carry(n: int, part: Linearised, change: Tensor) -> Tensor:
        streams = after_carry(part, runs.streams[n - 1][OUTSIDE] + F.pad(change, (0, 0, 0, 0, 0, 0, 1, 0)))
        return streams[1:] - streams[0]

    return runs.streams[-1][OUTSIDE] + through_edges(batch, table, joined, changes, act, carry, normed)


def _change_after_norm(component: Component, z: Tensor) -> Callable[[Tensor], Tensor]:
    """The function from a change in the branch that a component computes from z to the change in the stream."""
    branch = component.branch_each(z[None]).sum(0)
    finish = component.after_branch
    assert finish is not None
    written = finish(branch)

    def change_in_stream(change: Tensor) -> Tensor:
        changed = finish(branch + change[..., : branch.shape[-1]])
        return padded_to(changed - written, change.shape[-1])

    return change_in_stream
