"""Eager execution of the ops that need more than their record: moves, uploads, several outputs, waiting."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import OPERANDS, OUTPUT, RECEIVE, SEND, STEP, Record, Role, Step
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.client.queues import DeviceQueue, Transfer
from eagre.engine.core.planning import Plan, warn_of_moves
from eagre.engine.core.reading import resolve_specs
from eagre.engine.runtime.context import Context, placement_logger
from eagre.engine.runtime.value import Kind, Value, kind_of, new_value

_PENDING_BYTES = 64  # a constant counts as one more log entry for each 64 bytes, to bound a batch's size
_PENDING_MOVE = 4  # and a move as this many more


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
    return move(source, kind, plan.step.op, plan.step.site, origin.spec.nbytes)


def move(
    source: Value,
    kind: Kind,
    purpose: str,
    site: Site,
    nbytes: int,
    ranks: tuple[int | None, ...] | None = None,
    own: Value | None = None,
) -> Value:
    """Commits the copy of a value to each member of a queue: from one device or, given `ranks`, from those members.

    A member whose rank there is `None` takes its part of `own`. All devices get the send before the receive, and
    every move in the same order, so no wait can be part of a cycle.
    """
    runtime, target, source_id = source.runtime, kind.queue, source.id
    sender, members = runtime.sender, target.members
    origin, queue = sender.queues[source.kind.queue.index], sender.queues[target.index]  # a parallel device's own
    upload = None if ranks else getattr(source, "upload", None)  # the same data, which the client can hand out
    if ranks is None:
        staying, own_id = [member for member in members if member is origin], source_id
        names = () if upload else tuple([member.device for member in members if member is not origin])
    else:
        staying = [member for member, rank in zip(members, ranks, strict=True) if rank is None] if None in ranks else []
        own_id, names = (own or source).id, ()
    send, receive = _move_steps(
        kind.spec, source.kind.queue.device, target.device, kind.on_host, names, ranks, purpose, site
    )
    rename = _rename_step(kind.spec, target.device, kind.on_host, purpose, site) if staying else None
    (value,), record = _prepare(source.context, receive, [kind], [source_id, 0])

    def deliver() -> None:
        key = next(sender.ids)
        if queue.is_new_route((origin, ranks)):
            sources = [origin] * len(members) if ranks is None else [members[rank or 0] for rank in ranks]
            pairs = zip(sources, members, strict=True)
            runtime.manager.introduce([pair for pair in pairs if pair[1] not in staying])
        origin.append((origin.index, send, key, source_id))
        origin.traffic.sends += 1
        queue.append((*record[:-1], key))
        if upload is None:
            queue.traffic.expect(nbytes, is_known=nbytes > 0 or kind.spec.complete)
        for member in members if upload else ():
            if member is not origin:
                member.imports[record[OUTPUT]] = Transfer(upload, nbytes, is_upload=True)
        for member in staying:
            member.append((member.index, rename, record[OUTPUT], own_id))

    if len(sender.log) > sender.log_limit:
        sender.wake_or_wait(target, *([] if upload else [origin]))
    sender.log.append(deliver)
    sender.log_limit -= _PENDING_MOVE
    return value


def rename(context: Context, kind: Kind, sources: Sequence[Value], purpose: str, site: Site) -> Value:
    """Commits a value that is, on each member of its queue, another value which that device has already."""
    sender, ids = context._runtime.sender, [source.id for source in sources]
    code = _rename_step(kind.spec, kind.queue.device, kind.on_host, purpose, site)
    (value,), record = _prepare(context, code, [kind], ids[:1])

    def deliver() -> None:
        for member, id in zip(kind.queue.members, ids, strict=True):
            member.append((member.index, code, record[OUTPUT], id))

    if len(sender.log) > sender.log_limit:
        sender.wake_or_wait(kind.queue)
    sender.log.append(deliver)
    return value


@lru_cache(maxsize=4096)
def _rename_step(spec: Spec, device: str, on_host: bool, purpose: str, site: Site) -> bytes:
    specs = (spec,)
    return Step("identity", {}, (Role.VALUE,), specs, specs, device, f"for {purpose}", site, on_host=on_host).encode()


@lru_cache(maxsize=4096)
def _move_steps(
    spec: Spec,
    origin: str,
    device: str,
    on_host: bool,
    targets: tuple[str, ...],
    ranks: tuple[int | None, ...] | None,
    purpose: str,
    site: Site,
) -> tuple[bytes, bytes]:
    route: dict[str, Any] = {} if ranks is None else {"ranks": ranks}
    send = Step(SEND, route or {"targets": targets}, (Role.VALUE,), (spec,), (), origin, f"for {purpose}", site)
    roles, inputs, reason = (Role.REMOTE, Role.IMMEDIATE), (spec, Spec(int, ())), f"copied from {origin} for {purpose}"
    receive = Step(RECEIVE, route | {"source": origin}, roles, inputs, (spec,), device, reason, site, on_host=on_host)
    return send.encode(), receive.encode()
