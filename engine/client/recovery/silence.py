"""Warns of a device that is alive but does not answer, as after SIGSTOP. Ray notices only processes that have died.

It is no error, because a stopped process may go on, and a long kernel that holds the GIL looks the same.
"""

import logging

from eagre.engine.client.queues import Call, DeviceQueue
from eagre.engine.client.sender import Sender

SILENCE_SECONDS = 20.0  # without an answer, before the warning
_PINGS = 4  # in that time, to a device that answers
_MAX_STEP_SECONDS = 1.0  # a longer gap between two checks means that this process did not run either
_logger = logging.getLogger("eagre")


class _Ping:
    """A call that a device answers even while a kernel runs."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.age = 0.0
        self.warned_at = 0.0  # its age at the last warning
        self.warned_of = -1  # the last batch that had been sent by then


class SilenceWatch:
    """Works on the sender thread, so it covers every wait, also one for another device that needs this one's values."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._pings: dict[DeviceQueue, _Ping] = {}

    def periodic_check(self, elapsed: float) -> None:
        for queue in self._sender.queues:
            if queue.started:
                self._check(queue, min(elapsed, _MAX_STEP_SECONDS))

    def _check(self, queue: DeviceQueue, elapsed: float) -> None:
        ping = self._pings.get(queue)
        if ping is None or ping.call.is_stale or (ping.age > SILENCE_SECONDS / _PINGS and ping.call.reply.done()):
            reply = queue.channel.control("health")
            self._pings[queue] = _Ping(Call(queue, queue.in_flight, 0, reply))
            return
        if ping.age > ping.warned_at + SILENCE_SECONDS and queue.sent > ping.warned_of:  # again only for new work
            ping.warned_at, ping.warned_of = ping.age, queue.sent
            _logger.warning(
                "eagre: %s has not answered for %.0f s. Its process may be stopped (by SIGSTOP or a debugger), still "
                "starting, or in a kernel that holds the GIL. Its work, and any wait for it, goes on once it answers",
                *(queue.device, ping.age),
            )
        ping.age += elapsed
