"""The cluster's nodes, as jobs and tasks with devices."""

import importlib.util
import warnings
from typing import Any, NamedTuple

from eagre.devices.names import LOCAL_JOB, WORKER_JOB, DeviceName


class Node(NamedTuple):
    id: str
    address: str
    gpus: int


class DeviceInfo(NamedTuple):
    name: DeviceName
    node: Node
    simulated: bool
    share: int  # the number of CPU devices that share the node's cores


class Layout(NamedTuple):
    """The devices wanted on each node."""

    local_cpus: int
    cpus: int
    gpus: int | None
    simulated_gpus: int


# For the whole process, so that all its contexts agree. A dead node's number is never given to another.
_task_numbers: dict[object, dict[str, int]] = {}


def devices_of(table: list[dict[str, Any]], here: str, session: object, layout: Layout) -> list[DeviceInfo]:
    """The devices of the live nodes in `ray.nodes()`, those of the node `here` first."""
    alive = [Node(n["NodeID"], n["NodeManagerAddress"], int(n["Resources"].get("GPU", 0))) for n in table if n["Alive"]]
    numbers = _task_numbers.setdefault(session, {})
    for node in sorted(alive, key=lambda node: (node.address, node.id)):
        if node.id != here:
            numbers.setdefault(node.id, len(numbers))
    devices = []
    for node in sorted(alive, key=lambda node: numbers.get(node.id, -1)):
        local = node.id == here
        task = DeviceName(LOCAL_JOB if local else WORKER_JOB, 0, numbers.get(node.id, 0))
        cpus = layout.local_cpus if local else layout.cpus
        gpus = node.gpus if layout.gpus is None else min(node.gpus, layout.gpus)
        if local and gpus and not _has_cupy():
            gpus = 0
        devices += [DeviceInfo(task._replace(type="CPU", number=n), node, False, cpus) for n in range(cpus)]
        for number in range(gpus + layout.simulated_gpus):
            devices.append(DeviceInfo(task._replace(type="GPU", number=number), node, number >= gpus, cpus))
    return devices


NEEDS_CUPY = "it needs CuPy: install eagre with the extra for your CUDA version, eagre[cuda12] or eagre[cuda13]"
_warned = False


def _has_cupy() -> bool:
    global _warned
    found = importlib.util.find_spec("cupy") is not None
    if not found and not _warned:
        _warned = True
        warnings.warn(f"this machine's GPU is not used, as {NEEDS_CUPY}", stacklevel=2)
    return found
