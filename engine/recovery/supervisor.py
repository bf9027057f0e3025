"""Notices deaths, and has each dead device rebuilt or, failing that, its tensors failed."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from eagre.actors import scheduler_state as events
from eagre.actors.nodes import NO_START
from eagre.devices.errors import UnavailableError
from eagre.devices.failures import Failure
from eagre.engine.fleet import Fleet
from eagre.engine.flight import Call, Flight
from eagre.engine.lane import Lane
from eagre.engine.recovery.checkpoints import Checkpoints
from eagre.engine.recovery.replaying import renew_imports, replay
from eagre.engine.scheduler_link import SchedulerLink
from eagre.engine.sender import Sender

if TYPE_CHECKING:
    from eagre.actors.cluster import Reply

SURVEY_SECONDS = 0.09
_logger = logging.getLogger("eagre")


class Supervisor:
    """Works on the sender thread. `on_change` is told when devices have come or gone, or values are lost."""

    def __init__(
        self, sender: Sender, scheduler: SchedulerLink, fleet: Fleet, on_change: Callable[[], None], *, recovery: bool
    ) -> None:
        self._sender, self._scheduler, self._fleet, self._on_change = sender, scheduler, fleet, on_change
        self.recovery = recovery
        self.checkpoints = Checkpoints(sender, fleet, keeps_values=recovery)
        self._setbacks: dict[Flight, Reply] = {}  # what each replacement says of its predecessor
        self._surveyed = time.monotonic()
        self.chores: list[Callable[[], None]] = []  # done at each survey

    def start(self, lane: Lane) -> None:
        self._fleet.start(lane)

    def tend(self, *, idle: bool) -> None:
        """Called between batches. It asks Ray about replies only when `idle`, as that takes a core from a kernel."""
        for lane in self._sender.lanes:
            if (last := lane.flight.retire(ask=idle)) is not None:
                self._look_at(last)
        if (elapsed := time.monotonic() - self._surveyed) >= SURVEY_SECONDS:
            self._surveyed += elapsed
            self._survey()
            self.checkpoints.survey(elapsed)
        self.checkpoints.tend()

    def blocker(self) -> Callable[[], object] | None:
        return self.checkpoints.blocker()

    def _survey(self) -> None:
        cluster = self._sender.cluster
        if cluster.scheduler_is_dead():
            self._scheduler.rebuild()
        for lane in self._sender.lanes:
            if lane.started and cluster.device_is_dead(lane.device):  # a call to it brings the cause
                self._look_at(Call(lane, lane.flight, 0, cluster.call(lane.device, "health")))
        for chore in self.chores:
            chore()

    def _look_at(self, call: Call) -> None:
        try:
            call.reply.get()
            call.note_answer()
        except UnavailableError as error:
            self.mourn(call, error.message)
        except TimeoutError:
            pass

    def mourn(self, call: Call, cause: str) -> Failure | None:
        """Deals with the death that ended a call. Returns why the device's values are lost, unless they are rebuilt."""
        lane = call.lane
        if not call.is_stale:
            self.checkpoints.abandon(lane)
            verdict = self._scheduler.ask(events.DeviceDied(lane.device, lane.epoch, self._was_fruitless(lane)))
            devices, moves = self._fleet.devices, self._has_lost_its_node(lane)
            if not self.recovery or cause.startswith(NO_START):
                self._give_up(lane, verdict.epoch, cause)
            elif verdict.hopeless:
                self._give_up(lane, verdict.epoch, f"it died again and again while it was being rebuilt: {cause}")
            elif moves and not self._fleet.relocate(lane):
                self._give_up(lane, verdict.epoch, f"its node is gone, and no other has room for it: {cause}")
            else:
                ours = (failure for failure in verdict.stopped if failure.client == self._sender.client)
                lane.stopped |= {failure.stopped[1]: failure for failure in ours}
                self._rebuild(lane, verdict.epoch, cause, moves)
            if self._fleet.devices is not devices or call.flight.epoch in lane.losses:
                self._on_change()
        return lane.losses.get(call.flight.epoch)

    def _has_lost_its_node(self, lane: Lane) -> bool:
        """Ray may not know yet. Then the replacement waits on that node until it does, and dies in turn."""
        self._fleet.refresh()
        return lane.device not in self._fleet.devices

    def _was_fruitless(self, lane: Lane) -> bool:
        """Whether a replacement never came up, or found that the one before it had not caught up."""
        reply = self._setbacks.pop(lane.flight, None)
        try:
            return reply is not None and reply.get()
        except (TimeoutError, UnavailableError):
            return True

    def _rebuild(self, lane: Lane, epoch: int, cause: str, moves: bool) -> None:
        where = f" on the node {self._fleet.devices[lane.device].node.address}" if moves else ""
        _logger.warning("eagre: %s died, and its tensors are being rebuilt%s (%s)", lane.device, where, cause)
        lane.succeed(epoch, moved=moves)
        self._fleet.start(lane)
        self._setbacks[lane.flight] = self._sender.cluster.call(lane.device, "follows_a_setback")
        replay(self._sender, lane)
        renew_imports(self._sender, lane, for_good=False)

    def _give_up(self, lane: Lane, epoch: int, cause: str) -> None:
        """The device starts afresh, and empty, when it is next used."""
        sender = self._sender
        message = f"{lane.device} died, and the tensors that it held are lost ({cause})"
        loss = Failure(sender.client, next(sender.ids), UnavailableError, message, None, lane.device)
        self._scheduler.tell(events.OpsFailed((loss,)))
        lane.lose(epoch, loss)
        sender.history.checkpoint.pop(lane, None)
        renew_imports(sender, lane, for_good=True)
