"""What a stage adds to the stream, in the parts that the engine asks for.

    state --a piece for each port--> inputs --core--> z --write--> --finish--> out

Heads are a softmax between two matrix products. A mixture has its router's logits as a second port. Anything else is
one step, which is an MLP if it stays at each position and a mixer if it does not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.layers.derived.experts import Mixture
from pathalg.layers.derived.layouts import Channels, Layout, Surveyor
from pathalg.layers.derived.secants import SOFTMAXES, always_exact, first_curved
from pathalg.layers.derived.stages import uses_weights
from pathalg.layers.derived.tape import COPIES, Op, Piece, Tape, Underivable, Value


class Branch:
    """`ports` are where each port's input is cut from the rest, and `summed` is the units' sum before any finish."""

    def __init__(
        self,
        tape: Tape,
        state: Channels,
        ports: dict[str, Channels],
        z: Channels,
        out: Channels,
        summed: Channels | None = None,
        pattern: Value | None = None,
    ) -> None:
        self.tape, self.state, self.ports, self.z, self.out, self.pattern = tape, state, ports, z, out, pattern
        self.summed = summed or out
        self.reads = {name: Piece(tape, port.values, state.values) for name, port in ports.items()}
        self.core = Piece(tape, z.values, {value for port in ports.values() for value in port.values})
        self.write = Piece(tape, self.summed.values, z.values)
        self.finish = None if summed is None else Piece(tape, out.values, summed.values)
        self.writing = Piece(tape, out.values, z.values)
        self.whole = Piece(tape, [*out.values, *z.values], state.values)
        self.largest, self.always_exact = self.whole.largest, always_exact(self.whole)
        self.parts: Branch | None = None  # the same with its neurons or experts for units
        self.mixture: Op | None = None


def one_step(tape: Tape, state: Channels, out: Channels) -> Branch:
    return Branch(tape, state, {"": state}, out, out)


@dataclass(frozen=True)
class _Attention:
    scores: Op
    softmax: Op
    mix: Op


def attention_in(piece: Piece, survey: Surveyor) -> _Attention | None:
    """The piece's one softmax, if it lies between a product of queries with keys and a product with values."""
    tape, pairs = piece.tape, (survey.length, survey.length)
    products = [op for op in piece.named("bmm") if tape.embedded.issuperset(op.inputs)]
    found = []
    for softmax in piece.named(*SOFTMAXES):
        weights = piece.downstream(softmax.outputs)
        before = [op for op in products if op.order < softmax.order and tape.shapes[op.outputs[0]][1:] == pairs]
        after = [op for op in products if op.inputs[0] in weights and tape.shapes[op.inputs[0]][1:] == pairs]
        if before and after and softmax.inputs[0] in piece.downstream(before[-1].outputs):
            found.append(_Attention(before[-1], softmax, after[0]))
    return found[0] if len(found) == 1 else None


def heads(survey: Surveyor, state: Channels, out: Channels) -> Branch | None:
    """None unless all of the branch is attention. Whether its heads keep apart is for the caller to try."""
    tape, batch, length = survey.tape, survey.batch, survey.length
    piece = Piece(tape, out.values, state.values)
    found = attention_in(piece, survey)
    if found is None:
        return None
    (q, k), (pattern, v) = found.scores.inputs, found.mix.inputs
    n_heads, mixed = tape.shapes[q][0] // batch, piece.downstream(found.mix.outputs)
    writer = next((op for op in piece.ops if op.name == "product" and op.inputs[0] in mixed), None)
    if writer is None or tape.shapes[v][0] != batch * n_heads or len({q, k, v}) < 3:
        return None
    z = writer.inputs[0]
    core = Piece(tape, [z], {q, k, v, *state.values})
    inside = core.downstream([q, k, v])
    sides = {v for op in core.ops if op.outputs[0] in inside for v in op.inputs if v in tape.embedded} - inside
    if len(sides) > 1 or Piece(tape, out.values, {z, *state.values}).inputs != [z]:
        return None
    layouts = [survey.layout(value) for value in (z, *sides)]
    by_head = [Channels((layout,), n_heads) for layout in layouts if layout and not layout.width % n_heads]
    if len(by_head) < len(layouts):
        return None

    def port(value: Value, order: tuple[int, ...]) -> Channels:
        shape = tape.shapes[value]
        return Channels((Layout(value, shape, (batch, n_heads, *shape[1:]), order),), n_heads)

    _allow_for_copies(tape, found.softmax, batch, length)
    ports = {"q": port(q, (0, 2, 1, 3)), "k": port(k, (0, 3, 1, 2)), "v": port(v, (0, 2, 1, 3))}
    ports |= {"g": by_head[1]} if sides else {}
    summed = None
    if (curved := first_curved(Piece(tape, out.values, [z]))) is not None:
        start = next(value for value in curved.inputs if value in tape.embedded)
        # A LayerNorm has begun by the time that it squares anything, so the finish starts after the last product.
        last = [op for op in Piece(tape, [start], [z]).ops if uses_weights(op, tape)][-1:]
        start = last[0].outputs[0] if last else z
        if Piece(tape, out.values, [start, z]).inputs != [start]:
            return None
        summed = survey.channels([start])
    return Branch(tape, state, ports, by_head[0], out, summed, pattern)


