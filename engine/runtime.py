"""The inside of a context: its actors, its sender and its caches.

Threads, logs and stored errors hold this, and it never points to the context, a tensor or a frame.
So a context lives exactly as long as its users.
"""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from eagre.actors import private_ray
from eagre.actors import scheduler_state as events
from eagre.actors.nodes import DeviceInfo, Layout
from eagre.actors.placement import Placement, Question
from eagre.devices import failures
from eagre.devices.failures import Failure
from eagre.devices.parcels import Invitation
from eagre.engine.fleet import Fleet
from eagre.engine.flight import Call
from eagre.engine.guests.host import Host
from eagre.engine.lane import Group, Lane
from eagre.engine.options import Options
from eagre.engine.promise import FOREVER, Deadline
from eagre.engine.recovery.supervisor import Supervisor
from eagre.engine.scheduler_link import SchedulerLink
from eagre.engine.sender import Sender

if TYPE_CHECKING:
    from eagre.actors.cluster import Cluster
    from eagre.engine.planning import Plan


def open_cluster(address: str | None) -> "Cluster":
    session = private_ray.connect(address)
    from eagre.actors.cluster import Cluster  # imports Ray, which `import eagre` must not

    return Cluster(session)


class Runtime:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.client = os.urandom(6).hex()
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self.plans_by_op: WeakKeyDictionary[Any, dict[tuple[Any, ...], Plan]] = WeakKeyDictionary()
        self.kinds: dict[tuple[Any, ...], Any] = {}
        self.copies_from = 0  # kept copies with lower ids are made again, as they may have failed on the way
        self.generation = 0  # grows whenever placement may have changed
        self.warned_of_unused_gpus = False
        self._placements: dict[Question, Placement] = {}
        self._lanes: dict[str, Lane] = {}
        self._lane_lock = threading.Lock()
        self._connect()
        self.host = Host(self.sender, self.scheduler, self.lane, self.report_unread)
        self.supervisor.chores.append(self.host.survey)
        self.sender.start(self.supervisor)
        failures.witnesses[self.client] = self._note_read
        failures.accountants[self.client] = self._describe_holdings

    def _connect(self) -> None:
        options = self.options
        self.cluster = open_cluster(options.address)
        self.sender = sender = Sender(self.client, self.cluster)
        self.scheduler = SchedulerLink(sender)
        self.fleet = Fleet(sender, self.scheduler, options.memory_limit)
        self.supervisor = Supervisor(sender, self.scheduler, self.fleet, self._note_change, recovery=options.recovery)

    @property
    def devices(self) -> dict[str, DeviceInfo]:
        return self.fleet.devices

    def configure(self, options: Options, local_cpus: int) -> None:
        """Applies new settings or a new number of CPU devices, and forgets what depended on the old."""
        self.options = options
        if local_cpus != self.fleet.layout.local_cpus:
            self.fleet.layout = Layout(local_cpus, options.cpu_devices, options.gpus, options.simulated_gpus)
            self.refresh_devices()
        self._forget_plans()

    def refresh_devices(self) -> bool:
        """Looks for nodes that have joined or left, and says whether the devices have changed."""
        changed = self.sender.run(self.fleet.refresh)
        if changed:
            self._forget_plans()
        return changed

    def _forget_plans(self) -> None:
        # New tables, not cleared ones: a plan that another thread is making belongs to the old.
        self._placements = {}
        self.plans_by_op = WeakKeyDictionary()
        self.generation += 1
        self.plans = {}

    def lane(self, device: str) -> Lane:
        return self._lanes.get(device) or self._add_lane(device, lambda index: Lane(index, device))

    def group(self, name: str, members: Sequence[Lane]) -> Lane:
        """The lane of a parallel device."""
        return self._lanes.get(name) or self._add_lane(name, lambda index: Group(index, name, members))

    def _add_lane(self, name: str, make: Callable[[int], Lane]) -> Lane:
        with self._lane_lock:
            lanes = self.sender.lanes
            if not any(lane.device == name for lane in lanes):
                lanes.append(make(len(lanes)))
            self._lanes = {lane.device: lane for lane in lanes}
        return self._lanes[name]

    def place(self, question: Question) -> Placement:
        placements = self._placements
        if question not in placements:
            placement = self.ask(events.PlacementAsked(question))
            if placement.device is None:  # not remembered: a node that joins later may change it
                return self.place(question) if self.refresh_devices() else placement
            placements[question] = placement
        return placements[question]

    def ask(self, event: events.Event, deadline: Deadline = FOREVER) -> Any:
        """Sends the scheduler an event, after the ops so far, and waits for the answer."""
        return self.scheduler.ask(event, deadline)

    def mourn(self, call: Call, cause: str) -> Failure | None:
        """Deals with the death that ended a call. Returns why the device's values are lost, unless they are rebuilt."""
        return self.sender.run(lambda: self.supervisor.mourn(call, cause))

    def invite(self) -> Invitation:
        self.host.has_invited = True
        return Invitation(self.cluster.address, self.client, self.options)

    def report_unread(self, failure: Failure, count: int, where: str = "") -> None:
        logging.getLogger("eagre").error("eagre: %s%s", where, failure.as_unread(count))

    def close(self, reason: str) -> None:
        self.sender.close(reason)
        failures.witnesses.pop(self.client, None)
        failures.accountants.pop(self.client, None)
        self.plans = {}

    def abandon(self, reason: str) -> None:
        self.sender.abandon(reason)
        self.cluster.abandon(reason)

    def distrust_copies(self) -> None:
        self.copies_from = next(self.sender.ids)

    def _note_read(self, failure: Failure) -> None:
        self.distrust_copies()
        self.sender.post(lambda: self.scheduler.tell(events.FailureRead(failure.client, failure.id)))

    def _describe_holdings(self, failure: Failure) -> str:
        from eagre.engine.debugging.memory import describe_holdings  # it imports this module

        return describe_holdings(self.sender, failure)

    def _note_change(self) -> None:
        self.distrust_copies()
        self._forget_plans()
