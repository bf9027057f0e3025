"""A device's service to guests: clients other than the one that started it, which come and go."""

from typing import Any

from eagre.devices.execution.executor import Executor
from eagre.devices.execution.progress import Progress
from eagre.devices.protocol.answers import pack
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.instructions import Batch
from eagre.devices.protocol.network import LostObjectError, Network
from eagre.devices.server.imports import Source
from eagre.devices.server.service import Service
from eagre.devices.server.stream import Stream

_PROBE_SECONDS = 1


class HostingService(Service):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.guests: dict[str, Any] = {}  # each one's token: an object that is lost when its process dies

    def admit(self, client: str, token: list[Any], loss: Failure | None) -> None:
        """Comes before a guest's first batch, though a cancellation may have overtaken it."""
        early = self._streams.get(client)
        self._streams[client] = stream = Stream(Executor(client, self._hardware, loss), self._network, Progress.blank())
        stream.cancel(early.executor.cancel_below if early else 0)
        (self.guests[client],) = token

    def run_for_guest(self, payload: bytes, sources: dict[int, Source] | None = None) -> Any:
        """The batches that a dead guest left in the queue are skipped."""
        batch = Batch.decode(payload)
        if batch.client not in self.guests:
            return None
        return pack(self._streams[batch.client].run(batch, sources or {}), batch.request)

    def dismiss(self, client: str) -> None:
        """Frees all that a guest holds."""
        self.guests.pop(client, None)
        if (stream := self._streams.pop(client, None)) is not None:
            stream.executor.store.clear()
            self._network.report_departure(client)


def is_dead(network: Network, token: Any) -> bool:
    try:
        network.get(token, _PROBE_SECONDS)
    except LostObjectError:
        return True
    except TimeoutError:
        pass
    return False
