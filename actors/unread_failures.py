"""One client's root failures that nobody has read.

An endless loop of failing ops must not fill the memory. So only the earliest failures are kept whole. Of later ones
the id is kept, which is enough to tell when they are read, and of still later ones only their number.
"""

import itertools
from array import array
from bisect import bisect_left

from eagre.devices.protocol.errors import OpError
from eagre.devices.protocol.failures import Failure

CAPACITY = 10_000  # failures kept whole
ID_CAPACITY = 1_000_000
_READS_KEPT = 100_000  # more than the log has room for, as a replay reports its failures again
_COUNTED = -1  # the id that stands for all failures of which only the number is known


class UnreadFailures:
    """Reports and reads may arrive in either order, and more than once."""

    def __init__(self) -> None:
        self._client = ""
        self._whole: dict[int, Failure] = {}
        self._ids = array("q")  # sorted
        self._counted = 0
        self._last_counted = 0  # the highest id among those
        self._read: dict[int, None] = {}  # the most recent, in order
        self._cleared_below = 0

    def __len__(self) -> int:
        return len(self._whole) + len(self._ids) + self._counted

    def report(self, failure: Failure) -> None:
        id = failure.id
        if id in self._read or id in self._whole or id < self._cleared_below or self._position(id) is not None:
            return
        self._client, self._whole[id] = failure.client, failure
        if len(self._whole) > CAPACITY:
            # Drop the latest. It is almost always the new one, which saves a search.
            latest = id if id > next(itertools.islice(reversed(self._whole), 1, None)) else max(self._whole)
            del self._whole[latest]
            if len(self._ids) < ID_CAPACITY:
                self._ids.insert(bisect_left(self._ids, latest), latest)
            else:
                self._counted, self._last_counted = self._counted + 1, max(self._last_counted, latest)

    def mark_read(self, id: int) -> None:
        if id == _COUNTED:
            self._counted = 0
            return
        self._whole.pop(id, None)
        if (position := self._position(id)) is not None:
            del self._ids[position]
        self._read[id] = None
        if len(self._read) > _READS_KEPT:
            del self._read[next(iter(self._read))]

    def ids(self) -> frozenset[int]:
        return frozenset(itertools.chain(self._whole, self._ids, [_COUNTED] if self._counted else []))

    def ids_to_keep(self) -> frozenset[int]:
        """The failures that devices keep for a new scheduler: those kept whole here, and one to stand for the rest."""
        return frozenset(itertools.chain(self._whole, self._ids[-1:]))

    def earliest(self, apart_from: frozenset[int] = frozenset()) -> Failure | None:
        """The earliest of those kept whole, else a failure that says how many others there are."""
        if ids := self._whole.keys() - apart_from:
            return self._whole[min(ids)]
        for id in self._ids:
            if id not in apart_from:
                return self._without_details(id, "an op")
        if self._counted and _COUNTED not in apart_from:
            return self._without_details(_COUNTED, f"{self._counted:,} more ops")
        return None

    def clear(self, below: int) -> None:
        """Forgets the failures of ops with lower ids, also those not yet reported."""
        self._cleared_below = max(self._cleared_below, below)
        self.take(below)

    def take(self, below: int) -> tuple[Failure, int] | None:
        """Removes the failures of ops with lower ids. Returns the earliest and their number, if there were any."""
        whole, end = [id for id in self._whole if id < below], bisect_left(self._ids, below)
        counted = self._counted if self._last_counted < below else 0
        if not (count := len(whole) + end + counted):
            return None
        earliest = self._whole[min(whole)] if whole else self._without_details(_COUNTED, "an op")
        for id in whole:
            self.mark_read(id)
        del self._ids[:end]
        self._counted -= counted
        return earliest, count

    def _position(self, id: int) -> int | None:
        position = bisect_left(self._ids, id)
        return position if position < len(self._ids) and self._ids[position] == id else None

    def _without_details(self, id: int, subject: str) -> Failure:
        message = (
            f"{subject} failed while {CAPACITY:,} earlier failures were unread, so the details were not kept. "
            "Reading a failed op's result still raises its own error"
        )
        return Failure(self._client, id, OpError, message)
