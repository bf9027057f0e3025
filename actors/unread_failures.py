"""One client's root failures that nobody has read."""

import itertools

from eagre.devices.protocol.failures import Failure

CAPACITY = 10_000
_READS_KEPT = 100_000  # more than the log has room for, as a replay reports its failures again


class Ledger:
    """Reports and reads may arrive in either order, and more than once."""

    def __init__(self) -> None:
        self._unread: dict[int, Failure] = {}
        self._read: dict[int, None] = {}  # the most recent, in order
        self._cleared_below = 0
        self._overflow = 0  # unread failures that were only counted

    def __len__(self) -> int:
        return len(self._unread) + self._overflow

    def report(self, failure: Failure) -> None:
        if failure.id in self._read or failure.id in self._unread or failure.id < self._cleared_below:
            return
        self._unread[failure.id] = failure
        if len(self._unread) > CAPACITY:  # the earliest matter most; in a flood, the newcomer is the latest
            late = failure.id > next(itertools.islice(reversed(self._unread), 1, None))
            del self._unread[failure.id if late else max(self._unread)]
            self._overflow += 1

    def mark_read(self, id: int) -> None:
        self._unread.pop(id, None)
        self._read[id] = None
        if len(self._read) > _READS_KEPT:
            del self._read[next(iter(self._read))]

    def unread_ids(self) -> frozenset[int]:
        return frozenset(self._unread)

    def earliest(self, apart_from: frozenset[int] = frozenset()) -> Failure | None:
        ids = self._unread.keys() - apart_from
        return self._unread[min(ids)] if ids else None

    def clear(self, below: int) -> None:
        """Forgets the failures of ops with lower ids, also those not yet reported."""
        self._cleared_below = max(self._cleared_below, below)
        self._unread = {id: failure for id, failure in self._unread.items() if id >= below}
        self._overflow = 0
