"""Delays a guest's calls to a device until the objects that they import are ready.

All guests of a device share one of its threads. If one waited there, it could be waiting for a call behind it.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import Any, NamedTuple

from eagre.actors.cluster import SLICE_SECONDS, Cluster, Reply
from eagre.devices.protocol.errors import FailedPreconditionError
from eagre.devices.server.imports import Source

_PAUSE_SECONDS = 0.0005  # between an import's arrival and the sending of the call


class HeldReply(Reply):
    """The reply to a call that may not have been sent. Until then, its `ref` is the reply itself."""

    def __init__(self, cluster: Cluster, queue: "HeldCalls") -> None:
        super().__init__(cluster, self)
        self._queue = queue

    def get(self, timeout: float = SLICE_SECONDS) -> Any:
        if not self._is_sent(min(timeout, SLICE_SECONDS)):
            raise Empty
        return super().get(timeout)

    def get_small(self, timeout: float) -> Any:
        return None if self.ref is self else super().get_small(timeout)

    def done(self, timeout: float = 0) -> bool:
        return self._is_sent(timeout) and super().done(timeout)

    def shared_ref(self) -> Any:
        while not self._is_sent(SLICE_SECONDS):
            pass
        return self.ref

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the real reference: a call that mentions this reply is always sent after this one."""
        return _same, (self.ref,)

    def _is_sent(self, timeout: float) -> bool:
        """It waits inside Ray, which then frees this task's CPU: the task that it waits for may need that."""
        end = time.monotonic() + timeout
        while self.ref is self and (remaining := end - time.monotonic()) > 0:
            self._cluster.check()
            awaited = self._queue.awaited
            if awaited is None or awaited.done(remaining):
                time.sleep(_PAUSE_SECONDS)
        return self.ref is not self


def _same(ref: Any) -> Any:
    return ref


def resolved(ref: Any) -> Any:
    """The reference for which a `HeldReply` stands; `None` while there is none."""
    if not isinstance(ref, HeldReply):
        return ref
    return None if ref.ref is ref else ref.ref


class _Held(NamedTuple):
    send: Callable[[], Reply]
    sources: dict[int, Source]
    reply: HeldReply


class HeldCalls:
    """The calls to one device, in order. Only the sender thread uses it; `wake` makes that thread call `release`."""

    def __init__(self, cluster: Cluster, wake: Callable[[], None]) -> None:
        self._cluster, self._wake = cluster, wake
        self._calls: deque[_Held] = deque()
        self.awaited: Reply | None = None  # the import that the first call waits for

    def add(self, send: Callable[[], Reply], sources: dict[int, Source], cancel_below: int) -> Reply:
        """`send` makes the call, which imports `sources`."""
        if not self._calls and not sources:
            return send()
        reply = HeldReply(self._cluster, self)
        self._calls.append(_Held(send, sources, reply))
        if len(self._calls) == 1:
            self.release(cancel_below)
        return reply

    def release(self, cancel_below: int) -> None:
        """Sends the calls that would not wait. The device does not wait for an import that has been cancelled."""
        while self._calls:
            send, sources, reply = self._calls[0]
            for id, source in sources.items():
                if (ref := resolved(source.ref)) is None:
                    return self._watch(source.ref)
                if id >= cancel_below and not self._cluster.reply_of(ref).done():
                    return self._watch(self._cluster.reply_of(ref))
            reply.ref = send().ref
            self._calls.popleft()
        self.awaited = None
        return None

    def abandon(self, answer: Any) -> None:
        """The device has died. `answer` stands for the result of each call that it was never sent."""
        ref = self._cluster.put(answer) if self._calls else None
        while self._calls:
            self._calls.popleft().reply.ref = ref
        self.awaited = None

    def _watch(self, awaited: Reply) -> None:
        def wait() -> None:
            with suppress(FailedPreconditionError):  # the context has been closed
                while self.awaited is awaited:
                    if awaited.done(SLICE_SECONDS):
                        self.awaited = None
                        self._wake()

        if self.awaited is None or self.awaited.ref is not awaited.ref:
            self.awaited = awaited
            self._cluster.in_background(wait)
