"""Eager execution of the ops that need more than their record: moves, uploads, several outputs, waiting."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from eagre.devices.backends.transfers import direction_between
from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import OPERANDS, OUTPUT, RECEIVE, STEP, Record, Role, Step
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.client.queues import DeviceQueue, Transfer
from eagre.engine.core.planning import Plan, warn_of_moves
from eagre.engine.core.reading import resolve_specs
from eagre.engine.runtime.context import Context, placement_logger
from eagre.engine.runtime.value import Kind, Value, kind_of, new_value

_PENDING_BYTES = 64  # a constant counts as one more log entry for each 64 bytes, to bound a batch's size
_PENDING_ROUTE = 64  # and a move as this many, as it costs Ray calls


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
    sources = [(origin.queue, source.id)] * len(plan.queue.members)
    uploaded = getattr(source, "upload", None)
    return route(source.context, kind, sources, plan.step.op, plan.step.site, origin.spec.nbytes, uploaded)


def route(
    context: Context,
    kind: Kind,
    sources: Sequence[tuple[DeviceQueue, int]],
    purpose: str,
    site: Site,
    nbytes: int,
    uploaded: Any = None,
) -> Value:
    """Commits a value that each member of its queue takes from some device, under some id there.

    One job sends all exports and then adds all receives, so no wait can be part of a cycle. `uploaded` is an object
    reference to the same data, which makes the exports needless.
    """
    sender, members = context._runtime.sender, kind.queue.members
    directions = [direction_between(origin.is_gpu, m.is_gpu) for m, (origin, _) in zip(members, sources, strict=True)]
    codes = [
        _receive_step(
            kind.spec, kind.queue.device, kind.on_host, origin.device, origin is not member and way, purpose, site
        )
        for member, (origin, _), way in zip(members, sources, directions, strict=True)
    ]
    (value,), record = _prepare(context, codes[0], [kind], [sources[0][1]])

    def deliver() -> None:
        transfers: dict[tuple[DeviceQueue, int], Transfer] = {}
        for member, source, direction in zip(members, sources, directions, strict=True):
            if source[0] is not member and source not in transfers:
                transfers[source] = (
                    sender.export(*source, direction, nbytes)
                    if uploaded is None
                    else Transfer(uploaded, nbytes, is_upload=True)
                )
        for member, (origin, id), code in zip(members, sources, codes, strict=True):
            if origin is member:
                member.append((member.index, code, record[OUTPUT], id))
            else:
                member.receive((member.index, code, record[OUTPUT], id), transfers[origin, id])

    if len(sender.log) > sender.log_limit:
        sender.wake_or_wait(kind.queue, *(origin for origin, _ in sources if uploaded is None))
    sender.log.append(deliver)  # queued for the next batch, which then also has the ops that use the value
    sender.log_limit -= _PENDING_ROUTE
    return value


@lru_cache(maxsize=4096)
def _receive_step(
    spec: Spec, device: str, on_host: bool, origin: str, direction: str | Literal[False], purpose: str, site: Site
) -> bytes:
    """The step that receives a value or, without a direction, gives one that is there already another id."""
    specs = (spec,)
    if not direction:
        return Step(
            "identity", {}, (Role.VALUE,), specs, specs, device, f"for {purpose}", site, on_host=on_host
        ).encode()
    attrs, reason = {"direction": direction, "source": origin}, f"copied from {origin} for {purpose}"
    return Step(RECEIVE, attrs, (Role.REMOTE,), specs, specs, device, reason, site, on_host=on_host).encode()
