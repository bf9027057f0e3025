"""Measures eagre beside its peers. Usage: python benchmarks/run.py [NAME ...]"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from timing import Result, medians, seconds

import eagre as eg


def small_ops() -> Iterator[Result]:
    import jax.numpy as jnp

    count = 20_000

    def chain(one: Any) -> None:
        x = one
        for _ in range(count):
            x = x + one
        assert np.asarray(x)[0] == count + 1

    ones = [xp.ones(16, dtype="float32") for xp in (eg, jnp, np)]
    ours, jax, numpy = medians(*(lambda one=one: chain(one) for one in ones), rounds=11, per=count)
    yield Result("20,000 chained adds of 16 floats, per op", ours, "JAX eager", jax, 0.3)
    yield Result("", ours, "NumPy", numpy, None)


def round_trip() -> Iterator[Result]:
    import ray

    @ray.remote(num_cpus=0)
    class Bare:
        def call(self) -> None:
            pass

        def add(self) -> Any:
            one = np.ones(16, np.float32)
            return one + one

    one = eg.ones(16)
    bare = Bare.remote()

    def ours() -> None:
        for _ in range(50):
            assert (one + one).numpy()[0] == 2

    def theirs() -> None:
        for _ in range(50):
            ray.get(bare.call.remote())

    def by_hand() -> None:
        for _ in range(50):
            assert ray.get(bare.add.remote())[0] == 2

    mine, peer, handwritten = medians(ours, theirs, by_hand, rounds=60, per=50)
    ray.kill(bare)
    yield Result("one small op and its read", mine, "bare actor call", peer, 1.25)
    yield Result("", mine, "an actor that adds", handwritten, None)


def matmul() -> Iterator[Result]:
    host = np.random.default_rng(0).random((2048, 2048), np.float32)
    x = eg.asarray(host) * 1
    np.testing.assert_allclose((x @ x).numpy(), host @ host, rtol=1e-5)
    ours, numpy = medians(lambda: (x @ x).wait(), lambda: host @ host, rounds=21, rest=0.3)
    yield Result("matmul, 2048 x 2048 float32", ours, "NumPy", numpy, 1.05)


def gelu(xp: Any, x: Any, y: Any) -> Any:
    return 0.5 * x * (1.0 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def polynomial(xp: Any, x: Any, y: Any) -> Any:
    return 3.0 * x * x + 2.0 * x * y - 0.5 * y * y + x - y + 1.0


def large_ops() -> Iterator[Result]:
    hosts = np.random.default_rng(0).standard_normal((2, 16 << 20), np.float32)
    tensors = [eg.asarray(host) * 1 for host in hosts]
    for formula in (gelu, polynomial):
        np.testing.assert_array_equal(formula(eg, *tensors).numpy(), formula(np, *hosts))
        ours, numpy = medians(lambda f=formula: f(eg, *tensors).wait(), lambda f=formula: f(np, *hosts), rounds=15)
        yield Result(f"{formula.__name__} on 64 MB, op by op", ours, "NumPy", numpy, 0.4)


def compiled() -> Iterator[Result]:
    import jax

    hosts = np.random.default_rng(0).standard_normal((2, 16 << 20), np.float32)
    tensors, arrays = [eg.asarray(host) * 1 for host in hosts], list(map(jax.numpy.asarray, hosts))
    for formula in (gelu, polynomial):
        ours, theirs = eg.function(partial(formula, eg), jit_compile=True), jax.jit(partial(formula, jax.numpy))
        calls = lambda f=ours: f(*tensors).wait(), lambda f=theirs: f(*arrays).block_until_ready()
        first = [seconds(call) for call in calls]
        np.testing.assert_allclose(ours(*tensors).numpy(), formula(np, *hosts), rtol=1e-5, atol=1e-5)
        mine, peer = medians(*calls, rounds=21, rest=0.05)
        yield Result(f"{formula.__name__} on 64 MB, compiled", mine, "jax.jit", peer, 0.6)
        yield Result("  its first call", first[0], "jax.jit", first[1], None)


def training() -> Iterator[Result]:
    """A step of SGD on a 784-256-10 MLP with a batch of 128."""
    import jax
    import tensorflow as tf

    rng = np.random.default_rng(0)
    shapes = (784, 256), (256,), (256, 10), (10,)
    start = [0.05 * rng.standard_normal(shape, np.float32) for shape in shapes]
    batch = rng.standard_normal((128, 784), np.float32), np.eye(10, dtype=np.float32)[rng.integers(10, size=128)]

    def loss(nn: Any, total: Any, weights: Any, x: Any, y: Any) -> Any:
        w1, b1, w2, b2 = weights
        return total(y * nn.log_softmax(nn.relu(x @ w1 + b1) @ w2 + b2)) * (-1 / 128)

    def tf_grad(weights: Any, x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            value = loss(tf.nn, tf.reduce_sum, weights, x, y)
        return tape.gradient(value, weights)

    def stepper(grad: Any) -> Any:
        return lambda weights, x, y: [w - 0.1 * g for w, g in zip(weights, grad(weights, x, y), strict=True)]

    def trainer(step: Any, convert: Any) -> Any:
        first, data = list(map(convert, start)), list(map(convert, batch))

        def train() -> Any:
            weights = first
            for _ in range(200):
                weights = step(weights, *data)
            return np.asarray(weights[-1])

        return train

    step = stepper(eg.grad(partial(loss, eg.nn, eg.sum)))
    runs = [
        trainer(step, eg.asarray),
        trainer(stepper(tf_grad), tf.constant),
        trainer(eg.function(step), eg.asarray),
        trainer(jax.jit(stepper(jax.grad(partial(loss, jax.nn, jax.numpy.sum)))), jax.numpy.asarray),
    ]
    for run in runs[1:]:
        np.testing.assert_allclose(run(), runs[0](), atol=1e-3)
    eager, tensorflow, traced, jitted = medians(*runs, rounds=7, per=200, rest=0.3)
    yield Result("SGD step of an MLP, op by op", eager, "TensorFlow eager", tensorflow, 0.35)
    yield Result("SGD step of an MLP, traced", traced, "jax.jit", jitted, 1.0)


def tracing() -> Iterator[Result]:
    def chain(count: int, x: Any) -> Any:
        for number in range(count):
            x = x + number % 2
        return x

    x = eg.zeros(16)

    def first_call(count: int) -> None:
        assert eg.function(partial(chain, count))(x).numpy()[0] == count // 2

    long, short = medians(partial(first_call, 20_000), partial(first_call, 2000), rounds=3)
    yield Result("first call of a 20,000-op function", long, "a 2,000-op one", short, 12)


def transfer() -> Iterator[Result]:
    host = np.arange(64 << 20, dtype=np.float32)
    computed = eg.asarray(host) * 1  # in the device's own memory, so that a read must really move it
    np.testing.assert_array_equal(computed.numpy(), host)
    up, down, copy = medians(lambda: eg.asarray(host).wait(), computed.numpy, host.copy, rounds=15, rest=0.3)
    yield Result("upload 256 MB", up, "a copy", copy, 1.5)
    yield Result("read 256 MB", down, "a copy", copy, 1.5)


_STOCK_RAY = """
import ray
ray.init()
ray.get(ray.remote(type("Bare", (), {"call": lambda self: 1})).remote().call.remote())
"""


def _seconds(program: str, **environment: str) -> float:
    timed = f"import time\nstart = time.perf_counter()\n{program}\nprint(time.perf_counter() - start)"
    command, variables = [sys.executable, "-c", timed], os.environ | environment
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # the peers were compiled when they were installed
    return float(
        subprocess.run(command, env=variables, capture_output=True, check=True, timeout=120).stdout.split()[-1]
    )


def start() -> Iterator[Result]:
    import tempfile

    eg.shutdown()
    with tempfile.TemporaryDirectory() as home:
        # With this file Ray asks no cloud who it is; with these variables it stays on loopback.
        with open(os.path.join(home, "ray_bootstrap_config.yaml"), "w") as file:
            file.write("{}")
        quiet = {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        first = "import eagre as eg\nassert (eg.ones(3) + 1).tolist() == [2, 2, 2]"
        starts = [(_seconds(first), _seconds(_STOCK_RAY, **quiet)) for _ in range(3)]
    ours, ray = map(statistics.median, zip(*starts, strict=True))
    yield Result("from import to the first result", ours, "stock Ray, one call", ray, 1.0)
    imports = [(_seconds("import eagre"), _seconds("import numpy")) for _ in range(15)]
    ours, numpy = map(statistics.median, zip(*imports, strict=True))
    yield Result("import eagre", ours, "import numpy", numpy, 2.0)


def endurance() -> Iterator[Result]:
    import psutil

    one = eg.ones(16, dtype=eg.float64)
    x, times, sizes = one, [], []
    for _ in range(10):
        begin = time.perf_counter()
        for _ in range(1_000_000):
            x = x + one
        x.wait()
        times.append(time.perf_counter() - begin)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sizes.append({process.pid: process.memory_info().rss / 1e6 for process in family})
    assert x.numpy()[0] == 10_000_001
    yield Result("the last of 10 million ops, per op", times[-1] / 1e6, "the second million", times[1] / 1e6, 1.1)
    growth = max(size - sizes[1].get(pid, size) for pid, size in sizes[-1].items())
    yield Result("most that a process grew in between", growth, "allowed", 50, 1.0, "MB")


def placement() -> Iterator[Result]:
    """The scheduler's state machine alone, without Ray."""
    from eagre.actors.placement import Question
    from eagre.actors.scheduler_state import DevicesListed, PlacementAsked, SchedulerState
    from eagre.devices.names import LOCAL_CPU, DeviceName, parse_name

    kinds = [("CPU", 0), *(("GPU", number) for number in range(8))]
    workers = [DeviceName("worker", 0, task, *kind) for task in range(1000) for kind in kinds]
    state = SchedulerState()
    state.handle(DevicesListed((LOCAL_CPU, *workers)))
    scopes = ["GPU:0", "/job:worker", "/job:worker/task:999/device:GPU:7", "/job:worker/device:GPU:42"]
    questions = [
        Question("add", frozenset({dtype}), True, scope=parse_name(scope))
        for scope in scopes
        for dtype in ("float32", "string")
    ]
    assert state.handle(PlacementAsked(questions[4]))[0].value.device == workers[-1]
    slowest = max(medians(*(lambda q=q: state.handle(PlacementAsked(q)) for q in questions), rounds=101))
    yield Result("slowest placement among 8,000 GPUs", slowest, "allowed", 1e-3, 1.0)


