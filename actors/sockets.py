"""Opens the sockets of direct channels, and keeps out whoever does not know a device's secret.

Each end sends a random challenge and answers the other's with an HMAC. Until then only a fixed number of bytes is read.
"""

import hmac
import os
import random
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from eagre.devices.protocol.connections import Connection

PORTS = range(20_000, 21_000)  # above the ports of Ray's workers, and below those that systems hand out
HANDSHAKE_SECONDS = 5
MAX_HANDSHAKES = 128  # under way at once; the oldest makes way for a new one

_SEND_BUFFER_BYTES = 1 << 20
_CHALLENGE_BYTES = _PROOF_BYTES = 32
_CLIENT_BYTES = 32  # a client's name, padded
_GREETING_BYTES = _CHALLENGE_BYTES + _CLIENT_BYTES + _PROOF_BYTES


class Address(NamedTuple):
    """Only Ray ever carries this."""

    place: str | tuple[str, int]  # the path of a Unix socket, or a host and a port
    secret: bytes


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, role + transcript, "sha256")


def _family(place: str | tuple[str, int]) -> int:
    return socket.AF_UNIX if isinstance(place, str) else socket.AF_INET6 if ":" in place[0] else socket.AF_INET


def _connection(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    if connected.family == socket.AF_UNIX:  # a frame that does not fit takes a thread; TCP's buffer grows by itself
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    else:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected)


def connect(address: Address, client: str) -> Connection:
    """A connection to a client's stream on a device. Raises `OSError` if there can be none."""
    connecting = socket.socket(_family(address.place))
    try:
        connecting.settimeout(HANDSHAKE_SECONDS)
        connecting.connect(address.place)
        with connecting.makefile("rb") as incoming:
            challenge = incoming.read(_CHALLENGE_BYTES)
            greeting = os.urandom(_CHALLENGE_BYTES) + client.encode().ljust(_CLIENT_BYTES)
            connecting.sendall(greeting + _proof(address.secret, b"caller", challenge + greeting))
            expected = _proof(address.secret, b"device", challenge + greeting)
            if not hmac.compare_digest(incoming.read(_PROOF_BYTES), expected):
                raise ConnectionRefusedError("what listens there is not the device")
        return _connection(connecting)
    except BaseException:
        connecting.close()
        raise


class _Handshake(NamedTuple):
    challenge: bytes
    received: bytearray
    deadline: float


class Listener:
    """Listens on one socket, and does all its handshakes on one thread that waits for none of them."""

    def __init__(self, listening: socket.socket, adopt: Callable[[str, Connection], None]) -> None:
        self._listening, self._adopt = listening, adopt
        place = listening.getsockname()
        self.address = Address(place if isinstance(place, str) else place[:2], os.urandom(32))
        self._handshakes: dict[socket.socket, _Handshake] = {}  # the oldest first
        self._selector = selectors.DefaultSelector()
        listening.listen(MAX_HANDSHAKES)
        listening.setblocking(False)
        self._selector.register(listening, selectors.EVENT_READ)
        threading.Thread(target=self._serve, name="eagre-listener", daemon=True).start()

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select(HANDSHAKE_SECONDS / 5 if self._handshakes else None):
                if key.fileobj is self._listening:
                    self._accept()
                elif key.fileobj in self._handshakes:
                    self._read(key.fileobj)
            for peer, handshake in list(self._handshakes.items()):
                if len(self._handshakes) > MAX_HANDSHAKES or time.monotonic() > handshake.deadline:
                    self._end(peer).close()

    def _accept(self) -> None:
        try:
            peer, _ = self._listening.accept()
        except OSError:  # the peer has gone, or there is no descriptor left
            time.sleep(0.01)
            return
        peer.setblocking(False)
        handshake = _Handshake(os.urandom(_CHALLENGE_BYTES), bytearray(), time.monotonic() + HANDSHAKE_SECONDS)
        self._handshakes[peer] = handshake
        self._selector.register(peer, selectors.EVENT_READ)
        with suppress(OSError):  # the read fails too
            peer.send(handshake.challenge)

    def _read(self, peer: socket.socket) -> None:
        challenge, received, _ = self._handshakes[peer]
        with suppress(OSError):
            received += (data := peer.recv(_GREETING_BYTES - len(received)))
            if data and len(received) < _GREETING_BYTES:
                return
            greeting, proof = bytes(received[:-_PROOF_BYTES]), received[-_PROOF_BYTES:]
            if data and hmac.compare_digest(proof, _proof(self.address.secret, b"caller", challenge + greeting)):
                peer.send(_proof(self.address.secret, b"device", challenge + greeting))
                connection = _connection(peer)
                self._end(peer)
                self._adopt(greeting[_CHALLENGE_BYTES:].rstrip().decode(), connection)
                return
        if peer in self._handshakes:
            self._end(peer).close()

    def _end(self, peer: socket.socket) -> socket.socket:
        self._selector.unregister(peer)
        del self._handshakes[peer]
        return peer


def unix_socket(folder: str) -> socket.socket:
    """Bound to a new file that only this user may open. It listens only later, so nobody gets in before that."""
    bound = socket.socket(socket.AF_UNIX)
    try:
        bound.bind(path := os.path.join(folder, f"eagre-{os.urandom(5).hex()}"))
        os.chmod(path, 0o600)
    except OSError:
        bound.close()
        raise
    return bound


def tcp_socket(host: str) -> socket.socket:
    bound = socket.socket(_family((host, 0)))
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        with suppress(OSError):  # it is taken
            bound.bind((host, port))
            return bound
    bound.close()
    raise OSError(f"no port from {PORTS[0]} to {PORTS[-1]} can be bound on {host}")
