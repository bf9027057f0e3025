"""Serves guests: users' Ray tasks and actors that were passed a tensor, and run ops on this context's devices."""

import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import TYPE_CHECKING

from eagre.actors.guest_registry import GuestRequests, GuestRequestsAsked
from eagre.devices.protocol.errors import UnavailableError
from eagre.devices.protocol.failures import Failure
from eagre.engine.client.queues import DeviceQueue
from eagre.engine.client.scheduler_link import SchedulerLink
from eagre.engine.client.sender import Sender

if TYPE_CHECKING:
    from eagre.actors.cluster import Reply

_CLOSE_SECONDS = 1  # for tasks that have just returned to finish their ops
_POLL_SECONDS = 0.02


class GuestService:
    """Starts the devices that guests want, and reports their unread failures. Idle until a tensor is passed."""

    def __init__(
        self,
        sender: Sender,
        scheduler: SchedulerLink,
        queue: Callable[[str], DeviceQueue],
        report: Callable[[Failure, int, str], None],
    ) -> None:
        self._sender, self._scheduler, self._queue, self._report = sender, scheduler, queue, report
        self._asked: Reply | None = None
        self.is_shared = False

    def periodic_check(self) -> None:
        """Runs on the sender thread, and never waits."""
        if self._asked is not None and not self._asked.done():
            return
        self._serve_requests()
        if self.is_shared:
            self._asked = self._scheduler.tell(GuestRequestsAsked())

    def close(self) -> None:
        if not self.is_shared:
            return
        self.is_shared, deadline = False, time.monotonic() + _CLOSE_SECONDS
        while self._report_unread(self._scheduler.ask(GuestRequestsAsked())).tasks and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._sender.run(self._serve_requests)
        self._report_unread(self._scheduler.ask(GuestRequestsAsked(last=True)))

    def _serve_requests(self) -> None:
        asked, self._asked = self._asked, None
        with suppress(Empty, UnavailableError):  # the guests ask the next scheduler again
            for device in self._report_unread(asked.get()).devices if asked else ():
                if not (queue := self._queue(device)).started:
                    self._sender.send(queue)

    def _report_unread(self, requests: GuestRequests) -> GuestRequests:
        for failure, count in requests.unread:
            self._report(failure, count, "in a Ray task or actor, ")
        return requests
