"""Ops on large arrays, and moving such arrays."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from contexts import cold_context
from timing import Result, medians, seconds, warm_up

import eagre as eg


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
    for formula, goal in ((gelu, 0.3), (polynomial, 0.15)):
        calls = lambda f=formula: f(eg, *tensors).wait(), lambda f=formula: f(np, *hosts)
        warm_up(*calls)
        np.testing.assert_array_equal(formula(eg, *tensors).numpy(), formula(np, *hosts))
        ours, numpy = medians(*calls, rounds=15)
        yield Result(f"{formula.__name__} on 64 MB, op by op", ours, "NumPy", numpy, goal)


def compiled() -> Iterator[Result]:
    import jax

    hosts = np.random.default_rng(0).standard_normal((2, 16 << 20), np.float32)
    arrays = jax.block_until_ready(list(map(jax.numpy.asarray, hosts)))
    with cold_context():
        tensors = [(eg.asarray(host) * 1).wait() for host in hosts]
        for formula in (gelu, polynomial):
            ours, theirs = eg.function(partial(formula, eg), jit_compile=True), jax.jit(partial(formula, jax.numpy))
            calls = lambda f=ours: f(*tensors).wait(), lambda f=theirs: f(*arrays).block_until_ready()
            first = seconds(calls[0])
            warm_up(calls[0])  # before JAX's first call, which would share the cores with our compiler
            peers_first = seconds(calls[1])
            warm_up(calls[1])
            np.testing.assert_allclose(ours(*tensors).numpy(), formula(np, *hosts), rtol=1e-5, atol=1e-5)
            mine, peer = medians(*calls, rounds=21, rest=0.05)
            yield Result(f"{formula.__name__} on 64 MB, compiled", mine, "jax.jit", peer, 0.5)
            yield Result("  its first call, with an empty cache", first, "jax.jit", peers_first, 1.0)


def one_item_writes() -> Iterator[Result]:
    def write(x: Any) -> Any:
        x[7] += 1
        return x

    state = {"eager": eg.zeros(8 << 20) + 0, "traced": eg.zeros(8 << 20) + 0}
    variable = eg.Variable(eg.zeros(8 << 20))
    steps = {"eager": write, "traced": eg.function(write)}
    assign = eg.function(lambda: variable.__setitem__(7, variable[7] + 1))

    def chain(kind: str) -> None:
        for _ in range(100):
            state[kind] = steps[kind](state.pop(kind))
        state[kind].wait()

    def assignments() -> None:
        for _ in range(100):
            assign()
        variable[7].wait()

    eager, traced, assigned = medians(partial(chain, "eager"), partial(chain, "traced"), assignments, rounds=7, per=100)
    assert [float(x[7]) for x in (*state.values(), variable)] == [900] * 3
    yield Result("one item of 32 MB written, traced", traced, "op by op", eager, None)
    yield Result("  into a variable", assigned, "op by op", eager, None)


def transfer() -> Iterator[Result]:
    host = np.arange(64 << 20, dtype=np.float32)
    computed = eg.asarray(host) * 1  # in the device's own memory, so that a read must really move it
    np.testing.assert_array_equal(computed.numpy(), host)
    up, down, copy = medians(lambda: eg.asarray(host).wait(), computed.numpy, host.copy, rounds=15, rest=0.3)
    yield Result("upload 256 MB", up, "a copy", copy, 1.5)
    yield Result("read 256 MB", down, "a copy", copy, 1.5)


BENCHMARKS = [matmul, large_ops, compiled, one_item_writes, transfer]