def conjugate_gradients() -> Iterator[Result]:
    import dask.array
    import dask.distributed

    def solve(xp: Any, b: Any, steps: int, keep: Any = lambda *arrays: arrays) -> float:
        """A 5-point stencil on a grid with fixed edges. It reads the residual every 10 steps."""
        zero_row, zero_column = xp.zeros_like(b[:1]), xp.zeros_like(b[:, :1])

        def join(parts: list[Any], axis: int) -> Any:
            whole = xp.concatenate(parts, axis=axis) if xp is dask.array else xp.concat(parts, axis=axis)
            return whole.rechunk(-1) if xp is dask.array else whole  # or its chunks multiply with every step

        x, r, p, rr = xp.zeros_like(b), b, b, xp.sum(b * b)
        for step in range(1, steps + 1):
            tall, wide = join([zero_row, p, zero_row], axis=0), join([zero_column, p, zero_column], axis=1)
            q = 4 * p - tall[:-2] - tall[2:] - wide[:, :-2] - wide[:, 2:]
            alpha = rr / xp.sum(p * q)
            x, r = x + alpha * p, r - alpha * q
            rr, before = xp.sum(r * r), rr
            p = r + rr / before * p
            x, r, p, rr = keep(x, r, p, rr)
            if step % 10 == 0:
                residual = float(rr)
        return residual

    host = np.random.default_rng(0).standard_normal((512, 512))
    b = eg.asarray(host) * 1
    np.testing.assert_allclose(solve(eg, b, 100), solve(np, host, 100), rtol=1e-9)
    ours, numpy = medians(lambda: solve(eg, b, 100), lambda: solve(np, host, 100), rounds=11, per=100)
    yield Result("conjugate gradients on 512 x 512, per step", ours, "NumPy", numpy, 1.1)

    with dask.distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None):
        chunked = dask.array.from_array(host, chunks=-1).persist()
        np.testing.assert_allclose(solve(dask.array, chunked, 10, dask.persist), solve(np, host, 10), rtol=1e-9)
        ours, peer = medians(
            lambda: solve(eg, b, 10), lambda: solve(dask.array, chunked, 10, dask.persist), rounds=3, per=10, rest=0.3
        )
    yield Result("", ours, "Dask distributed", peer, 0.1)


BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        small_ops,
        round_trip,
        matmul,
        large_ops,
        compiled,
        training,
        tracing,
        conjugate_gradients,
        transfer,
        placement,
        endurance,
        start,
    )
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"unknown benchmark {unknown.pop()!r}; choose from {', '.join(BENCHMARKS)}")
    print(f"{'work':<44}{'eagre':>10}  {'peer':<20}{'':>10}{'ratio':>9}")
    for name in names or BENCHMARKS:
        eg.init()
        for result in BENCHMARKS[name]():
            print(result, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
