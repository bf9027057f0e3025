"""What a device needs from the world outside its process. The actor gives it through Ray, and tests without."""

from collections.abc import Sequence
from typing import Any, Protocol

from eagre.devices.protocol.failures import Failure


class LostObjectError(Exception):
    """An object died with the process or node that was to supply it."""


class Network(Protocol):
    def get(self, ref: Any, timeout: float) -> Any:
        """The object, or the failure that stands for it. Raises `TimeoutError` or `LostObjectError`."""

    def put(self, data: Any) -> Any:
        """A reference to a copy, which lasts as long as this process."""

    def report(self, failures: Sequence[Failure]) -> frozenset[int] | None:
        """Tells the scheduler. Returns the ids of the unread failures to keep, or `None` without an answer."""

    def report_departure(self, client: str) -> None:
        """Tells the scheduler that a guest is gone."""

    def attach(self, scheduler: Any) -> None:
        """Reports to another scheduler from now on."""
