"""Which stages of the baseline's model stand against each stage of the prompt's.

The two have the same heads and MLPs, but a hook or an adapter may give either one stages that the other lacks.
"""

from dataclasses import dataclass, field

from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.layers.network import Network, Sublayer
from pathalg.model.shape import LayerShape

Described = tuple[LayerShape, Sublayer]


@dataclass
class Counterpart:
    """Of one stage."""

    layers: list[Described | None]  # for each of its layers. One that the baseline's model lacks writes nothing there.
    onward: list[list[Described]] = field(default_factory=list)  # further stages, which only the baseline's model has


def counterparts(ours: Network[Tensor], theirs: Network[Tensor]) -> tuple[list[Counterpart], list[list[Described]]]:
    """One for each stage of ours, and then any carry that takes the place of their final norm."""
    own, others = ours.stages(), theirs.stages()
    final = [others.pop()] if others and others[-1][0][0].carries else []
    found = [Counterpart([None] * len(stage)) for stage in own]
    place = {_name(shape): (n, i) for n, stage in enumerate(own) for i, (shape, _) in enumerate(stage) if shape.nodes}
    reached = -1
    for stage in others:
        places = [place.get(_name(shape)) for shape, _ in stage]
        if not any(places) and reached >= 0:
            carry_follows = reached + 1 < len(own) and own[reached + 1][0][0].carries
            found[reached + carry_follows].onward.append(stage)
            continue
        stages = {-1 if at is None else at[0] for at in places}
        if len(stages) > 1 or min(stages) <= reached:
            raise PathalgError(f"their layer {stage[0][0].layer} is laid out in other ways")
        (reached,) = stages
        for (_, i), described in zip(filter(None, places), stage, strict=True):
            _check_alike(own[reached][i][0], described[0])
            found[reached].layers[i] = described
    return found, final


def _name(shape: LayerShape) -> tuple[str, int]:
    return shape.kind.key, shape.layer


def _check_alike(ours: LayerShape, theirs: LayerShape) -> None:
    name = ours.nodes[0] if ours.kind.numbers == 1 else f"layer {ours.layer}"
    if ours.n_units != theirs.n_units:
        raise PathalgError(f"{name} has {ours.n_units} {ours.kind.plural} in one and {theirs.n_units} in the other")
    if ours.part is not None and ours.part == theirs.part and ours.n_parts != theirs.n_parts:
        raise PathalgError(f"{name} has {ours.n_parts} {ours.part.plural} in one and {theirs.n_parts} in the other")
    if (ours.kind, set(ours.ports)) != (theirs.kind, set(theirs.ports)):
        raise PathalgError(f"{name} has other inputs in one than in the other")
