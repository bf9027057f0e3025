"""What the scheduler knows of guests: users' tasks and actors that run ops on a context's devices.

Only the owner, the program that made the context, starts actors. Nobody can call it, so it polls for what guests need.
"""

from collections.abc import Container, MutableMapping
from typing import NamedTuple, TypeAlias

from eagre.actors.unread_failures import UnreadFailures
from eagre.devices.protocol.failures import Failure

Unread: TypeAlias = tuple[Failure, int]  # a client's earliest unread failure, and how many it has


class GuestArrived(NamedTuple):
    client: str
    stays: bool  # it is an actor, and not a task


class GuestLeft(NamedTuple):
    """Sent by the guest, and by each device that has freed its values."""

    client: str


class TaskEnded(NamedTuple):
    """A task has ended, but its worker keeps the client. The next task must not get the failures of lower ids."""

    client: str
    below: int


class DevicesAsked(NamedTuple):
    """Answered with the owner's `DeviceInfo`s."""


class DeviceWanted(NamedTuple):
    """Answered with the device's `DeviceStarted`, or `None` while it is not running."""

    device: str


class GuestRequestsAsked(NamedTuple):
    """Answered with `GuestRequests`."""

    last: bool = False  # the context is closing, so no guest will read anything any more


class GuestRequests(NamedTuple):
    devices: tuple[str, ...]  # to start
    unread: tuple[Unread, ...]  # to report; each is handed out once
    tasks: int  # how many guests are expected to leave soon


GuestEvent: TypeAlias = GuestArrived | GuestLeft | TaskEnded | DevicesAsked | DeviceWanted | GuestRequestsAsked
QUESTIONS = DevicesAsked, DeviceWanted, GuestRequestsAsked


class GuestRegistry:
    def __init__(self, failures: MutableMapping[str, UnreadFailures], running: Container[str]) -> None:
        self._failures, self._running = failures, running
        self._guests: dict[str, bool] = {}
        self._ended_below: dict[str, int] = {}
        self._wanted: set[str] = set()
        self._unread: list[Unread] = []

    def arrive(self, client: str, stays: bool) -> None:
        self._guests[client] = stays

    def leave(self, client: str) -> None:
        self._guests.pop(client, None)
        self._ended_below.pop(client, None)
        failures = self._failures.pop(client, None)
        if failures is not None and (failure := failures.earliest()) is not None:
            self._unread.append((failure, len(failures)))

    def end_task(self, client: str, below: int) -> None:
        self._ended_below[client] = below
        self.take_over(client)

    def take_over(self, client: str) -> None:
        """Moves the failures of a client's ended tasks from its unread ones to those that the owner reports."""
        if client not in self._ended_below or (failures := self._failures.get(client)) is None:
            return
        if (taken := failures.take(self._ended_below[client])) is not None:
            self._unread.append(taken)

    def want(self, device: str) -> None:
        if device not in self._running:
            self._wanted.add(device)

    def requests(self, last: bool) -> GuestRequests:
        for client in list(self._guests) if last else ():
            self.leave(client)
        devices = tuple(sorted(device for device in self._wanted if device not in self._running))
        requests = GuestRequests(devices, tuple(self._unread), sum(not stays for stays in self._guests.values()))
        self._wanted, self._unread = set(), []
        return requests
