"""Cuts the log before it outgrows its budgets. With recovery on, each cut is a checkpoint.

All devices are asked for their values at one point of the program, between two jobs. No move is under way across
that point, so a device needs only its own part and its own later batches.
"""

import logging
import time
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import Any, NamedTuple

from eagre.devices.memory.allocator import format_bytes
from eagre.devices.protocol import variants
from eagre.devices.protocol.errors import CancelledError, ResourceExhaustedError, UnavailableError
from eagre.devices.protocol.instructions import Request
from eagre.devices.server.snapshots import Known, Snapshot, View
from eagre.engine.base.deadlines import NO_ANSWER, wait_for
from eagre.engine.client.device_manager import DeviceManager
from eagre.engine.client.queues import Call, DeviceQueue
from eagre.engine.client.sender import Backpressure, Sender

MAX_PINNED_BYTES = 2 << 30
_STORE_SHARE = 4  # the log, the checkpoint and the next checkpoint may each fill this part of the object store
_BUSY_SECONDS = 300  # of work between checkpoints, and so about the most that a replay repeats
_TIMEOUT_SECONDS = 10  # one slow device holds up a caller with a full log no longer than this
_logger = logging.getLogger("eagre")


class Part(NamedTuple):
    """One device's part of a checkpoint that is being taken."""

    call: Call
    uploads: dict[int, Any]  # the references that the client holds anyway, by key
    kernels: dict[str, bytes]


class Attempt(NamedTuple):
    segments: int  # how many of the log's segments it replaces
    parts: list[Part]
    began: float
    below: int  # the keys of the moves before it are lower


