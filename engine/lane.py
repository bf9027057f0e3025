"""A client's stream of batches to one device."""

import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from eagre.devices.failures import Failure
from eagre.devices.instructions import Entry
from eagre.devices.names import parse_name

if TYPE_CHECKING:
    from eagre.actors.cluster import Reply

# Past any of these bounds on what is in flight, the caller waits.
MAX_BATCHES = 512
MAX_ENTRIES = 65_536
MAX_BYTES = 1 << 30


class Call(NamedTuple):
    """A batch in flight."""

    lane: "Lane"
    epoch: int
    number: int
    reply: "Reply"
    awaited: bool = True  # it ends with a request, so someone else will look at its reply


class Lane:
    """Only the sender thread changes a lane, except that a reader may advance `finished`."""

    def __init__(self, index: int, device: str) -> None:
        self.index = index
        self.device = device
        self.is_gpu = parse_name(device).type == "GPU"
        self.kernels: dict[str, bytes] = {}  # of the custom ops placed here; any thread may add one
        self.kernel_keys: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by op
        self.defined: set[str] = set()  # the kernels and variants that this epoch has been sent
        self.entries: list[Entry] = []  # the next batch
        self.refs: dict[int, Any] = {}  # the object references that ride with it, by output id
        self.ref_bytes = 0
        self.epoch = 0
        self.started = False
        self.losses: dict[int, Failure] = {}  # how each earlier epoch ended
        self.lost_below = 0  # values with lower ids belonged to those epochs
        self.sent = 0
        self.finished = 0  # batches run in order, so one mark tells all
        self._in_flight: deque[tuple[Call, int, int]] = deque()
        self._entries_in_flight = self._bytes_in_flight = 0

    @property
    def active(self) -> bool:
        """Whether the device runs, or is about to. Frees alone are no reason to replace a dead one."""
        return self.started or self.has_ops()

    def has_ops(self) -> bool:
        return any(type(entry) is tuple for entry in self.entries)

    def loss_of(self, id: int) -> Failure | None:
        """Why a value is gone, if it died with an earlier epoch."""
        return self.losses[self.epoch - 1] if id < self.lost_below else None

    def launch(self, reply: "Reply", payload_bytes: int, *, awaited: bool) -> Call:
        """Notes that the next batch has gone."""
        self.sent += 1
        call = Call(self, self.epoch, self.sent, reply, awaited)
        nbytes = payload_bytes + self.ref_bytes
        self._in_flight.append((call, len(self.entries), nbytes))
        self._entries_in_flight += len(self.entries)
        self._bytes_in_flight += nbytes
        self.entries.clear()
        self.refs, self.ref_bytes = {}, 0
        return call

    def retire(self, *, ask: bool) -> Call | None:
        """Forgets finished batches, whose replies may hold memory. With `ask`, it asks Ray which they are.

        Returns the last of them whose outcome nobody knows.
        """
        unseen = None
        while self._in_flight:
            call, entries, nbytes = self._in_flight[0]
            if call.number > self.finished:
                if not (ask and call.reply.done()):
                    break
                unseen = unseen if call.awaited else call
            self._in_flight.popleft()
            self._entries_in_flight -= entries
            self._bytes_in_flight -= nbytes
        return unseen

    def queued(self) -> int:
        self.retire(ask=True)
        return len(self._in_flight)

    def blocker(self) -> Call | None:
        """The batch to wait for before issuing more, if too much is in flight."""
        if self._over_bounds():
            self.retire(ask=True)
        return self._in_flight[0][0] if self._over_bounds() else None

    def _over_bounds(self) -> bool:
        return len(self._in_flight) > 1 and (
            len(self._in_flight) > MAX_BATCHES
            or self._entries_in_flight > MAX_ENTRIES
            or self._bytes_in_flight > MAX_BYTES
        )
