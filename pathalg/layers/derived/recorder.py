"""Runs a function, and writes onto a tape each operator whose result depends on its input.

The function runs on real tensors. On the tape, all arithmetic has one floating type, nothing is changed in place, and
a few compound operators are replaced by their definitions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from pathalg.layers.derived.tape import Op, Opaque, Tape, Underivable, Value
from pathalg.layers.derived.weight_products import Product
from pathalg.layers.products import token_rows

aten = torch.ops.aten
_RECORDING: ContextVar[Recorder] = ContextVar("recording")
NARROW = (torch.float16, torch.bfloat16)
_OF_SHAPE_ALONE = {f"{made}_like" for made in ("zeros", "ones", "full", "empty")}
_OF_SHAPE_ALONE |= {f"new_{made}" for made in ("zeros", "ones", "full", "empty")}
_IDLE_IF_SAME_SHAPE = {"view", "_unsafe_view", "expand", "alias", "detach", "slice", "clone", "lift_fresh"}


def opaque(function: Opaque, *arguments: Tensor) -> Tensor:
    """Call an operator that any tape being recorded takes as a whole."""
    recorder = _RECORDING.get(None)
    return function.run([arguments])[0] if recorder is None or recorder.paused else recorder.opaque(function, arguments)


class _View(NamedTuple):
    """How a tensor was made from another that shares its memory."""

    function: Callable[..., Any]
    args: tuple[Any, ...]  # after the tensor
    shapes: list[torch.Size]
    which: int


@dataclass
class _Memory:
    """What a tensor and its views share."""

    shape: torch.Size
    value: Value | None  # None while it is constant
    constant: Tensor | None = None
    version: int = 0
    captured: list[Value] = field(default_factory=list)  # the tape's constants that lie in it


@dataclass
class _Seen:
    memory: _Memory
    value: Value | None
    views: tuple[_View, ...] = ()
    version: int = 0  # of the memory, when `value` was right


class Recorder(TorchDispatchMode):
    """A `dry` recording does not multiply by weights, so it is quick, and the function's result is not its real one."""

    def __init__(self, dtype: torch.dtype, dry: bool) -> None:
        super().__init__()
        self.tape, self.dtype, self.dry = Tape(), dtype, dry
        self.module, self.layer, self.paused = "", -1, False
        self.before_product: Callable[[Product, Tensor], None] = lambda product, x: None
        self._seen = WeakIdKeyDictionary()

    def record(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        """The inputs are the tape's first values."""
        self._ids = inputs[0]
        for tensor in inputs:
            value = self.tape.new_value(tensor.shape)
            self._keep(tensor, value)
            self.tape.embedded.update([value] * tensor.is_floating_point())
        token = _RECORDING.set(self)
        try:
            with torch.no_grad(), self:
                return function(*inputs)
        finally:
            _RECORDING.reset(token)

    def is_live(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor in self._seen and self._seen[tensor].memory.value is not None

    def value_of(self, tensor: Tensor) -> Value:
        seen = self._entry(tensor)
        memory = seen.memory
        if seen.version != memory.version:  # written since, so its views are taken again
            seen.value, seen.version = memory.value, memory.version
            for view in seen.views if seen.value is not None else ():
                seen.value = self._emit(view.function, (seen.value, *view.args), {}, view.shapes)[view.which]
        if seen.value is None:
            seen.value = self._constant(tensor)
            memory.captured.append(seen.value)
        return seen.value

    def peek(self, name: str, tensor: Tensor) -> None:
        def looked() -> None: ...

        looked.__name__ = name
        self.tape.peeks.append(Op(looked, (self.value_of(tensor),), {}, (), len(self.tape.ops), self.module))

    def opaque(self, function: Opaque, arguments: Sequence[Tensor]) -> Tensor:
        was_paused, self.paused = self.paused, True
        try:
            shape = function.result_shape(*arguments)
            result = arguments[0].new_zeros(shape) if self.dry else function.run([arguments])[0]
        finally:
            self.paused = was_paused
        self._keep(result, self._emit(function, tuple(map(self.value_of, arguments)), {}, [result.shape])[0])
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self.paused:
            return func(*args, **kwargs)
        flat = [item for arg in (*args, *kwargs.values()) for item in (arg if isinstance(arg, list | tuple) else [arg])]
        live = name not in _OF_SHAPE_ALONE and any(map(self.is_live, flat))
        wanted = kwargs.get("dtype")
        if wanted in NARROW or (live and wanted is not None and wanted.is_floating_point):
            kwargs = kwargs | {"dtype": self.dtype}
        if func._schema.is_mutable:  # noqa: SLF001
            return self._in_place(func, name, args, kwargs, live)
        if func.is_view:
            return self._view(func, name, args, kwargs)
        if not live:
            return func(*_converted(args, NARROW, self.dtype), **kwargs)
        if (result := self._rewritten(name, args, kwargs)) is not None:
            return result
        args = _converted(args, (*NARROW, torch.float32, torch.float64), self.dtype)
        result = func(*args, **kwargs)
        results = [result] if isinstance(result, Tensor) else result
        if not isinstance(results, list | tuple) or _shape_depends_on_values(func, name, args, self.is_live):
            self.peek(name, next(filter(self.is_live, flat)))
            if not isinstance(results, list | tuple):
                return result
        if _changes_nothing(name, args, kwargs, results[0]):
            values: Sequence[Value] = [self.value_of(args[0])]
        else:
            function = aten.reshape.default if name == "_unsafe_view" else func
            named = {key: self._argument(arg) for key, arg in kwargs.items()}
            values = self._emit(function, tuple(map(self._argument, args)), named, [each.shape for each in results])
        for each, value in zip(results, values, strict=True):
            self._keep(each, value)
        return result

    def _rewritten(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator that goes onto the tape in another form, and None for any other."""
        if name == "embedding" and not self.is_live(args[0]):
            return self._embedding(args[0], args[1])
        if name in ("mm", "bmm") and not self.is_live(args[1]):
            if name == "mm" or len(args[1]) == 1 or args[1].stride(0) == 0:
                product = Product((args[1] if name == "mm" else args[1][0]).T)
                self.before_product(product, args[0])
                return self.opaque(product, args[:1])
        elif name in _DEFINITIONS and all(self._is_live_number(args[i]) for i in _ONLY_IF_LIVE.get(name, ())):
            with self:
                return _DEFINITIONS[name](*args, **kwargs)
        return None

    def _is_live_number(self, arg: Any) -> bool:
        return self.is_live(arg) and bool(arg.is_floating_point())

    def _embedding(self, table: Tensor, index: Tensor) -> Tensor:
        like = torch.empty(0, dtype=self.dtype, device=index.device)

        def embedding(ids: Tensor) -> Tensor:
            return token_rows(table, ids, like)

        if torch.equal(index.flatten(), self._ids.flatten()):
            embedding.__name__ = "token_embedding"
        result = embedding(index)
        self._keep(result, self._emit(embedding, (self.value_of(index),), {}, [result.shape])[0])
        return result

    def _view(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result, base = func(*args, **kwargs), self._entry(args[0])
        results = [result] if isinstance(result, Tensor) else list(result)
        shapes, memory = [each.shape for each in results], base.memory
        idle = name in _IDLE_IF_SAME_SHAPE and shapes == [args[0].shape]
        function = aten.reshape.default if name == "view" else func  # strides may differ when the tape is run again
        values: Sequence[Value | None] = [None] * len(results)
        if memory.value is not None:
            given = self.value_of(args[0])
            values = [given] if idle else self._emit(function, (given, *args[1:]), kwargs, shapes)
        for which, (each, value) in enumerate(zip(results, values, strict=True)):
            views = base.views if idle else (*base.views, _View(function, tuple(args[1:]), shapes, which))
            self._seen[each] = _Seen(memory, value, views, memory.version)
        return result

    def _in_place(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], live: bool) -> Any:
        target = args[0]
        if live and not name.endswith("_"):
            raise Underivable(f"the operator {name} in {self.module} writes its result into another tensor")
        seen = self._entry(target) if isinstance(target, Tensor) else None
        for value in seen.memory.captured if seen else ():
            self.tape.constants[value] = self.tape.constants[value].clone()
        if seen is None or not live:
            if seen is not None:
                seen.memory.captured, seen.memory.version = [], seen.memory.version + 1
            return func(*args, **kwargs)
        with self:
            if name == "copy_":
                new = args[1].to(target.dtype).expand(target.shape)
            else:
                new = getattr(getattr(aten, name[:-1]), func._overloadname)(*args, **kwargs)  # noqa: SLF001
        memory, value = seen.memory, self.value_of(new)
        if seen.views:
            places = torch.arange(memory.shape.numel(), device=target.device).view(memory.shape)
            for view in seen.views:
                taken = view.function(places, *view.args)
                places = taken if isinstance(taken, Tensor) else taken[view.which]
            whole = memory.value if memory.constant is None else self._constant(memory.constant.clone())
            (value,) = self._emit(_written_into, (whole, self._constant(places.flatten()), value), {}, [memory.shape])
        elif not self.is_live(new):
            value = self._constant(new.clone())
        memory.value, memory.constant, memory.captured, memory.version = value, None, [], memory.version + 1
        return target.copy_(new)

    def _entry(self, tensor: Tensor) -> _Seen:
        if tensor not in self._seen:
            self._seen[tensor] = _Seen(_Memory(tensor.shape, None, tensor.detach()), None)
        return self._seen[tensor]

    def _keep(self, tensor: Tensor, value: Value) -> None:
        self._seen[tensor] = _Seen(_Memory(tensor.shape, value), value)

    def _constant(self, tensor: Tensor) -> Value:
        value = self.tape.new_value(tensor.shape)
        was_paused, self.paused = self.paused, True
        self.tape.constants[value] = tensor.detach().to(self.dtype if tensor.is_floating_point() else tensor.dtype)
        self.paused = was_paused
        return value

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self._argument(item) for item in arg]
        return self.value_of(arg) if isinstance(arg, Tensor) else arg

    def _emit(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> tuple[Value, ...]:
        outputs = tuple(map(self.tape.new_value, shapes))
        return self.tape.add(Op(function, args, kwargs, outputs, len(self.tape.ops), self.module, self.layer)).outputs


def _converted(args: Any, kinds: Sequence[torch.dtype], dtype: torch.dtype) -> Any:
    def one(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [one(item) for item in arg]
        return arg.to(dtype) if isinstance(arg, Tensor) and arg.dtype in kinds else arg

    return tuple(map(one, args))


def _changes_nothing(name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> bool:
    if name in ("mul", "div"):
        return isinstance(args[1], int | float) and args[1] == 1 and args[0].dtype == result.dtype
    if name == "_to_copy":
        return bool(args[0].dtype == result.dtype)
    return name in _IDLE_IF_SAME_SHAPE and args[0].shape == result.shape


def _shape_depends_on_values(func: Any, name: str, args: Any, is_live: Callable[[object], bool]) -> bool:
    if name == "index":
        return any(is_live(index) and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags


def _written_into(whole: Tensor, places: Tensor, part: Tensor) -> Tensor:
    return whole.flatten().index_copy(0, places, part.flatten()).view(whole.shape)


def _layer_norm(x: Tensor, shape: Sequence[int], gain: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    dimensions = list(range(-len(shape), 0))
    mean = x.mean(dimensions, keepdim=True)
    centred = x - mean
    scale = (centred.pow(2).mean(dimensions, keepdim=True) + eps).rsqrt()
    normed = centred * scale if gain is None else centred * scale * gain
    return normed if bias is None else normed + bias, mean, scale


def _group_norm(x: Tensor, gain: Any, bias: Any, n: int, channels: int, size: int, groups: int, eps: float) -> Any:
    normed, mean, scale = _layer_norm(x.reshape(n, groups, -1), [-1], None, None, eps)
    normed = normed.reshape(n, channels, size)
    normed = normed if gain is None else normed * gain[:, None]
    return (normed if bias is None else normed + bias[:, None]).reshape(x.shape), mean, scale


def _added_to(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def defined(first: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        return multiply(a, b) * alpha + first * beta if beta else multiply(a, b) * alpha

    return defined


def _vector_norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return (x.pow(2) if order == 2 else x.abs().pow(order)).sum(dim, keepdim).pow(1 / order)


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "addmm": _added_to(torch.mm),
    "baddbmm": _added_to(torch.bmm),
    "div": lambda a, b, rounding_mode=None: a * b.reciprocal(),
    "linalg_vector_norm": _vector_norm,
    "log_sigmoid_forward": lambda x: (-torch.nn.functional.softplus(-x), x.new_zeros(0)),
    "maximum": lambda a, b: b + (a - b).relu(),
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "std": lambda *args, **kwargs: aten.var.correction(*args, **kwargs).sqrt(),
}
_ONLY_IF_LIVE = {"div": (1,), "maximum": (0, 1)}  # with a constant in these places, they are pointwise as they stand
