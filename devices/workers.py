"""A device's threads, for work that releases the GIL."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context


class Workers:
    def __init__(self) -> None:
        self.count = 1
        self._pool: ThreadPoolExecutor | None = None

    def resize(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count - 1, "eagre-worker") if count > 1 else None

    def share(self, work: Callable[[Iterator[int]], None], pieces: range) -> None:
        """Calls `work` on this thread and on others. All draw on one iterator, so a slow thread just does less."""
        unclaimed, pool = iter(list(pieces)), self._pool
        others = range(min(self.count, len(pieces)) - 1)
        # The context holds NumPy's error state.
        helpers = [pool.submit(copy_context().run, work, unclaimed) for _ in others] if pool else []
        try:
            work(unclaimed)
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()
