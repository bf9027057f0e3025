"""Faults on demand, for testing that a program survives them."""

import time

from eagre.devices.protocol.errors import FailedPreconditionError
from eagre.engine.base.deadlines import Deadline
from eagre.engine.runtime.context import DeviceRecord, context
from eagre.engine.runtime.runtime import Runtime

_TIMEOUT_SECONDS = 60


def kill_device(name: str | DeviceRecord) -> None:
    """Ends a device's process as a crash would, and returns once it is gone. Pending ops are sent to it first."""
    current = context()
    runtime, queue = current._runtime, current._queue(name)
    runtime.sender.run(runtime.sender.flush)
    if not queue.started:
        raise FailedPreconditionError(f"{queue.device} has no process to kill: a device starts with its first op")
    channel = queue.channel
    _kill(runtime, queue.device)
    channel.close()  # Ray declares it dead a moment before its socket stops answering


def kill_scheduler() -> None:
    """Ends the scheduler's process as a crash would, and returns once it is gone."""
    _kill(context()._runtime, None)


def _kill(runtime: Runtime, device: str | None) -> None:
    is_gone, deadline = runtime.sender.run(lambda: runtime.cluster.kill(device)), Deadline(_TIMEOUT_SECONDS)
    while not is_gone():
        deadline.check(f"the killing of {device or 'the scheduler'}")
        time.sleep(0.005)
