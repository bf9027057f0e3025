"""What a device needs from the world outside its process. The actor gives it through Ray, and tests without."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from eagre.devices.protocol.connections import Connection
from eagre.devices.protocol.failures import Failure


class LostObjectError(Exception):
    """An object died with the process or node that was to supply it."""


class Network(Protocol):
    def get(self, ref: Any, timeout: float) -> Any:
        """The object, or the failure that stands for it. Raises `TimeoutError` or `LostObjectError`."""

    def put(self, data: Any) -> Any:
        """A reference to a copy, which lasts as long as this process."""

    def call(self, device: Any, method: str, *args: Any) -> None:
        """Calls a control method of another device, by its handle, and does not wait."""

    def ask(self, device: Any, method: str, *args: Any) -> Any:
        """Like `call`, but waits for the result. Raises `LostObjectError` if the device cannot be reached."""

    def connect(self, device: Any, client: str) -> Connection | None:
        """Connects to a client's stream on another device, as a `Dialer` expects."""

    def in_background(self, work: Callable[[], None]) -> None:
        """Starts a thread."""

    def report(self, failures: Sequence[Failure]) -> frozenset[int] | None:
        """Tells the scheduler. Returns the ids of the unread failures to keep, or `None` without an answer."""

    def report_departure(self, client: str) -> None:
        """Tells the scheduler that a guest is gone."""

    def attach(self, scheduler: Any) -> None:
        """Reports to another scheduler from now on."""
