"""A mixture of experts, as one operator of a tape. Only the experts that a run uses are computed.

With gates g that are 0 for every expert that is not chosen, out = Σ g E(x), and so

    Δout = Σ ḡ ΔE + Δg Ē

over the experts that either run uses at a position. The second term is the router's. A top-k jumps, so the router's map
is the mean of its two Jacobians, and what that leaves of Δg is added along the change in its logits s:
rest · ⟨Δs, ·⟩ / |Δs|².
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pathalg.layers.derived.recorder import Recorder, opaque
from pathalg.layers.derived.secants import tangents_of
from pathalg.layers.derived.tape import Op, Opaque, Piece, Value, Values
from pathalg.layers.derived.weight_products import Product
from pathalg.layers.products import rows_of


@dataclass(frozen=True, eq=False)
class Experts:
    up: Tensor  # [expert, out, in]
    down: Tensor
    activation: Callable[[Tensor], Tensor]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    norm: Callable[[Tensor, Tensor], Tensor] | None = None  # of each output, given its expert
    gates_inputs: bool = False  # the gate multiplies an expert's input, and not its output

    def __len__(self) -> int:
        return len(self.up)

    def on_pairs(self, x: Tensor, gates: Tensor, experts: Tensor) -> Tensor:
        """[pair, d_model]: what each of some experts, in increasing order, writes for its own input and gate."""

        def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            product = opaque(Product(weight, experts), x)
            return product if bias is None else product + rows_of(bias, experts, x)

        hidden = self.activation(affine(x * gates[:, None] if self.gates_inputs else x, self.up, self.up_bias))
        out = affine(hidden, self.down, self.down_bias)
        out = out if self.norm is None else self.norm(out, experts)
        return out if self.gates_inputs else out * gates[:, None]

    def dense(self, chosen: Tensor, weights: Tensor) -> Tensor:
        """[token, expert]: the gates, from the experts that each token chose and their weights, both [..., k]."""
        chosen, weights = (t.reshape(-1, t.shape[-1]) for t in (chosen, weights))
        return weights.new_zeros(len(weights), len(self)).scatter_add(1, chosen, weights)


@dataclass(frozen=True, eq=False)
class Mixture(Opaque):
    """Its inputs are x [token, d_model], the chosen experts, their weights, and once it has a `router`, the router's
    logits. `by_expert` keeps the experts' outputs apart, as [token, expert, d_model]."""

    experts: Experts
    router: Piece | None = None  # from the logits to the weights
    by_expert: bool = False
    name = "mixture"

    def run(self, arguments: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        x = torch.cat([each[0].reshape(-1, each[0].shape[-1]) for each in arguments])
        gates = torch.cat([self.experts.dense(*each[1:3]) for each in arguments])
        firsts, like = _distinct(torch.cat([x, gates], 1))
        x, gates = x[firsts], gates[firsts]
        experts, tokens = gates.T.nonzero().T
        out = self._gathered(self.experts.on_pairs(x[tokens], gates[tokens, experts], experts), tokens, experts, len(x))
        return list(out.view(len(x), -1)[like].view(len(arguments), *self.result_shape(*arguments[0])))

    def result_shape(self, *arguments: Tensor) -> tuple[int, ...]:
        return (*arguments[0].shape[:-1], *[len(self.experts)] * self.by_expert, self.experts.down.shape[1])

    def linear_inputs(self, op: Op) -> Sequence[Value]:
        return op.inputs[0], op.inputs[3]

    def tangent(self, op: Op, runs: Sequence[Values], tangents: Values, mean: Tensor) -> Tensor:
        x, chosen, weights, logits = op.inputs
        with torch.no_grad():
            gates = torch.stack([self.experts.dense(run[chosen], run[weights]) for run in runs])
            experts, tokens = gates.ne(0).any(0).T.nonzero().T
            n_tokens, gates = gates.shape[1], gates[:, tokens, experts]
            inputs = [(run[x].reshape(n_tokens, -1)[tokens], g) for run, g in zip(runs, gates, strict=True)]
            recorder = Recorder(mean.dtype, dry=True)
            out = recorder.value_of(recorder.record(partial(self.experts.on_pairs, experts=experts), inputs[0]))
            given = (Value(0), Value(1))
            piece = Piece(recorder.tape, [out], given)
            on_pairs = [recorder.tape.constants | dict(zip(given, each, strict=True)) for each in inputs]
            piece.run(on_pairs)
            slopes = self._router_slopes(op, runs, tokens, experts, gates)
        gate = (tangents[logits].reshape(n_tokens, -1).index_select(0, tokens) * slopes).sum(-1)
        gate.data = gates.mean(0)
        of_inputs = (tangents[x].reshape(n_tokens, -1).index_select(0, tokens), gate)
        written = tangents_of(piece, on_pairs, dict(zip(given, of_inputs, strict=True)))[out]
        return self._gathered(written, tokens, experts, n_tokens).view(mean.shape).clone()

    def _router_slopes(self, op: Op, runs: Sequence[Values], tokens: Tensor, experts: Tensor, gates: Tensor) -> Tensor:
        """[pair, logit]: the map from a token's router logits to the gate of each of its pairs."""
        assert self.router is not None
        _, chosen, weights, logits = op.inputs
        n_tokens = runs[0][chosen].numel() // runs[0][chosen].shape[-1]
        change = (runs[0][logits] - runs[-1][logits]).reshape(n_tokens, -1)[tokens]
        slopes = torch.zeros_like(change)
        for run in runs:
            with torch.enable_grad():
                again = run | {logits: run[logits].detach().requires_grad_()}
                self.router.run([again])
                for which, gate in zip(*(again[v].reshape(n_tokens, -1).T for v in (chosen, weights)), strict=True):
                    (row,) = torch.autograd.grad(gate.sum(), again[logits], retain_graph=True)
                    slopes += row.reshape(n_tokens, -1)[tokens] * ((which[tokens] == experts) / len(runs))[:, None]
        rest = gates[0] - gates[-1] - torch.linalg.vecdot(slopes, change)
        length = change.square().sum(-1)
        return slopes + change * torch.where(length > 0, rest / length, 0)[:, None]

    def _gathered(self, written: Tensor, tokens: Tensor, experts: Tensor, n_tokens: int) -> Tensor:
        places, size = (tokens * len(self.experts) + experts, len(self.experts)) if self.by_expert else (tokens, 1)
        return written.new_zeros(n_tokens * size, written.shape[-1]).index_add(0, places, written)


def _distinct(rows: Tensor) -> tuple[Tensor, Tensor]:
    """One of each set of equal rows, and for each row which of those it is. Patched runs agree at most positions.

    A row is only compared with the first that has its sum. Under autograd, all rows are kept apart.
    """
    own = torch.arange(len(rows), device=rows.device)
    if rows.requires_grad:
        return own, own
    sums, group = rows.sum(1).unique(return_inverse=True)
    first = own.new_zeros(len(sums)).scatter_reduce_(0, group, own, "amin", include_self=False)[group]
    firsts, like = torch.where((rows == rows[first]).all(1), first, own).unique(return_inverse=True)
    return firsts, like


@contextmanager
def as_operators(model: torch.nn.Module) -> Iterator[None]:
    """For a while, each of a model's banks of experts runs as one `Mixture`."""
    changed = {module: run for module in model.modules() if "forward" not in vars(module) and (run := _forward(module))}
    for module, forward in changed.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in changed:
            del module.forward


def _forward(module: Any) -> Callable[..., Any] | None:
    if type(module).__name__ == "Llama4TextMoe":
        return partial(_llama4, module)
    if "is_transposed" not in vars(module) or not hasattr(module, "down_proj"):  # transformers' ExpertsInterface
        return None
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = (weight.mT if module.is_transposed else weight for weight in (getattr(module, name), module.down_proj))
    up_bias, down_bias = (getattr(module, f"{name}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    activation = module._apply_gate if module.has_gate else module.act_fn  # noqa: SLF001
    norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None  # noqa: SLF001
    mixture = Mixture(Experts(up, down, activation, up_bias, down_bias, norm))
    return lambda *args, **kwargs: opaque(mixture, *args, *kwargs.values())


def _llama4(module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 has no interface for its experts, and runs every one of them on every token."""
    bank, x = module.experts, x.reshape(-1, x.shape[-1])

    def activation(hidden: Tensor) -> Tensor:
        gate, up = hidden.chunk(2, -1)
        return up * bank.act_fn(gate)

    gates, logits = module.router(x)
    chosen = logits.topk(module.top_k).indices
    mixture = Mixture(Experts(bank.gate_up_proj.mT, bank.down_proj.mT, activation, gates_inputs=True))
    return module.shared_expert(x) + opaque(mixture, x, chosen, gates.gather(1, chosen)), logits
