"""Finds the first NaN or infinity behind a tensor, by having the devices replay the ops behind it."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from eagre.devices.protocol import components, variants
from eagre.devices.protocol.errors import CancelledError, FailedPreconditionError, OpError, UnavailableError
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.instructions import OPERANDS, OUTPUT, RECEIVE, Entry, Request, Role
from eagre.devices.protocol.names import short_name
from eagre.devices.protocol.routes import KEY
from eagre.devices.server.search_messages import DROPPED, Finding, SearchRequest, SearchSetup, earliest
from eagre.devices.server.snapshots import Snapshot, View
from eagre.engine.base.deadlines import wait_for
from eagre.engine.client.history import Segment
from eagre.engine.client.queues import DeviceQueue
from eagre.engine.core.provenance import Provenance
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.core.tensor_base import unwrapped
from eagre.engine.runtime.requests import raise_failure, request_all
from eagre.engine.runtime.runtime import Runtime
from eagre.engine.runtime.value import Value
from eagre.engine.tools.debugging.ancestry import Finder, LoggedStep, Walk, logged, steps_of

_ENTRIES_PER_CALL = 20_000  # so that other work, and Ctrl-C, get their turn


class Nonfinite(Provenance):
    """The op that made a NaN or infinity. `detail` says how many, where, and from what inputs.

    For an op inside a traced function, `caller` is the record of the call, and `inputs` is empty.
    """

    def __init__(self, runtime: Runtime, finding: Finding) -> None:
        super().__init__(runtime, None if finding.inner else finding.record, finding.inner)
        self.detail = finding.detail
        self.caller = Provenance(runtime, finding.record) if finding.inner else None
        self.device = None if self.dropped else finding.device  # of a parallel device, the component's

    def __bool__(self) -> bool:
        return bool(self.detail)

    def __repr__(self) -> str:
        if not self.detail:
            return "<nothing was found as far back as the ops can be replayed; the history before that was dropped>"
        if self._step is None:
            return f"<the op that made it lies in history that was dropped; a value after it had {self.detail}>"
        lines = [f"{self.op} on {short_name(str(self.device))} made {self.detail}", str(self._step.site)]
        if self.caller is not None and self.caller._step is not None:
            lines += ["  called from", str(self.caller._step.site)]
        return "\n".join(lines)


def first_nonfinite(t: TensorLike, *, nan_only: bool = False) -> Nonfinite | None:
    """The provenance record of the first op behind a tensor that made a NaN or infinity; `None` if there is none.

    It waits for the tensor, and replays the ops behind it without changing any value. If the NaN is older than
    the log, the record's `dropped` is true. It is also true if nothing was found in what remains, and then the record
    itself is false. `nan_only` lets infinities pass.
    """
    if not isinstance(t := unwrapped(t), Tensor):
        raise TypeError(f"first_nonfinite takes a tensor, not {type(t).__name__}")
    value = t._value
    runtime, members = value.runtime, value.kind.queue.members
    answers = request_all(runtime, [(queue, Request("describe", (value.id,))) for queue in members])
    outcomes = (answer if type(answer) is Failure else answer[0] for answer in answers)
    cause = min((x for x in outcomes if type(x) is Failure), key=lambda failure: failure.precedence, default=None)
    if cause is not None and cause.error_type in (CancelledError, UnavailableError):
        raise cause.surface()  # its ops never ran to their end
    finder = Finder(runtime.sender, logged(runtime.sender))
    finding = _search(value, finder, nan_only)
    if finding is None:
        return None
    if finding.gap not in (None, DROPPED):
        raise FailedPreconditionError(f"first_nonfinite cannot replay the ops behind this tensor: {finding.gap}")
    return Nonfinite(
        runtime, _traced_to_host_data(runtime, finding, finder) if finding.detail and finding.gap else finding
    )


class _Part(NamedTuple):
    """Consecutive ops on one device."""

    queue: DeviceQueue
    entries: list[Entry]  # the latest first
    sources: dict[int, Any]
    messages: dict[DeviceQueue, dict[int, int]]  # by the device that keeps them, the id that each key becomes
    moves: list[tuple[int, tuple[DeviceQueue, int]]]  # each one's id, and its source
    asked: set[int]
    logged_steps: set[LoggedStep]

    @classmethod
    def on(cls, queue: DeviceQueue, *asked: int) -> "_Part":
        return cls(queue, [], OrderedDict(), {}, [], set(asked), set())


def _search(value: Value, finder: Finder, nan_only: bool) -> Finding | None:
    runtime, sender = value.runtime, value.runtime.sender
    segments, checkpoint = sender.run(lambda: (list(sender.history.recent), dict(sender.history.checkpoint)))
    walk = Walk(sender, value.kind.queue, value.id)
    parts = list(_slice(value, walk, segments))[::-1]
    queues = list({part.queue for part in parts})
    senders = list({queue for part in parts for queue in part.messages if queue.started}.difference(queues))
    answers = request_all(runtime, [(queue, Request("describe")) for queue in queues + senders])  # rebuilds a dead one
    for answer in answers[: len(queues)]:
        raise_failure(answer)
    firsts = {
        queue: SearchSetup(
            _definitions(queue, parts, finder),
            _excerpt(checkpoint.get(queue), walk.wanted[queue]),
            _cancelled(queue),
            nan_only,
        )
        for queue in queues
    }
    ticket, findings = next(sender.ids), dict[tuple[DeviceQueue, int], Finding | None]()
    try:
        for queue, entries, sources, messages, moves, asked, _ in parts:
            for origin, ids in messages.items():
                kept = _call(runtime, origin, "kept", tuple(ids)) if origin.started else {}
                sources.update((ids[key], message) for key, message in kept.items())
            inherited = {id: finding for id, source in moves if (finding := findings.get(source))}
            request = SearchRequest(
                ticket, queue.device, entries[::-1], sources, inherited, asked, firsts.pop(queue, None)
            )
            found = _call(runtime, queue, "search", request)
            findings |= {(queue, id): finding for id, finding in found.items() if finding}
    finally:
        for queue in queues:
            sender.post(partial(queue.channel.call, "end_search", sender.client, ticket))
    return earliest(findings.get((queue, value.id)) for queue in value.kind.queue.members)


def _call(runtime: Runtime, queue: DeviceQueue, method: str, argument: Any) -> dict[int, Any]:
    reply = runtime.sender.run(lambda: queue.channel.call(method, runtime.client, argument))
    try:
        answer = wait_for(reply)
    except UnavailableError as error:
        raise UnavailableError(f"{queue.device} died during the search; try it again ({error})") from None
    if isinstance(answer, OpError):
        raise answer
    return answer


def _definitions(queue: DeviceQueue, parts: list[_Part], finder: Finder) -> dict[str, bytes]:
    steps = [each.step for each in {each for part in parts if part.queue is queue for each in part.logged_steps}]
    steps += [inner for step in steps if (program := finder.program(queue, step)) for inner in steps_of(program)]
    keys = {step.custom for step in steps if step.custom}
    keys.update(components.key(step.device) for step in steps if step.device != queue.device)
    return {key: packed for key in keys if (packed := finder.definition(queue, key))} | variants.shipped


def _excerpt(saved: Snapshot | None, ids: set[int]) -> Snapshot:
    saved = saved or Snapshot({}, {}, {})
    values = {id: saved.values[id] for id in ids & saved.values.keys()}
    buffers = {view.key for view in values.values() if isinstance(view, View)}
    inline, stored = ({key: held[key] for key in buffers & held.keys()} for held in (saved.inline, saved.stored))
    return Snapshot(values, inline, stored)


def _cancelled(queue: DeviceQueue) -> frozenset[int]:
    cancelled: set[int] = set()
    for cancellation in list(queue.cancellations):
        with suppress(UnavailableError):  # it died before it answered
            cancelled.update(wait_for(cancellation.call.reply))
    return frozenset(cancelled)


def _slice(value: Value, walk: Walk, segments: Sequence[Segment]) -> Iterator[_Part]:
    """The ops behind a value, the latest first, with a free after each value's last use."""
    asked = defaultdict(set, {queue: {value.id} for queue in value.kind.queue.members})
    read: defaultdict[DeviceQueue, set[int]] = defaultdict(set)  # by a later op on the same device
    part = None
    for segment, logged_step, record in walk.through(segments):
        queue, id = segment.queue, record[OUTPUT]
        if part is None or part.queue is not queue or len(part.entries) > _ENTRIES_PER_CALL:
            yield from [part] if part else []
            part = _Part.on(queue)
        for output in range(id, id + logged_step.count):
            if output in read[queue]:
                read[queue].remove(output)
            else:
                part.entries.append(output)
            if output in asked[queue]:
                part.asked.add(output)
        for position, source_queue in logged_step.inputs:
            source = record[position]
            if logged_step.step.op == RECEIVE:
                asked[source_queue].add(source)
                part.moves.append((id, (source_queue, source)))
                if id not in segment.imports:
                    part.messages.setdefault(source_queue, {})[record[KEY]] = id
            elif source not in read[queue]:
                read[queue].add(source)
                part.entries.append(source)
        if id in segment.imports:
            part.sources[id] = segment.imports[id].ref
        part.logged_steps.add(logged_step)
        part.entries.append(record)
    yield from [part] if part else []
    for queue in value.kind.queue.members:
        if value.id in walk.wanted[queue]:
            yield _Part.on(queue, value.id)


def _traced_to_host_data(runtime: Runtime, finding: Finding, finder: Finder) -> Finding:
    """A value that could not be replayed is still the origin if it has no inputs, or is a copy of such."""
    queue, id = runtime.queue(finding.device), finding.rank[1]
    while (record := finder.record(queue, id)) is not None:
        logged_step = LoggedStep(runtime.sender, queue, record)
        if all(role is Role.IMMEDIATE for role in logged_step.step.roles):
            return finding._replace(device=queue.device, record=record, gap=None)
        if not (logged_step.step.is_move and logged_step.inputs):
            break
        queue, id = logged_step.inputs[0][1], record[OPERANDS]
    return finding
