"""The batches that one process of a device has been sent and has not finished."""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from eagre.actors.cluster import Reply
    from eagre.engine.client.queues import DeviceQueue

# Past any of these bounds on what is in flight, the caller waits.
MAX_BATCHES = 512
MAX_ENTRIES = 65_536
MAX_BYTES = 1 << 30


class Call(NamedTuple):
    """A batch in flight."""

    queue: "DeviceQueue"
    in_flight: "InFlight"
    number: int
    reply: "Reply"
    awaited: bool = True  # it ends with a request, so someone else will look at its reply

    @property
    def is_stale(self) -> bool:
        """Whether the process that it went to has been given up."""
        return self.in_flight is not self.queue.in_flight

    def note_answer(self) -> None:
        self.in_flight.finished = max(self.in_flight.finished, self.number)


class InFlight:
    """Only the sender thread changes it, except that a reader may advance `finished`."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.finished = 0  # batches run in order, so one mark tells all
        self.calls: deque[tuple[Call, int, int, object]] = deque()
        self._entries = self._bytes = 0

    def add(self, call: Call, entries: int, nbytes: int, sources: object = None) -> Call:
        """`sources` are the references that the device borrows, which must outlive the call."""
        self.calls.append((call, entries, nbytes, sources))
        self._entries += entries
        self._bytes += nbytes
        return call

    def retire(self, *, ask: bool) -> Call | None:
        """Forgets finished batches, whose replies may hold memory. With `ask`, it asks Ray which they are.

        Returns the last of them whose outcome nobody knows.
        """
        unseen = None
        while self.calls:
            call, entries, nbytes, _ = self.calls[0]
            if call.number > self.finished:
                if not (ask and call.reply.done()):
                    break
                unseen = unseen if call.awaited else call
            self.calls.popleft()
            self._entries -= entries
            self._bytes -= nbytes
        return unseen

    def oldest(self) -> Call | None:
        self.retire(ask=True)
        return self.calls[0][0] if self.calls else None

    def blocker(self) -> Call | None:
        """The batch to wait for before issuing more, if too much is in flight."""
        if self._over_bounds():
            self.retire(ask=True)
        return self.calls[0][0] if self._over_bounds() else None

    def _over_bounds(self) -> bool:
        count = len(self.calls)
        return count > 1 and (count > MAX_BATCHES or self._entries > MAX_ENTRIES or self._bytes > MAX_BYTES)
