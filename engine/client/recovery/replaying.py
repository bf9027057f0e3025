"""Sends a dead device's replacement what the dead one had, and tells other devices where its exports are now."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from queue import Empty

from eagre.devices.protocol.errors import UnavailableError
from eagre.devices.protocol.instructions import Request
from eagre.devices.server.imports import Renewal
from eagre.devices.server.replay import Past, Replay
from eagre.engine.client.history import Segment
from eagre.engine.client.queues import Call, Cancellation, DeviceQueue, sources_of
from eagre.engine.client.sender import Sender

_CALL_BYTES = 1 << 20  # so that the device starts before the last batch is on its way


def replay(sender: Sender, queue: DeviceQueue) -> None:
    """Waits for nothing, so batches that follow simply queue behind."""
    cluster, client = sender.cluster, sender.client
    cancelled, unconfirmed = _cancellations(queue)
    ranges = tuple((first, below) for first, below, _ in unconfirmed)
    past = Past(queue.finished_before, queue.untraced, cancelled, queue.stopped, ranges)
    if (snapshot := sender.history.checkpoint.get(queue)) is not None:
        cluster.call(queue.device, "restore", client, snapshot)
    for run in _runs(sender.history.replayable(queue)):
        export = run[-1].export
        sources = sources_of({id: transfer for segment in run for id, transfer in segment.imports.items()})
        message = Replay([segment.payload for segment in run], past, export is not None)
        reply = cluster.call(queue.device, "replay", client, message, sources)
        queue.in_flight.add(Call(queue, queue.in_flight, run[-1].number, reply, awaited=export is not None), 0, 0)
        if export is not None:
            export.ref = reply.ref
    for cancellation in unconfirmed:  # later replays must cancel the same ops as this one
        queue.cancellations.remove(cancellation)
        queue.cancellations.append(cancellation._replace(call=sender.send(queue, Request("cancelled"))))


def renew_imports(sender: Sender, origin: DeviceQueue, *, for_good: bool) -> None:
    """Gives the devices that wait for a dead one's exports the new references or, `for_good`, tells them to fail."""
    renewals: dict[DeviceQueue, dict[int, Renewal]] = {}
    for segment in sender.history.recent:
        for id, transfer in segment.imports.items():
            if transfer.origin is origin:
                transfer.renewable &= not for_good
                if segment.number > segment.queue.in_flight.finished and segment.queue.started:
                    renewals.setdefault(segment.queue, OrderedDict())[id] = Renewal(segment.number, transfer.source)
    for transfer in (transfer for queue in sender.queues for transfer in queue.imports.values()):  # not yet sent
        transfer.renewable &= not (for_good and transfer.origin is origin)
    for queue, imports in renewals.items():
        sender.cluster.call(queue.device, "renew", sender.client, imports)


def _runs(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Groups batches into calls. An export needs a reply of its own, so it ends one."""
    run, size = [], 0
    for segment in segments:
        run.append(segment)
        size += len(segment.payload)
        if segment.export is not None or size > _CALL_BYTES or segment is segments[-1]:
            yield run
            run, size = [], 0


def _cancellations(queue: DeviceQueue) -> tuple[frozenset[int], list[Cancellation]]:
    """The ops that the device said it had cancelled, and the cancellations that it never answered."""
    cancelled: set[int] = set()
    unconfirmed = []
    for cancellation in queue.cancellations:
        try:
            cancelled.update(cancellation.call.reply.get())
        except (Empty, UnavailableError):
            unconfirmed.append(cancellation)
    return frozenset(cancelled), unconfirmed
