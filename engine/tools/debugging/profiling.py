"""Opens and closes a profile on a context's devices."""

import os
import time
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from eagre.devices.protocol.errors import CancelledError, FailedPreconditionError, UnavailableError
from eagre.engine.base import waits
from eagre.engine.base.blocks import Changes, guarded
from eagre.engine.base.deadlines import wait_for
from eagre.engine.client.queues import Call, DeviceQueue
from eagre.engine.runtime.context import context
from eagre.engine.runtime.runtime import Runtime
from eagre.engine.tools.debugging.measurements import Measurements
from eagre.engine.tools.debugging.perfetto import write_trace
from eagre.engine.tools.debugging.summary import Summary

if TYPE_CHECKING:
    from eagre.devices.execution.recording import Recording


class Profile:
    """What ran inside a `with eg.profile()` block. Afterwards it prints as its summary."""

    _changes: Changes | None = None  # only until it is finished, so that no pickle has it

    def __init__(self) -> None:
        self._runtime: Runtime | None = None  # until the devices have answered
        self._measurements = Measurements()
        self._stops: list[Call] | None = None
        self._epochs: dict[DeviceQueue, int] = {}

    def __enter__(self) -> Self:
        runtime = context()._runtime
        if runtime.manager.recording or self._runtime is not None or self._stops is not None:
            raise FailedPreconditionError("profiles cannot be nested or used again; open a new eg.profile() after it")
        self._changes = Changes()
        self._changes.make(partial(self._start, runtime))
        return self

    @guarded
    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        assert self._changes is not None
        self._changes.undo()
        if kind is None or issubclass(kind, Exception):  # after Ctrl-C, the wait is left to whoever wants the result
            self._finished()

    def _open_changes(self) -> Changes | None:
        return self._changes

    def _start(self, runtime: Runtime, changes: Changes) -> None:
        changes.undo_with(partial(self._stop, runtime))
        self._runtime = runtime
        for call in _switch(runtime, on=True):  # so that earlier work is no part of it
            _answer(call)
        self._epochs = {queue: queue.epoch for queue in runtime.sender.queues}
        changes.undo_with(partial(self._stop_measuring, runtime, runtime.sender.fallbacks.copy()))
        self._measurements.start = time.time_ns()
        waits.listeners.append(self._measurements.add_wait)

    def _stop_measuring(self, runtime: Runtime, earlier_fallbacks: Counter[Any]) -> None:
        if self._measurements.add_wait in waits.listeners:
            waits.listeners.remove(self._measurements.add_wait)
        self._measurements.issued = time.time_ns()
        gave_up = runtime.sender.fallbacks.copy() - earlier_fallbacks
        self._measurements.fallbacks = Counter({(*key, None): count for key, count in gave_up.items()})

    def _stop(self, runtime: Runtime) -> None:
        def stop_once() -> None:  # a device hands over its recording only to the first call
            if self._stops is None:
                self._stops = _switch(runtime, on=False)

        if runtime.sender.closed is None:
            runtime.sender.run(stop_once)
        else:
            self._stops = []

    def summary(self) -> Summary:
        """Time by device, line and op, memory, transfers and waits, as tables; in a notebook, with a timeline."""
        return Summary(self._finished())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace that ui.perfetto.dev opens."""
        write_trace(self._finished(), path)

    def __repr__(self) -> str:
        return "<eagre profile, not finished>" if self._runtime or self._stops is None else repr(self.summary())

    def _repr_html_(self) -> str | None:
        return None if self._runtime or self._stops is None else self.summary()._repr_html_()

    def _finished(self) -> Measurements:
        if self._stops is None:
            raise FailedPreconditionError("a profile has results only after its `with eg.profile() as p:` block")
        if self._runtime is not None:
            recordings = {call.queue.device: _answer(call) for call in self._stops}
            died = {queue.device for queue in self._runtime.sender.queues if queue.epoch > self._epochs.get(queue, 0)}
            self._measurements.finish(recordings, died)
            self._runtime, self._stops, self._epochs, self._changes = None, [], {}, None
        return self._measurements


def profile() -> Profile:
    """`with eg.profile() as p:` records the current context's ops, memory and transfers, and the program's waits.

    The block waits for pending ops when it begins and when it ends. Then use `p.summary()` and `p.save(path)`.
    """
    return Profile()


def _switch(runtime: Runtime, *, on: bool) -> list[Call]:
    """Devices that start later are told by the manager."""
    sender = runtime.sender

    def tell() -> list[Call]:
        sender.flush()
        runtime.manager.recording = on
        queues = [queue for queue in sender.queues if queue.started]
        return [Call(queue, queue.in_flight, 0, queue.channel.call("record", sender.client, on)) for queue in queues]

    return sender.run(tell)


def _answer(call: Call) -> "Recording | None":
    try:
        return wait_for(call.reply, while_=lambda: not call.is_stale or call.reply.done())
    except (UnavailableError, CancelledError):  # a dead device takes its recording with it
        return None
