"""Waits for any of a stream's connections, or for another thread."""

import os
import select
import weakref
from collections import deque
from contextlib import suppress

from eagre.devices.protocol.connections import Connection, polled


class Poller:
    """One thread waits. Any other may add a connection, or wake it."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._connections: dict[int, Connection] = {}
        self._added: deque[Connection] = deque()
        self._woken, self._waker = os.pipe()
        for descriptor in (self._woken, self._waker):
            os.set_blocking(descriptor, False)
            weakref.finalize(self, os.close, descriptor).atexit = False
        self._poll.register(self._woken, select.POLLIN)

    def add(self, connection: Connection) -> None:
        self._added.append(connection)
        self.wake()

    def wake(self) -> None:
        with suppress(BlockingIOError):  # it has been woken often enough
            os.write(self._waker, b"!")

    def wait(self, timeout: float) -> list[Connection]:
        """The connections that have something to receive."""
        readable = []
        for descriptor, _ in polled(self._poll, timeout) if self._connections else self._poll.poll(timeout * 1000):
            if descriptor == self._woken:
                os.read(descriptor, 4096)
                while self._added:
                    connection = self._added.popleft()
                    self._connections[connection.descriptor] = connection
                    self._poll.register(connection.descriptor, select.POLLIN)
            elif self._connections[descriptor].closed:
                self._poll.unregister(descriptor)
                del self._connections[descriptor]
            else:
                readable.append(self._connections[descriptor])
        return readable

    def close(self) -> None:
        for connection in (*self._connections.values(), *self._added):
            connection.close()
