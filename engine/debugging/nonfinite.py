"""Finds the first NaN or infinity behind a tensor, by having the devices replay the ops behind it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from eagre.devices import components, variants
from eagre.devices.errands import DROPPED, Clue, Errand, Groundwork, earliest
from eagre.devices.errors import CancelledError, FailedPreconditionError, OpError, UnavailableError
from eagre.devices.failures import Failure
from eagre.devices.imports import Source
from eagre.devices.instructions import OPERANDS, OUTPUT, RECEIVE, STEP, Entry, Request, Role, Step
from eagre.devices.names import short_name
from eagre.devices.snapshots import Snapshot, View
from eagre.engine.debugging.ancestry import Finder, Walk, Wiring, logged, steps_of
from eagre.engine.history import Segment
from eagre.engine.lane import Lane
from eagre.engine.promise import wait_for
from eagre.engine.provenance import Provenance
from eagre.engine.requests import raise_failure, request_all
from eagre.engine.runtime import Runtime
from eagre.engine.tensor import Tensor
from eagre.engine.value import Value

_ENTRIES_PER_CALL = 20_000  # so that other work, and Ctrl-C, get their turn


class Nonfinite(Provenance):
    """The op that made a NaN or infinity. `detail` says how many, where, and from what inputs.

    For an op inside a traced function, `caller` is the record of the call, and `inputs` is empty.
    """

    def __init__(self, runtime: Runtime, clue: Clue) -> None:
        super().__init__(runtime, None if clue.inner else clue.record, clue.inner)
        self.detail = clue.detail
        self.caller = Provenance(runtime, clue.record) if clue.inner else None
        self.device = None if self.dropped else clue.device  # of a parallel device, the component's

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


def first_nonfinite(t: Tensor, *, nan_only: bool = False) -> Nonfinite | None:
    """The provenance record of the first op behind a tensor that made a NaN or infinity; `None` if there is none.

    It waits for the tensor, and replays the ops behind it without changing any value. If the NaN is older than
    the log, the record's `dropped` is true. So it is if nothing was found in what remains, and then the record is
    false. `nan_only` lets infinities pass.
    """
    if not isinstance(t, Tensor):
        raise TypeError(f"first_nonfinite takes a tensor, not {type(t).__name__}")
    value = t._value
    runtime, members = value.runtime, value.kind.lane.members
    answers = request_all(runtime, [(lane, Request("describe", (value.id,))) for lane in members])
    outcomes = (answer if type(answer) is Failure else answer[0] for answer in answers)
    cause = min((x for x in outcomes if type(x) is Failure), key=lambda failure: failure.precedence, default=None)
    if cause is not None and cause.error_type in (CancelledError, UnavailableError):
        raise cause.surface()  # its ops never ran to their end
    finder = Finder(runtime.sender, logged(runtime.sender))
    clue = _search(value, finder, nan_only)
    if clue is None:
        return None
    if clue.gap not in (None, DROPPED):
        raise FailedPreconditionError(f"first_nonfinite cannot replay the ops behind this tensor: {clue.gap}")
    return Nonfinite(runtime, _traced_to_host_data(runtime, clue, finder) if clue.detail and clue.gap else clue)


class _Part(NamedTuple):
    """Consecutive ops on one device."""

    lane: Lane
    entries: list[Entry]  # the latest first
    sources: dict[int, Source]
    moves: list[tuple[int, tuple[Lane, int]]]  # each one's id, and its source
    asked: set[int]
    wirings: set[Wiring]

    @classmethod
    def on(cls, lane: Lane, *asked: int) -> "_Part":
        return cls(lane, [], {}, [], set(asked), set())


def _search(value: Value, finder: Finder, nan_only: bool) -> Clue | None:
    runtime, sender = value.runtime, value.runtime.sender
    segments, checkpoint = sender.run(lambda: (list(sender.history.recent), dict(sender.history.checkpoint)))
    walk = Walk(sender, value.kind.lane, value.id)
    parts = list(_slice(value, walk, segments))[::-1]
    lanes = list({part.lane for part in parts})
    for answer in request_all(runtime, [(lane, Request("describe")) for lane in lanes]):  # a dead one comes back
        raise_failure(answer)
    firsts = {
        lane: Groundwork(
            _definitions(lane, parts, finder),
            _excerpt(checkpoint.get(lane), walk.wanted[lane]),
            _cancelled(lane),
            nan_only,
        )
        for lane in lanes
    }
    ticket, clues = next(sender.ids), dict[tuple[Lane, int], Clue | None]()
    try:
        for lane, entries, sources, moves, asked, _ in parts:
            inherited = {id: clue for id, source in moves if (clue := clues.get(source))}
            errand = Errand(ticket, lane.device, entries[::-1], sources, inherited, asked, firsts.pop(lane, None))
            clues |= {(lane, id): clue for id, clue in _run(runtime, errand).items() if clue}
    finally:
        for lane in lanes:
            sender.post(partial(runtime.cluster.call, lane.device, "end_search", sender.client, ticket))
    return earliest(clues.get((lane, value.id)) for lane in value.kind.lane.members)


def _run(runtime: Runtime, errand: Errand) -> dict[int, Clue | None]:
    reply = runtime.sender.run(partial(runtime.cluster.call, errand.device, "search", runtime.client, errand))
    try:
        answer = wait_for(reply)
    except UnavailableError as error:
        raise UnavailableError(f"{errand.device} died during the search; try it again ({error})") from None
    if isinstance(answer, OpError):
        raise answer
    return answer


def _definitions(lane: Lane, parts: list[_Part], finder: Finder) -> dict[str, bytes]:
    steps = [wiring.step for wiring in {wiring for part in parts if part.lane is lane for wiring in part.wirings}]
    steps += [inner for step in steps if (program := finder.program(lane, step)) for inner in steps_of(program)]
    keys = {step.custom for step in steps if step.custom}
    keys.update(key for key in list(lane.kernels) if key.startswith(components.DEFINITION))
    return {key: packed for key in keys if (packed := finder.definition(lane, key))} | variants.shipped


def _excerpt(saved: Snapshot | None, ids: set[int]) -> Snapshot:
    saved = saved or Snapshot({}, {}, {})
    values = {id: saved.values[id] for id in ids & saved.values.keys()}
    buffers = {view.key for view in values.values() if isinstance(view, View)}
    inline, stored = ({key: held[key] for key in buffers & held.keys()} for held in (saved.inline, saved.stored))
    return Snapshot(values, inline, stored)


def _cancelled(lane: Lane) -> frozenset[int]:
    cancelled: set[int] = set()
    for cancellation in list(lane.cancellations):
        with suppress(UnavailableError):
            cancelled.update(wait_for(cancellation.call.reply))
    return frozenset(cancelled)


def _slice(value: Value, walk: Walk, segments: Sequence[Segment]) -> Iterator[_Part]:
    """The ops behind a value, the latest first, with a free after each value's last use."""
    asked = defaultdict(set, {lane: {value.id} for lane in value.kind.lane.members})
    read: defaultdict[Lane, set[int]] = defaultdict(set)  # by a later op on the same device
    part = None
    for segment, wiring, record in walk.through(segments):
        lane, id = segment.lane, record[OUTPUT]
        if part is None or part.lane is not lane or len(part.entries) > _ENTRIES_PER_CALL:
            yield from [part] if part else []
            part = _Part.on(lane)
        for output in range(id, id + wiring.count):
            if output in read[lane]:
                read[lane].remove(output)
            else:
                part.entries.append(output)
            if output in asked[lane]:
                part.asked.add(output)
        for position, source_lane in wiring.inputs:
            source = record[position]
            if wiring.step.op == RECEIVE:
                asked[source_lane].add(source)
                part.moves.append((id, (source_lane, source)))
            elif source not in read[lane]:
                read[lane].add(source)
                part.entries.append(source)
        if id in segment.imports:
            part.sources[id] = Source(segment.imports[id].ref, renewable=False)
        part.wirings.add(wiring)
        part.entries.append(record)
    yield from [part] if part else []
    for lane in value.kind.lane.members:
        if value.id in walk.wanted[lane]:
            yield _Part.on(lane, value.id)


def _traced_to_host_data(runtime: Runtime, clue: Clue, finder: Finder) -> Clue:
    """A value that could not be replayed is still the culprit if it has no inputs, or is a copy of such."""
    lanes = {lane.device: lane for lane in runtime.sender.lanes}
    device, id = clue.device, clue.rank[1]
    while (record := finder.record(lanes[device].members[0], id)) is not None:
        step = Step.decode(record[STEP])
        if all(role is Role.IMMEDIATE for role in step.roles):
            return clue._replace(device=device, record=record, gap=None)
        if step.op != RECEIVE:
            break
        device, id = step.attrs["source"], record[OPERANDS]
    return clue