class Checkpoints:
    """For the sender thread, except that the values are copied on a thread of their own."""

    def __init__(self, sender: Sender, manager: DeviceManager, *, keeps_values: bool) -> None:
        self._sender, self._manager, self._keeps_values = sender, manager, keeps_values
        self._attempt: Attempt | None = None
        self._paused = False  # after a failed attempt, until the next health check has looked for its cause
        self._uploads: dict[DeviceQueue, frozenset[int]] = {}  # the keys in the checkpoint that are uploads
        self._busy = 0.0
        self._shares: defaultdict[DeviceQueue, float] = defaultdict(float)  # how much of the log each device fills
        self._counted = 0  # the segments in those shares
        self._warned = False
        self._releases: deque[tuple[list[Call], int]] = deque()  # cuts without values, until the devices reach them
        self._kept: dict[DeviceQueue, int] = {}  # the bytes that devices have said they keep for their peers
        self._kept_asked: dict[DeviceQueue, Call] = {}
        self._checked = 0  # the segments whose moves have been looked at
        self.pinned_budget = MAX_PINNED_BYTES

    def periodic_check(self, elapsed: float) -> None:
        """Updates the sizes and times that are too slow to measure after every batch."""
        sender, self._paused = self._sender, False
        if self._keeps_values and any(queue.in_flight.calls for queue in sender.queues):
            self._busy += elapsed
        if sender.history.recent:
            sender.history.measure(sender.cluster.sizes)
            self.pinned_budget = min(MAX_PINNED_BYTES, self._manager.store_bytes() // _STORE_SHARE)
        self._measure_moves()
        while self._releases and all(call.is_stale or call.reply.done() for call in self._releases[0][0]):
            self._release(self._releases.popleft()[1])

    def _measure_moves(self) -> None:
        """Only the senders know the sizes of moves whose specs lack them."""
        recent = self._sender.history.recent
        unsized = {segment.queue for segment in recent[self._checked :] if segment.traffic.has_unknown_size}
        self._checked, senders = len(recent), {peer for queue in unsized for peer in queue.peers}
        for queue, call in list(self._kept_asked.items()):
            if call.reply.done():
                with suppress(Empty, UnavailableError):
                    self._kept[queue] = call.reply.get()
                if self._kept_asked.pop(queue).number > queue.in_flight.finished:  # it may not have sent them yet
                    senders.add(queue)
        for queue in senders - self._kept_asked.keys():
            if queue.started:
                last = queue.in_flight.calls[-1][0].number if queue.in_flight.calls else 0
                reply = queue.channel.control("kept_bytes", self._sender.client)
                self._kept_asked[queue] = Call(queue, queue.in_flight, last, reply)

    def _release(self, below: int) -> None:
        """Lets the devices drop what they have sent each other, which no replay will need."""
        for queue in self._sender.queues:
            if queue.peers and queue.started:
                queue.channel.control("release", self._sender.client, below)

    def _cut(self, segments: int, checkpoint: dict[DeviceQueue, Snapshot]) -> None:
        self._sender.history.cut(segments, checkpoint)
        self._kept, self._kept_asked, self._checked = {}, {}, 0

    def poll(self) -> None:
        if not (self._attempt or self._paused) and (self._fullness() > 1 / 2 or self._busy > _BUSY_SECONDS):
            self.begin()

    def backpressure(self) -> Backpressure:
        """A pause for the devices that have filled the log, while it is nearly full and its cut is under way."""
        attempt, history = self._attempt, self._sender.history
        if not attempt or self._fullness() <= 3 / 4 or time.monotonic() > attempt.began + _TIMEOUT_SECONDS:
            return {}
        for segment in history.recent[self._counted :]:
            self._shares[segment.queue] += max(segment.weight / history.budget, segment.pinned / self.pinned_budget)
        self._counted = len(history.recent)
        allowance = 1 / 4 / len(self._shares)  # so the devices that go on fit in the last quarter together
        return {queue: partial(time.sleep, 0.005) for queue, share in self._shares.items() if share > allowance}

    def _fullness(self) -> float:
        history = self._sender.history
        pinned = max(history.pinned, sum(self._kept.values()))
        return max(history.recent_weight / history.budget, pinned / self.pinned_budget)

    def begin(self) -> None:
        sender = self._sender
        sender.flush()
        self._busy = 0.0
        if not self._keeps_values:
            self._cut(len(sender.history.recent), {})
            for queue in sender.queues:
                queue.cancellations = []
            if calls := [sender.send(queue) for queue in sender.queues if queue.peers and queue.started]:
                self._releases.append((calls, next(sender.ids)))
            return
        queues = [queue for queue in sender.queues if queue.started]
        room = self._room() // max(len(queues), 1)
        parts = [self._ask(queue, room) for queue in queues]
        self._shares.clear()
        self._counted = 0
        self._attempt = Attempt(len(sender.history.recent), parts, time.monotonic(), next(sender.ids))
        sender.cluster.in_background(partial(self._copy_snapshots, self._attempt))

    def abandon(self) -> None:
        """Drops the attempt after a device's death. The last checkpoint and the log remain valid."""
        self._attempt = None

    def _room(self) -> int:
        return self._manager.store_bytes() // _STORE_SHARE

    def _ask(self, queue: DeviceQueue, room: int) -> Part:
        history = self._sender.history
        uploads = {
            id: transfer.ref
            for segment in history.replayable(queue)
            for id, transfer in segment.imports.items()
            if transfer.is_upload
        }
        places = {}
        if (last := history.checkpoint.get(queue)) is not None:
            places = {id: (view.key, view.offset) for id, view in last.values.items() if _is_saved(view, last)}  # type: ignore[union-attr]
            uploads |= {key: last.stored[key] for key in self._uploads[queue]}
        call = self._sender.send(queue, Request("snapshot", (Known(places, frozenset(uploads)), room)))
        kernels = {key: code for key, code in (queue.kernels | variants.shipped).items() if key in queue.defined}
        return Part(call, uploads, kernels)

    def _copy_snapshots(self, attempt: Attempt) -> None:
        """Copies the devices' buffers into objects of this process, on this node, which outlive any other."""
        snapshots: list[Snapshot] | None = []
        try:
            for part in attempt.parts:
                snapshot = wait_for(part.call.reply, while_=lambda: self._attempt is attempt)
                part.call.note_answer()
                # Or it would pin every buffer until the last is copied.
                part.call.reply.release()  # type: ignore[union-attr]
                for key in list(snapshot.stored):
                    self._copy_here(snapshot.stored, key, attempt)
                snapshots.append(snapshot)  # type: ignore[union-attr]
        except (*NO_ANSWER, CancelledError):  # a device died, or the context was closed
            snapshots = None
        finally:
            self._sender.post(partial(self._complete, attempt, snapshots))

    def _copy_here(self, stored: dict[int, Any], key: int, attempt: Attempt) -> None:
        cluster = self._sender.cluster
        data = wait_for(cluster.reply_of(stored.pop(key)), while_=lambda: self._attempt is attempt)
        try:
            stored[key] = cluster.guarded(cluster.put, data)
        except ResourceExhaustedError:  # `_warn_of_unsaved` will say so
            return

    def _complete(self, attempt: Attempt, snapshots: list[Snapshot] | None) -> None:
        if attempt is not self._attempt:
            return
        self._attempt = None
        if snapshots is None or len(snapshots) < len(attempt.parts):
            self._paused = True
            return
        history, checkpoint = self._sender.history, {}
        for part, snapshot in zip(attempt.parts, snapshots, strict=True):
            queue = part.call.queue
            whole = checkpoint[queue] = _merged(history.checkpoint.get(queue), snapshot, part)
            self._uploads[queue] = frozenset(whole.stored.keys() & part.uploads.keys())
            queue.cancellations = [later for later in queue.cancellations if later.call.number > part.call.number]
            queue.stopped = {}  # a death would have ended this attempt, so they are all from before it
            self._warn_of_unsaved(queue, whole)
        self._cut(attempt.segments, checkpoint)
        self._release(attempt.below)

    def _warn_of_unsaved(self, queue: DeviceQueue, snapshot: Snapshot) -> None:
        unsaved = sum(isinstance(view, View) and not _is_saved(view, snapshot) for view in snapshot.values.values())
        if unsaved and not self._warned:
            self._warned = True
            _logger.warning(
                "eagre: %d of the tensors on %s would not survive its death, as they do not fit in a checkpoint. "
                "That may take %s, a quarter of Ray's object store, shared among the devices. The program goes on",
                *(unsaved, queue.device, format_bytes(self._room())),
            )


def _is_saved(view: object, snapshot: Snapshot) -> bool:
    return isinstance(view, View) and (view.key in snapshot.inline or view.key in snapshot.stored)


def _merged(last: Snapshot | None, latest: Snapshot, part: Part) -> Snapshot:
    """A whole snapshot, from what a device found new and what is still alive of the last."""
    last = last or Snapshot({}, {}, {})
    values = {id: view or last.values[id] for id, view in latest.values.items()}
    keys = {view.key for view in values.values() if isinstance(view, View)}
    inline = {key: data for key, data in (last.inline | latest.inline).items() if key in keys}
    stored = {key: ref for key, ref in (last.stored | part.uploads | latest.stored).items() if key in keys}
    return Snapshot(values, inline, stored, latest.unread, part.kernels)
