"""The registry of devices, and the rules that choose one for an op."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from eagre.devices.kernels import gpu, kernel_table
from eagre.devices.protocol.names import DEVICE_TYPES, LOCAL_CPU, LOCAL_JOB, DeviceName

_NAMES_SHOWN = 16


class Question(NamedTuple):
    """All that placement depends on. It holds no shape, so one answer serves many ops."""

    op: str
    dtypes: frozenset[str]
    soft: bool
    pinned: DeviceName | None = None  # by `device=` or a copy
    scope: DeviceName | None = None
    inputs_on: DeviceName | None = None  # where most bytes are, of the inputs placed by a scope or `device=`
    host_data: bool = False
    results: frozenset[str] = frozenset()  # the outputs' dtypes
    custom: frozenset[str] | None = None  # for a custom op, the types of device on which it has a kernel

    def has_kernel(self, device_type: str) -> bool:
        if self.custom is not None:
            return device_type in self.custom
        storable = device_type != "GPU" or self.op in gpu.MOVERS or self.results <= gpu.DTYPES
        accepted = kernel_table(device_type).get(self.op)
        return accepted is not None and self.dtypes <= accepted and storable

    def generalized(self) -> "Question":
        """One question for all ops that can run anywhere, as each that is put to the scheduler takes a Ray call."""
        if not all(map(self.has_kernel, DEVICE_TYPES)):
            return self
        return self._replace(op="", dtypes=frozenset(), results=frozenset(), custom=frozenset(DEVICE_TYPES))


class Placement(NamedTuple):
    device: DeviceName | None  # None if the op cannot be placed
    reason: str
    warning: str | None = None


class Registry:
    """Devices by job and task, each task's in order of preference."""

    def __init__(self, devices: Iterable[DeviceName] = ()) -> None:
        self._jobs: dict[str | None, dict[int | None, list[DeviceName]]] = {}
        self._lowest_task: dict[tuple[object, ...], int | None] = {}  # by job, type and number, which may be open
        for device in sorted(devices, key=lambda d: (d.job, d.task, d.type != "GPU", d.number)):
            self._jobs.setdefault(device.job, {}).setdefault(device.task, []).append(device)
            for wanted in itertools.product([device.job], (device.type, None), (device.number, None)):
                self._lowest_task.setdefault(wanted, device.task)

    def place(self, question: Question) -> Placement:
        if question.pinned is not None:
            return self._place_named(question, question.pinned, "asked for by name", soft=False)
        if question.scope is not None:
            return self._place_named(question, question.scope, f"in the scope {question.scope}", question.soft)
        if question.inputs_on is not None:
            return self._place_named(question, question.inputs_on, "beside most of its inputs' bytes", question.soft)
        if question.host_data:
            return self._place_named(question, LOCAL_CPU, "host data without a scope", soft=False)
        return self._place_named(question, DeviceName(), "the first local device with the kernel", soft=False)

    def _place_named(self, question: Question, name: DeviceName, reason: str, soft: bool) -> Placement:
        matches = self._matches(name)
        for device in matches:
            if question.has_kernel(str(device.type)):
                return Placement(device, reason)
        local = name.job in (None, LOCAL_JOB)
        problem = self._no_kernel(question, matches) if matches else f"unknown device {name}"
        if soft and (matches or (local and not name.task and not name.replica)):
            task = (matches[0] if matches else LOCAL_CPU)._replace(number=None)
            for device in self._fallbacks(task, name.type):
                if question.has_kernel(str(device.type)):
                    why = f"{reason}, by soft placement: {problem.partition(';')[0]}"  # without the list of kernels
                    return Placement(device, why, self._unused(name, matches, device))
        if not matches:
            problem += f"; the devices are {_listed(self._devices())}"
        return Placement(None, problem)

    def _matches(self, name: DeviceName) -> list[DeviceName]:
        """The devices that fit a name, on the lowest task that has any."""
        job = name.job or LOCAL_JOB
        task = self._lowest_task.get((job, name.type, name.number)) if name.task is None else name.task
        return [device for device in self._jobs.get(job, {}).get(task, []) if name.within(device) == device]

    def _unused(self, name: DeviceName, matches: list[DeviceName], chosen: DeviceName) -> str | None:
        """A warning if a GPU was asked for, there is none here, and other nodes have some."""
        if name.type != "GPU" or matches or chosen.type == "GPU":
            return None
        if not any((job, "GPU", None) in self._lowest_task for job in self._jobs):
            return None
        elsewhere = _listed(device for device in self._devices() if device.type == "GPU")
        return f"this node has no GPU, so ops under {name} run on its CPU. Name one of {elsewhere}"

    def _fallbacks(self, task: DeviceName, device_type: str | None) -> Iterator[DeviceName]:
        for fallback_type in (device_type, "CPU"):
            yield from self._matches(task._replace(type=fallback_type))[:1]

    def _no_kernel(self, question: Question, devices: list[DeviceName]) -> str:
        kernels = "; ".join(
            f"{device_type} for {', '.join(sorted(accepted))}"
            for device_type in DEVICE_TYPES
            if (accepted := kernel_table(device_type).get(question.op))
            and any((job, device_type, None) in self._lowest_task for job in self._jobs)
        )
        if question.custom is not None:
            kernels = f"{', '.join(sorted(question.custom))}; add one with register_kernel"
        wanted = f" for {', '.join(sorted(question.dtypes))}" if question.dtypes else ""
        return f"no kernel{wanted} on {_listed(devices)}; the kernels are: {kernels or 'none'}"

    def _devices(self) -> Iterator[DeviceName]:
        return (device for tasks in self._jobs.values() for devices in tasks.values() for device in devices)


def _listed(devices: Iterable[DeviceName]) -> str:
    names = [str(device) for device, _ in zip(devices, range(_NAMES_SHOWN + 1), strict=False)]
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
