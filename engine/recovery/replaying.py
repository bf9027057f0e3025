"""Sends a dead device's replacement what the dead one had, and tells other devices where its exports are now."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from eagre.devices.errors import UnavailableError
from eagre.devices.imports import Renewal
from eagre.devices.replay import Past, Replay
from eagre.engine.flight import Call
from eagre.engine.history import Segment
from eagre.engine.lane import Lane, sources_of
from eagre.engine.sender import Sender

_CALL_BYTES = 1 << 20  # so that the device starts before the last batch is on its way


def replay(sender: Sender, lane: Lane) -> None:
    """Waits for nothing, so batches that follow simply queue behind."""
    cluster, client, past = sender.cluster, sender.client, _past(lane)
    if (snapshot := sender.history.checkpoint.get(lane)) is not None:
        cluster.call(lane.device, "restore", client, snapshot)
    for run in _runs(sender.history.replayable(lane)):
        export = run[-1].export
        sources = sources_of({id: shipment for segment in run for id, shipment in segment.imports.items()})
        message = Replay([segment.payload for segment in run], past, export is not None)
        reply = cluster.call(lane.device, "replay", client, message, sources)
        lane.flight.add(Call(lane, lane.flight, run[-1].number, reply, awaited=export is not None), 0, 0)
        if export is not None:
            export.ref = reply.ref


def renew_imports(sender: Sender, origin: Lane, *, for_good: bool) -> None:
    """Releases the devices that may be waiting for a dead one's exports: to the new ones or, `for_good`, to none."""
    renewals: dict[Lane, dict[int, Renewal]] = {}
    for segment in sender.history.recent:
        for id, shipment in segment.imports.items():
            if shipment.origin is origin:
                shipment.renewable &= not for_good
                if segment.number > segment.lane.flight.finished and segment.lane.started:
                    renewals.setdefault(segment.lane, OrderedDict())[id] = Renewal(segment.number, shipment.source)
    for lane, news in renewals.items():
        sender.cluster.call(lane.device, "renew", sender.client, news)


def _runs(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Groups batches into calls. An export needs a reply of its own, so it ends one."""
    run, size = [], 0
    for segment in segments:
        run.append(segment)
        size += len(segment.payload)
        if segment.export is not None or size > _CALL_BYTES or segment is segments[-1]:
            yield run
            run, size = [], 0


def _past(lane: Lane) -> Past:
    cancelled: set[int] = set()
    unconfirmed = []
    for first, below, call in lane.cancellations:
        try:
            cancelled.update(call.reply.get())
        except (TimeoutError, UnavailableError):
            unconfirmed.append((first, below))
    return Past(lane.finished_before, lane.untraced, frozenset(cancelled), tuple(unconfirmed))
