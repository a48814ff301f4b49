"""A transformers model's tape for one size of batch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pathalg.layers.derived.experts import as_operators
from pathalg.layers.derived.recorder import Recorder
from pathalg.layers.derived.tape import Op, Piece, Tape, Underivable, Value
from pathalg.layers.derived.weight_products import Product, unfuse


class Traced(NamedTuple):
    tape: Tape
    end: Value  # what the unembedding reads
    last: Tensor  # its value, unless the recording was dry
    head: Op | None = None  # the unembedding, and the logits, if the recording went so far
    logits: Value | None = None


class _Reached(Exception):
    """The unembedding, which need not be run."""


def call(model: Any, ids: Tensor, positions: Tensor | None = None) -> Tensor:
    """The model's logits, with no cache and no padding."""
    accepted = signature(model.forward).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in accepted.values())
    options: dict[str, Any] = {"attention_mask": torch.ones(ids.shape, dtype=torch.long, device=ids.device)}
    options |= {"use_cache": False} | ({} if positions is None else {"position_ids": positions})
    with sdpa_kernel(SDPBackend.MATH):  # which is written in plain operators
        output = model(ids, **{key: value for key, value in options.items() if takes_any or key in accepted})
    return output if isinstance(output, Tensor) else output[0] if isinstance(output, tuple) else output.logits


def traced(
    model: Any, ids: Tensor, dtype: torch.dtype, head: Tensor | None, dry: bool, positions: Tensor | None = None
) -> Traced:
    """With the weight `head`, the recording stops where it is first used."""
    recorder = Recorder(dtype, dry)
    latest: list[Tensor] = []

    def before_product(product: Product, x: Tensor) -> None:
        latest[:] = [x]
        if head is not None and product.weight.data_ptr() == head.data_ptr():
            raise _Reached

    recorder.before_product = before_product
    with ExitStack() as stack:
        stack.enter_context(as_operators(model))
        last_output = _follow_modules(model, recorder, stack)
        stack.enter_context(_AboveOperators(recorder))
        try:
            logits = recorder.value_of(recorder.record(lambda ids: call(model, ids, positions), [ids]))
        except _Reached:
            logits = None
    tape = recorder.tape
    if not tape.boundaries or not latest:
        raise Underivable("it has no list of layers that leads to an unembedding")
    tape.boundaries += last_output
    unfuse(tape)
    if logits is None:
        return Traced(tape, recorder.value_of(latest[0]), latest[0])
    products = Piece(tape, [logits], tape.boundaries).named("product")
    if not products:
        raise Underivable("its logits do not come from an unembedding")
    return Traced(tape, products[-1].inputs[0], latest[0], products[-1], logits)


def _follow_modules(model: Any, recorder: Recorder, stack: ExitStack) -> list[Value]:
    """Tell the recorder which module it is in. A decoder's layer is an outermost member of a list of modules that has
    modules of its own. The result comes to hold the last layer's output."""
    tape, names, last_output = recorder.tape, [""], list[Value]()
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    places = {
        layer: (layers, i)
        for layers in lists
        for i, layer in enumerate(layers)
        if layer is not None and any(layer.children())
    }
    inside: list[Any] = []
    latest_list = None

    def stream_in(given: Any) -> list[Value]:
        tensors = (
            given if isinstance(given, tuple | list) else list(given.values()) if isinstance(given, dict) else [given]
        )
        return [recorder.value_of(t) for t in tensors if recorder.is_live(t) and t.is_floating_point()][:1]

    def entering(name: str) -> Callable[..., None]:
        def hook(module: Any, args: Any, kwargs: Any) -> None:
            nonlocal latest_list
            names.append(name)
            recorder.module = name
            if module in places and not inside and (stream := stream_in([*args, *kwargs.values()])):
                layers, index = places[module]
                if not tape.boundaries:
                    tape.first_in_layers = len(tape.ops)
                same = index == recorder.layer and layers is not latest_list
                recorder.layer, latest_list = index if same else max(index, recorder.layer + 1), layers
                tape.boundaries += stream
                inside.append(module)

        return hook

    def leaving(module: Any, args: Any, output: Any) -> None:
        names.pop()
        recorder.module = names[-1]
        if inside and inside[0] is module:
            inside.clear()
            last_output[:] = stream_in(output)

    for name, module in model.named_modules():
        stack.callback(module.register_forward_pre_hook(entering(name), with_kwargs=True).remove)
        stack.callback(module.register_forward_hook(leaving).remove)
    return last_output


class _AboveOperators(TorchFunctionMode):
    """Sees what the recorder cannot: Python reading a tensor, and a convolution comparing its arguments' types."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("tolist", "numpy", "__array__") and not self.recorder.paused and self.recorder.is_live(args[0]):
            self.recorder.peek(name, args[0])
        if name == "conv1d":
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(self.recorder.dtype), (args, kwargs))
        return func(*args, **(kwargs or {}))
