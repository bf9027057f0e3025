"""A guest's runtime. It differs from the owner's only in how it comes by actors, and in what a death means."""

import time
from collections import defaultdict, deque
from collections.abc import Container
from typing import TYPE_CHECKING, Any

from eagre.actors import private_ray, whereabouts
from eagre.actors import scheduler_state as events
from eagre.actors.guest_book import DevicesAsked, DeviceWanted, GuestArrived
from eagre.actors.nodes import NO_START
from eagre.devices import failures
from eagre.devices.errors import FailedPreconditionError, UnavailableError
from eagre.devices.failures import Failure
from eagre.devices.parcels import Invitation
from eagre.engine.fleet import Fleet
from eagre.engine.flight import Call
from eagre.engine.guests.tasks import TaskWatch
from eagre.engine.history import History, Segment
from eagre.engine.lane import Lane, Shipment
from eagre.engine.options import Options
from eagre.engine.recovery.supervisor import Supervisor
from eagre.engine.runtime import Runtime
from eagre.engine.scheduler_link import SchedulerLink
from eagre.engine.sender import Sender

if TYPE_CHECKING:
    from eagre.actors.cluster import Reply
    from eagre.actors.guest_cluster import GuestCluster

_START_SECONDS = 60
_POLL_SECONDS = 0.02
_EVENTS_KEPT = 10_000
_STORE_BYTES = 256 << 20


class GuestLink(SchedulerLink):
    """The owner rebuilds the scheduler, but knows nothing of this client, which therefore says it all again."""

    def __init__(self, sender: Sender) -> None:
        super().__init__(sender)
        self._arrival = GuestArrived(sender.client, whereabouts.role() == "actor")
        self._told: deque[events.Event] = deque(maxlen=_EVENTS_KEPT)
        sender.post(self._introduce)

    def tell(self, event: events.Event) -> "Reply":
        if not isinstance(event, events.QUESTIONS):
            self._told.append(event)
        return self._sender.cluster.tell(event)

    def rebuild(self) -> None:
        self.restarts += 1
        self._sender.cluster.start_scheduler(self._copy)
        self._introduce()

    def _introduce(self) -> None:
        for event in (self._arrival, *self._told):
            self._sender.cluster.tell(event)


class GuestFleet(Fleet):
    def __init__(self, sender: Sender, scheduler: SchedulerLink, cluster: "GuestCluster") -> None:
        super().__init__(sender, scheduler, None)
        self._cluster = cluster
        self._epochs: dict[str, int] = {}  # as the owner counts them, of the processes last used
        self.losses: dict[Lane, Failure] = {}

    def refresh(self) -> bool:
        before = self.devices
        self.devices = {str(info.name): info for info in self._scheduler.ask(DevicesAsked())}
        self._ever_listed |= self.devices
        return self.devices != before

    def _connect(self, lane: Lane) -> None:
        """Waits for the owner to create the actor, but not for its process."""
        deadline, dead = time.monotonic() + _START_SECONDS, self._epochs.get(lane.device, -1)
        while (started := self._scheduler.ask(DeviceWanted(lane.device))) is None or started.epoch <= dead:
            if time.monotonic() > deadline:
                raise FailedPreconditionError(f"the program that owns {lane.device} did not start it for this task")
            time.sleep(_POLL_SECONDS)
        self._epochs[lane.device] = started.epoch
        self._cluster.enter(lane.device, started.handle, self.losses.get(lane))

    def store_bytes(self) -> int:
        """Bounds the data that the log holds, as many guests share one object store."""
        return min(super().store_bytes(), _STORE_BYTES)

    def give_up(self, lane: Lane, loss: Failure) -> None:
        self.losses[lane] = loss
        self._cluster.abandon_calls(lane.device, loss)


class GuestHistory(History):
    """Keeps what came from outside for as long as it lives, even beyond a cut."""

    def __init__(self) -> None:
        super().__init__()
        self.imported: defaultdict[Lane, dict[int, Shipment]] = defaultdict(dict)

    def add(self, segment: Segment) -> None:
        super().add(segment)
        self.imported[segment.lane] |= {id: each for id, each in segment.imports.items() if each.origin is None}

    def keep_imports(self, live: Container[int]) -> None:
        for lane, imports in self.imported.items():
            self.imported[lane] = {id: shipment for id, shipment in imports.items() if id in live}


class GuestSupervisor(Supervisor):
    """Replays nothing. What came from outside is imported again, and all else on a dead device is lost."""

    _fleet: GuestFleet

    def __init__(self, sender: Sender, *args: Any) -> None:
        super().__init__(sender, *args, recovery=False)
        sender.history = self._history = GuestHistory()
        self.chores.append(lambda: self._history.keep_imports(sender.live))

    def mourn(self, call: Call, cause: str) -> Failure | None:
        if not call.is_stale:
            self._lose(call.lane, cause)
            self._on_change()
        return call.lane.losses.get(call.flight.epoch)

    def _lose(self, lane: Lane, cause: str) -> None:
        sender = self._sender
        message = f"{lane.device} died, and what this task had computed there is lost ({cause})"
        loss = Failure(sender.client, next(sender.ids), UnavailableError, message, None, lane.device)
        self._scheduler.tell(events.OpsFailed((loss,)))
        self._fleet.give_up(lane, loss)
        self._history.keep_imports(sender.live)
        imported = self._history.imported.pop(lane, {})
        if not imported or cause.startswith(NO_START):
            lane.lose(lane.epoch + 1, loss)
            return
        lane.succeed(lane.epoch + 1, moved=False)
        lane.start_afresh()
        lane.entries[:0] = [sender.live[id].record for id in imported]
        lane.imports |= imported
        sender.send(lane)


class GuestRuntime(Runtime):
    def __init__(self, options: Options, invitation: Invitation) -> None:
        self._invitation = invitation
        super().__init__(options)
        failures.witnesses[invitation.owner] = self._note_read  # a failure that was passed in can be read here too

    def _connect(self) -> None:
        from eagre.actors.guest_cluster import GuestCluster  # imports Ray, which `import eagre` must not

        self.cluster = cluster = GuestCluster(private_ray.session(), self._invitation.address, self.client)
        self.sender = Sender(self.client, cluster)
        cluster.post = self.sender.post
        self.scheduler = GuestLink(self.sender)
        self.fleet = GuestFleet(self.sender, self.scheduler, cluster)
        self.supervisor = GuestSupervisor(self.sender, self.scheduler, self.fleet, self._note_change)
        self.tasks = TaskWatch(self.sender, self.scheduler)
        self.supervisor.chores.append(self.tasks.survey)

    def invite(self) -> Invitation:
        return self._invitation._replace(options=self.options)

    def report_unread(self, failure: Failure, count: int, where: str = "") -> None:
        """The owner reports it once this client has left. A worker's own output may never be seen."""

    def close(self, reason: str) -> None:
        super().close(reason)
        if failures.witnesses.get(self._invitation.owner) == self._note_read:
            del failures.witnesses[self._invitation.owner]
