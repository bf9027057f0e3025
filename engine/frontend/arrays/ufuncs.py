"""Ufuncs and operators. Those that tensors have too are the same ops, so devices fuse them, and gradients know them."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.kernels.elementwise import UFUNCS, ufunc_result
from eagre.devices.protocol.dtypes import WEAK_TYPES
from eagre.devices.protocol.numpy_calls import Order, is_held, order_of
from eagre.engine.base.op import Op
from eagre.engine.base.ufuncs import OPS
from eagre.engine.core.dispatch import Handles, apply, dispatcher
from eagre.engine.core.planning import NoOperand
from eagre.engine.core.tensor import Tensor
from eagre.engine.frontend.arrays import calls, catalog, handles, host, writes
from eagre.engine.frontend.arrays.handles import Handle, HostOnly
from eagre.engine.runtime.scope import current_scope

_OPS = {getattr(np, name): op for name, op in OPS.items()}
_PRECISION = (("precision", 64),)


class _Loop(NamedTuple):
    """What NumPy decides for operands of some dtypes and layouts."""

    is_op: bool  # the tensors' op does just that
    order: Order  # of the result
    integers: tuple[Any, ...]  # for each operand, the narrow type that it must fit, if it is a Python integer
    unboxed: tuple[bool, ...]  # whether it is a NumPy scalar that a Python number can stand for


def _signature(x: Any) -> Any:
    if not isinstance(x, Handle):
        return type(x)
    if x._cell is None:
        return x._value.kind.spec
    return x._stand_in.dtype, x._stand_in.shape, x._stand_in.strides


@lru_cache(maxsize=4096)
def _loop(ufunc: np.ufunc, *signatures: Any) -> _Loop:
    """Raises NumPy's errors for the dtypes and shapes."""
    arrays = {at: x for at, x in enumerate(signatures) if not isinstance(x, type)}
    shapes = [tuple(1 if size is None else size for size in x[1]) for x in arrays.values()]
    types: tuple[Any, ...] = tuple(
        x if x in WEAK_TYPES else np.dtype(x) if isinstance(x, type) else x[0] for x in signatures
    )
    dtypes = _resolved(ufunc, types)
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        shown = "".join(f"{each} ".replace(", ", ",") for each in shapes)
        raise ValueError(f"operands could not be broadcast together with shapes {shown}") from None
    weak: list[Any] = [
        type(x(1).item()) if isinstance(x, type) and x not in WEAK_TYPES else t
        for x, t in zip(signatures, types, strict=True)
    ]
    unboxes = _resolved(ufunc, tuple(weak)) == dtypes
    unboxed = tuple(unboxes and a is not b for a, b in zip(weak, types, strict=True))
    op = _OPS[ufunc]
    is_op = all(x[0].name in UFUNCS[op.name] for x in arrays.values()) and all(
        t.name in UFUNCS[op.name] for t in dtypes[:-1]
    )
    is_op = is_op and ufunc_result(op.name, tuple(weak) if unboxes else types, 64)[0] == dtypes[-1]
    integers = tuple(
        dtype.type if x is int and dtype.kind in "iu" and dtype != np.int64 and dtypes[-1].kind != "b" else None
        for x, dtype in zip(signatures, dtypes, strict=False)
    )
    return _Loop(is_op, _order(len(shape), list(arrays.values())), integers, unboxed)


def _resolved(ufunc: np.ufunc, types: tuple[Any, ...]) -> tuple[Any, ...]:
    return ufunc.resolve_dtypes((*(np.dtype(bool) if t is bool else t for t in types), None))


