"""The device actor: a device's service, reached through Ray."""

import gc
import inspect
import logging
import os
import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray._private.worker import global_worker

from eagre.actors.borrowed_refs import unpack_refs
from eagre.actors.guest_registry import GuestLeft
from eagre.actors.locking import UnlockingNetwork, locked
from eagre.actors.nodes import NEEDS_CUPY, NO_START, DeviceOptions
from eagre.actors.scheduler_state import OpsFailed
from eagre.actors.version import __version__
from eagre.devices.backends.hardware import Hardware, SimulatedGpu
from eagre.devices.execution.progress import Progress
from eagre.devices.protocol.answers import unpack_export
from eagre.devices.protocol.errors import OpError
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.network import LostObjectError
from eagre.devices.server.hosting import HostingService, is_dead
from eagre.devices.server.service import CONTROL_METHODS

_REPORT_SECONDS = 5
_RESERVE_SECONDS = 60
_SWEEP_SECONDS = 0.5
GUESTS = "guests"  # the concurrency group of calls from guests: see `guest_registry.py`


class RayNetwork:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def get(self, ref: Any, timeout: float) -> Any:
        try:
            result = ray.get(ref, timeout=timeout)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, OpError) and error.cause._failure is not None:
                return error.cause._failure
            if isinstance(error.cause, TimeoutError):  # or it would look as if this wait had timed out
                raise RuntimeError(f"its task raised {error.cause!r}") from None
            raise error.cause from None
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError from None
        except ray.exceptions.RayError as error:
            raise LostObjectError(cause_of(error)) from None
        if (passed := getattr(result, "_passed", None)) is None:  # else it is a tensor, as a task may return
            return result
        return passed.data if passed.ref is None else unpack_export(self.get(passed.ref, timeout))

    def put(self, data: Any) -> Any:
        return ray.put(data)

    def report(self, failures: Sequence[Failure]) -> frozenset[int] | None:
        try:
            return ray.get(self._scheduler.handle.remote(OpsFailed(tuple(failures))), timeout=_REPORT_SECONDS)
        except ray.exceptions.RayTaskError:
            logging.getLogger("eagre").exception("eagre: the scheduler could not record a failure")
        except ray.exceptions.RayError:  # it is dead or slow; the failures are reported again later
            pass
        return None

    def report_departure(self, client: str) -> None:
        self._scheduler.handle.remote(GuestLeft(client))

    def attach(self, scheduler: Any) -> None:
        self._scheduler = scheduler


class Device(HostingService):
    def __init__(self, version: str, pickled: bytes, scheduler: Any, cards: list[Any]) -> None:
        """The options are pickled, so that the version is checked first: another one might fail to unpickle them."""
        if version != __version__:
            raise RuntimeError(f"this node has eagre {__version__}, but the program runs {version}")
        options: DeviceOptions = pickle.loads(pickled)
        hardware = _open_hardware(options, cards)
        network, self._lock = RayNetwork(scheduler), threading.Lock()
        super().__init__(
            hardware, UnlockingNetwork(network, self._lock), options.owner, _open_progress(options), options.loss
        )
        self._sweeper = threading.Thread(target=self._free_dead_guests, args=(network,), daemon=True)
        gc.freeze()  # or each full collection would stop the device for 100 ms, to visit all that Ray has imported

    def run(self, payload: bytes, sources: Any = None) -> Any:
        return super().run(payload, unpack_refs(sources))

    def admit(self, client: str, token: list[Any], loss: Failure | None) -> None:
        super().admit(client, token, loss)
        if self._sweeper.ident is None:
            self._sweeper.start()

    def _free_dead_guests(self, network: RayNetwork) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            for client in [client for client, token in self.guests.copy().items() if is_dead(network, token)]:
                self.dismiss(client)


def _open_progress(options: DeviceOptions) -> Progress:
    """The progress file is beside Ray's logs, where a replacement on the same node finds it."""
    node: Any = global_worker.node
    name = "-".join(map(str, ("eagre", options.owner, *options.info.name, options.info.node.id[:12])))
    return Progress.at(os.path.join(node.get_session_dir_path(), name))


def _open_hardware(options: DeviceOptions, cards: list[Any]) -> Hardware:
    settings = options.memory_limit, options.compiles, options.cache_folder
    if options.info.name.type == "CPU":
        return Hardware(*settings)
    if options.info.simulated:
        return SimulatedGpu(*settings)
    try:
        os.environ["CUDA_VISIBLE_DEVICES"] = ray.get(cards[0], timeout=_RESERVE_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise RuntimeError(f"Ray had no free GPU on this node for {_RESERVE_SECONDS} s") from None
    try:
        from eagre.devices.backends.cuda import CudaGpu
    except ImportError as error:
        raise RuntimeError(f"this node's GPU cannot be used ({error}): {NEEDS_CUPY}") from None
    return CudaGpu(*settings)


def cause_of(error: Exception) -> str:
    """The one line of a Ray error that says what happened."""
    text = str(error).strip()
    if "No module named 'eagre" in text:
        return f"{NO_START}: eagre is not installed on its node; install it there, or ship it in the job's runtime_env"
    lines = text.splitlines() or [type(error).__name__]
    return f"{NO_START}: {lines[-1]}" if "creation task" in lines[0] else lines[0]


for _name, _method in inspect.getmembers(Device, inspect.isfunction):
    if _name in CONTROL_METHODS:
        setattr(Device, _name, ray.method(concurrency_group="control")(_method))
    elif not _name.startswith("_"):
        setattr(Device, _name, locked(_method))

DeviceActor: Any = ray.remote(num_cpus=0, enable_task_events=False, concurrency_groups={"control": 1, GUESTS: 1})(
    Device
)
