"""What recovery costs a healthy program, and how long it takes."""

import contextlib
import logging
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from large import gelu
from parallel import parallel_cpus
from programs import eagre_step, trainer
from timing import Result, medians, seconds, warm_up
from unchanged import relaxation

import eagre as eg
import eagre.numpy


def _chain(count: int = 20_000) -> Callable[[], Any]:
    one = eg.ones(16)

    def chain() -> None:
        x = one
        for _ in range(count):
            x = x + one
        assert x.numpy()[0] == count + 1

    return chain


def _gelu() -> Callable[[], Any]:
    x = eg.random.normal((16 << 20,))
    return lambda: gelu(eg, x, x).wait()


def _training() -> Callable[[], Any]:
    return trainer(eagre_step(), eg.asarray)


def _stencil() -> Callable[[], Any]:
    return relaxation(eagre.numpy, 700, 100)


def recovery_cost() -> Iterator[Result]:
    """Means, not medians, so that the rounds with a checkpoint count."""
    with contextlib.closing(eg.Context(recovery=False)) as unprotected:
        for name, make, rounds, per in (
            ("chained adds, per op", _chain, 60, 20_000),
            ("GELU on 64 MB", _gelu, 30, 1),
            ("SGD step, op by op", _training, 12, 200),
            ("stencil on 700 x 700, per step", _stencil, 30, 100),
        ):
            with unprotected.as_default():
                bare = make()

            def without(bare: Any = bare) -> None:
                with unprotected.as_default():
                    bare()

            protected = make()
            warm_up(protected, without)
            on, off = medians(protected, without, rounds=rounds, per=per, rest=0.15, middle=statistics.mean)
            yield Result(f"recovery on: {name}", on, "with it off", off, 1.1)


def recovery_time() -> Iterator[Result]:
    logging.getLogger("eagre").setLevel(logging.ERROR)
    times = []
    for _ in range(3):
        with contextlib.closing(eg.Context()) as context, context.as_default():
            x = one = eg.ones(16, dtype=eg.float64)
            history, count = context._runtime.sender.history, 1
            while history.recent_weight < 0.49 * history.budget:  # at a half, a checkpoint would empty it
                for _ in range(2000):
                    x = x + one
                count += 2000
            x.wait()

            def recover(x: Any = x, count: int = count) -> None:
                eg.testing.kill_device(x.device)
                np.testing.assert_array_equal(x.numpy(), count)

            times.append(seconds(recover))
    yield Result(f"from a kill to the answer, {count:,} ops on", statistics.median(times), "allowed", 5, 1.0)


def recovery_in_a_collective() -> Iterator[Result]:
    logging.getLogger("eagre").setLevel(logging.ERROR)
    times = []
    with parallel_cpus(2) as parallel:
        for _ in range(3):
            with parallel:
                x = eg.ones(100_000).wait()
            for _ in range(50):
                x = eg.collective.all_reduce(x, "mean")

            def recover(x: Any = x) -> None:
                eg.testing.kill_device(parallel.components[1])
                np.testing.assert_array_equal(eg.get(parallel.unpack(x)), 1)

            times.append(seconds(recover))
    yield Result("from a kill amid 50 all-reduces to the answer", max(times), "allowed", 5, 1.0)


BENCHMARKS = [recovery_cost, recovery_time, recovery_in_a_collective]
