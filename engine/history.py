"""The provenance log: the batches that were sent, kept as they were sent, within a budget."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from eagre.devices.instructions import OUTPUT, STEP, Batch, Record, Step
from eagre.engine.lane import Lane, Shipment

BUDGET_BYTES = 24 * 1024 * 1024  # about a million small ops
_SEGMENT_OVERHEAD = 300
_SHIPMENT_OVERHEAD = 2000  # Ray's own records of an object


class Segment(NamedTuple):
    """A batch, and all that it takes to run it again."""

    lane: Lane
    number: int
    below: int  # every id in it is lower
    payload: bytes
    imports: dict[int, Shipment]  # by the id that each receives
    export: Shipment | None  # what its request gave

    @property
    def weight(self) -> int:
        return len(self.payload) + _SEGMENT_OVERHEAD + _SHIPMENT_OVERHEAD * len(self.imports)


class History:
    """Bytes cost the garbage collector nothing and pin no device buffer. Only the sender thread changes this."""

    def __init__(self, budget: int = BUDGET_BYTES) -> None:
        self.budget = budget
        self.recent: list[Segment] = []  # since the last cut, so they can be run again
        self.recent_weight = 0
        self.pinned = 0  # the bytes of their imports
        self._older: deque[Segment] = deque()  # without their imports, so they can only be read
        self._older_weight = 0
        self._dropped_below = 0  # records with lower ids may be gone
        self._opened: dict[int, Record] = {}  # the segment last searched: a walk stays near it

    def __iter__(self) -> Iterator[Segment]:
        """In the order of sending."""
        return chain(self._older, self.recent)

    def add(self, segment: Segment) -> None:
        self.recent.append(segment)
        self.recent_weight += segment.weight
        for shipment in segment.imports.values():
            self.pinned += shipment.nbytes
        self._trim()

    def cut(self, count: int) -> None:
        """Lets go of what the first `count` recent segments would need to run again."""
        older = [segment._replace(imports={}, export=None) for segment in self.recent[:count]]
        self._older += older
        self._older_weight += sum(segment.weight for segment in older)
        self.recent = self.recent[count:]
        self.recent_weight = sum(segment.weight for segment in self.recent)
        self.pinned = sum(shipment.nbytes for segment in self.recent for shipment in segment.imports.values())
        self._trim()

    def _trim(self) -> None:
        while self._older and self._older_weight + self.recent_weight > self.budget:
            dropped = self._older.popleft()
            self._older_weight -= dropped.weight
            self._dropped_below = dropped.below

    def find(self, id: int) -> Record | None:
        """The record of the op that made a value; `None` if it has been dropped."""
        if id < self._dropped_below:
            return None
        segments = (segment for segment in self if id < segment.below)
        while id not in self._opened:
            if (segment := next(segments, None)) is None:
                return None
            self._opened = _records_by_output(segment.payload)
        return self._opened[id]


def _records_by_output(payload: bytes) -> dict[int, Record]:
    records = [entry for entry in Batch.decode(payload).entries if isinstance(entry, tuple)]
    counts = {code: len(Step.decode(code).outputs) for code in {record[STEP] for record in records}}
    return {record[OUTPUT] + offset: record for record in records for offset in range(counts[record[STEP]])}
