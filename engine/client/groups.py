"""A client's parallel devices. Each lasts as long as its `ParallelDevice`, or any tensor or trace that uses it."""

import weakref
from collections.abc import Callable
from functools import partial

from eagre.devices.protocol import components
from eagre.engine.client.queues import DeviceQueue, Group
from eagre.engine.client.sender import Sender


class Groups:
    """`clear_caches` must remove the groups that are `is_dropped` from the caches, which would keep them alive."""

    def __init__(self, sender: Sender, clear_caches: Callable[[], None]) -> None:
        self._sender, self._clear_caches = sender, clear_caches
        self._known: dict[str, tuple[weakref.ref[Group], tuple[DeviceQueue, ...]]] = {}
        self._dropped: set[str] = set()

    def add(self, group: Group) -> None:
        self._known[group.device] = weakref.ref(group), group.members
        devices = tuple(member.device for member in group.members)
        for rank, member in enumerate(group.members):
            member.kernels[components.key(group.device)] = components.Component(group.device, rank, devices).encode()

    def get(self, name: str) -> Group | None:
        known = self._known.get(name)
        return None if known is None else known[0]()

    def _is_dropped(self, name: str) -> bool:
        return (group := self.get(name)) is not None and group.is_dropped

    def periodic_check(self) -> None:
        """Runs on the sender thread."""
        dropped = set(filter(self._is_dropped, self._known.copy()))
        if not dropped <= self._dropped:
            self._clear_caches()
        self._dropped = dropped
        for name, (reference, members) in self._known.copy().items():
            if reference() is None:
                del self._known[name]
                for member in members:  # through the log, and so after the group's last ops
                    self._sender.log.append(partial(self._sender.forget, member, components.key(name)))
