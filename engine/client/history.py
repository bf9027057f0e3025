"""The provenance log: the batches that were sent, within a budget. A *cut* ends the part that can be replayed."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from eagre.devices.protocol.instructions import OUTPUT, STEP, Batch, Record, Step
from eagre.devices.server.snapshots import Snapshot
from eagre.engine.client.queues import DeviceQueue, Traffic, Transfer

BUDGET_BYTES = 24 * 1024 * 1024  # about a million small ops
_SEGMENT_OVERHEAD = 300
_TRANSFER_OVERHEAD = 2000  # Ray's own records of an object
_MESSAGE_OVERHEAD = 200  # what a device needs to keep a value that it has sent
_UNKNOWN_BYTES = 4 << 20  # the assumed size of an import, until Ray knows it


class Segment(NamedTuple):
    """A batch, and all that it takes to run it again."""

    queue: DeviceQueue
    number: int
    below: int  # every id in it is lower
    payload: bytes
    imports: dict[int, Transfer]  # by the id that each receives
    traffic: Traffic

    @property
    def weight(self) -> int:
        overhead = _TRANSFER_OVERHEAD * len(self.imports) + _MESSAGE_OVERHEAD * self.traffic.receives
        return len(self.payload) + _SEGMENT_OVERHEAD + overhead

    @property
    def pinned(self) -> int:
        """The bytes of its imports, and of what other devices keep for it."""
        return self.traffic.nbytes + sum(transfer.nbytes or _UNKNOWN_BYTES for transfer in self.imports.values())


class History:
    """Batches stay encoded, so the garbage collector never visits them. Only the sender thread changes this."""

    def __init__(self, budget: int = BUDGET_BYTES) -> None:
        self.budget = budget
        self.recent: list[Segment] = []  # since the last cut, so they can be run again
        self.recent_weight = 0
        self.pinned = 0  # the bytes of their imports and moves
        self.checkpoint: dict[DeviceQueue, Snapshot] = {}  # each device's values at that cut, if recovery is on
        self._unmeasured: list[Transfer] = []
        self._older: deque[Segment] = deque()  # without their imports, so they can only be read
        self._older_weight = 0
        self._dropped_below = 0  # records with lower ids may be gone
        self._opened: dict[int, Record] = {}  # the segment last searched, as the next search is often near it

    def __iter__(self) -> Iterator[Segment]:
        """In the order of sending."""
        return chain(self._older, self.recent)

    def add(self, segment: Segment) -> None:
        self.recent.append(segment)
        self.recent_weight += segment.weight
        self._pin(segment)
        self._trim()

    def _pin(self, segment: Segment) -> None:
        self.pinned += segment.traffic.nbytes
        for transfer in segment.imports.values():
            self.pinned += transfer.nbytes or _UNKNOWN_BYTES
            if not transfer.nbytes:
                self._unmeasured.append(transfer)

    def measure(self, sizes: Callable[[Sequence[Any]], Sequence[int]]) -> None:
        """Learns the sizes of the imports whose specs lack them. `sizes` gives 0 for a size that it does not know."""
        if unmeasured := self._unmeasured:
            for transfer, size in zip(unmeasured, sizes([transfer.ref for transfer in unmeasured]), strict=True):
                transfer.nbytes = size
                self.pinned += size and size - _UNKNOWN_BYTES
            self._unmeasured = [transfer for transfer in unmeasured if not transfer.nbytes]

    def replayable(self, queue: DeviceQueue) -> list[Segment]:
        """What a device has been sent since its part of the checkpoint."""
        return [segment for segment in self.recent if segment.queue is queue and segment.number > queue.lost_batches]

    def cut(self, count: int, checkpoint: dict[DeviceQueue, Snapshot]) -> None:
        """Releases what the first `count` recent segments would need to run again."""
        older = [segment._replace(imports={}) for segment in self.recent[:count]]
        self._older += older
        self._older_weight += sum(segment.weight for segment in older)
        self.recent = self.recent[count:]
        self.recent_weight = sum(segment.weight for segment in self.recent)
        self.checkpoint, self.pinned, self._unmeasured = checkpoint, 0, []
        for segment in self.recent:
            self._pin(segment)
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
            self._opened = records_by_output(segment.payload)
        return self._opened[id]


def records_by_output(payload: bytes) -> dict[int, Record]:
    records = [entry for entry in Batch.decode(payload).entries if isinstance(entry, tuple)]
    counts = {code: len(Step.decode(code).outputs) for code in {record[STEP] for record in records}}
    return {record[OUTPUT] + offset: record for record in records for offset in range(counts[record[STEP]])}
