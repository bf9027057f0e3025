"""What an op costs when its arrays are tiny."""

import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from timing import Result, medians, seconds, warm_up

import eagre as eg
import eagre.numpy

_GROWTH = 1.001  # a factor far enough from 1 that the check would notice one skipped product
_ADDS = 20_000
_NEW_SIZES = 500  # for each timing; with more, the arrays would not stay small


def _adds(one: Any) -> None:
    x = one
    for _ in range(_ADDS):
        x = x + one
    assert np.asarray(x)[0] == _ADDS + 1


def small_ops() -> Iterator[Result]:
    import jax.numpy as jnp

    chains = [partial(_adds, xp.ones(16, dtype="float32")) for xp in (eg, eagre.numpy, jnp, np)]
    warm_up(*chains)
    ours, arrays, jax, numpy = medians(*chains, rounds=11, per=_ADDS)
    yield Result("20,000 chained adds of 16 floats, per op", ours, "JAX eager", jax, 0.25)
    yield Result("", ours, "NumPy", numpy, None)
    yield Result("the same on eagre.numpy's arrays", arrays, "JAX eager", jax, 0.25)


def _new_shapes(xp: Any, sizes: range) -> int:
    """Every round works on a shorter array. Like `_new_bounds`, it returns its count of ops, a slice being one."""
    x = xp.zeros(sizes.stop, dtype="float32")
    for _ in sizes:
        x = x[1:] + 1
    assert np.asarray(x)[0] == len(sizes)
    return 2 * len(sizes)


def _new_bounds(xp: Any, sizes: range) -> int:
    signal, total = xp.ones(sizes.stop, dtype="int32"), 0
    for size in sizes:
        total = total + xp.sum(signal[:size])
    assert int(total) == sum(sizes)
    return 3 * len(sizes)


def never_seen() -> Iterator[Result]:
    """Ops that no earlier op has prepared for, and views, each beside an op of `small_ops`."""
    usual = {xp: partial(_adds, xp.ones(16, dtype="float32")) for xp in (eg, eagre.numpy)}
    warm_up(*usual.values())
    adds = dict(zip(usual, medians(*usual.values(), rounds=7, per=_ADDS), strict=True))

    for name, chain in (("shapes", _new_shapes), ("slice bounds", _new_bounds)):
        # Tensors and arrays may share what they have seen, so no size is timed twice.
        seen, *unseen = (range(start, start + _NEW_SIZES) for start in range(1, 11 * _NEW_SIZES, _NEW_SIZES))
        for kind, xp, batches in (("tensors", eg, unseen[::2]), ("arrays", eagre.numpy, unseen[1::2])):
            warm_up(partial(chain, xp, seen))
            each = statistics.median(seconds(partial(chain, xp, sizes)) for sizes in batches) / chain(xp, seen)
            yield Result(f"{name} never seen, on {kind}, per op", each, "a chained add", adds[xp], 4)

    signal, stops = eagre.numpy.zeros(1 << 20, dtype="float32"), itertools.count(1)

    def views(bounds: Iterator[int]) -> None:
        for stop in itertools.islice(bounds, _ADDS):
            view = signal[:stop]
        assert view.shape == (stop,)

    same, new = medians(partial(views, itertools.repeat(16)), partial(views, stops), rounds=5, per=_ADDS)
    yield Result("making a view of an array", same, "a chained add", adds[eagre.numpy], 0.4)
    yield Result("  with bounds never seen", new, "a chained add", adds[eagre.numpy], 0.4)


def _scalars(xp: Any, x: Any, count: int) -> Any:
    for number in range(count // 2):
        x = x * -1.0 + number
    return x


def _mixed(xp: Any, x: Any, count: int) -> Any:
    for _ in range(count // 8):
        square = xp.reshape(x, (4, 4))
        x = xp.where(x > 0.5, xp.tanh(x), 1.0) + xp.sum(square @ square) / 1000
    return x


def _changing_shapes(xp: Any, x: Any, count: int) -> Any:
    arrays = factors = [xp.full(size, _GROWTH, dtype="float32") for size in range(1, 101)]
    for _ in range(count // len(arrays)):
        arrays = [array * factor for array, factor in zip(arrays, factors, strict=True)]
    return xp.concat(arrays)


def _deep(xp: Any, x: Any, count: int, depth: int = 20) -> Any:
    if depth:
        return _deep(xp, x, count, depth - 1)
    factor = x * _GROWTH
    for _ in range(count):
        x = xp.multiply(x, factor)
    return x


def _slices(xp: Any, x: Any, count: int) -> Any:
    signal = xp.arange(count, dtype="float32")
    for start in range(count // 2):
        x = x + signal[start : start + 16]
    return x


def _ten_times_the_size(xp: Any, x: Any, count: int) -> Any:
    x = one = xp.ones(160, dtype="float32")
    for _ in range(count):
        x = x + one
    return x


def variations() -> Iterator[Result]:
    """Other chains of small ops, so that nothing is tuned to one."""
    import jax.numpy as jnp

    count = 4000
    for chain in (_scalars, _mixed, _changing_shapes, _deep, _slices, _ten_times_the_size):

        def run(xp: Any, chain: Any = chain) -> Any:
            return np.asarray(chain(xp, xp.ones(16, dtype="float32"), count))

        warm_up(partial(run, eg), partial(run, eagre.numpy))
        np.testing.assert_allclose(run(eg), run(np), rtol=1e-5)
        np.testing.assert_allclose(run(eagre.numpy), run(np), rtol=1e-5)
        ours, arrays, jax, numpy = medians(
            *(partial(run, xp) for xp in (eg, eagre.numpy, jnp, np)), rounds=5, per=count
        )
        yield Result(f"small ops, {chain.__name__.strip('_').replace('_', ' ')}, per op", ours, "JAX eager", jax, 1.0)
        yield Result("", ours, "NumPy", numpy, None)
        yield Result("  on eagre.numpy's arrays", arrays, "on tensors", ours, 1.2)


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


BENCHMARKS = [small_ops, never_seen, variations, endurance]
