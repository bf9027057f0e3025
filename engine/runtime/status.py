"""A table of a context's devices."""

import time
from typing import NamedTuple

from eagre.actors.nodes import DeviceInfo
from eagre.devices.memory.allocator import format_bytes
from eagre.devices.protocol.errors import DeadlineExceededError, UnavailableError
from eagre.devices.protocol.names import short_name
from eagre.engine.base import html
from eagre.engine.base.deadlines import Deadline, wait_for
from eagre.engine.client.queues import Call
from eagre.engine.runtime.requests import control
from eagre.engine.runtime.runtime import Runtime

_TIMEOUT_SECONDS = 5
_CONNECT_SECONDS = 1
_HEADER = ("device", "node", "state", "carrier", "pid", "queued", "memory", "restarts")
_TONES: dict[str, html.Tone] = {"running": "good", "not answering": "busy", "rebuilding": "busy", "dead": "bad"}


class _Fields(NamedTuple):
    device: str
    node: str
    state: str  # "not started", "running", "not answering", "rebuilding" or "dead"
    simulated: bool
    pid: int | None
    queued: int  # batches sent and not yet finished
    memory: int
    restarts: int


class DeviceStatus(_Fields):
    # "unix", "tcp" or "ray", for a running device. It is no field, since programs may unpack those.
    carrier: str | None = None

    def _figures(self) -> tuple[str, ...]:
        return str(self.pid or "-"), str(self.queued), format_bytes(self.memory), str(self.restarts)


class Status(list[DeviceStatus]):
    """A row for each device. It prints as a table."""

    scheduler_restarts = 0

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [_HEADER]
        for row in self:
            state = f"{row.state}, simulated" if row.simulated else row.state
            rows.append((row.device, row.node, state, row.carrier or "-", *row._figures()))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *self._notes()])

    def _repr_html_(self) -> str:
        rows = []
        for row in self:
            name = html.tag("code", short_name(row.device), title=row.device)
            device = html.join(name, html.muted(" simulated") if row.simulated else "")
            state = html.badge(row.state, _TONES.get(row.state, "plain"))
            rows.append((device, row.node, state, row.carrier or "-", *row._figures()))
        return html.document(html.table(_HEADER, rows, numeric=range(4, len(_HEADER))), *map(html.muted, self._notes()))

    def _notes(self) -> list[str]:
        return [f"restarts of the scheduler: {self.scheduler_restarts}"] if self.scheduler_restarts else []


def status(runtime: Runtime) -> Status:
    """Starts no device, and waits for no op."""
    runtime.refresh_devices()
    queues = runtime.sender.run(lambda: [queue for queue in runtime.sender.queues if queue.active])
    calls = {queue.device: control(runtime, queue, "health") for queue in queues}
    deadline = Deadline(_TIMEOUT_SECONDS)
    table = Status(_row(runtime, info, calls.get(name), deadline) for name, info in runtime.devices.items())
    table.scheduler_restarts = runtime.scheduler.restarts
    return table


def _row(runtime: Runtime, info: DeviceInfo, call: Call | None, deadline: Deadline) -> DeviceStatus:
    name = str(info.name)
    restarts = next((queue.epoch for queue in runtime.sender.queues if queue.device == name), 0)
    row = DeviceStatus(name, info.node.address, "not started", info.simulated, None, 0, 0, restarts)
    if call is None:
        return row
    try:
        health = wait_for(call.reply, deadline)
    except DeadlineExceededError:
        return row._replace(state="not answering")
    except UnavailableError as error:
        lost = runtime.handle_death(call, error.message)
        return row._replace(state="dead" if lost else "rebuilding", restarts=call.queue.epoch)
    channel, connecting = call.queue.channel, Deadline(min(_CONNECT_SECONDS, deadline.remaining()))
    while not channel.dialer.has_tried and connecting.remaining():  # a device that has only just started
        time.sleep(0.002)
    queued, carrier = runtime.sender.run(lambda: (len(call.queue.in_flight.unfinished()), channel.carrier))
    row = row._replace(state="running", pid=health["pid"], queued=queued, memory=health["current"])
    row.carrier = carrier
    return row
