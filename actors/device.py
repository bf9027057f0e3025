"""The device actor. Batches run in order on one thread, while another answers control calls."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray

from eagre.actors.scheduler_state import OpsFailed
from eagre.devices.answers import pack
from eagre.devices.dtypes import as_dtype
from eagre.devices.errors import OpError, UnavailableError
from eagre.devices.executor import Executor, cancelled
from eagre.devices.failures import Failure
from eagre.devices.instructions import Batch, Request
from eagre.devices.kernels import numpy_kernels
from eagre.devices.memory import Memory
from eagre.devices.stream import Stream

_POLL_SECONDS = 0.05  # how soon a wait for a value notices a cancellation
_REPORT_SECONDS = 5


class DeviceOptions(NamedTuple):
    memory_limit: int | None
    share: int  # the number of CPU devices that share this node's cores
    loss: Failure | None  # what became of the values of the epoch before


class Device:
    def __init__(self, options: DeviceOptions, scheduler: Any) -> None:
        self._options = options
        self._scheduler = scheduler
        self._kernels = numpy_kernels()
        self._memory = Memory(options.memory_limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        self._streams: dict[str, Stream] = {}
        self.share_cores(options.share)

    def run(self, payload: bytes, refs: dict[int, Any] | None = None) -> Any:
        """Runs a batch. `refs` are nested, so that Ray neither waits for them nor skips the call for them."""
        batch = Batch.decode(payload)
        stream = self._stream(batch.client)
        try:
            return pack(stream.run(batch, partial(_receive, refs or {})), batch.request)
        finally:  # before the reply, so that whoever has the reply finds the ledger up to date
            self._report(stream.executor.failures)

    def share_cores(self, share: int) -> None:
        from threadpoolctl import threadpool_limits  # here, as importing it changes the environment

        # Ray gives an actor without CPUs a single thread.
        self._threads = max(1, len(os.sched_getaffinity(0)) // share)
        threadpool_limits(self._threads)

    @ray.method(concurrency_group="control")
    def overtake(self, client: str, number: int, request: Request) -> Any:
        return pack(self._stream(client).overtake(number, request), request)

    @ray.method(concurrency_group="control")
    def holds(self, client: str, id: int) -> bool:
        return self._stream(client).holds(id)

    @ray.method(concurrency_group="control")
    def cancel(self, client: str, below: int) -> None:
        executor = self._stream(client).executor
        executor.cancel_below = max(executor.cancel_below, below)

    @ray.method(concurrency_group="control")
    def health(self) -> dict[str, int]:
        return {"pid": os.getpid(), "threads": self._threads, **self._memory.stats()}

    def _stream(self, client: str) -> Stream:
        if client not in self._streams:
            executor = Executor(client, self._kernels, self._memory, self._options.loss)
            self._streams.setdefault(client, Stream(executor))
        return self._streams[client]

    def _report(self, failures: list[Failure]) -> None:
        if failures:
            try:
                ray.get(self._scheduler.handle.remote(OpsFailed(tuple(failures))), timeout=_REPORT_SECONDS)
            except ray.exceptions.RayError:
                return  # they stay here until a scheduler acknowledges them
            failures.clear()


def _receive(refs: dict[int, Any], id: int, is_cancelled: Callable[[], bool]) -> Any:
    while True:
        try:
            value = ray.get(refs[id], timeout=_POLL_SECONDS)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, OpError) and error.cause._failure is not None:
                return error.cause._failure
            raise error.cause from None
        except ray.exceptions.GetTimeoutError:
            if is_cancelled():
                raise cancelled() from None
        except ray.exceptions.RayError as error:
            raise UnavailableError(f"the source of the value is gone: {first_line(error)}") from None
        else:
            del refs[id]
            return value if isinstance(value, Failure) else _as_array(value)


def _as_array(value: Any) -> Any:
    array = np.asarray(value)
    return array.astype(as_dtype(array.dtype), copy=False)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


DeviceActor: Any = ray.remote(  # type: ignore[call-overload]
    num_cpus=0, enable_task_events=False, concurrency_groups={"control": 1}
)(Device)
