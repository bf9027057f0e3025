"""Which devices a context has, on which nodes, and starting them there."""

import os
from collections import Counter
from typing import Any

from eagre.actors import scheduler_state as events
from eagre.actors.nodes import DeviceInfo, DeviceOptions, Layout, choose_node
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.instructions import QUEUE, STEP, Step
from eagre.devices.protocol.names import LOCAL_CPU, LOCAL_JOB
from eagre.engine.base.options import Options
from eagre.engine.client.queues import DeviceQueue
from eagre.engine.client.scheduler_link import SchedulerLink
from eagre.engine.client.sender import Sender


class DeviceManager:
    """Only the sender thread calls this. Any thread may read `devices`, which is replaced and never changed."""

    def __init__(self, sender: Sender, scheduler: SchedulerLink, options: Options) -> None:
        self._sender, self._scheduler, self._options = sender, scheduler, options
        self._cache_folder = os.environ.get("EAGRE_CACHE_DIR") and os.path.abspath(os.environ["EAGRE_CACHE_DIR"])
        self.layout = Layout(0, 0, 0, 0)
        self.devices: dict[str, DeviceInfo] = {}  # on the nodes that were alive when last looked at
        self.recording = False  # a profile is open
        self._ever_listed: dict[str, DeviceInfo] = {}
        self._moved: dict[str, DeviceInfo] = {}  # devices that were moved off lost nodes
        self._ahead: dict[tuple[DeviceOptions, int], Any] = {}  # by what it was given: options, and which scheduler

    def refresh(self) -> bool:
        """Looks for nodes that have joined or left, and says whether the devices have changed."""
        listed = self._sender.cluster.list_devices(self.layout)
        alive = {info.node.id for info in listed}
        listed += [info for info in self._moved.values() if info.node.id in alive]
        listed.sort(key=lambda info: (info.name.job != LOCAL_JOB, info.name.task))
        devices = {str(info.name): info for info in listed}
        if devices == self.devices:
            return False
        for queue in self._sender.queues:
            if queue.started and queue.device in devices and devices[queue.device] != self._ever_listed[queue.device]:
                self._sender.cluster.call(queue.device, "share_cores", devices[queue.device].share)
        self.devices = devices
        self._ever_listed |= devices
        self._scheduler.tell(events.DevicesListed(tuple(info.name for info in listed), tuple(listed)))
        return True

    def start_ahead(self) -> None:
        """Starts the process of the device that takes host data. The device counts as started once it is used."""
        options = self._device_options(str(LOCAL_CPU), None)
        self._ahead[options, self._scheduler.restarts] = self._sender.cluster.start_device(options)

    def start(self, queue: DeviceQueue) -> None:
        self._connect(queue)
        queue.started = True
        if self.recording:
            self._sender.cluster.call(queue.device, "record", self._sender.client, True)

    def _device_options(self, device: str, loss: Failure | None) -> DeviceOptions:
        info, options = self._ever_listed[device], self._options
        return DeviceOptions(
            info, self._sender.client, options.memory_limit, loss, options.compiler, self._cache_folder
        )

    def _connect(self, queue: DeviceQueue) -> None:
        options = self._device_options(queue.device, queue.loss)
        handle = self._ahead.pop((options, self._scheduler.restarts), None) if not queue.epoch else None
        if handle is None or self._sender.cluster.device_is_dead(queue.device):
            handle = self._sender.cluster.start_device(options)
        self._scheduler.tell(events.DeviceStarted(queue.device, queue.epoch, handle))

    def relocate(self, queue: DeviceQueue) -> bool:
        """Moves a device whose node is gone to a node with room for its values. Returns whether there was one."""
        held = self._bytes_held()
        used = [(self.devices[name], nbytes) for name, nbytes in held.items() if name in self.devices]
        nodes = {info.node for info in self.devices.values()}
        info = choose_node(self._ever_listed[queue.device], held[queue.device], nodes, used)
        if info is not None:
            self._moved[queue.device] = info
            self.refresh()
        return queue.device in self.devices

    def _bytes_held(self) -> Counter[str]:
        """The bytes on each running device, estimated from the specs of the live values."""
        queues = self._sender.queues
        held = Counter({queue.device: 0 for queue in queues if queue.started})
        records = (weak.record for weak in list(self._sender.live.values()))
        for (index, code), count in Counter((record[QUEUE], record[STEP]) for record in records).items():
            step = Step.decode(code)
            specs = step.inputs[:1] if step.op == "broadcast_to" else step.outputs  # that view may look far larger
            for member in queues[index].members:
                held[member.device] += count * sum(spec.nbytes for spec in specs) // len(specs)
        return held

    def store_bytes(self) -> int:
        """The size of the smallest object store that a checkpoint must pass through: the client's, or a device's."""
        names = [next(iter(self.devices)), *(queue.device for queue in self._sender.queues if queue.started)]
        return min(self._ever_listed[name].node.store for name in names)
