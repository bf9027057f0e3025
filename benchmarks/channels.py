"""What a read costs, on each carrier and in a user's Ray task."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from timing import Result, medians

import eagre as eg

_READS = 500  # in a row, as in a loop that tests its residual


@contextlib.contextmanager
def bare_actor() -> Iterator[Callable[[int], None]]:
    """A function that makes some empty calls to a Ray actor, and waits for each."""
    import ray

    actor = ray.remote(num_cpus=0)(type("Bare", (), {"call": lambda self: None})).remote()

    def calls(count: int) -> None:
        for _ in range(count):
            ray.get(actor.call.remote())

    try:
        yield calls
    finally:
        ray.kill(actor)


@contextlib.contextmanager
def _context_on(carrier: str) -> Iterator[eg.Context]:
    """For TCP, the client tells the device that it is on another node."""
    from eagre.actors.cluster import Cluster

    call = Cluster.call

    def from_afar(cluster: Cluster, device: Any, method: str, *args: Any) -> Any:
        return call(cluster, device, method, *(["another node"] if method == "address" else args))

    with contextlib.closing(eg.Context(transport="ray" if carrier == "ray" else "auto")) as context:
        with mock.patch.object(Cluster, "call", from_afar if carrier == "tcp" else call), context.as_default():
            eg.ones(1).wait()
            assert context.status()[0].carrier == carrier
        yield context


def round_trip() -> Iterator[Result]:
    def reads(one: eg.Tensor) -> None:
        for _ in range(_READS):
            assert (one + one).numpy()[0] == 2

    with bare_actor() as calls:
        for carrier, goal in (("unix", 0.2), ("tcp", 0.3), ("ray", None)):
            with _context_on(carrier) as context, context.as_default():
                ours, peer = medians(partial(reads, eg.ones(16)), partial(calls, _READS), rounds=9, per=_READS)
            yield Result(f"one small op and its read, by {carrier}", ours, "bare actor call", peer, goal)


def passing() -> Iterator[Result]:
    import ray

    task = ray.remote(lambda x: float(np.asarray(x)[0]))
    one, array = eg.ones(16), np.ones(16, np.float32)

    def tasks(argument: Callable[[], Any]) -> None:
        for _ in range(50):
            assert ray.get(task.remote(argument())) == 1

    arguments = lambda: one, lambda: one * one, lambda: array
    same, new, peer = medians(*(partial(tasks, argument) for argument in arguments), rounds=9, per=50)
    yield Result("a task that reads a small tensor", same, "an array", peer, 3)
    yield Result("  a new one each time", new, "an array", peer, 3)


BENCHMARKS = [round_trip, passing]
