"""The provenance log: the batches that were sent, kept as they were sent, within a budget."""

from collections import deque
from typing import NamedTuple

from eagre.devices.instructions import OUTPUT, STEP, Batch, Record, Step

BUDGET_BYTES = 24 * 1024 * 1024  # about a million small ops
_SEGMENT_OVERHEAD = 200


class Segment(NamedTuple):
    below: int  # every id in it is lower
    payload: bytes


class History:
    """Bytes cost the garbage collector nothing and pin no device buffer. Only the sender thread uses this."""

    def __init__(self, budget: int = BUDGET_BYTES) -> None:
        self._budget = budget
        self._segments: deque[Segment] = deque()
        self._bytes = 0
        self._cut = 0  # records with lower ids may be gone
        self._opened: dict[int, Record] = {}  # the segment last searched: a walk stays near it

    def add(self, below: int, payload: bytes) -> None:
        self._segments.append(Segment(below, payload))
        self._bytes += len(payload) + _SEGMENT_OVERHEAD
        while self._bytes > self._budget:
            dropped = self._segments.popleft()
            self._bytes -= len(dropped.payload) + _SEGMENT_OVERHEAD
            self._cut = dropped.below

    def find(self, id: int) -> Record | None:
        """The record of the op that made a value; `None` if it lies beyond the cut."""
        if id < self._cut:
            return None
        segments = (segment for segment in self._segments if id < segment.below)
        while id not in self._opened:
            if (segment := next(segments, None)) is None:
                return None
            self._opened = _records_by_output(segment.payload)
        return self._opened[id]


def _records_by_output(payload: bytes) -> dict[int, Record]:
    records = [entry for entry in Batch.decode(payload).entries if isinstance(entry, tuple)]
    counts = {code: len(Step.decode(code).outputs) for code in {record[STEP] for record in records}}
    return {record[OUTPUT] + offset: record for record in records for offset in range(counts[record[STEP]])}
