"""Sends a dead device's replacement what the dead one had, and tells other devices where its exports are now."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from eagre.devices.errors import UnavailableError
from eagre.devices.imports import Renewal
from eagre.devices.instructions import Request
from eagre.devices.replay import Past, Replay
from eagre.engine.flight import Call
from eagre.engine.history import Segment
from eagre.engine.lane import Cancellation, Lane, sources_of
from eagre.engine.sender import Sender

_CALL_BYTES = 1 << 20  # so that the device starts before the last batch is on its way


def replay(sender: Sender, lane: Lane) -> None:
    """Waits for nothing, so batches that follow simply queue behind."""
    cluster, client = sender.cluster, sender.client
    cancelled, unconfirmed = _cancellations(lane)
    ranges = tuple((first, below) for first, below, _ in unconfirmed)
    past = Past(lane.finished_before, lane.untraced, cancelled, lane.stopped, ranges)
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
    for cancellation in unconfirmed:  # what this replay makes of it holds for any later one
        lane.cancellations.remove(cancellation)
        lane.cancellations.append(cancellation._replace(call=sender.send(lane, Request("cancelled"))))


def renew_imports(sender: Sender, origin: Lane, *, for_good: bool) -> None:
    """Releases the devices that may be waiting for a dead one's exports: to the new ones or, `for_good`, to none."""
    renewals: dict[Lane, dict[int, Renewal]] = {}
    for segment in sender.history.recent:
        for id, shipment in segment.imports.items():
            if shipment.origin is origin:
                shipment.renewable &= not for_good
                if segment.number > segment.lane.flight.finished and segment.lane.started:
                    renewals.setdefault(segment.lane, OrderedDict())[id] = Renewal(segment.number, shipment.source)
    for shipment in (shipment for lane in sender.lanes for shipment in lane.imports.values()):  # not yet sent
        shipment.renewable &= not (for_good and shipment.origin is origin)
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


def _cancellations(lane: Lane) -> tuple[frozenset[int], list[Cancellation]]:
    """The ops that the device said it had cancelled, and the cancellations of which it never said."""
    cancelled: set[int] = set()
    unconfirmed = []
    for cancellation in lane.cancellations:
        try:
            cancelled.update(cancellation.call.reply.get())
        except (TimeoutError, UnavailableError):
            unconfirmed.append(cancellation)
    return frozenset(cancelled), unconfirmed
