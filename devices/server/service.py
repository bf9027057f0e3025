"""All that a device does for its clients, apart from how their calls reach it."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from eagre.devices.backends.hardware import Hardware
from eagre.devices.execution.executor import Executor
from eagre.devices.execution.progress import Progress
from eagre.devices.execution.recording import Recording
from eagre.devices.protocol.answers import pack
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.instructions import Batch, Request
from eagre.devices.protocol.network import Network
from eagre.devices.server.imports import Renewal, Source
from eagre.devices.server.replay import Replay
from eagre.devices.server.search_messages import SearchRequest
from eagre.devices.server.snapshots import Snapshot
from eagre.devices.server.stream import Stream

CONTROL_METHODS: list[str] = []
_Method = TypeVar("_Method", bound=Callable[..., Any])


def control(method: _Method) -> _Method:
    """Marks a method that is answered on a second thread, even while a kernel runs. The others run in order."""
    CONTROL_METHODS.append(method.__name__)
    return method


class Service:
    def __init__(
        self, hardware: Hardware, network: Network, owner: str, progress: Progress, loss: Failure | None
    ) -> None:
        """`progress` records the `owner`'s work. `loss` stands for every value that died with an earlier epoch."""
        self._hardware, self._network, self._owner, self._progress, self._loss = (
            hardware,
            network,
            owner,
            progress,
            loss,
        )
        self._streams: dict[str, Stream] = {}
        self._threads = 1

    def run(self, payload: bytes, sources: dict[int, Source] | None = None) -> Any:
        """Runs a batch. References are nested, so that Ray neither waits for them nor skips the call for them."""
        batch = Batch.decode(payload)
        return pack(self._stream(batch.client).run(batch, sources or {}), batch.request)

    def restore(self, client: str, snapshot: Snapshot) -> None:
        self._stream(client).restore(snapshot)

    def replay(self, client: str, replay: Replay, sources: dict[int, Source]) -> Any:
        return self._stream(client).replay(replay, sources)

    def record(self, client: str, on: bool) -> Recording | None:
        return self._stream(client).record(on)

    def search(self, client: str, request: SearchRequest) -> Any:
        return pack(self._stream(client).search(request), Request("search"))

    def end_search(self, client: str, ticket: int) -> None:
        self._stream(client).searches.pop(ticket, None)

    def share_cores(self, share: int) -> None:
        """Only ever on the thread that runs batches: threadpoolctl ignores all but the first that sets a limit."""
        from threadpoolctl import threadpool_limits  # here, as importing it changes the environment

        # Ray gives an actor without CPUs a single thread.
        self._threads = max(1, len(os.sched_getaffinity(0)) // share)
        threadpool_limits(self._threads)
        self._hardware.workers.resize(self._threads)

    @control
    def answer_early(self, client: str, number: int, request: Request) -> Any:
        return pack(self._stream(client).answer_early(number, request), request)

    @control
    def holds(self, client: str, id: int) -> bool:
        return self._stream(client).holds(id)

    @control
    def running(self, client: str) -> int:
        """The id of the op that is running; negative if there is none."""
        return self._stream(client).executor.progress.running[0]

    @control
    def cancel(self, client: str, below: int) -> None:
        self._stream(client).cancel(below)

    @control
    def stop_call(self, failure: Failure) -> None:
        self._stream(failure.client).stop_call(failure)

    @control
    def renew(self, client: str, renewals: dict[int, Renewal]) -> None:
        self._stream(client).imports.renewals.update(renewals)

    @control
    def attach(self, scheduler: Any) -> None:
        """Tells a new scheduler what its predecessor knew of this device's failures."""
        self._network.attach(scheduler)
        for stream in list(self._streams.values()):
            if known := (*stream.unread(), *stream.executor.joint_calls.stopped.copy().values()):
                self._network.report(known)

    @control
    def died_during_replay(self) -> bool:
        return self._progress.died_during_replay()

    @control
    def health(self) -> dict[str, int]:
        return {"pid": os.getpid(), "threads": self._threads, **self._hardware.memory.stats()}

    def _stream(self, client: str) -> Stream:
        if client not in self._streams:
            progress = self._progress if client == self._owner else Progress.blank()
            self._streams.setdefault(
                client, Stream(Executor(client, self._hardware, self._loss), self._network, progress)
            )
        return self._streams[client]
