"""A device has a thread for each client. They share its memory, and so a lock, which they release while they wait."""

import threading
from collections.abc import Callable
from typing import Any

from eagre.devices.protocol.network import Network


def unlocked(lock: threading.Lock, wait: Callable[..., Any], *args: Any) -> Any:
    lock.release()
    try:
        return wait(*args)
    finally:
        lock.acquire()


class UnlockingNetwork:
    """The network for the thread that holds the lock. The object that it gets may be another client's result."""

    def __init__(self, network: Network, lock: threading.Lock) -> None:
        self._network, self._lock = network, lock

    def get(self, ref: Any, timeout: float) -> Any:
        return unlocked(self._lock, self._network.get, ref, timeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)
