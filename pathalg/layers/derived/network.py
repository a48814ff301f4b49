"""A transformers model as a `Network`, whose stages are derived from its own code."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.layers.contract import Layer
from pathalg.layers.derived.layer import DerivedLayer
from pathalg.layers.derived.layouts import Surveyor
from pathalg.layers.derived.outputs import unembedding
from pathalg.layers.derived.program import Program
from pathalg.layers.derived.tape import COPIES, IDS, Op, Piece, Tape, Underivable, Value, Values
from pathalg.layers.derived.tracing import Traced, traced
from pathalg.layers.network import Memory, Network, Sublayer
from pathalg.layers.sequences import InSlots, Order, Sequences, in_own_order, sequences_in
from pathalg.layers.slots import Slots
from pathalg.model.examples import MEAN_TOKEN
from pathalg.model.shape import LayerShape, Shape

SURVEY_BATCH, SURVEY_LENGTH = 3, 11  # unlike the sizes of a model's own dimensions
TAPES_KEPT = 16


class Derivation:
    """A tape holds the sizes of its batch, so each size is recorded once, and kept for a while.

    Beyond `plain_up_to` tokens a sequence's output may depend on the length of its batch, as it does under LongRoPE.
    If that is 0, the output may depend on the batch in any way, and each row is run alone.
    """

    def __init__(self, model: Any, like: Tensor, n_ctx: int, plain_up_to: int) -> None:
        self.model, self.like, self.plain_up_to = model, like, plain_up_to
        self.checked = False  # loading sets this, once every layer's map has been exact on a pair of runs
        self.n_tokens = len(model.get_input_embeddings().weight)
        ids = self._any_ids(SURVEY_BATCH, min(SURVEY_LENGTH, n_ctx))
        first = traced(model, ids, like.dtype, None, dry=False)
        assert first.head is not None and first.logits is not None
        self.peeks = first.tape.peeks
        _refuse_unrepeatable(first.tape, first.end, first.head)
        self.head = first.head.function.weight  # type: ignore[union-attr]
        self.unembed, self.scale, self.cap = unembedding(first.tape, first.head, first.logits)
        self.surveyed = Program(Surveyor(first.tape, *ids.shape), first.end, self.scale, ids, like)
        self.has_positions = self._adds_positions(self.surveyed)
        self.program = lru_cache(TAPES_KEPT)(self._program)
        self._placed = lru_cache(TAPES_KEPT)(self._constants_at)

    def _any_ids(self, batch: int, length: int) -> Tensor:
        """Ordinary tokens, which are neither the special ones at the start of a vocabulary nor those at its end."""
        ids = torch.randint(
            self.n_tokens // 4, self.n_tokens // 2, (batch, length), generator=torch.Generator().manual_seed(0)
        )
        return ids.to(self.like.device)

    def _traced(self, ids: Tensor, positions: Tensor | None = None, dry: bool = True) -> Traced:
        return traced(self.model, ids, self.like.dtype, self.head, dry and not self.peeks, positions)

    def _program(self, batch: int, length: int) -> tuple[Program, list[str]]:
        """With the names of the operators that were recorded."""
        ids = self._any_ids(batch, length)
        found = self._traced(ids)
        names = _names(found.tape)
        try:
            survey = Surveyor(found.tape, batch, length, self.surveyed.survey.answers)
            program = Program(survey, found.end, self.scale, ids, self.like)
            alike = _shapes(program) == _shapes(self.surveyed) and program.width == self.surveyed.width
        except (LookupError, TypeError, ValueError, Underivable):  # the earlier answers were to other questions
            alike = False
        if not alike:
            raise PathalgError(
                f"this model runs other code on {length} tokens than on {SURVEY_LENGTH}: try a longer prompt"
            )
        return program, names

    def constants(self, sequences: Sequences) -> Values:
        if sequences.positions is None:
            return self.program(*sequences.ids.shape)[0].tape.constants
        return self._placed(tuple(map(tuple, sequences.positions.tolist())))

    def _constants_at(self, position_ids: tuple[tuple[int, ...], ...]) -> Values:
        """Rotary angles and the like for one run of an unequal pair, if the model takes position ids."""
        positions = torch.tensor(position_ids, device=self.like.device)
        program, names = self.program(*positions.shape)
        tape = self._traced(program.ids, positions).tape
        constants = tape.constants if _names(tape) == names else program.tape.constants
        # For each query, the copies of each key's token up to and including its own slot.
        copies = (positions[:, :, None] == positions[:, None, :]).cumsum(-2).clamp_(min=1).to(self.like)
        return constants | {COPIES: -copies.log()[:, None]}

    def first_stream(self, slots: Slots) -> tuple[Tensor, Tensor]:
        """The first stream, as its `tok` and `pos` parts. `pos` has all that an unequal pair's positions change."""
        order = Order(slots)
        program, runs = self.program(*slots.present.shape)[0], sequences_in(slots, order)
        in_slots = order.outward(self._embedded(program, [run.ids for run in runs]))
        own, real = in_own_order(slots) if slots.unequal else [(order, run) for run in runs], in_slots
        if slots.unequal:
            real = torch.cat([each.outward(self._embedded(program, [run.ids])) for each, run in own])
        # Code that ran only at this length might not have run on a shorter sequence of the batch.
        new_code = not bool(slots.present.all()) and not _sites(program.tape) <= _sites(self.surveyed.tape)
        if self.peeks or new_code or slots.present.shape[1] > self.plain_up_to:
            self._verify(program, slots, [run.ids for _, run in own])
        tok = in_slots - order.outward(self._positions(program)) if self.has_positions else in_slots
        return tok, real - tok

    def _embedded(self, program: Program, ids: list[Tensor]) -> Tensor:
        runs = [program.tape.constants | {IDS: each} for each in ids]
        program.embedding.run(runs)
        return torch.stack([program.first.pack(run, program.width) for run in runs])

    def _positions(self, program: Program) -> Tensor:
        """[1, batch, pos, width]: the first stream if every token's embedding were zero."""
        rows = [op.outputs[0] for op in program.embedding.named("token_embedding")]
        zeros = {value: self.like.new_zeros(program.tape.shapes[value]) for value in rows}
        values = program.tape.constants | {IDS: program.ids} | zeros
        Piece(program.tape, program.first.values, rows).run([values])
        return program.first.pack(values, program.width)[None]

    def _adds_positions(self, program: Program) -> bool:
        """Whether the first stream is a token's embedding plus a position's."""
        positions = self._positions(program)
        tok = self._embedded(program, [program.ids[:1, :1].expand_as(program.ids)]) - positions
        alike = torch.allclose(tok[:, :, :1], tok, rtol=0, atol=1e-5 * float(tok.abs().max() + positions.abs().max()))
        return alike and bool((positions != positions[:, :, :1]).any())

    def _verify(self, program: Program, slots: Slots, ids: list[Tensor]) -> None:
        """The tape of one input may not be that of another, so each sequence is checked against the model itself."""
        runs: list[Values] = [program.tape.constants | {IDS: each, COPIES: None} for each in ids]
        Piece(program.tape, program.last.values, ()).run(runs)
        lengths = (slots.positions.amax(-1).long() + 1).expand(len(ids), -1).tolist()
        for run, of_run, each in zip(runs, lengths, ids, strict=True):
            for ours, length, sequence in zip(program.last.pack(run), of_run, each, strict=True):
                if MEAN_TOKEN not in sequence:
                    theirs = self._traced(sequence[None, :length], dry=False).last.reshape(length, -1)
                    if not (ours[:length] - theirs).norm() <= 1e-3 * theirs.norm():
                        cause = (
                            f"{self.peeks[0]} takes another course on this input"
                            if self.peeks
                            else "its output depends on the length of the sequence"
                        )
                        raise PathalgError(
                            f"this model cannot be followed here, since {cause}: "
                            "give a prompt and a baseline of one length, and an answer of one token"
                        )


