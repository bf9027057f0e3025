"""Lets a reader send its own few ops, which spares a round trip two hand-overs between threads.

Ctrl-C may strike the reader anywhere. So it first notes what it is about to send, and later does all the accounts in
one step. If it never gets there, the sender thread does, and sends the batch again: a device runs no batch twice.
"""

import operator
import threading
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from eagre.devices.protocol.instructions import OUTPUT, QUEUE, Batch, Request
from eagre.engine.client.history import Segment
from eagre.engine.client.in_flight import Call
from eagre.engine.client.queues import DeviceQueue

if TYPE_CHECKING:
    from eagre.engine.client.sender import Sender

_MAX_ENTRIES = 256


class _Sending(NamedTuple):
    queue: DeviceQueue
    taken: int  # entries of the log
    freed: list[int]
    payload: bytes
    has_entries: bool


class InlineSender:
    def __init__(self) -> None:
        self.turn = threading.Lock()  # the sender thread has it while it works
        self.pending: _Sending | None = None

    def send(self, sender: "Sender", queue: DeviceQueue, request: Request) -> Call | None:
        """Sends the log with a request, if that is all for one device and needs nothing else."""
        if self.turn.locked():
            return None
        with self.turn:
            log = sender.log[: _MAX_ENTRIES + 1]
            if self.pending or len(log) > _MAX_ENTRIES or sender.closed or not queue.is_up_to_date():
                return None
            entries, freed = queue.entries.copy(), []
            for entry in log:
                record = entry if type(entry) is tuple else getattr(entry, "record", None)
                if record is None or record[QUEUE] != queue.index:
                    return None
                if entry is not record:
                    freed.append(entry := record[OUTPUT])
                entries.append(entry)
            sender.cluster.check()
            payload = Batch(sender.client, queue.sent + 1, entries, request).encode()
            self.pending = _Sending(queue, len(log), freed, payload, bool(entries))
            return self.finish(sender)

    def finish(self, sender: "Sender") -> Call | None:
        """Sends what is pending. The sender thread calls this before anything else."""
        if self.pending is None:
            return None
        (queue, taken, freed, payload, has_entries), history = self.pending, sender.history
        call = Call(queue, queue.in_flight, queue.sent + 1, sender.cluster.run(queue.device, payload, {}))
        steps: list[tuple[Any, ...]] = [
            (operator.delitem, sender.log, slice(taken)),
            *[(sender.live.pop, id, None) for id in freed],
            (queue.entries.clear,),
            (setattr, queue, "sent", call.number),
            (queue.in_flight.calls.append, (call, 0, 0, None)),
            (setattr, self, "pending", None),
        ]
        if has_entries:
            segment = Segment(queue, call.number, next(sender.ids), payload, {}, None)
            steps.append((history.recent.append, segment))
            steps.append((setattr, history, "recent_weight", history.recent_weight + segment.weight))
        list(starmap(operator.call, steps))  # one call into C, which no signal handler interrupts
        return call
