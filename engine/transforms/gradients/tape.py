"""The tape, which records the ops that depend on some tensors, and the walk back along it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eagre.devices.protocol.dtypes import INEXACT, dtype_name
from eagre.devices.protocol.names import DeviceName
from eagre.devices.protocol.specs import Spec
from eagre.engine.base import ufuncs
from eagre.engine.base.op import Op
from eagre.engine.client.queues import Group
from eagre.engine.core import dispatch
from eagre.engine.core.planning import Beside, Late
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import manipulation, numerics, state
from eagre.engine.runtime.context import current_context
from eagre.engine.runtime.scope import Interpreter, current_scope, entered, scope_of
from eagre.engine.runtime.value import Value
from eagre.engine.transforms.gradients.registry import Cotangents, OpCall, constant_ops, rule_of
from eagre.engine.transforms.gradients.shapes import is_complex, known_shape, summed_to


class Entry(NamedTuple):
    """An op on the tape. It holds values, since the handles that the caller sees can be rebound."""

    op: Op
    operands: list[Any]
    outputs: list[Value]
    attrs: dict[str, Any]
    device: DeviceName | None  # of the scope, in which its rule runs too


class Tape:
    """An interpreter that passes each op outward, and records it if an input depends on a watched tensor."""

    def __init__(self, parent: Interpreter | None) -> None:
        self.parent = parent
        self._entries: list[Entry] = []
        self._varying: set[Value] = set()

    @property
    def trace(self) -> Any:
        return None if self.parent is None else self.parent.trace

    def differentiates(self, value: Value) -> bool:
        is_ours = value in self._varying and self.trace is None  # reading a traced value is an error anyway
        return is_ours or (self.parent is not None and self.parent.differentiates(value))

    def watch(self, x: Tensor) -> Value:
        """A value equal to `x` that depends on it for outer tapes only, so that other uses of `x` stay constants."""
        kind = x._value.kind
        unplaced = kind.host_data and not kind.user_placed  # it goes where the ops on it would take it
        value: Value = dispatch.apply(manipulation.IDENTITY, x, device=None if unplaced else Beside(kind))._value
        self._vary([value])
        return value

    def apply(self, op: Op, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        scope = current_scope.get()
        values = [x._value if isinstance(x, Tensor) else x for x in operands]
        token = current_scope.set(scope_of(scope.device, scope.synchronous, self.parent))  # quicker than `with`
        try:
            result = dispatch.apply(op, *operands, **attrs)
        finally:
            current_scope.reset(token)
        if any(map(self._varies, values)) and op not in constant_ops:
            outputs = [y._value for y in ([result] if isinstance(result, Tensor) else result)]
            if self._vary(outputs):
                self._entries.append(Entry(op, values, outputs, attrs, scope.device))
        return result

    def _varies(self, operand: Any) -> bool:
        return isinstance(operand, Value) and operand in self._varying

    def _vary(self, values: list[Value]) -> bool:
        """Marks those that may be floating, and says whether there are any."""
        floating = [y for y in values if (dtype := y.kind.spec.dtype) is None or dtype_name(dtype) in INEXACT]
        self._varying.update(floating)
        return bool(floating)

    def walk(self, outputs: Sequence[Value], seeds: Cotangents, sources: Sequence[Value]) -> list[Tensor | None]:
        """The cotangents of watched values, given those of some outputs. Each op is released once it is done."""
        totals: dict[Value, Value] = {}
        for output, seed in zip(outputs, seeds, strict=True):
            if seed is not None and self._varies(output):
                _accumulate(totals, output, seed)
        while self._entries:
            self._step_back(self._entries.pop(), totals)
        self._varying.clear()
        return [_handle(totals.get(source)) for source in sources]

    def _step_back(self, entry: Entry, totals: dict[Value, Value]) -> None:
        if not totals.keys().isdisjoint(entry.outputs):
            cotangents = [_handle(totals.pop(output, None)) for output in entry.outputs]
            scope = current_scope.get()
            scope_token = current_scope.set(scope_of(entry.device, scope.synchronous, scope.interpreter))
            context_token = current_context.set(entry.outputs[0].context)
            try:
                call = self._call(entry)
                results = rule_of(entry.op)(call, cotangents)
                for operand, needed, g in zip(entry.operands, call.needed, results, strict=False):
                    if needed and g is not None:
                        _accumulate(totals, operand, g, entry.operands)
            finally:
                current_context.reset(context_token)
                current_scope.reset(scope_token)
        self._varying.difference_update([y for y in entry.outputs if y not in totals])

    def _call(self, entry: Entry) -> OpCall:
        inputs = list(map(_handle, entry.operands))
        attrs = dict(entry.attrs)
        attrs.pop("device", None)
        attrs.pop("precision", None)
        for name in [name for name in reversed(attrs) if type(attrs[name]) is Late]:
            attrs[name] = inputs.pop()
            if name != "shape":  # such as an axis: it hid the output's rank, so the walk has waited already
                given = attrs[name].tolist()
                attrs[name] = tuple(given) if isinstance(given, list) else given
        needed = [
            isinstance(x, Tensor) and x._value in self._varying and dtype_name(x.dtype) in INEXACT for x in inputs
        ]
        return OpCall(entry.op, inputs, list(map(_handle, entry.outputs)), attrs, needed)


def _handle(operand: Any) -> Any:
    return Tensor._around(operand) if isinstance(operand, Value) else operand


def _accumulate(totals: dict[Value, Value], target: Value, g: Tensor, operands: Sequence[Any] = ()) -> None:
    """Adds a cotangent to the target's total, in the target's shape and dtype and on its device.

    `operands` are those of the op that it comes back through.
    """
    spec, given = target.kind.spec, g._spec
    if not (given == spec and spec.complete and given.dtype is not None):
        x = Tensor._around(target)
        g = summed_to(g, x, sum(isinstance(y, Value) and y.kind.spec.shape != () for y in operands) > 1)
        g = numerics.astype(numerics.real(g) if is_complex(g) and not is_complex(x) else g, x.dtype, copy=False)
        if known_shape(g) != known_shape(x):  # a size that is known of one alone
            g = state.conformed(g, Spec(x.dtype, known_shape(x)), x, ())
    here, there = g._value.kind, target.kind
    # The cotangent of a replicated tensor stays parallel: only the user sums those of the components.
    if here.queue is not there.queue and (here.user_placed or there.user_placed) and type(here.queue) is not Group:
        g = dispatch.apply(manipulation.IDENTITY, g, device=Beside(there))
    if target in totals:
        total = totals[target]
        beside = total.kind if type(total.kind.queue) is Group else g._value.kind
        g = dispatch.apply(ufuncs.OPS["add"], _handle(total), g, device=Beside(beside))
    totals[target] = g._value


def vjp(
    f: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]
) -> tuple[list[Tensor], Callable[[Cotangents], list[Tensor | None]]]:
    """The outputs of `f(*tensors)`, and a function from their cotangents to those of the tensors.

    `None` stands for zero, both ways. The function uses up the tape, so it can be called once.
    """
    scope = current_scope.get()
    tape = Tape(scope.interpreter)
    sources = [tape.watch(x) for x in tensors]
    with entered(scope.device, scope.synchronous, tape):
        outputs = [y._value for y in f(*map(_handle, sources))]
    unused = [(outputs, sources)]

    def pullback(cotangents: Cotangents) -> list[Tensor | None]:
        if not unused:
            raise RuntimeError("a pullback can be called only once")
        ends, starts = unused.pop()
        return tape.walk(ends, cotangents, starts)

    return list(map(_handle, outputs)), pullback
