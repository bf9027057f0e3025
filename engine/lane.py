"""A client's stream of batches to one device."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from eagre.devices.failures import Failure
from eagre.devices.instructions import OUTPUT, Entry, Record, bundle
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


@dataclass(eq=False)
class Shipment:
    """A value on its way to a device, behind an object reference."""

    ref: Any
    nbytes: int  # 0 if unknown
    origin: "Lane | None" = None  # the device that exported it, and can do so again
    is_upload: bool = False


class Lane:
    """Only the sender thread changes a lane, except that a reader may advance `finished`."""

    def __init__(self, index: int, device: str) -> None:
        self.index = index
        self.device = device
        self.groups: list[Group] = []  # that it is a member of
        self.kernels: dict[str, bytes] = {}  # of the custom ops placed here; any thread may add one
        self.kernel_keys: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by op
        self.defined: set[str] = set()  # the kernels and variants that this epoch has been sent
        self.forgotten: list[str] = []  # kernels whose ops are gone
        self.entries: list[Any] = []  # the next batch
        self.bundled = 0  # the number of entries inside its bundles
        self.imports: dict[int, Shipment] = {}  # what rides with it, by output id
        self.epoch = 0
        self.started = False
        self.losses: dict[int, Failure] = {}  # how each earlier epoch ended
        self.lost_below = 0  # values with lower ids belonged to those epochs
        self.sent = 0
        self.finished = 0  # batches run in order, so one mark tells all
        self._in_flight: deque[tuple[Call, int, int]] = deque()
        self._entries_in_flight = self._bytes_in_flight = 0

    @cached_property
    def is_gpu(self) -> bool:
        return parse_name(self.device).type == "GPU"

    @property
    def members(self) -> tuple["Lane", ...]:
        """The lanes of the devices that run its ops."""
        return (self,)

    @property
    def active(self) -> bool:
        """Whether the device runs, or is about to. Frees alone are no reason to replace a dead one."""
        return self.started or self.has_ops()

    def has_ops(self) -> bool:
        self.catch_up()
        return any(type(entry) is not int for entry in self.entries)

    def add(self, entry: Entry) -> None:
        self.catch_up()
        self.entries.append(entry)

    def receive(self, record: Record, shipment: Shipment) -> None:
        """Adds an op whose value is shipped."""
        self.imports[record[OUTPUT]] = shipment
        self.add(record)

    def catch_up(self) -> None:
        """Takes what its groups have been given, which keeps all its entries in program order."""
        for group in self.groups:
            if group.entries:
                group.spread()

    def loss_of(self, id: int) -> Failure | None:
        """Why a value is gone, if it died with an earlier epoch."""
        return self.losses[self.epoch - 1] if id < self.lost_below else None

    def launch(self, reply: "Reply", payload_bytes: int, *, awaited: bool) -> Call:
        """Notes that the next batch has gone."""
        self.sent += 1
        call = Call(self, self.epoch, self.sent, reply, awaited)
        count, nbytes = len(self.entries) + self.bundled, payload_bytes
        for shipment in self.imports.values():
            nbytes += shipment.nbytes
        self._in_flight.append((call, count, nbytes))
        self._entries_in_flight += count
        self._bytes_in_flight += nbytes
        self.entries.clear()
        self.imports, self.bundled = {}, 0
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


class Group(Lane):
    """Stands for several devices that run the same ops. An id names a value on each of them."""

    def __init__(self, index: int, name: str, members: Sequence[Lane]) -> None:
        super().__init__(index, name)
        self._members = tuple(members)
        self.is_gpu = any(member.is_gpu for member in members)
        for member in members:
            member.groups.append(self)

    @property
    def members(self) -> tuple[Lane, ...]:
        return self._members

    def has_ops(self) -> bool:
        """Never, as it sends no batch of its own."""
        return False

    def spread(self) -> None:
        """Hands its entries to its members."""
        entries = self.entries
        shared = [bundle(entries)] if any(type(entry) is tuple for entry in entries) else entries
        for member in self._members:
            member.entries += shared
            member.bundled += len(entries) - len(shared)
        entries.clear()
