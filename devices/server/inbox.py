"""Puts a client's calls in order, whichever carrier brings them. It waits at a gap, and runs no call twice."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from eagre.devices.protocol.connections import ANSWER, BATCH, LARGE_ANSWER, MAX_PAYLOAD_BYTES, Connection
from eagre.devices.server.poller import Poller

Respond = Callable[[Any], None]
_IDLE_SECONDS = 60
_TAKEN = object()  # in place of a large answer that Ray has carried


class Raised(NamedTuple):
    """The answer of a call that raised."""

    error: Exception


class _Call:
    __slots__ = ("args", "by_ray", "by_socket", "may_repeat", "method")

    def __init__(self, method: str, args: tuple[Any, ...], may_repeat: bool) -> None:
        self.method, self.args, self.may_repeat = method, args, may_repeat
        self.by_ray: Respond | None = None
        self.by_socket: Connection | None = None


class Inbox:
    """One thread runs the calls and reads the connections. Any other may hand it calls that Ray has brought."""

    def __init__(self, poller: Poller, on_message: Callable[[int, bytes], None]) -> None:
        self.poller, self._on_message = poller, on_message
        self._lock = threading.Lock()
        self._next = 1
        self._calls: dict[int, _Call] = {}  # that have arrived and not finished, by number
        self._answers: dict[int, Any] = {}  # that went by socket, until the client acknowledges them
        self.closed = False

    def submit(
        self, number: int, acknowledged: int, method: str, args: tuple[Any, ...], respond: Respond, *, is_repeat: bool
    ) -> None:
        """A repeat is a call that has also been sent by socket. The client repeats each at most once."""
        with self._lock:
            self._forget_answers(acknowledged)
            if number < self._next or self.closed:
                respond(self._take_answer(number))
                return
            self._calls.setdefault(number, _Call(method, args, is_repeat)).by_ray = respond
        self.poller.wake()

    def poll(self, timeout: float) -> None:
        """Takes in what has arrived, without running it."""
        for connection in self.poller.wait(timeout):
            connection.receive(self._on_frame)

    def serve(self, run: Callable[[str, tuple[Any, ...]], Any]) -> None:
        """Runs the calls until it is closed. Those that are left are answered with `None`."""
        while not self.closed:
            if self._next in self._calls:
                self._run_next(run)
            else:
                self.poll(_IDLE_SECONDS)
        self.poller.close()
        with self._lock:
            for call in self._calls.values():
                if call.by_ray is not None:
                    call.by_ray(None)
            self._calls, self._answers = {}, {}

    def close(self) -> None:
        self.closed = True
        self.poller.wake()

    def _run_next(self, run: Callable[[str, tuple[Any, ...]], Any]) -> None:
        call = self._calls[number := self._next]
        try:
            answer = run(call.method, call.args)
        except Exception as error:
            answer = Raised(error)
        with self._lock:
            del self._calls[number]
            self._next += 1
            if call.by_socket is not None:
                _answer(call.by_socket, number, answer)
            if answer is not None and call.may_repeat:
                self._answers[number] = answer
            if call.by_ray is not None:
                call.by_ray(self._take_answer(number) if call.may_repeat else answer)

    def _on_frame(self, connection: Connection, kind: int, number: int, acknowledged: int, payload: bytes) -> None:
        if kind != BATCH:
            self._on_message(number, payload)
            return
        with self._lock:
            self._forget_answers(acknowledged)
            if number < self._next:
                _answer(connection, number, self._answers.get(number))
            else:
                self._calls.setdefault(number, _Call("run", (payload,), True)).by_socket = connection

    def _take_answer(self, number: int) -> Any:
        """A large one is let go at once, as it holds the device's memory."""
        if not _is_small(answer := self._answers.get(number)):
            self._answers[number] = _TAKEN
        return None if answer is _TAKEN else answer

    def _forget_answers(self, below: int) -> None:
        answers = self._answers
        while answers and (first := next(iter(answers))) < below:
            del answers[first]


def _is_small(answer: Any) -> bool:
    return answer is None or (type(answer) is bytes and len(answer) <= MAX_PAYLOAD_BYTES)


def _answer(connection: Connection, number: int, answer: Any) -> None:
    if _is_small(answer):
        connection.send(ANSWER, number, answer or b"")
    else:
        connection.send(LARGE_ANSWER, number, b"")
