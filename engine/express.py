"""Lets a reader send its own few ops, which spares a round trip two hand-overs between threads.

Ctrl-C may strike the reader anywhere. So it first notes what it is about to send, and later does all the accounts in
one step. If it never gets there, the sender thread does, and sends the batch again: a device runs no batch twice.
"""

import operator
import threading
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from eagre.devices.instructions import LANE, OUTPUT, Batch, Request
from eagre.engine.flight import Call
from eagre.engine.history import Segment
from eagre.engine.lane import Lane

if TYPE_CHECKING:
    from eagre.engine.sender import Sender

_MAX_ENTRIES = 256


class _Sending(NamedTuple):
    lane: Lane
    taken: int  # entries of the log
    freed: list[int]
    payload: bytes
    has_entries: bool


class Express:
    def __init__(self) -> None:
        self.turn = threading.Lock()  # the sender thread has it while it works
        self.pending: _Sending | None = None

    def send(self, sender: "Sender", lane: Lane, request: Request) -> Call | None:
        """Sends the log with a request, if that is all for one device and needs nothing else."""
        if self.turn.locked():
            return None
        with self.turn:
            log = sender.log[: _MAX_ENTRIES + 1]
            if self.pending or len(log) > _MAX_ENTRIES or sender.closed or not lane.is_up_to_date():
                return None
            entries, freed = lane.entries.copy(), []
            for entry in log:
                record = entry if type(entry) is tuple else getattr(entry, "record", None)
                if record is None or record[LANE] != lane.index:
                    return None
                if entry is not record:
                    freed.append(entry := record[OUTPUT])
                entries.append(entry)
            sender.cluster.check()
            payload = Batch(sender.client, lane.sent + 1, entries, request).encode()
            self.pending = _Sending(lane, len(log), freed, payload, bool(entries))
            return self.finish(sender)

    def finish(self, sender: "Sender") -> Call | None:
        """Sends what is pending. The sender thread calls this before anything else."""
        if self.pending is None:
            return None
        (lane, taken, freed, payload, has_entries), history = self.pending, sender.history
        call = Call(lane, lane.flight, lane.sent + 1, sender.cluster.run(lane.device, payload, {}))
        steps: list[tuple[Any, ...]] = [
            (operator.delitem, sender.log, slice(taken)),
            *[(sender.live.pop, id, None) for id in freed],
            (lane.entries.clear,),
            (setattr, lane, "sent", call.number),
            (lane.flight.calls.append, (call, 0, 0, None)),
            (setattr, self, "pending", None),
        ]
        if has_entries:
            segment = Segment(lane, call.number, next(sender.ids), payload, {}, None)
            steps.append((history.recent.append, segment))
            steps.append((setattr, history, "recent_weight", history.recent_weight + segment.weight))
        list(starmap(operator.call, steps))  # one call into C, which no signal handler interrupts
        return call
