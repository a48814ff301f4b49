"""A tape, cut into the layers of a model: for each its branch, and what it says of itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, product

import torch
from torch import Tensor

from pathalg.layers.derived import branches
from pathalg.layers.derived.branches import Branch
from pathalg.layers.derived.layer import DerivedLayer
from pathalg.layers.derived.layouts import Channels, Surveyor
from pathalg.layers.derived.outputs import as_norm
from pathalg.layers.derived.stages import Sum, cut, passes_on
from pathalg.layers.derived.tape import Piece, Underivable, Value
from pathalg.layers.network import Norm
from pathalg.layers.sequences import Sequences
from pathalg.model.kinds import EXPERT, HEAD, MIXER, MIXTURE, MLP, NEURON, Kind
from pathalg.model.shape import LayerShape

SPARE_LETTERS = "yzu"  # for a layer's further blocks, when `m` or `s` is taken
Described = tuple[LayerShape, Branch]


class Program:
    """`scale` is the one on the unembedding's input. `like` has the type and device of the arithmetic."""

    def __init__(self, survey: Surveyor, end: Value, scale: float, ids: Tensor, like: Tensor) -> None:
        self.survey, self.tape, self.like, self.ids = survey, survey.tape, like, ids
        tape = self.tape
        branches.give_routers(tape)
        sums = cut(tape, end)
        self.first = survey.channels(sums[0].state)
        self.embedding = Piece(tape, sums[0].state, ())
        self.stages: list[list[Described]] = []
        state = self.first
        for each, following in zip(sums, [*sums[1:], None], strict=True):
            self.stages.append(self._layers(each, state))
            after = Channels((replace(state.layouts[0], value=each.result), *state.layouts[1:]))
            if following is not None:
                state = survey.channels(following.state)
                if not passes_on(tape, after.values, following.state):
                    self.stages.append([self._carry(after, state, each.layer)])
        self.last = survey.channels([end])
        self.norm = self._final_norm(after, end, scale, sums[-1].layer)
        self.stages = _named(self.stages)
        self.width = max(self.last.width, *(branch.state.width for stage in self.stages for _, branch in stage))

    def _final_norm(self, state: Channels, end: Value, scale: float, layer: int) -> Norm[Tensor] | None:
        """Whatever comes before the unembedding and is not a norm is one more carry."""
        piece, stream = Piece(self.tape, [end], state.values), Channels(state.layouts[:1])
        alone = piece.inputs == stream.values
        norm = self.survey.ask(lambda: as_norm(piece, stream, self.last, self.like) if alone else None)
        if norm is not None:
            assert norm.gain is not None
            return replace(norm, gain=norm.gain * scale, bias=None if norm.bias is None else norm.bias * scale)
        if scale != 1 or not passes_on(self.tape, state.values, [end]):
            scaled = self.tape.append(torch.ops.aten.mul.Tensor, (end, scale), self.tape.shapes[end])
            self.stages.append([self._carry(state, self.survey.channels([scaled]), layer)])
        return None

    def _layers(self, each: Sum, state: Channels) -> list[Described]:
        """The terms of a sum are one layer of heads, and one other."""
        tape, survey = self.tape, self.survey
        groups: dict[bool, list[Value]] = {True: [], False: []}
        for term in each.terms:
            piece = Piece(tape, [term], state.values)
            groups[survey.ask(lambda piece=piece: branches.attention_in(piece, survey) is not None)].append(term)  # type: ignore[misc]
        has_heads = any(shape.kind == HEAD for stage in self.stages for shape, _ in stage if shape.layer == each.layer)
        described = []
        for attends, terms in groups.items():
            if terms:
                total = terms[0]
                for term in terms[1:]:
                    total = tape.append(torch.ops.aten.add.Tensor, (total, term), tape.shapes[term])
                out = Channels((replace(state.layouts[0], value=total),))
                found = self._heads(state, out, each.layer) if attends and not has_heads else None
                described.append(found or self._other(state, out, each.layer))
        return described

    def _heads(self, state: Channels, out: Channels, layer: int) -> Described | None:
        branch = branches.heads(self.survey, state, out)
        if branch is None:
            return None
        shape = LayerShape(HEAD, layer, branch.z.units, tuple(branch.ports), ("v",))
        trial = _Trial(self, shape, branch)
        if not self.survey.ask(trial.keeps_units_apart):
            return None
        moving = self.survey.ask(lambda: tuple(p for p in branch.ports if p in "kv" or trial.read_moves(p)))
        return replace(shape, moving_ports=moving, biased=self.survey.ask(trial.is_biased)), branch

    def _other(self, state: Channels, out: Channels, layer: int) -> Described:
        branch = branches.one_step(self.tape, state, out)
        trial = _Trial(self, LayerShape(MLP, layer), branch)
        if self.survey.ask(trial.moves):
            return LayerShape(MIXER, layer, moving_ports=("",)), branch
        if (mixture := branches.mixture(self.survey, state, out)) is not None:
            shape = LayerShape(MIXTURE, layer, ports=("x", "r"), biased=self.survey.ask(trial.is_biased))
            if mixture.parts is not None and mixture.parts.mixture is not None:
                shared = len(mixture.parts.mixture.inputs) > 1
                shape = replace(shape, part=EXPERT, n_parts=mixture.parts.z.units - shared, has_rest=shared)
            return shape, mixture
        branch.parts = branches.neurons(self.survey, branch)
        shape = LayerShape(MLP, layer, biased=self.survey.ask(trial.is_biased))
        return shape if branch.parts is None else replace(shape, part=NEURON, n_parts=branch.parts.z.units), branch

    def _carry(self, before: Channels, after: Channels, layer: int) -> Described:
        branch = branches.one_step(self.tape, before, after)
        shape = LayerShape(Kind("n", "carry", "carry", "N"), layer, n_units=0)
        trial = _Trial(self, shape, branch)
        if self.survey.ask(trial.moves):
            raise Underivable(
                f"{branch.whole.ops[-1].module} moves the stream between positions, and is no term of a sum"
            )
        return replace(shape, biased=self.survey.ask(trial.is_biased)), branch


