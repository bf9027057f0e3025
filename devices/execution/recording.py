"""Times a client's ops on a device, and follows its memory and transfers, while a profile is open."""

from __future__ import annotations

import time
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from eagre.devices.backends.transfers import DIRECTIONS
from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import STEP

if TYPE_CHECKING:  # a client imports this module too, and must start quickly
    from eagre.devices.backends.hardware import Hardware

MAX_SPANS = 200_000  # for the timeline; the totals count every op
_MAX_POINTS = 16_384


class Series:
    """A quantity over time, in bounded memory. Thinning keeps each interval's highest and last value."""

    def __init__(self, now: int, value: int) -> None:
        self.points = [(now, value)]

    @property
    def last(self) -> int:
        return self.points[-1][1]

    def add(self, now: int, value: int) -> None:
        if value != self.points[-1][1]:
            self.points.append((now, value))
            if len(self.points) > _MAX_POINTS:
                self.points = self.thinned(_MAX_POINTS // 8)

    def thinned(self, intervals: int) -> list[tuple[int, int]]:
        first, *later = self.points
        width = (self.points[-1][0] - first[0]) // intervals + 1
        groups = (list(group) for _, group in groupby(later, lambda point: (point[0] - first[0]) // width))
        return [first, *(point for group in groups for point in sorted({max(group, key=itemgetter(1)), group[-1]}))]


class Recording:
    """Times are nanoseconds on this process's clock; adding `offset` gives the time of day."""

    # For older pickles, which have neither.
    backends: Counter[tuple[bytes, str]] = Counter()  # noqa: RUF012
    obstacles: dict[bytes, str] = {}  # noqa: RUF012

    def __init__(self, memory: int) -> None:
        self.end = now = perf_counter_ns()
        self.offset = time.time_ns() - now
        self.steps: dict[bytes, list[int]] = {}  # each one's number, runs, and time less that of the ops inside it
        self.spans = array("q")  # a step's number, the start and the duration, for each run
        self.memory = Series(now, memory)
        self.transferred = {direction: Series(now, 0) for direction in DIRECTIONS}
        self.transfers = dict.fromkeys(DIRECTIONS, 0)
        self.fallbacks: Counter[tuple[str, str, Site | None]] = Counter()  # by fast path, reason and line
        self.backends = Counter()  # the runs of each step in a group, by the back end
        self.obstacles = {}  # what last kept a step's group from running as planned


class Recorder:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._inside = 0  # the time of the ops that the running op has called
        self.recording = Recording(hardware.memory.current)

    def timed(self, plan: Sequence[Any], steps: Any) -> Iterator[Any]:
        """Passes an executor its plan, so an op's time is that until it asks for the next. Groups it times itself."""
        for entry in plan:
            if (op := steps[entry[STEP]] if type(entry) is tuple else getattr(entry, "op", None)) is None:
                yield entry
            else:
                with self.span([op]):
                    yield entry
        self.recording.memory.add(perf_counter_ns(), self._hardware.memory.current)

    @contextmanager
    def span(self, ops: Sequence[Any]) -> Iterator[None]:
        """Times prepared steps that run together, which share their time equally."""
        memory, recording = self._hardware.memory, self.recording
        outer, self._inside, start = self._inside, 0, perf_counter_ns()
        recording.memory.add(start, memory.current)
        try:
            yield
        finally:
            self._hardware.synchronize()
            end, steps = perf_counter_ns(), recording.steps
            share = (end - start) // len(ops)
            for position, op in enumerate(ops):
                totals = steps.get(op.code) or steps.setdefault(op.code, [len(steps), 0, 0])
                totals[1] += 1
                totals[2] += share - self._inside
                if len(recording.spans) < 3 * MAX_SPANS:
                    recording.spans.extend((totals[0], start + position * share, share))
            self._inside = outer + end - start
            recording.memory.add(end, memory.current)

    def timed_works(self, parts: Sequence[Sequence[Any]], bound: Any) -> Iterator[Any]:
        """Like `timed`, for the works of a group, each of which runs some ops."""
        for ops, variant in zip(parts, bound.variants, strict=False):
            if variant.obstacle:
                self.note_obstacle([ops], (), variant.obstacle)
        for ops, work, backend in zip(parts, bound.works, bound.backends, strict=True):
            self.recording.backends.update((op.code, backend.name) for op in ops)
            with self.span(ops):
                yield work

    def note_obstacle(self, parts: Sequence[Sequence[Any]], members: Sequence[int], reason: str) -> None:
        """A group was not run as planned. Of several loops, each is tried again, and may then give its own reason."""
        ops = [op for ops in parts for op in ops]
        for op in [ops[at] for at in members] if members and len(parts) == 1 else ops:
            self.recording.obstacles[op.code] = reason

    def finish(self) -> Recording:
        self.recording.end = perf_counter_ns()
        return self.recording

    def note_transfer(self, direction: str, nbytes: int) -> None:
        series = self.recording.transferred[direction]
        series.add(perf_counter_ns(), series.last + nbytes)
        self.recording.transfers[direction] += 1