def _order(rank: int, arrays: Sequence[Any]) -> Order:
    """NumPy lays a result out like its operands. Arrays of two items along each axis are enough to ask it."""
    if rank < 2 or all(len(x) == 2 for x in arrays):
        return None
    probes = []
    for _, shape, *strides in arrays:
        small = tuple(min(2 if size is None else size, 2) for size in shape)
        if not strides:
            probes.append(np.zeros(small, bool))
            continue
        widths = sorted({0, *map(abs, strides[0])})
        ranked = [(1 << widths.index(abs(stride))) // 2 for stride in strides[0]]
        probes.append(np.ndarray(small, bool, bytes(sum(ranked) + 1), 0, ranked))
    return order_of(np.nditer([*probes, None], ["zerosize_ok"]).operands[-1])


def _operand(x: Any) -> Any:
    if isinstance(x, Handle) or type(x) in WEAK_TYPES:
        return x
    if isinstance(x, Tensor):
        return handles.array_of(x)
    if isinstance(x, np.generic) and is_held(np.asarray(x)):
        return x
    if type(x) in (list, tuple, range):
        x = calls.call(catalog.function("array"), (x,), {})
    if isinstance(x, Handle):
        return x
    if is_held(x):
        return handles.uploaded(x) if x.ndim else x[()]
    raise HostOnly


def _computed(ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
    inputs = [_operand(x) for x in inputs]
    loop = _loop(ufunc, *map(_signature, inputs))
    if not loop.is_op or current_scope.get().synchronous:  # the generic op can report floating-point errors
        return calls.on_device(catalog.function(ufunc.__name__), tuple(inputs), {}, [])
    attrs: dict[str, Any] = dict(_PRECISION)
    for at, x in enumerate(inputs):
        if isinstance(x, Handle):
            if (order := loop.order) is not None:
                x = handles.view_of(x, x._layout[(None,) * (len(order) - x._layout.ndim) + (...,)].transpose(order))
            inputs[at] = handles.tensor_of(x)
        elif loop.unboxed[at]:
            inputs[at] = x.item()
        elif loop.integers[at] is not None:
            loop.integers[at](x)  # raises if it does not fit
            attrs["device"] = None  # hides the plan from dispatch, which would skip that check
    result = apply(_OPS[ufunc], *inputs, **attrs)
    return handles.array_of(result, loop.order) if result._spec.shape else handles.scalar_of(result)


def _in_full(is_operator: bool, op: Op, first: Any, second: Any, others: Any, attrs: Any, frame: FrameType) -> Any:
    ufunc, inputs = getattr(np, op.name), (first,) if type(second) is NoOperand else (first, second)
    kinds = {*map(type, inputs)}
    repeats = is_operator and op.name == "multiply" and handles.classes.scalar in kinds and kinds & {list, tuple}
    if (isinstance(first, Handle) or host.has_arrays(inputs)) and not repeats:
        with suppress(HostOnly):
            return _computed(ufunc, inputs)
    return host.call(OPERATORS[ufunc] if is_operator else ufunc, inputs, {})


OF_OPERATORS, OF_UFUNCS = (Handles(partial(_in_full, flag), _PRECISION, Handle) for flag in (True, False))
apply_operator, _apply_ufunc = dispatcher(OF_OPERATORS), dispatcher(OF_UFUNCS)

# With an operand that stays on the host, such as a pandas series, NumPy's own operator decides whose method runs.
OPERATORS: dict[Any, Callable[..., Any]] = {
    getattr(np, ufunc): getattr(operator, name)
    for ufunc, name in (
        pair.split(":")
        for pair in """abs:abs add:add bitwise_and:and_ bitwise_or:or_ bitwise_xor:xor divide:truediv equal:eq
        floor_divide:floordiv greater:gt greater_equal:ge invert:invert left_shift:lshift less:lt less_equal:le
        matmul:matmul multiply:mul negative:neg not_equal:ne positive:pos pow:pow remainder:mod right_shift:rshift
        subtract:sub""".split()  # noqa: SIM905
    )
} | {np.divmod: divmod}


def call_operator(ufunc: np.ufunc, *inputs: Any) -> Any:
    """For the operators that are no elementwise op."""
    try:
        return calls.on_device(catalog.function(ufunc.__name__), inputs, {}, [])
    except HostOnly:
        return host.call(OPERATORS[ufunc], inputs, {})


def call_into(ufunc: np.ufunc, inputs: Sequence[Any], out: Any) -> Any:
    """`ufunc(*inputs, out=out)`."""
    if ufunc in _OPS and isinstance(out, Handle) and not out._is_scalar:
        cell = handles.prepare_write(out, "output array is read-only")
        try:
            result = _apply_ufunc(_OPS[ufunc], *inputs)
        except (TypeError, ValueError):  # with `out`, NumPy may raise something else
            result = None
        if isinstance(result, Handle):
            ours, theirs = out._spec, result._spec
            if cell is out and result._cell is None and ours == theirs and None not in ours.shape:
                handles.replace(cell, handles.current(result))
                return out
            if out._layout.shape == result._layout.shape and np.can_cast(theirs.dtype, ours.dtype, "same_kind"):
                writes.assign(out, result)
                return out
    return calls.call(catalog.function(ufunc.__name__), tuple(inputs), {"out": out})


class Ufunc:
    """One of NumPy's ufuncs, whose work is done on a device."""

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc, self._op = ufunc, _OPS.get(ufunc)
        self.__name__, self.__qualname__, self.__doc__ = ufunc.__name__, ufunc.__name__, ufunc.__doc__
        self.__module__, self.__wrapped__, self.nin = "eagre.numpy", ufunc, ufunc.nin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._op is not None and not kwargs and len(args) == self.nin:
            return _apply_ufunc(self._op, *args)
        if self.nin < len(args) <= self._ufunc.nargs and "out" not in kwargs:
            args, kwargs["out"] = args[: self.nin], args[self.nin :] + (None,) * (self._ufunc.nargs - len(args))
        if len(kwargs) == 1 and len(args) == self.nin and self._ufunc.nout == 1:
            out = out[0] if type(out := kwargs.get("out")) is tuple and len(out) == 1 else out
            if isinstance(out, Handle):
                return call_into(self._ufunc, args, out)
        return calls.call(catalog.function(self.__name__), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._ufunc, name)
        if name not in ("accumulate", "at", "outer", "reduce", "reduceat"):
            return member
        function = catalog.function(f"{self.__name__}.{name}")
        return lambda *args, **kwargs: calls.call(function, args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return np.ufunc

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._ufunc

    def __hash__(self) -> int:
        return hash(self._ufunc)

    def __repr__(self) -> str:
        return repr(self._ufunc)

    def __reduce__(self) -> str:
        return self.__name__


wrapped = cache(Ufunc)


def call_for_numpy(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A real ufunc was given one of our arrays."""
    if getattr(np, ufunc.__name__, None) is ufunc:
        return getattr(wrapped(ufunc), method)(*inputs, **kwargs)
    written = [*kwargs.get("out", ()), *inputs[: method == "at"]]
    return host.call(getattr(ufunc, method), inputs, kwargs, written)
