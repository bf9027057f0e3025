"""A device's threads, for work that releases the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue

_Inbox = SimpleQueue[Callable[[], None]]


class _Job:
    """Whoever takes its lock first decides whether it runs: the worker, or the caller who has done its share too."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()
        self.error: BaseException | None = None

    def run(self) -> None:
        with self._lock:
            try:
                if self._work is not None:
                    self._work()
            except BaseException as error:
                self.error = error

    def end(self) -> None:
        with self._lock:
            self._work = None


class Workers:
    def __init__(self) -> None:
        self.count = 1
        self._inboxes: list[_Inbox] = []  # of the threads started so far

    def resize(self, count: int) -> None:
        self.count = count

    def share(self, work: Callable[[Iterator[int]], None], pieces: range) -> None:
        """Calls `work` on this thread and on others, each with an iterator over the pieces that it gets.

        A thread starts on the same part each time, which its cache may still hold. Then it helps the slower ones.
        """
        count, total = min(self.count, len(pieces)), len(pieces)
        parts = [deque(pieces[total * rank // count : total * (rank + 1) // count]) for rank in range(count)]
        jobs = []
        try:
            for rank in range(1, count):  # NumPy keeps its settings in the context, of which each call gets a copy
                jobs.append(job := _Job(partial(copy_context().run, work, _claimed(parts, rank))))
                self._inbox(rank).put(job.run)
            copy_context().run(work, _claimed(parts, 0))
        finally:
            for job in jobs:
                job.end()
        for job in jobs:
            if job.error is not None:
                raise job.error

    def offer(self, work: Callable[[int, int], None], threads: int) -> None:
        """Calls `work(rank, threads)` on so many threads, and waits only for this one, which can do it all alone."""
        for rank in range(1, threads):
            self._inbox(rank).put(partial(work, rank, threads))
        work(0, threads)

    def _inbox(self, rank: int) -> _Inbox:
        while len(self._inboxes) < rank:
            inbox: _Inbox = SimpleQueue()
            threading.Thread(target=_serve, args=(inbox,), name="eagre-worker", daemon=True).start()
            self._inboxes.append(inbox)
        return self._inboxes[rank - 1]


def _serve(inbox: _Inbox) -> None:
    while True:
        inbox.get()()


def _claimed(parts: Sequence[deque[int]], rank: int) -> Iterator[int]:
    for part in (*parts[rank:], *parts[:rank]):
        take = part.popleft if part is parts[rank] else part.pop
        with suppress(IndexError):  # another thread took the last
            while part:
                yield take()
