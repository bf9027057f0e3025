"""Sends a dead device's replacement what the dead one had. Its peers send it their part themselves."""

from collections.abc import Iterator, Sequence
from queue import Empty

from eagre.devices.protocol.errors import UnavailableError
from eagre.devices.protocol.instructions import Request
from eagre.devices.server.replay import Past, Replay
from eagre.engine.client.history import Segment
from eagre.engine.client.queues import Call, Cancellation, DeviceQueue, sources_of
from eagre.engine.client.sender import Sender

_CALL_BYTES = 1 << 20  # so that the device starts before the last batch is on its way


def replay(sender: Sender, queue: DeviceQueue) -> None:
    """Waits for nothing, so batches that follow simply queue behind."""
    channel, client = queue.channel, sender.client
    cancelled, unconfirmed = _cancellations(queue)
    ranges = tuple((first, below) for first, below, _ in unconfirmed)
    past = Past(queue.finished_before, queue.untraced, cancelled, queue.stopped, ranges)
    if (snapshot := sender.history.checkpoint.get(queue)) is not None:
        channel.call("restore", client, snapshot)
    for run in _runs(sender.history.replayable(queue)):
        sources = sources_of({id: transfer for segment in run for id, transfer in segment.imports.items()})
        reply = channel.call("replay", client, Replay([segment.payload for segment in run], past), sources)
        queue.in_flight.add(Call(queue, queue.in_flight, run[-1].number, reply, awaited=False), 0, 0)
    for cancellation in unconfirmed:  # later replays must cancel the same ops as this one
        queue.cancellations.remove(cancellation)
        queue.cancellations.append(cancellation._replace(call=sender.send(queue, Request("cancelled"))))


def _runs(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Groups batches into calls."""
    run, size = [], 0
    for segment in segments:
        run.append(segment)
        size += len(segment.payload)
        if size > _CALL_BYTES or segment is segments[-1]:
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
