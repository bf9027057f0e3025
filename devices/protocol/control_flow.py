"""What a call, a `cond` and a `while_loop` do. A device, the search for a NaN and a client each bring a `Runner`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from eagre.devices.protocol.programs import CALL, COND, FUSED, WHILE


class Runner(Protocol):
    def run(self, program: Any, inputs: Sequence[Any], donated: int) -> list[Any]:
        """A program's outputs. The first `donated` inputs are not needed afterwards."""

    def holds(self, predicate: Any) -> bool: ...


def truth(predicate: Any) -> bool:
    if predicate.size != 1:
        raise ValueError(f"a predicate must be a single value, not of shape {predicate.shape}")
    return bool(predicate.item())


def call(runner: Runner, *inputs: Any, body: Any, joint: bool = False) -> list[Any]:
    """The last input of a `joint` call is its number, which the program does not take."""
    return runner.run(body, inputs[:-1] if joint else inputs, len(inputs))


def cond(runner: Runner, predicate: Any, *inputs: Any, if_true: Any, if_false: Any) -> list[Any]:
    return runner.run(if_true if runner.holds(predicate) else if_false, inputs, len(inputs))


def while_loop(runner: Runner, *inputs: Any, test: Any, body: Any, count: int, counters: tuple[int, ...]) -> list[Any]:
    """The first `count` inputs are the state. `counters` are the positions of random draws' counters."""
    # The counters move to another sequence, or a loop within a loop would repeat the outer one's next draws.
    values = [value ^ 0x9E3779B97F4A7C15 if position in counters else value for position, value in enumerate(inputs)]
    while runner.holds(runner.run(test, values, 0)[0]):
        values[:count] = runner.run(body, values, count)
        for position in counters:  # not by adding one, which would meet the counters of the draws after the loop
            values[position] = (values[position] * 6364136223846793005 + 1442695040888963407) % 2**64
    return values[:count]


CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {CALL: call, FUSED: call, COND: cond, WHILE: while_loop}
