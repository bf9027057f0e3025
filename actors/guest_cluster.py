"""The actors of another process's context, for a guest (a user's Ray task or actor), which starts and stops none."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from eagre.actors.cluster import SCHEDULER_NAME, Cluster, Reply
from eagre.actors.device import GUESTS
from eagre.actors.guest_registry import GuestLeft
from eagre.actors.held_calls import HeldCalls, resolved
from eagre.actors.scheduler_state import CancelAsked, Event, SchedulerState
from eagre.devices.protocol.errors import FailedPreconditionError
from eagre.devices.protocol.failures import Failure
from eagre.devices.server.service import CONTROL_METHODS

_REBUILD_SECONDS = 5  # an owner that is alive replaces its scheduler within a tenth of a second
_POLL_SECONDS = 0.02
OWNER_GONE = "the context that this tensor came from has been closed, or its program has ended"


class GuestCluster(Cluster):
    sends_at_once = False
    post: Callable[[Callable[[], object]], None]  # runs a job on the sender thread

    def __init__(self, session: object, address: str, client: str) -> None:
        self._client = client
        self._held: dict[str, HeldCalls] = defaultdict(lambda: HeldCalls(self, lambda: self.post(self._release)))
        self._cancel_below = 0
        self._token: Any = None  # an object that this process owns; devices see it vanish if the process dies
        super().__init__(session, address)

    def start_scheduler(self, state: SchedulerState) -> Any:
        """Finds the owner's scheduler. After a death, it waits for the owner to start the next."""
        deadline, last = time.monotonic() + _REBUILD_SECONDS, self._scheduler
        while True:
            late = time.monotonic() > deadline
            with suppress(ValueError):  # there is none
                self._scheduler = ray.get_actor(SCHEDULER_NAME, self.address)
                if last is None or self._scheduler != last or (late and not self.scheduler_is_dead()):
                    return self._scheduler
            if late:
                self._closed = OWNER_GONE
                raise FailedPreconditionError(OWNER_GONE)
            time.sleep(_POLL_SECONDS)

    def tell(self, event: Event) -> Reply:
        if isinstance(event, CancelAsked):
            self._cancel_below = max(self._cancel_below, event.below)
            self._release()
        return super().tell(event)

    def enter(self, device: str, handle: Any, loss: Failure | None) -> None:
        """Begins to use a device's process. `loss` is the failure of this client's values in earlier processes."""
        self._devices[device] = handle
        self._token = self._token or ray.put(None)
        self.call(device, "admit", self._client, [self._token], loss)

    def abandon_calls(self, device: str, loss: Failure) -> None:
        self._held[device].abandon(loss)

    def kill(self, device: str | None) -> Callable[[], bool]:
        raise FailedPreconditionError("a task cannot kill its caller's actors; do that in the program that made them")

    def call(self, device: str, method: str, *args: Any) -> Reply:
        if method in CONTROL_METHODS:
            return super().call(device, method, *args)
        return self._held[device].add(partial(self._call_as_guest, device, method, *args), {}, self._cancel_below)

    def run(self, device: str, payload: bytes, sources: dict[int, Any]) -> Reply:
        send = partial(self._call_as_guest, device, "run_for_guest", payload, *([sources] if sources else ()))
        return self._held[device].add(send, sources, self._cancel_below)

    def sizes(self, refs: Sequence[Any]) -> list[int]:
        return [0 if ref is None else Cluster.sizes(self, [ref])[0] for ref in map(resolved, refs)]

    def _call_as_guest(self, device: str, method: str, *args: Any) -> Reply:
        return Reply(self, getattr(self._devices[device], method).options(concurrency_group=GUESTS).remote(*args))

    def _release(self) -> None:
        for calls in self._held.values():
            calls.release(self._cancel_below)

    def _end_actors(self) -> None:
        for device in self._devices:
            self._call_as_guest(device, "dismiss", self._client)
        self.tell(GuestLeft(self._client))
        self._held.clear()
        self._token = None
