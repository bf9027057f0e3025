"""Moves: a `send` on one device and a `receive` on another, which go into their ordinary batches.

Every device gets the moves in one order, each send before its receive, so no wait can be part of a cycle.
"""

from functools import lru_cache
from typing import Any

from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import OPERANDS, OUTPUT, RECEIVE, SEND, Record, Role, Step
from eagre.devices.protocol.specs import Spec
from eagre.engine.client.queues import DeviceQueue, Transfer
from eagre.engine.runtime.runtime import Runtime
from eagre.engine.runtime.value import Kind

Ranks = tuple[int | None, ...]  # for each component, the one whose value it gets; `None` if it keeps one of its own


class Move:
    """The plan of a move to each member of a queue: from one device or, given `ranks`, among those members."""

    def __init__(
        self,
        runtime: Runtime,
        source: Kind,
        kind: Kind,
        purpose: str,
        site: Site,
        *,
        nbytes: int,
        ranks: Ranks | None = None,
        upload: Any = None,
    ) -> None:
        """`upload` is an object reference to the same data, which leaves nothing to send."""
        self._runtime, self._nbytes, self._upload = runtime, nbytes, upload
        dtype = kind.spec.dtype  # the size of strings and variants is only that of their pointers
        self._is_sized = (nbytes > 0 or kind.spec.complete) and dtype is not None and not dtype.hasobject
        queues, target = runtime.sender.queues, kind.queue
        self._origin, self._queue = queues[source.queue.index], queues[target.index]  # for a group, its `GroupQueue`
        sources: list[DeviceQueue | None]
        if ranks is None:
            sources = [None if member is self._origin else self._origin for member in target.members]
        else:
            sources = [None if rank is None else target.members[rank] for rank in ranks]
        pairs = list(zip(sources, target.members, strict=True))
        self._pairs = [(origin, member) for origin, member in pairs if origin is not None]
        self._staying = [member for origin, member in pairs if origin is None]
        names = () if ranks or upload else tuple([member.device for _, member in self._pairs])
        place = kind.spec, target.device, kind.on_host, purpose, site
        self._send, self.code = _steps(*place, source.queue.device, names, ranks)
        self._rename = renaming_step(*place) if self._staying else None
        self._is_introduced = False

    def deliver(self, receive: Record, own: int) -> None:
        """On the sender thread, adds the move to the batches. A member that is sent nothing takes the value `own`."""
        origin, queue, id, key = self._origin, self._queue, receive[OUTPUT], next(self._runtime.sender.ids)
        if not self._is_introduced:
            self._is_introduced = True
            self._runtime.manager.introduce(self._pairs)
        origin.append((origin.index, self._send, key, receive[OPERANDS]))
        origin.traffic.sends += 1
        queue.append((*receive[:-1], key))
        if self._upload is None:
            queue.traffic.expect(self._nbytes, is_known=self._is_sized)
        else:
            for _, member in self._pairs:
                member.imports[id] = Transfer(self._upload, self._nbytes, is_upload=True)
        for member in self._staying:
            member.append((member.index, self._rename, id, own))


@lru_cache(maxsize=4096)
def renaming_step(spec: Spec, device: str, on_host: bool, purpose: str, site: Site) -> bytes:
    """Gives a value that is on the device already another id."""
    specs = (spec,)
    return Step("identity", {}, (Role.VALUE,), specs, specs, device, f"for {purpose}", site, on_host=on_host).encode()


@lru_cache(maxsize=4096)
def _steps(
    spec: Spec,
    device: str,
    on_host: bool,
    purpose: str,
    site: Site,
    origin: str,
    targets: tuple[str, ...],
    ranks: Ranks | None,
) -> tuple[bytes, bytes]:
    route: dict[str, Any] = {} if ranks is None else {"ranks": ranks}
    send = Step(SEND, route or {"targets": targets}, (Role.VALUE,), (spec,), (), origin, f"for {purpose}", site)
    roles, inputs, reason = (Role.REMOTE, Role.IMMEDIATE), (spec, Spec(int, ())), f"copied from {origin} for {purpose}"
    receive = Step(RECEIVE, route | {"source": origin}, roles, inputs, (spec,), device, reason, site, on_host=on_host)
    return send.encode(), receive.encode()
