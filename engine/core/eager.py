"""Eager execution of the ops that need more than their record: moves, uploads, several outputs, waiting."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import OPERANDS, OUTPUT, STEP, Record, Step
from eagre.engine.base.op import Op
from eagre.engine.client.queues import DeviceQueue, Transfer
from eagre.engine.core.moves import Move, renaming_step
from eagre.engine.core.planning import Plan, warn_of_moves
from eagre.engine.core.reading import resolve_specs
from eagre.engine.runtime.context import Context, placement_logger
from eagre.engine.runtime.value import Kind, Value, kind_of, new_value

_PENDING_BYTES = 64  # a constant counts as one more log entry for each 64 bytes, to bound a batch's size


class Stored(NamedTuple):
    """The operand of an op whose data is behind an object reference."""

    ref: Any
    nbytes: int


def run(context: Context, op: Op, plan: Plan, inputs: list[Any]) -> list[Value]:
    """`inputs` has a `Value` for each tensor, and each immediate itself."""
    runtime = context._runtime
    sender, step = runtime.sender, plan.step
    if len(sender.log) > sender.log_limit:
        sender.wake_or_wait(plan.queue)
    if plan.moves:
        warn_of_moves(plan, [getattr(value, "kind", None) for value in inputs])
    for position in plan.moves:
        inputs[position] = _copy_on(plan, inputs[position], keep=not op.copies)
    if runtime.options.log_device_placement:
        placement_logger.info("%s runs on %s: %s", op.name, step.device, step.reason)

    if op.host_data and type(inputs[0]) is Stored:
        ref, nbytes = inputs[0]
        transfer = Transfer(ref, nbytes or plan.kinds[0].spec.nbytes, is_upload=nbytes > 0)
        outputs = [receive(context, plan.code, plan.kinds[0], transfer)]
        if transfer.is_upload and plan.kinds[0].spec.dtype.kind != "O":  # it also serves moves and `object_ref()`
            outputs[0].upload = ref
    else:
        operands = [value.id if type(value) is Value else value for value in inputs]
        outputs, record = _prepare(context, plan.code, plan.kinds, operands)
        sender.log.append(record)
        if op.host_data:
            sender.log_limit -= len(inputs[0]) // _PENDING_BYTES
    if plan.synchronous:
        resolve_specs(outputs)
    return outputs


def _prepare(
    context: Context, code: bytes, kinds: Sequence[Kind], operands: Sequence[Any]
) -> tuple[list[Value], Record]:
    """An op's output values and its record, which is not yet in the log."""
    runtime = context._runtime
    sender, index = runtime.sender, kinds[0].queue.index
    first, *later = tuple(itertools.islice(sender.ids, len(kinds)))  # in one call, so that the ids are consecutive
    record = (index, code, first, *operands)
    values = [new_value(context, runtime, kinds[0], record)]
    for id, kind in zip(later, kinds[1:], strict=True):
        values.append(new_value(context, runtime, kind, (index, code, id)))
        sender.live[id].shared = record
    return values, record


def receive(context: Context, code: bytes, kind: Kind, transfer: Transfer) -> Value:
    """Commits an op whose value is behind an object reference."""
    (value,), record = _prepare(context, code, [kind], [None])
    members = kind.queue.members

    def deliver() -> None:
        for member in members:
            member.receive(record, transfer)

    value.runtime.sender.post(deliver)
    return value


def _copy_on(plan: Plan, source: Value, keep: bool) -> Value:
    """A value on the plan's device. With `keep` it lives as long as its source, so a loop moves it once."""
    copies: dict[DeviceQueue, Value] = getattr(source, "copies", {})
    if plan.queue in copies and copies[plan.queue].id >= source.runtime.copies_from:
        return copies[plan.queue]
    copy = _move(plan, source)
    if keep:
        source.copies = {queue: kept for queue, kept in copies.items() if not queue.is_dropped} | {plan.queue: copy}
    return copy


def _move(plan: Plan, source: Value) -> Value:
    origin, sender = source.kind, source.runtime.sender
    kind = kind_of(source.runtime, origin.spec, plan.queue, origin.user_placed, False, origin.from_shape)
    if origin.host_data and type(data := source.record[OPERANDS]) is bytes:  # the client still has the data
        step = Step.decode(source.record[STEP])._replace(device=plan.queue.device)
        (copy,), record = _prepare(source.context, step.encode(), [kind], [data])
        sender.log.append(record)
        return copy
    upload, nbytes = getattr(source, "upload", None), origin.spec.nbytes
    move = Move(source.runtime, origin, kind, plan.step.op, plan.step.site, nbytes=nbytes, upload=upload)
    (copy,), record = _prepare(source.context, move.code, [kind], [source.id, 0])
    if len(sender.log) > sender.log_limit:
        sender.wake_or_wait(kind.queue, *([] if upload else [origin.queue]))
    sender.log.append(partial(move.deliver, record, source.id))
    return copy


def rename(context: Context, kind: Kind, sources: Sequence[Value], purpose: str, site: Site) -> Value:
    """Commits a value that is, on each member of its queue, another value which that device has already."""
    sender, ids = context._runtime.sender, [source.id for source in sources]
    code = renaming_step(kind.spec, kind.queue.device, kind.on_host, purpose, site)
    (value,), record = _prepare(context, code, [kind], ids[:1])

    def deliver() -> None:
        for member, id in zip(kind.queue.members, ids, strict=True):
            member.append((member.index, code, record[OUTPUT], id))

    if len(sender.log) > sender.log_limit:
        sender.wake_or_wait(kind.queue)
    sender.log.append(deliver)
    return value
