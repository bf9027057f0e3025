"""A chain of small adds, and one add with its read, on other systems that run ops one by one."""

import multiprocessing
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from operator import add
from typing import Any, NamedTuple

import numpy as np
from timing import Result, medians

import eagre as eg

_READS = 20
_PATIENCE_SECONDS = 120


class _Work(NamedTuple):
    chain: Callable[[], None]  # `count` adds with one read
    round_trips: Callable[[], None]  # adds that are each read
    count: int


def _work(one: Any, add: Callable[[Any, Any], Any], read: Callable[[Any], Any], count: int) -> _Work:
    def chain() -> None:
        x = one
        for _ in range(count):
            x = add(x, one)
        assert read(x)[0] == count + 1

    def round_trips() -> None:
        for _ in range(_READS):
            assert read(add(one, one))[0] == 2

    return _Work(chain, round_trips, count)


@contextmanager
def _tensorflow() -> Iterator[_Work]:
    import tensorflow as tf

    yield _work(tf.ones(16), add, np.asarray, 5000)


@contextmanager
def _tensorflow_remote() -> Iterator[_Work]:
    """Connecting to a server changes TensorFlow for the rest of its process, so its client has a process too."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    spawn, count = multiprocessing.get_context("spawn"), 1000
    ours, theirs = spawn.Pipe()
    processes = [
        spawn.Process(target=_tensorflow_server, args=(address,), daemon=True),
        spawn.Process(target=_tensorflow_client, args=(address, count, theirs), daemon=True),
    ]

    def run(name: str) -> None:
        ours.send(name)
        assert ours.poll(_PATIENCE_SECONDS), "TensorFlow did not answer"
        ours.recv()

    for process in processes:
        process.start()
    try:
        yield _Work(partial(run, "chain"), partial(run, "round_trips"), count)
    finally:
        for process in processes:
            process.kill()


def _tensorflow_server(address: str) -> None:
    import tensorflow as tf

    tf.distribute.Server({"worker": [address]}).join()


def _tensorflow_client(address: str, count: int, orders: Connection) -> None:
    import tensorflow as tf

    tf.config.experimental_connect_to_host(address)
    with tf.device("/job:worker/task:0/cpu:0"):
        work = _work(tf.ones(16), add, np.asarray, count)
        while True:
            orders.send(getattr(work, orders.recv())())


@contextmanager
def _dask() -> Iterator[_Work]:
    import dask.distributed

    with dask.distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        one = client.scatter(np.ones(16, np.float32))
        yield _work(one, lambda a, b: client.submit(add, a, b, pure=False), client.gather, 200)


@contextmanager
def _ray() -> Iterator[_Work]:
    """One actor call, and so one object reference, for each op."""
    import ray

    @ray.remote(num_cpus=0)
    class Adder:
        def add(self, a: Any, b: Any) -> Any:
            return a + b

    adder = Adder.remote()
    try:
        yield _work(ray.put(np.ones(16, np.float32)), adder.add.remote, ray.get, 200)
    finally:
        ray.kill(adder)


def peers() -> Iterator[Result]:
    systems = {"TensorFlow eager": _tensorflow, "Dask distributed": _dask, "a Ray call per op": _ray}
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        systems["TensorFlow remote"] = _tensorflow_remote
    else:
        print("TensorFlow remote is left out: its servers would be open to the network", file=sys.stderr)
    ours = _work(eg.ones(16), add, np.asarray, 20_000)
    for name, system in systems.items():
        with system() as theirs:
            chains = medians(ours.chain, theirs.chain, rounds=5, rest=0.05)
            reads = medians(ours.round_trips, theirs.round_trips, rounds=5, per=_READS, rest=0.05)
        yield Result("chained adds of 16 floats, per op", chains[0] / ours.count, name, chains[1] / theirs.count, None)
        yield Result("one small op and its read", reads[0], name, reads[1], None)


BENCHMARKS = [peers]
