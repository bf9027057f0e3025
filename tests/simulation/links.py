"""Sockets that deliver their bytes late and in pieces, take only part of a frame, break, and stall."""

import socket

from eagre.devices.protocol.connections import Connection


class Socket:
    family = socket.AF_UNIX

    def __init__(self, clock):
        self._clock, self.other = clock, None
        self.incoming = bytearray()
        self.ended = self.stalled = False

    def fileno(self):
        return id(self)

    def is_readable(self):
        return self.ended or (self.incoming and not self.stalled)

    def send(self, data, flags):
        count = len(data) if self._clock.draw.random() < 0.8 else self._clock.draw.randrange(len(data))
        self._write(data[:count])
        return count

    def sendall(self, data, flags):
        self._clock.sleep(self._clock.draw.random() / 50)
        self._write(data)

    def _write(self, data):
        if self.ended:
            raise BrokenPipeError(32, "Broken pipe")
        self.other.incoming += data

    def recv(self, size, flags):
        if not self.is_readable():
            raise BlockingIOError
        if self.incoming and self._clock.draw.random() < 0.2:
            size = self._clock.draw.randint(1, len(self.incoming))
        data = b"" if self.stalled else bytes(self.incoming[:size])
        del self.incoming[: len(data)]
        return data

    def shutdown(self, how=None):
        """Over a stalled link, the other end never hears of it."""
        self.ended = True
        self.other.ended |= not self.other.stalled

    def close(self):
        pass

    # Faults.

    def cut(self):
        """Some of the bytes on their way still arrive, which may leave half a frame."""
        for end in (self, self.other):
            del end.incoming[self._clock.draw.randint(0, len(end.incoming)) :]
            end.ended = True

    def stall(self, *, both_ways):
        self.stalled = True
        self.other.stalled |= both_ways


class SimulatedConnection(Connection):
    def wait(self, timeout):
        return bool(self._socket._clock.wait(self._socket.is_readable, timeout))


class Poller:
    def __init__(self, clock):
        self._clock, self._connections, self._woken = clock, [], False

    def add(self, connection):
        self._connections.append(connection)

    def wake(self):
        self._woken = True

    def _readable(self):
        return [each for each in self._connections if not each.closed and each._socket.is_readable()]

    def wait(self, timeout):
        self._clock.wait(lambda: self._woken or self._readable(), timeout)
        self._woken = False
        return self._readable()


def pair(clock):
    first, second = Socket(clock), Socket(clock)
    first.other, second.other = second, first
    return first, second
