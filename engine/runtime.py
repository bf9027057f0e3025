"""The inside of a context: its actors, its sender and its caches.

Threads, logs and stored errors hold this, and it never points to the context, a tensor or a frame.
So a context lives exactly as long as its users.
"""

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
from eagre.devices.errors import UnavailableError
from eagre.devices.failures import Failure
from eagre.engine.lane import Call, Group, Lane
from eagre.engine.options import Options
from eagre.engine.promise import FOREVER, Deadline
from eagre.engine.sender import Sender

if TYPE_CHECKING:
    from eagre.actors.cluster import Reply
    from eagre.engine.planning import Plan


class Runtime:
    def __init__(self, options: Options) -> None:
        session = private_ray.connect(options.address)
        from eagre.actors.cluster import Cluster  # imports Ray, which `import eagre` must not

        self.options = options
        self.client = os.urandom(6).hex()
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self.plans_by_op: WeakKeyDictionary[Any, dict[tuple[Any, ...], Plan]] = WeakKeyDictionary()
        self.kinds: dict[tuple[Any, ...], Any] = {}
        self.devices: dict[str, DeviceInfo] = {}  # on the nodes that were alive when last looked at
        self.copies_from = 0  # kept copies with lower ids are made again, as they may have failed on the way
        self.generation = 0  # grows whenever placement may have changed
        self.warned_of_unused_gpus = False
        self._ever_listed: dict[str, DeviceInfo] = {}
        self._placements: dict[Question, Placement] = {}
        self._lanes: dict[str, Lane] = {}
        self._lane_lock = threading.Lock()
        self._local_cpus = 0
        self.cluster = Cluster(session)
        self.sender = Sender(self.client, self.cluster, self._start_device, self._mourn)
        failures.witnesses[self.client] = self._note_read

    def configure(self, options: Options, local_cpus: int) -> None:
        """Applies new settings or a new number of CPU devices, and forgets what depended on the old."""
        self.options = options
        if local_cpus != self._local_cpus:
            self._local_cpus = local_cpus
            self.refresh_devices()
        self._forget_plans()

    def refresh_devices(self) -> bool:
        """Looks for nodes that have joined or left, and says whether the devices have changed."""
        changed = self.sender.run(self._announce_devices)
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
        try:
            return wait_for(self.sender.run(lambda: self.cluster.tell(event)), deadline, "the scheduler")
        except UnavailableError as error:
            raise UnavailableError(f"the scheduler died; start a new context to go on ({error})") from None

    def mourn(self, call: Call, cause: str) -> Failure:
        """Has the device that died during a call replaced, and returns the failure of all that it held."""
        return self.sender.run(lambda: self._mourn(call, cause))

    def close(self, reason: str) -> None:
        self.sender.close(reason)
        failures.witnesses.pop(self.client, None)
        self.plans = {}

    def abandon(self, reason: str) -> None:
        self.sender.abandon(reason)
        self.cluster.abandon(reason)

    def distrust_copies(self) -> None:
        self.copies_from = next(self.sender.ids)

    def _note_read(self, failure: Failure) -> None:
        self.distrust_copies()
        self.sender.post(lambda: self.cluster.tell(events.FailureRead(failure.client, failure.id)))

    def _announce_devices(self) -> bool:
        layout = Layout(self._local_cpus, self.options.cpu_devices, self.options.gpus, self.options.simulated_gpus)
        devices = {str(info.name): info for info in self.cluster.list_devices(layout)}
        if devices == self.devices:
            return False
        for lane in self.sender.lanes:
            if lane.started and lane.device in devices and devices[lane.device] != self._ever_listed[lane.device]:
                self.cluster.call(lane.device, "share_cores", devices[lane.device].share)
        self.devices = devices
        self._ever_listed |= devices
        self.cluster.tell(events.DevicesListed(tuple(info.name for info in devices.values())))
        return True

    def _mourn(self, call: Call, cause: str) -> Failure:
        lane = call.lane
        if call.epoch not in lane.losses:
            message = f"{lane.device} died, and the tensors that it held are lost ({cause})"
            loss = Failure(self.client, next(self.sender.ids), UnavailableError, message, None, lane.device)
            lane.losses[call.epoch] = loss
            try:
                epoch = wait_for(self.cluster.tell(events.DeviceDied(lane.device, call.epoch, loss)))
            except UnavailableError:  # without a scheduler, the device stays dead
                return loss
            lane.epoch, lane.started, lane.lost_below = epoch, False, next(self.sender.ids)
            self.distrust_copies()
            if self._announce_devices():  # its node is gone too
                self._forget_plans()
        return lane.losses[call.epoch]

    def _start_device(self, lane: Lane) -> None:
        from eagre.actors.device import DeviceOptions

        loss = lane.losses.get(lane.epoch - 1)
        self.cluster.start_device(
            lane.epoch, DeviceOptions(self._ever_listed[lane.device], self.options.memory_limit, loss)
        )
        lane.started, lane.defined = True, set()


def wait_for(reply: "Reply", deadline: Deadline = FOREVER, what: str = "a call") -> Any:
    while True:
        try:
            return reply.get(deadline.remaining())
        except TimeoutError:
            pass
        deadline.check(what)
