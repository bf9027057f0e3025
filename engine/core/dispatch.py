"""The one point through which every op passes."""

from sys import _getframe
from types import FrameType
from typing import Any

from eagre.devices.protocol.dtypes import WEAK_TYPES
from eagre.devices.protocol.instructions import OUTPUT, Record
from eagre.engine.base.op import Op
from eagre.engine.base.sites import issuing_frame, user_files
from eagre.engine.client.sender import Lease
from eagre.engine.core import eager, host_data
from eagre.engine.core.planning import Late, plan_for
from eagre.engine.core.tensor import Tensor
from eagre.engine.runtime.context import context, current_context
from eagre.engine.runtime.scope import current_scope
from eagre.engine.runtime.value import Kind, Value

_new = object.__new__
_get_scope = current_scope.get


def apply(op: Op, /, *operands: Any, **attrs: Any) -> Any:
    """Issues an op and returns its output tensor, or a list of them. The attribute `device` pins it.

    This is the path of every op that has run before from the same line: one look-up and one append.
    """
    frame = _getframe(1)
    frame = frame.f_back or frame
    scope = _get_scope()
    if scope.interpreter is not None:
        return _apply_in_full(op, operands, attrs, frame)
    if frame.f_code.co_filename not in user_files:
        frame = issuing_frame(frame)
    key = [op, scope, id(frame.f_code), frame.f_lasti]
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
    if len(sender.log) > sender.attention:
        sender.attend()
    record[0], record[1], record[2] = plan.queue_index, plan.code, next(sender.ids)
    return _commit(tuple(record), plan.kind, source)


def apply_operator(op: Op, left: Tensor, right: Any) -> Tensor:
    """`apply` for `left + right` and its like, the commonest of ops, without the cost of being general."""
    scope = _get_scope()
    if scope.interpreter is not None:
        return apply(op, left, right)
    try:
        frame, source = _getframe(2), left._value
        if (code := frame.f_code).co_filename not in user_files:
            code = (frame := issuing_frame(frame)).f_code
        kind: Kind | type
        if type(right) is Tensor:
            held = right._value
            kind, operand = held.kind, held.id
        else:
            kind, operand = type(right), right
        plan = source.runtime.plans.get((op, scope, id(code), frame.f_lasti, source.kind, kind))
    except (TypeError, ValueError):  # a traced value, or no caller
        plan = None
    if plan is None or plan.kind is None:
        return apply(op, left, right)
    sender = source.runtime.sender
    if len(sender.log) > sender.attention:
        sender.attend()
    return _commit((plan.queue_index, plan.code, next(sender.ids), source.id, operand), plan.kind, source)


def _commit(record: Record, kind: Kind, sibling: Value) -> Tensor:
    """Puts an op into the log of `sibling`'s context, and returns its output."""
    value = Value()
    value.id = output = record[OUTPUT]
    value.kind = kind
    value.context = sibling.context
    value.runtime = runtime = sibling.runtime
    sender = runtime.sender
    lease = Lease(value, sender.note_drop)
    lease.record = record
    sender.live[output] = lease
    sender.log.append(record)  # before this the op does not exist, and after it nothing can undo it
    tensor = _new(Tensor)
    tensor._value = value
    return tensor


def _apply_in_full(op: Op, operands: tuple[Any, ...], attrs: dict[str, Any], frame: FrameType) -> Any:
    scope = _get_scope()
    if attrs and (late := [name for name, value in attrs.items() if isinstance(value, Tensor)]):
        operands += tuple(attrs[name] for name in late)
        attrs = attrs | dict.fromkeys(late, Late())
    inputs = [operand._value if isinstance(operand, Tensor) else operand for operand in operands]
    contexts = [value.context for value in inputs if isinstance(value, Value)]
    owner = contexts[0] if contexts else context()
    if contexts.count(owner) != len(contexts):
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
            beside = [value.kind.spec.dtype for value in inputs if isinstance(value, Value)]
            with owner.as_default():
                inputs[position] = Tensor(host_data.keeping_digits(operand, beside))._value
            keeps_scalars = op.scalars != "convert"

    if scope.interpreter is not None or op.drive is not None:
        tensors = tuple([Tensor._around(value) if isinstance(value, Value) else value for value in inputs])
        token = current_context.set(owner)
        try:
            return scope.interpreter.apply(op, tensors, attrs) if scope.interpreter else op.drive(*tensors, **attrs)  # type: ignore[misc]
        finally:
            current_context.reset(token)

    for value in inputs:
        if isinstance(value, Value):
            value.runtime.sender.check_open()  # a traced value has no runtime, and says why
    kinds = [value.kind if isinstance(value, Value) else type(value) for value in inputs]
    plan = plan_for(runtime, op, kinds, attrs, scope, frame)
    outputs = [Tensor._around(value) for value in eager.run(owner, op, plan, inputs)]
    return outputs if op.count else outputs[0]
