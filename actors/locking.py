"""A device has one thread for its owner and one for all guests. They share its memory, and so a lock."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from eagre.devices.protocol.network import Network


def locked(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def with_lock(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return with_lock


class UnlockingNetwork:
    """The network for the thread that holds the lock. It unlocks while it waits, maybe for the other's result."""

    def __init__(self, network: Network, lock: threading.Lock) -> None:
        self._network, self._lock = network, lock

    def get(self, ref: Any, timeout: float) -> Any:
        self._lock.release()
        try:
            return self._network.get(ref, timeout)
        finally:
            self._lock.acquire()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)
