"""The device actor. Batches run in order on one thread, while another answers control calls."""

import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ray

from eagre.actors.nodes import NEEDS_CUPY, DeviceInfo
from eagre.actors.scheduler_state import OpsFailed
from eagre.devices.answers import pack
from eagre.devices.errors import OpError, UnavailableError, cancelled
from eagre.devices.executor import Executor
from eagre.devices.failures import Failure
from eagre.devices.hardware import Hardware, SimulatedGpu
from eagre.devices.instructions import Batch, Request
from eagre.devices.stream import Stream

_POLL_SECONDS = 0.05  # how soon a wait for a value notices a cancellation
_REPORT_SECONDS = 5
_RESERVE_SECONDS = 60


class DeviceOptions(NamedTuple):
    info: DeviceInfo
    memory_limit: int | None
    loss: Failure | None  # what became of the values of the epoch before


class Device:
    def __init__(self, version: str, options: bytes, scheduler: Any, cards: list[Any]) -> None:
        """`options` is pickled, as another version might fail to open it before it could say why."""
        if version != installed_version():
            raise RuntimeError(f"this node has eagre {installed_version()}, but the program runs {version}")
        self._options: DeviceOptions = pickle.loads(options)
        self._scheduler = scheduler
        self._hardware = _open_hardware(self._options, cards)
        self._streams: dict[str, Stream] = {}
        self.share_cores(self._options.info.share)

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
        self._hardware.workers.resize(self._threads)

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
        return {"pid": os.getpid(), "threads": self._threads, **self._hardware.memory.stats()}

    def _stream(self, client: str) -> Stream:
        if client not in self._streams:
            executor = Executor(client, self._hardware, self._options.loss)
            self._streams.setdefault(client, Stream(executor))
        return self._streams[client]

    def _report(self, failures: list[Failure]) -> None:
        if failures:
            try:
                ray.get(self._scheduler.handle.remote(OpsFailed(tuple(failures))), timeout=_REPORT_SECONDS)
            except ray.exceptions.RayError:
                return  # they stay here until a scheduler acknowledges them
            failures.clear()


def _receive(refs: dict[int, Any], id: int, is_cancelled: Callable[[], bool], source: str) -> Any:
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
            raise UnavailableError(f"the value was lost with {source}: {cause_of(error)}") from None
        else:
            del refs[id]
            return value


def installed_version() -> str:
    return sys.modules["eagre"].__version__


def _open_hardware(options: DeviceOptions, cards: list[Any]) -> Hardware:
    if options.info.name.type == "CPU":
        return Hardware(options.memory_limit)
    if options.info.simulated:
        return SimulatedGpu(options.memory_limit)
    try:
        os.environ["CUDA_VISIBLE_DEVICES"] = ray.get(cards[0], timeout=_RESERVE_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise RuntimeError(f"Ray had no free GPU on this node for {_RESERVE_SECONDS} s") from None
    try:
        from eagre.devices.cuda import CudaGpu
    except ImportError as error:
        raise RuntimeError(f"this node's GPU cannot be used ({error}): {NEEDS_CUPY}") from None
    return CudaGpu(options.memory_limit)


def cause_of(error: Exception) -> str:
    """The one line of a Ray error that says what happened."""
    text = str(error).strip()
    if "No module named 'eagre" in text:
        return "eagre is not installed on its node; install it there, or ship it in the job's runtime_env"
    lines = text.splitlines() or [type(error).__name__]
    return f"it could not start: {lines[-1]}" if "creation task" in lines[0] else lines[0]


DeviceActor: Any = ray.remote(  # type: ignore[call-overload]
    num_cpus=0, enable_task_events=False, concurrency_groups={"control": 1}
)(Device)