def _refuse_unrepeatable(tape: Tape, end: Value, head: Op) -> None:
    """Where Python reads a value, each sequence can be verified up to the unembedding. These two cases cannot."""
    for peek in tape.peeks:
        if peek.order > head.order:
            raise Underivable(f"{peek} reads the logits in Python")
    peeked = {(peek.name, peek.order) for peek in tape.peeks}
    for op in Piece(tape, [end], ()).ops:
        if (op.name, op.order) in peeked and torch.Tag.dynamic_output_shape in getattr(op.function, "tags", ()):
            raise Underivable(f"{op} makes a tensor whose shape depends on the input")


def _names(tape: Tape) -> list[str]:
    return [*(op.name for op in tape.ops), str(len(tape.shapes))]


def _sites(tape: Tape) -> set[tuple[str, str]]:
    return {(op.module, op.name) for op in tape.ops if not getattr(op.function, "is_view", False)}


def _shapes(program: Program) -> list[list[LayerShape]]:
    return [[shape for shape, _ in stage] for stage in program.stages]


@dataclass(frozen=True)
class DerivedSublayer:
    derivation: Derivation
    stage: int
    index: int

    def shape(self, layer: int, d_model: int) -> LayerShape:
        return self.derivation.surveyed.stages[self.stage][self.index][0]

    def memory(self, d_model: int) -> Memory:
        program = self.derivation.surveyed
        shape, branch = program.stages[self.stage][self.index]
        products = sum(program.tape.shapes[op.outputs[0]][-1] for op in branch.whole.named("product"))
        experts = 0 if branch.mixture is None else 6 * d_model * program.tape.shapes[branch.mixture.inputs[1]][-1]
        mixing = 64 * d_model * (bool(shape.moving_ports) and branch.pattern is None)
        per_pair = 0 if branch.pattern is None else 4 * shape.n_units
        return Memory(4 * program.width, 12 * program.width + 3 * products + experts + mixing, per_pair)

    def build(self, shape: LayerShape, slots: Slots) -> Layer:
        program, _ = self.derivation.program(*slots.present.shape)
        branch = program.stages[self.stage][self.index][1]
        layer = DerivedLayer(shape, branch, self.derivation.constants, program.width)
        layer.checked = self.derivation.checked and branch.always_exact
        return InSlots(layer, slots)


@dataclass(frozen=True, kw_only=True)
class DerivedNetwork(Network[Tensor]):
    """It has no `layers` of named weights, so the analyses of weights do not apply."""

    derivation: Derivation

    def stages(self) -> list[list[tuple[LayerShape, Sublayer]]]:
        return [
            [(shape, DerivedSublayer(self.derivation, n, i)) for i, (shape, _) in enumerate(stage)]
            for n, stage in enumerate(self.derivation.surveyed.stages)
        ]

    def shape(self, name: str) -> Shape:
        return replace(super().shape(name), pos=self.derivation.has_positions)


def derived_network(model: Any, like: Tensor, n_ctx: int, plain_up_to: int) -> DerivedNetwork:
    derivation = Derivation(model, like, n_ctx, plain_up_to)
    program = derivation.surveyed
    return DerivedNetwork(
        embed=model.get_input_embeddings().weight.detach(),
        layers=(),
        norm=program.norm,
        unembed=derivation.unembed,
        d_model=program.last.width,
        d_vocab=len(derivation.unembed.weight),
        n_ctx=n_ctx,
        cap=derivation.cap,
        more_channels=program.width - program.last.width,
        embedding=derivation.first_stream,
        one_length=plain_up_to == 0,
        derivation=derivation,
    )
