"""The scheduler's logic: events in, commands out, and no I/O."""

from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

from eagre.actors.ledger import Ledger
from eagre.actors.placement import Question, Registry
from eagre.devices.failures import Failure
from eagre.devices.names import DeviceName


class DevicesListed(NamedTuple):
    devices: tuple[DeviceName, ...]


class DeviceStarted(NamedTuple):
    device: str
    epoch: int
    handle: Any  # only handed back in commands


class DeviceDied(NamedTuple):
    """Answered with a `Verdict`."""

    device: str
    epoch: int
    fruitless: bool = False  # it was a replacement, and no progress came of it


class Verdict(NamedTuple):
    epoch: int  # under which to replace the device
    hopeless: bool = False  # rebuilding its tensors has failed too often


class PlacementAsked(NamedTuple):
    """Answered with a `Placement`."""

    question: Question


class OpsFailed(NamedTuple):
    """Of one client. Answered with the ids of all its unread failures, which a device must keep."""

    failures: tuple[Failure, ...]


class FailureRead(NamedTuple):
    client: str
    id: int


class UnreadAsked(NamedTuple):
    """Answered with the client's earliest unread failure, or `None`, and how many there are."""

    client: str


class FailuresCleared(NamedTuple):
    client: str
    below: int


class CancelAsked(NamedTuple):
    client: str
    below: int


Event: TypeAlias = (
    DevicesListed
    | DeviceStarted
    | DeviceDied
    | PlacementAsked
    | OpsFailed
    | FailureRead
    | UnreadAsked
    | FailuresCleared
    | CancelAsked
)
QUESTIONS = PlacementAsked, UnreadAsked, CancelAsked  # they leave the state as it was
MAX_FRUITLESS = 8


class Answer(NamedTuple):
    value: Any


class CancelWork(NamedTuple):
    handle: Any
    client: str
    below: int


Command: TypeAlias = Answer | CancelWork


class SchedulerState:
    def __init__(self) -> None:
        self._registry = Registry()
        self._running: dict[str, DeviceStarted] = {}
        self._deaths: dict[str, tuple[int, int]] = {}  # each device's last epoch to die, and how many were fruitless
        self._ledgers: defaultdict[str, Ledger] = defaultdict(Ledger)

    def handle(self, event: Event) -> list[Command]:
        match event:
            case DevicesListed(devices):
                self._registry = Registry(devices)
            case DeviceStarted(device):
                self._running[device] = event
            case DeviceDied(device, epoch, fruitless):
                last, count = self._deaths.get(device, (-1, 0))
                if epoch > last:  # else old news
                    last, count = self._deaths[device] = epoch, count + 1 if fruitless else 0
                    self._running.pop(device, None)
                return [Answer(Verdict(last + 1, count >= MAX_FRUITLESS))]
            case PlacementAsked(question):
                return [Answer(self._registry.place(question))]
            case OpsFailed(failures):
                for failure in failures:
                    self._ledgers[failure.client].report(failure)
                return [Answer(self._ledgers[failures[0].client].unread_ids())]
            case FailureRead(client, id):
                self._ledgers[client].mark_read(id)
            case UnreadAsked(client):
                return [Answer((self._ledgers[client].earliest(), len(self._ledgers[client])))]
            case FailuresCleared(client, below):
                self._ledgers[client].clear(below)
            case CancelAsked(client, below):
                return [CancelWork(running.handle, client, below) for running in self._running.values()]
        return []
