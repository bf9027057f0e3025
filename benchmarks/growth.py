"""How time and memory grow when a program is ten times as large in one dimension."""

import functools
import gc
import threading
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from timing import Result, medians

import eagre as eg

_GOAL = 12


def _outputs(n: int) -> None:
    x = eg.reshape(eg.arange(2 * n), (n, 2))
    assert eg.unstack(x)[-1][1].item() == eg.split(x, n)[-1][0, 1].item() == 2 * n - 1


def _inputs(n: int) -> None:
    one = eg.ones(2)
    parts = [one * number for number in range(n)]
    assert eg.stack(parts)[-1, 0].item() == eg.concat(parts)[-1].item() == n - 1


def _inputs_and_outputs(n: int) -> None:
    one = eg.ones(2)
    results = eg.function(lambda xs: [x + 1 for x in xs])([one * number for number in range(n)])
    assert results[-1][0].item() == n


def _gradients(n: int) -> None:
    one = eg.ones(2)
    gradients = eg.grad(lambda xs: eg.sum(eg.stack(xs) ** 2))([one * number for number in range(n)])
    assert gradients[-1][0].item() == 2 * (n - 1)


def _live_tensors(n: int) -> None:
    one = eg.ones(2)
    assert eg.get([one * number for number in range(n)])[-1][0] == n - 1


def _traced_ops(n: int) -> None:
    assert eg.function(lambda x: functools.reduce(lambda x, _: x + 1, range(n), x))(eg.zeros(2))[0].item() == n


def _variables(n: int) -> None:
    zero = eg.zeros(2)
    variables = [eg.Variable(zero) for _ in range(n)]
    eg.function(lambda: [variable.assign_add(1) for variable in variables] and None)()
    assert variables[-1][0].item() == 1


def _threads(n: int) -> None:
    one, totals, together = eg.ones(2), [], threading.Barrier(n, timeout=120)

    def work() -> None:
        together.wait()
        totals.append(sum([one] * 100)[0].item())

    threads = [threading.Thread(target=work) for _ in range(n)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [100] * n


_DIMENSIONS: dict[Callable[[int], None], int] = {
    _outputs: 2000,
    _inputs: 2000,
    _inputs_and_outputs: 500,
    _gradients: 500,
    _live_tensors: 10_000,
    _traced_ops: 2000,
    _variables: 500,
    _threads: 20,
}


def _trace_allocations(on: bool) -> Any:
    """Starts or stops tracing this process's allocations, and gives their peak."""
    peak = tracemalloc.get_traced_memory()[1]
    gc.collect()
    tracemalloc.start() if on else tracemalloc.stop()
    return np.asarray(peak)


def _megabytes(work: Callable[[], None]) -> float:
    """The peak allocations of the caller and of the device, together."""
    on_device = eg.custom_op(pure=False)(_trace_allocations)
    on_device(on=True).wait()
    _trace_allocations(on=True)
    work()
    return (_trace_allocations(on=False) + on_device(on=False).item()) / 1e6


def growth() -> Iterator[Result]:
    for work, n in _DIMENSIONS.items():
        name, large, small = (
            work.__name__.strip("_").replace("_", " "),
            functools.partial(work, 10 * n),
            functools.partial(work, n),
        )
        # Ten small runs together, so that they too meet their share of full garbage collections.
        long, short = medians(large, lambda small=small: [small() for _ in range(10)], rounds=3)
        yield Result(f"{10 * n:,} {name}", long, f"{n:,}", short / 10, _GOAL)
        yield Result("  their memory", _megabytes(large), f"{n:,}", _megabytes(small), _GOAL, "MB")


BENCHMARKS = [growth]
