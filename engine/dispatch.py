"""The one point through which every op passes."""

from sys import _getframe
from types import FrameType
from typing import Any

import numpy as np

from eagre.devices.dtypes import WEAK_TYPES
from eagre.engine import eager, host_data
from eagre.engine.context import context
from eagre.engine.op import Op
from eagre.engine.planning import Late, make_plan
from eagre.engine.scope import current_scope
from eagre.engine.sender import Lease
from eagre.engine.sites import issuing_frame, replayed_site, site_of, user_files
from eagre.engine.tensor import Tensor
from eagre.engine.value import Value

_MAX_PLANS = 16_384
_MAX_PLANS_OF_AN_OP = 64
_new = object.__new__
_get_scope = current_scope.get


def apply(op: Op, /, *operands: Any, **attrs: Any) -> Any:
    """Issues an op and returns its output tensor, or a list of them. The attribute `device` pins it.

    This is the path of every op that has run before from the same line: one look-up and one append.
    """
    frame = _getframe(1)
    frame = frame.f_back or frame
    if frame.f_code.co_filename not in user_files:
        frame = issuing_frame(frame)
    key = [op, _get_scope(), id(frame.f_code), frame.f_lasti]
    record = [0, b"", 0]
    held = []  # so that no other thread frees an input before the record is in the log
    for operand in operands:
        if isinstance(operand, Tensor):
            source = operand._value
            held.append(source)
            key.append(source.kind)
            record.append(source.id)
        else:
            key.append(type(operand))
            record.append(operand)
    if attrs:
        key += attrs.items()
    try:
        runtime = source.runtime
        plan = runtime.plans[tuple(key)]
    except (KeyError, TypeError, UnboundLocalError):  # a new plan, a traced value or attribute, or no tensor
        plan = None
    if plan is None or plan.kind is None:
        return _apply_in_full(op, operands, attrs, frame)

    sender = runtime.sender
    log = sender.log
    if len(log) > sender.attention:
        sender.attend()
    value = _new(Value)
    record[0] = plan.lane_index
    record[1] = plan.code
    record[2] = value.id = output = next(sender.ids)
    value.kind = plan.kind
    value.context = source.context
    value.runtime = runtime
    entry = tuple(record)
    lease = Lease(value, log.append)
    lease.record = entry
    sender.live[output] = lease
    log.append(entry)  # the commit: before it the op does not exist, and after it nothing can undo it
    tensor = _new(Tensor)
    tensor._value = value
    return tensor


def _apply_in_full(op: Op, operands: tuple[Any, ...], attrs: dict[str, Any], frame: FrameType) -> Any:
    scope = _get_scope()
    if late := [name for name, value in attrs.items() if isinstance(value, Tensor)]:
        operands += tuple(attrs[name] for name in late)
        attrs = attrs | dict.fromkeys(late, Late())
    inputs = [operand._value if isinstance(operand, Tensor) else operand for operand in operands]
    contexts = [value.context for value in inputs if isinstance(value, Value)]
    owner = contexts[0] if contexts else context()
    if any(other is not owner for other in contexts):
        for other in contexts:
            other._runtime.sender.check_open()
        raise ValueError(
            f"{op.name}: its inputs belong to different contexts. Bring one over with "
            "eg.from_object_ref(t.object_ref()) inside `with ctx.as_default():`"
        )
    runtime = owner._runtime
    runtime.sender.check_open()
    keeps_scalars = op.scalars == "immediate" or (op.scalars == "weak" and bool(contexts))
    for position, operand in enumerate(inputs):
        if not isinstance(operand, Value) and not op.host_data and not (keeps_scalars and type(operand) in WEAK_TYPES):
            with owner.as_default():
                inputs[position] = Tensor(_keeping_digits(operand, inputs))._value
            keeps_scalars = op.scalars != "convert"

    if scope.interpreter is not None or op.drive is not None:
        tensors = tuple(Tensor._around(value) if isinstance(value, Value) else value for value in inputs)
        with owner.as_default():
            return scope.interpreter.apply(op, tensors, attrs) if scope.interpreter else op.drive(*tensors, **attrs)  # type: ignore[misc]

    for value in inputs:
        if isinstance(value, Value):
            value.runtime.sender.check_open()  # a traced value has no runtime, and says why
    kinds = [value.kind if isinstance(value, Value) else type(value) for value in inputs]
    key: tuple[Any, ...] = (op, scope, id(frame.f_code), frame.f_lasti, *kinds, *attrs.items())
    if (site := replayed_site.get()) is not None:
        key += (site,)
    plans, capacity = runtime.plans, _MAX_PLANS
    if op.kernels:  # its plans must not keep it, and with it its kernel on each device, alive
        plans, capacity, key = runtime.plans_by_op.setdefault(op, {}), _MAX_PLANS_OF_AN_OP, key[1:]
    try:
        plan = plans.get(key)
    except TypeError as error:
        raise TypeError(f"{op.name}: an argument that is not a tensor must be hashable: {error}") from None
    if plan is None:
        if len(plans) >= capacity:
            plans.clear()
        plan = make_plan(runtime, op, kinds, attrs, scope, site or site_of(frame))
        plan.code, plan.issuer = plan.step.encode(), frame.f_code
        plans[key] = plan
    outputs = [Tensor._around(value) for value in eager.run(owner, op, plan, inputs)]
    return outputs if op.count else outputs[0]


def _keeping_digits(operand: Any, inputs: list[Any]) -> Any:
    """Beside a double-precision tensor, a list of Python floats must not be rounded to the default float first."""
    if isinstance(operand, list | tuple) and {int, bool} < host_data.leaf_types(operand) | {int, bool} <= {*WEAK_TYPES}:
        dtypes = (value.kind.spec.dtype for value in inputs if isinstance(value, Value))
        if any(dtype is not None and dtype.name in ("float64", "complex128") for dtype in dtypes):
            return np.asarray(operand)
    return operand