def _named(stages: list[list[Described]]) -> list[list[Described]]:
    """Give every block a name of its own. The largest of a layer's MLPs is `m`, and a carry is named after the block
    before it."""
    kinds: dict[Branch, Kind] = {}
    blocks = [each for stage in stages for each in stage if not each[0].carries]
    for layer, alike in groupby(blocks, lambda each: each[0].layer):
        taken, spare = set(), list(SPARE_LETTERS)
        for shape, branch in sorted(alike, key=lambda each: -_weights_in(each[1])):
            if shape.kind.key in taken:
                if not spare:
                    raise Underivable(f"its layer {layer} adds to the stream too many times")
                letter = spare.pop(0)
                kinds[branch] = Kind(letter, "further block", "layer", letter.upper())
            taken.add(shape.kind.key)
    named: list[list[Described]] = []
    for stage in stages:
        named.append([])
        for shape, branch in stage:
            if shape.carries:
                shape = replace(shape, kind=replace(shape.kind, letter="n" + named[-2][0][0].kind.letter))
            elif branch in kinds:
                shape = replace(shape, kind=kinds[branch], part=None, n_parts=0, has_rest=False)
            named[-1].append((shape, branch))
    return named


def _weights_in(branch: Branch) -> float:
    weights = (op.function.weight.numel() for op in branch.whole.named("product"))  # type: ignore[union-attr]
    return float("inf") if branch.mixture is not None else sum(weights)


class _Trial:
    """Finds out what a branch does, by running it on random streams."""

    def __init__(self, program: Program, shape: LayerShape, branch: Branch) -> None:
        width = max(branch.state.width, branch.out.width)
        self.layer = DerivedLayer(shape, branch, lambda sequences: program.tape.constants, width)
        self.size, self.like = (1, *program.ids.shape, width), program.like
        self.sequences, self.random = Sequences(program.ids), torch.Generator().manual_seed(0)

    def moves(self) -> bool:
        return self._moves(lambda x: self.layer.record(x, [self.sequences] * 2).out)

    def read_moves(self, port: str) -> bool:
        return self._moves(lambda x: self.layer.read(x, port, self.sequences))

    def is_biased(self) -> bool:
        return bool(self.layer.record(self.like.new_zeros(self.size), [self.sequences]).out.ne(0).any())

    def keeps_units_apart(self) -> bool:
        """Whether a change in some units' inputs changes no other's z. It may not change their own, under a hook that
        silences them. The sets that are tried have each unit in one that leaves out any given other."""
        branch, units = self.layer.branch, torch.arange(self.layer.branch.z.units)
        sizes = {name: (*self.size[:3], port.units, port.width // port.units) for name, port in branch.ports.items()}
        for bit, side in product(range(len(units).bit_length()), (0, 1)):
            chosen = units >> bit & 1 == side
            inputs = {name: self._noise(size).repeat(2, 1, 1, 1, 1) for name, size in sizes.items()}
            for x in inputs.values():
                x[1, :, :, chosen] = self._noise(x.shape[1:])[:, :, chosen]
            changed = _differs(self.layer.combine(inputs, self.sequences).movedim(3, 1))
            if any(moved and not own for moved, own in zip(changed, chosen.tolist(), strict=True)):
                return False
        return True

    def _moves(self, function: Callable[[Tensor], Tensor]) -> bool:
        """Whether a change at the first positions shows at any later one."""
        x = self._noise(self.size).repeat(2, 1, 1, 1)
        x[1, :, :2] = self._noise(self.size)[0, :, :2]
        return any(_differs(function(x).movedim(2, 1))[2:])

    def _noise(self, size: tuple[int, ...]) -> Tensor:
        return torch.randn(size, generator=self.random, device="cpu").to(self.like)


def _differs(both: Tensor) -> list[bool]:
    """For [2, place, ...], whether the two differ at each place by more than rounding."""
    gap, size = (both[0] - both[1]).flatten(1).norm(dim=1), both[0].flatten(1).norm(dim=1)
    return (gap > 16 * torch.finfo(both.dtype).eps * size).tolist()
