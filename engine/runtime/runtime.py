"""The inside of a context: its actors, its sender and its caches.

Threads, logs and stored errors hold this, and it never points to the context, a tensor or a frame.
So a context lives exactly as long as its users.
"""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from eagre.actors import private_ray
from eagre.actors import scheduler_state as events
from eagre.actors.nodes import DeviceInfo, Layout
from eagre.actors.placement import Placement, Question
from eagre.actors.signals import deferring_signals
from eagre.devices.protocol import failures, locks
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.passed_tensors import ContextHandle
from eagre.engine.base.deadlines import FOREVER, Deadline
from eagre.engine.base.options import Options
from eagre.engine.client.device_manager import DeviceManager
from eagre.engine.client.groups import Groups
from eagre.engine.client.guest_service import GuestService
from eagre.engine.client.queues import Call, DeviceQueue, Group, GroupQueue
from eagre.engine.client.recovery.supervisor import Supervisor
from eagre.engine.client.scheduler_link import SchedulerLink
from eagre.engine.client.sender import Sender

if TYPE_CHECKING:
    from eagre.actors.cluster import Cluster

# `engine/bindings.py` sets these.
describe_usage: Callable[[Sender, Failure], str]  # says which lines held the memory when a device ran out
adapt_libraries: Callable[[], object]  # to tensors, of which there are none before a runtime


def open_cluster(address: str | None) -> "Cluster":
    session = private_ray.connect(address)
    return deferring_signals(_new_cluster, session)


def _new_cluster(session: object) -> "Cluster":
    from eagre.actors.cluster import Cluster  # imports Ray, which `import eagre` must not

    return Cluster(session)


class Runtime:
    def __init__(self, options: Options) -> None:
        adapt_libraries()  # noqa: F821
        self.options = options
        self.client = os.urandom(6).hex()
        self.plans: dict[tuple[Any, ...], Any] = {}  # `core/planning.py` fills these two
        self.plans_by_op: WeakKeyDictionary[Any, dict[tuple[Any, ...], Any]] = WeakKeyDictionary()
        self.kinds: dict[tuple[Any, ...], Any] = {}
        self.copies_from = 0  # kept copies with lower ids are made again, as they may have failed on the way
        self.generation = 0  # grows whenever placement may have changed
        self.warned_of_unused_gpus = False
        self.warned_of: set[object] = set()  # the topics of devices' notices
        self.warned_of_gathering: set[tuple[str, int]] = set()  # the same
        self.shard_groups: dict[frozenset[str], Group] = {}  # the devices that have shared an op on sharded values
        self._placements: dict[Question, Placement] = {}
        self._queues: dict[str, DeviceQueue] = {}
        self._queue_lock = locks.Lock()
        self._connect()
        self.guest_service = GuestService(self.sender, self.scheduler, self.queue, self.report_unread)
        self.groups = Groups(self.sender, self._forget_dropped_groups)
        self.supervisor.periodic_jobs += self.guest_service.periodic_check, self.groups.periodic_check
        self.sender.start(self.supervisor)
        failures.read_listeners[self.client] = self._note_read
        failures.usage_describers[self.client] = partial(describe_usage, self.sender)  # noqa: F821

    def _connect(self) -> None:
        options = self.options
        self.cluster = open_cluster(options.address)
        self.sender = sender = Sender(self.client, self.cluster)
        self.scheduler = SchedulerLink(sender)
        self.manager = DeviceManager(sender, self.scheduler, options)
        self.supervisor = Supervisor(sender, self.scheduler, self.manager, self._note_change, recovery=options.recovery)

    @property
    def devices(self) -> dict[str, DeviceInfo]:
        return self.manager.devices

    def configure(self, options: Options, local_cpus: int) -> None:
        """Applies new settings or a new number of CPU devices, and forgets what depended on the old."""
        self.options = options
        if local_cpus != self.manager.layout.local_cpus:
            self.manager.layout = Layout(local_cpus, options.cpu_devices, options.gpus, options.simulated_gpus)
            self.refresh_devices()
        self._forget_plans()

    def refresh_devices(self) -> bool:
        """Looks for nodes that have joined or left, and says whether the devices have changed."""
        changed = self.sender.run(self.manager.refresh)
        if changed:
            self._forget_plans()
        return changed

    def _forget_plans(self) -> None:
        # Replace the tables rather than clear them, so that a plan that another thread is making goes into an old one.
        self._placements = {}
        self.plans_by_op = WeakKeyDictionary()
        self.generation += 1
        self.plans = {}

    def _forget_dropped_groups(self) -> None:
        ops = [op for reference in self.plans_by_op.keyrefs() if (op := reference()) is not None]
        for cache in (self.kinds, self.plans, *(self.plans_by_op.get(op, {}) for op in ops)):
            for key, kind_or_plan in cache.copy().items():  # a copy, as other threads add to it
                if kind_or_plan.queue.is_dropped:
                    cache.pop(key, None)

    def queue(self, device: str) -> DeviceQueue:
        return self._queues.get(device) or self._add_queue(device, lambda index: DeviceQueue(index, device))

    def add_group(self, name: str, members: Sequence[DeviceQueue], owner: object) -> Group:
        """A new parallel device, which `owner` must keep."""
        shared = " + ".join(["group", *(member.device for member in members)])
        queue = self._queues.get(shared) or self._add_queue(shared, lambda index: GroupQueue(index, shared, members))
        self.groups.add(group := Group(name, queue, owner))
        return group

    def _add_queue(self, name: str, make: Callable[[int], DeviceQueue]) -> DeviceQueue:
        with self._queue_lock:
            queues = self.sender.queues
            if not any(queue.device == name for queue in queues):
                queues.append(make(len(queues)))
            self._queues = {queue.device: queue for queue in queues}
        return self._queues[name]

    def place(self, question: Question) -> Placement:
        placements, question = self._placements, question.generalized()
        if question not in placements:
            placement = self.scheduler.place(question)
            if placement.device is None:  # not remembered: a node that joins later may change it
                return self.place(question) if self.refresh_devices() else placement
            placements[question] = placement
        return placements[question]

    def ask(self, event: events.Event, deadline: Deadline = FOREVER) -> Any:
        """Sends the scheduler an event, after the ops so far, and waits for the answer."""
        return self.scheduler.ask(event, deadline)

    def handle_death(self, call: Call, cause: str) -> Failure | None:
        """Deals with the death that ended a call. Returns why the device's values are lost, unless they are rebuilt."""
        return self.sender.run(lambda: self.supervisor.handle_death(call, cause))

    def share(self) -> ContextHandle:
        self.guest_service.is_shared = True
        return ContextHandle(self.cluster.address, self.client, self.options)

    def report_unread(self, failure: Failure, count: int, where: str = "") -> None:
        logging.getLogger("eagre").error("eagre: %s%s", where, failure.as_unread(count))

    def close(self, reason: str) -> None:
        self.sender.close(reason)
        failures.read_listeners.pop(self.client, None)
        failures.usage_describers.pop(self.client, None)
        self.plans = {}

    def abandon(self, reason: str) -> None:
        self.sender.abandon(reason)
        self.cluster.abandon(reason)

    def invalidate_copies(self) -> None:
        self.copies_from = next(self.sender.ids)

    def _note_read(self, failure: Failure) -> None:
        self.invalidate_copies()
        self.sender.post(lambda: self.scheduler.tell(events.FailureRead(failure.client, failure.id)))

    def _note_change(self) -> None:
        self.invalidate_copies()
        self._forget_plans()
