"""A chain of small adds, and one add with its read, on other systems that run ops one by one."""

import multiprocessing
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from operator import add
from typing import Any

import numpy as np
from timing import Result, medians

import eagre as eg

_READS = 20


def _times(one: Any, add: Callable[[Any, Any], Any], read: Callable[[Any], Any], count: int) -> tuple[float, float]:
    """Per op: a chain of `count` adds with one read, and adds that are each read."""

    def chain() -> None:
        x = one
        for _ in range(count):
            x = add(x, one)
        assert read(x)[0] == count + 1

    def round_trips() -> None:
        for _ in range(_READS):
            assert read(add(one, one))[0] == 2

    chained, read_each = medians(chain, round_trips, rounds=5)
    return chained / count, read_each / _READS


def _tensorflow() -> tuple[float, float]:
    import tensorflow as tf

    return _times(tf.ones(16), add, np.asarray, 5000)


def _tensorflow_remote() -> tuple[float, float]:
    import tensorflow as tf

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    server = multiprocessing.get_context("spawn").Process(target=_serve_tensorflow, args=(address,), daemon=True)
    server.start()
    try:
        tf.config.experimental_connect_to_host(address)
        with tf.device("/job:worker/task:0/cpu:0"):
            return _times(tf.ones(16), add, np.asarray, 1000)
    finally:
        server.kill()


def _serve_tensorflow(address: str) -> None:
    import tensorflow as tf

    tf.distribute.Server({"worker": [address]}).join()


def _in_own_process(peer: Callable[[], tuple[float, float]]) -> tuple[float, float]:
    """Connecting to a server changes TensorFlow for the rest of its process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peer).result()


def _dask() -> tuple[float, float]:
    import dask.distributed

    with dask.distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        one = client.scatter(np.ones(16, np.float32))
        return _times(one, lambda a, b: client.submit(add, a, b, pure=False), client.gather, 200)


def _ray() -> tuple[float, float]:
    """One actor call, and so one object reference, for each op."""
    import ray

    @ray.remote(num_cpus=0)
    class Adder:
        def add(self, a: Any, b: Any) -> Any:
            return a + b

    adder = Adder.remote()
    try:
        return _times(ray.put(np.ones(16, np.float32)), adder.add.remote, ray.get, 200)
    finally:
        ray.kill(adder)


def peers() -> Iterator[Result]:
    """Each system is timed on its own, straight after eagre."""
    systems = {"TensorFlow eager": _tensorflow, "Dask distributed": _dask, "a Ray call per op": _ray}
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        systems["TensorFlow remote"] = lambda: _in_own_process(_tensorflow_remote)
    else:
        print("TensorFlow remote is left out: its servers would be open to the network", file=sys.stderr)
    for name, peer in systems.items():
        ours, theirs = _times(eg.ones(16), add, np.asarray, 20_000), peer()
        yield Result("chained adds of 16 floats, per op", ours[0], name, theirs[0], None)
        yield Result("one small op and its read", ours[1], name, theirs[1], None)


BENCHMARKS = [peers]
