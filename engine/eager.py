"""Eager execution of the ops that need more than their record: moves, uploads, several outputs, waiting."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from eagre.devices.instructions import OPERANDS, RECEIVE, STEP, Record, Role, Step
from eagre.devices.transfers import direction_between
from eagre.engine.context import Context, placement_logger
from eagre.engine.lane import Lane, Shipment
from eagre.engine.op import Op
from eagre.engine.planning import Plan, warn_of_moves
from eagre.engine.reading import resolve_specs
from eagre.engine.sender import Lease
from eagre.engine.value import Kind, Value, kind_of

_PENDING_BYTES = 64  # a constant counts as one more log entry for each 64 bytes, to bound a batch's size


class Stored(NamedTuple):
    """The operand of an op whose data is behind an object reference."""

    ref: Any
    nbytes: int


def run(context: Context, op: Op, plan: Plan, inputs: list[Any]) -> list[Value]:
    """`inputs` has a `Value` for each tensor, and each immediate itself."""
    runtime = context._runtime
    sender, step = runtime.sender, plan.step
    if len(sender.log) > sender.attention:
        sender.attend()
    if plan.moves:
        warn_of_moves(plan, [getattr(value, "kind", None) for value in inputs])
    for position in plan.moves:
        inputs[position] = _copy_on(plan, inputs[position], keep=not op.copies)
    if runtime.options.log_device_placement:
        placement_logger.info("%s runs on %s: %s", op.name, step.device, step.reason)

    if op.host_data and type(inputs[0]) is Stored:
        ref, nbytes = inputs[0]
        shipment = Shipment(ref, nbytes or plan.kinds[0].spec.nbytes, is_upload=nbytes > 0)
        outputs = [_receive(context, plan.code, plan.kinds[0], None, lambda: shipment)]
        if shipment.is_upload and plan.kinds[0].spec.dtype.kind != "O":  # it also serves moves and `object_ref()`
            outputs[0].ref = ref
    else:
        operands = [value.id if type(value) is Value else value for value in inputs]
        outputs, record = _prepare(context, plan.code, plan.kinds, operands)
        sender.log.append(record)
        if op.host_data:
            sender.attention -= len(inputs[0]) // _PENDING_BYTES
    if plan.synchronous:
        resolve_specs(outputs)
    return outputs


def _prepare(
    context: Context, code: bytes, kinds: Sequence[Kind], operands: Sequence[Any]
) -> tuple[list[Value], Record]:
    """An op's output values and its record, which is not yet in the log."""
    runtime = context._runtime
    sender = runtime.sender
    values = []
    for id, kind in zip(tuple(itertools.islice(sender.ids, len(kinds))), kinds, strict=True):
        value = Value()
        value.id, value.kind, value.context, value.runtime = id, kind, context, runtime
        lease = Lease(value, sender.log.append)
        lease.record = (kind.lane.index, code, id, *operands)
        sender.live[id] = lease
        values.append(value)
    return values, values[0].record


def _receive(context: Context, code: bytes, kind: Kind, operand: Any, ship: Callable[[], Shipment]) -> Value:
    """Commits an op whose value is shipped. `ship` runs on the sender thread."""
    (value,), record = _prepare(context, code, [kind], [operand])
    value.runtime.sender.post(lambda: kind.lane.receive(record, ship()))
    return value


def _copy_on(plan: Plan, source: Value, keep: bool) -> Value:
    """A value on the plan's device. With `keep` it lives as long as its source, so a loop moves it once."""
    copies: dict[Lane, Value] = getattr(source, "copies", {})
    if plan.lane in copies and copies[plan.lane].id >= source.runtime.copies_from:
        return copies[plan.lane]
    copy = _move(plan, source)
    if keep:
        source.copies = {**copies, plan.lane: copy}
    return copy


def _move(plan: Plan, source: Value) -> Value:
    origin, id, sender = source.kind, source.id, source.runtime.sender
    kind = kind_of(source.runtime, origin.spec, plan.lane, origin.deliberate, False, origin.from_shape)
    if origin.host_data and type(data := source.record[OPERANDS]) is bytes:  # the client still has the data
        step = Step.decode(source.record[STEP])._replace(device=plan.lane.device)
        (copy,), record = _prepare(source.context, step.encode(), [kind], [data])
        sender.log.append(record)
        return copy
    reason = f"copied from {origin.lane.device} for {plan.step.op}"
    specs = (origin.spec,)
    direction = direction_between(origin.lane.is_gpu, plan.lane.is_gpu)
    step = Step(
        RECEIVE,
        {"direction": direction, "source": origin.lane.device},
        (Role.REMOTE,),
        specs,
        specs,
        plan.lane.device,
        reason,
        plan.step.site,
    )
    code = step._replace(on_host=kind.on_host).encode()
    uploaded = getattr(source, "ref", None) if origin.host_data else None

    if uploaded is not None:
        return _receive(source.context, code, kind, id, partial(Shipment, uploaded, origin.spec.nbytes, is_upload=True))
    return _receive(
        source.context, code, kind, id, partial(sender.export, origin.lane, id, direction, origin.spec.nbytes)
    )
