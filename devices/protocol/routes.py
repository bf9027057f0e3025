"""Between which devices a move goes.

A move is a `send` on its origin and a `receive` on its target, which share a *key*: an id that grows in the order of
the log. Between the components of a parallel device, each runs both, and `ranks` says whom each receives from.
"""

from typing import Any, NamedTuple

from eagre.devices.protocol.components import Component
from eagre.devices.protocol.instructions import Step

KEY = -1  # its place in the record of a `receive`; that of a `send` has it as its output


class Peer(NamedTuple):
    """What a client tells a device of another, with which it exchanges values."""

    epoch: int
    handle: Any  # `None` while it has no process
    lost_below: int = 0  # it will never send the messages with lower keys

    def is_newer_than(self, other: "Peer") -> bool:
        return (self.epoch, self.handle is not None) > (other.epoch, other.handle is not None)


def source_of(receive: Step, component: Component | None) -> str | None:
    """The device that sends to this one; `None` if this one has the value already."""
    source = receive.attrs["source"]
    if component is None:
        return source
    if "ranks" not in receive.attrs:
        return None if source == component.device else source
    rank = receive.attrs["ranks"][component.rank]
    return None if rank is None else component.devices[rank]


def targets_of(send: Step, component: Component | None) -> tuple[str, ...]:
    if component is None:
        return send.attrs["targets"]
    pairs = zip(component.devices, send.attrs["ranks"], strict=True)
    return tuple(device for device, rank in pairs if rank == component.rank)