def _allow_for_copies(tape: Tape, softmax: Op, batch: int, length: int) -> None:
    """Lower the scores of repeated tokens, as the tuned heads do. A sink's score stands after the keys'."""

    def with_copies(scores: Tensor, offsets: Tensor | None) -> Tensor:
        if offsets is None:
            return scores
        by_head = scores.reshape(batch, -1, length, scores.shape[-1])
        return (by_head + F.pad(offsets, (0, scores.shape[-1] - length))).view(scores.shape)

    scores = softmax.inputs[0]
    if tape.maker[scores].name != "with_copies":
        softmax.args = (tape.append(with_copies, (scores, COPIES), tape.shapes[scores]), *softmax.args[1:])
        softmax.__post_init__()


def give_routers(tape: Tape) -> None:
    """Each mixture takes its router's logits as one more input: the last product on the way to its weights."""
    for op in [op for op in tape.ops if isinstance(op.function, Mixture)]:
        _, chosen, weights = op.inputs
        latest = Piece(tape, [weights], {v for each in tape.ops if each.name == "product" for v in each.outputs}).inputs
        if len(latest) != 1:
            raise Underivable(f"{op} has a router whose gates are not a function of one set of logits")
        assert isinstance(op.function, Mixture)
        op.function, op.args = replace(op.function, router=Piece(tape, [chosen, weights], latest)), (*op.args, *latest)
        op.__post_init__()


def mixture(survey: Surveyor, state: Channels, out: Channels) -> Branch | None:
    """Its ports are the router's logits, and the state for all else: the experts, and any shared expert."""
    tape = survey.tape
    piece = Piece(tape, out.values, state.values)
    if len(found := piece.named("mixture")) != 1:
        return None
    (op,) = found
    ports = {"x": state, "r": survey.channels([op.inputs[3]])}
    branch = Branch(tape, state, ports, out, out)
    branch.mixture, branch.parts = op, _experts(survey, branch, op)
    return branch


def _experts(survey: Surveyor, whole: Branch, op: Op) -> Branch | None:
    """The units are the experts, and then whatever joins their sum later, which is a shared expert."""
    assert isinstance(op.function, Mixture)
    tape, (summed,), count = survey.tape, op.outputs, len(op.function.experts)
    after = whole.whole.downstream([summed])
    later = [each for each in whole.whole.ops if each.outputs[0] in after and each is not op]
    shared = list({value for each in later for value in each.inputs if value in tape.embedded} - after)
    shape = tape.shapes[summed]
    if len(shared) > 1 or any(math.prod(tape.shapes[value]) != math.prod(shape) for value in shared):
        return None

    def side_by_side(experts: Tensor, *others: Tensor) -> Tensor:
        units = [experts.reshape(-1, count, shape[-1]), *(other.reshape(-1, 1, shape[-1]) for other in others)]
        return torch.cat(units, 1)

    apart = tape.append(replace(op.function, by_expert=True), op.args, (*shape[:-1], count, shape[-1]))
    units = count + len(shared)
    z = tape.append(side_by_side, (apart, *shared), (survey.batch * survey.length, units, shape[-1]))
    renamed = {summed: tape.append(lambda z: z[:, :count].sum(1).view(shape), [z], shape)}
    for value in shared:
        renamed[value] = tape.append(lambda z: z[:, count].reshape(tape.shapes[shared[0]]), [z], tape.shapes[value])
    for each in later:
        outputs = tuple(tape.new_value(tape.shapes[value]) for value in each.outputs)
        order = max(each.order, tape.order_of(z))
        tape.add(replace(each, args=_renamed(each.args, renamed), outputs=outputs, order=order))
        renamed |= zip(each.outputs, outputs, strict=True)
    (layout,), split = whole.out.layouts, (survey.batch, survey.length, units, shape[-1])
    by_unit = Channels((Layout(z, tape.shapes[z], split, (0, 1, 2, 3)),), units)
    parts = Branch(tape, whole.state, whole.ports, by_unit, Channels((replace(layout, value=renamed[layout.value]),)))
    parts.mixture = tape.maker[z]
    return parts


def _renamed(args: Sequence[object], names: dict[Value, Value]) -> tuple[object, ...]:
    def one(arg: object) -> object:
        return [one(item) for item in arg] if type(arg) is list else names.get(arg, arg) if type(arg) is Value else arg

    return tuple(map(one, args))


def neurons(survey: Surveyor, whole: Branch) -> Branch | None:
    """The units are the inputs of the branch's last product, if everything passes through them."""
    tape, products = survey.tape, whole.whole.named("product")
    hidden = products[-1].inputs[0] if len(products) > 1 else None
    if hidden is None or Piece(tape, whole.out.values, {hidden, *whole.state.values}).inputs != [hidden]:
        return None
    if (layout := survey.layout(hidden)) is None:
        return None
    by_neuron = Channels((layout,), layout.width)
    return Branch(tape, whole.state, {"": by_neuron}, by_neuron, whole.out)
