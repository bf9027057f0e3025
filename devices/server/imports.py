"""Waits for a value that comes with a batch as an object reference: an upload, or a user's object."""

from collections.abc import Callable
from typing import Any

from eagre.devices.protocol.errors import UnavailableError, cancelled
from eagre.devices.protocol.network import LostObjectError, Network
from eagre.devices.server.moves import POLL_SECONDS


def imported(network: Network, ref: Any, origin: str, is_cancelled: Callable[[], bool]) -> Any:
    while True:
        try:
            return network.get(ref, POLL_SECONDS)
        except LostObjectError as error:
            raise UnavailableError(f"the value was lost with {origin}: {error}") from None
        except TimeoutError:
            pass
        if is_cancelled():
            raise cancelled()
