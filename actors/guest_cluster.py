"""The actors of another process's context, for a guest (a user's Ray task or actor), which starts and stops none."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from eagre.actors.cluster import SCHEDULER_NAME, Cluster
from eagre.actors.guest_registry import GuestLeft
from eagre.actors.scheduler_state import SchedulerState
from eagre.devices.protocol.errors import FailedPreconditionError

_REBUILD_SECONDS = 5  # an owner that is alive replaces its scheduler within a tenth of a second
_POLL_SECONDS = 0.02
OWNER_GONE = "the context that this tensor came from has been closed, or its program has ended"


class GuestCluster(Cluster):
    def __init__(self, session: object, address: str, client: str) -> None:
        self._client = client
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

    def enter(self, device: str, handle: Any) -> Any:
        """Begins to use a device's process. Returns the token to give it."""
        self._devices[device] = handle
        self._token = self._token or ray.put(None)
        return self._token

    def kill(self, device: str | None) -> Callable[[], bool]:
        raise FailedPreconditionError("a task cannot kill its caller's actors; do that in the program that made them")

    def _end_actors(self) -> None:
        for handle in self._devices.values():
            self.call(handle, "dismiss", self._client)
        self.tell(GuestLeft(self._client))
        self._token = None
