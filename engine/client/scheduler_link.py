"""A client's connection to the scheduler, which it rebuilds if that dies."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from eagre.actors.placement import Placement, Question
from eagre.actors.scheduler_state import QUESTIONS, Event, PlacementAsked, SchedulerState
from eagre.devices.protocol.errors import DeadlineExceededError, UnavailableError
from eagre.engine.base.deadlines import FOREVER, Deadline, wait_for
from eagre.engine.client.sender import Sender

if TYPE_CHECKING:
    from eagre.actors.cluster import Reply

_ATTEMPTS = 8
_ATTACH_SECONDS = 10
_logger = logging.getLogger("eagre")


class SchedulerLink:
    """What the scheduler knows comes from this client, which keeps a copy, or from devices, which keep theirs."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._copy = SchedulerState()
        self._first_reply: Reply | None = None
        self.restarts = 0

    def ask(self, event: Event, deadline: Deadline = FOREVER) -> Any:
        """From any thread, sends an event after the ops so far, and waits for the answer."""
        for _ in range(_ATTEMPTS):
            restarts, reply = self._sender.run(lambda: (self.restarts, self.tell(event)))
            try:
                return wait_for(reply, deadline, "the scheduler")
            except UnavailableError as error:
                cause = error.message
            self._sender.run(lambda: self.restarts > restarts or self.rebuild())  # type: ignore[func-returns-value]  # noqa: B023
        raise UnavailableError(f"the scheduler died {_ATTEMPTS} times in a row ({cause})")

    def place(self, question: Question) -> Placement:
        """While the scheduler's process is starting, the copy gives the answer that it would."""
        event = PlacementAsked(question)
        if self._first_reply is None or self._first_reply.done():
            return self.ask(event)
        return self._copy.handle(event)[0].value  # type: ignore[union-attr]

    # For the sender thread.

    def tell(self, event: Event) -> "Reply":
        if not isinstance(event, QUESTIONS):
            self._copy.handle(event)
        reply = self._sender.cluster.tell(event)
        self._first_reply = self._first_reply or reply
        return reply

    def rebuild(self) -> None:
        """Returns once the devices have told the new scheduler their unread failures."""
        _logger.warning("eagre: the scheduler died, and is being rebuilt; nothing is lost")
        self.restarts += 1
        cluster, deadline = self._sender.cluster, Deadline(_ATTACH_SECONDS)
        scheduler = cluster.start_scheduler(self._copy)
        for reply in [queue.channel.control("attach", scheduler) for queue in self._sender.queues if queue.started]:
            with suppress(UnavailableError, DeadlineExceededError):  # the device or its replacement reports later
                wait_for(reply, deadline)
