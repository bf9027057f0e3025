"""Waits for the values that are shipped to a device."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from eagre.devices.protocol.errors import UnavailableError, cancelled
from eagre.devices.protocol.network import LostObjectError, Network

POLL_SECONDS = 0.05  # how soon a wait notices a cancellation or a new source
_RENEWAL_SECONDS = 120  # far longer than Ray takes to declare a node dead


class Source(NamedTuple):
    ref: Any
    renewable: bool  # if it is lost, its device will be rebuilt, and the client will name another
    is_ours: bool = False  # an export or upload of the client's, and not a user's object


class Renewal(NamedTuple):
    batch: int  # that imports it
    source: Source


class Imports:
    """A lost import is waited for, not failed, so that a death never spoils a value on another device."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.renewals: dict[int, Renewal] = {}  # by output id; another thread adds to it

    def receive(self, sources: dict[int, Source], id: int, is_cancelled: Callable[[], bool], origin: str) -> Any:
        source, give_up = sources.pop(id), None
        while True:
            try:
                return self._network.get(source.ref, POLL_SECONDS)
            except TimeoutError:
                pass
            except LostObjectError as error:
                if id not in self.renewals:
                    give_up = give_up or time.monotonic() + _RENEWAL_SECONDS
                    if not source.renewable or time.monotonic() > give_up:
                        raise UnavailableError(f"the value was lost with {origin}: {error}") from None
                    time.sleep(POLL_SECONDS)
            if id in self.renewals:
                source, give_up = self.renewals.pop(id).source, None
            elif is_cancelled():
                raise cancelled()

    def finish(self, batch: int) -> None:
        """Lets go of the renewals that turned out not to be needed."""
        for id, renewal in list(self.renewals.items()):
            if renewal.batch <= batch:
                del self.renewals[id]
