"""The parallel device: all-reduce beside PyTorch's Gloo, scaling, and what a collective costs the caller."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
from channels import bare_actor
from timing import Result, medians

import eagre as eg
from eagre.collective import all_gather, all_reduce, broadcast, permute, reduce_scatter

_PATIENCE_SECONDS = 120


@contextlib.contextmanager
def parallel_cpus(count: int) -> Iterator[eg.ParallelDevice]:
    with contextlib.closing(eg.Context(cpu_devices=count, gpus=0)) as context, context.as_default():
        yield eg.ParallelDevice([f"CPU:{number}" for number in range(count)])


def _gloo_member(rank: int, store: str, orders: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    tensors: dict[int, torch.Tensor] = {}
    while (order := orders.recv()) is not None:
        items, count = order
        if items not in tensors:
            tensors[items] = torch.zeros(items)
        x = tensors[items]
        x[0] = 1
        for _ in range(count):
            dist.all_reduce(x)
        orders.send(x[0].item())
    dist.destroy_process_group()


@contextlib.contextmanager
def gloo() -> Iterator[Callable[[int, int], None]]:
    """Two processes on loopback, and a function that has them all-reduce some floats some times, in place."""
    spawn = multiprocessing.get_context("spawn")
    pipes = [spawn.Pipe() for _ in range(2)]

    def run(items: int, count: int) -> None:
        for ours, _ in pipes:
            ours.send((items, count))
        for ours, _ in pipes:
            assert ours.poll(_PATIENCE_SECONDS), "Gloo did not answer"
            assert ours.recv() == 2.0**count

    with tempfile.TemporaryDirectory() as folder:
        members = [
            spawn.Process(target=_gloo_member, args=(rank, f"{folder}/store", theirs), daemon=True)
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for member in members:
            member.start()
        try:
            yield run
        finally:
            for member, (ours, _) in zip(members, pipes, strict=True):
                ours.send(None)
                member.join(10)
                member.kill()


def all_reduces() -> Iterator[Result]:
    """Each all-reduce takes the result of the one before, as Gloo's do."""
    with parallel_cpus(2) as parallel, gloo() as theirs:

        def ours(x: eg.Tensor, count: int, *, waiting: bool = False) -> None:
            for _ in range(count):
                x = all_reduce(x).wait() if waiting else all_reduce(x)
            assert [first.item() for first in eg.get(parallel.unpack(x[0]))] == [2.0**count] * 2

        for name, items, count, goal in (("64 B", 16, 100, 0.5), ("64 MB", 16 << 20, 4, 0.8)):
            with parallel:
                x = eg.ones(items)
            contenders = partial(ours, x, count), partial(ours, x, count, waiting=True), partial(theirs, items, count)
            chained, awaited, peer = medians(*contenders, rounds=11, per=count, rest=0.1)
            yield Result(f"all-reduce of {name} on 2 devices", chained, "PyTorch Gloo", peer, None)
            yield Result("the same, waiting for each", awaited, "PyTorch Gloo", peer, goal)


def parallel_scaling() -> Iterator[Result]:
    """A device for each core, so that each has one thread."""
    with parallel_cpus(max(2, len(os.sched_getaffinity(0)))) as everything:
        host = np.full((768, 768), 1 / 768, np.float32)

        def work(parallel: eg.ParallelDevice, x: eg.Tensor) -> None:
            y = x
            for _ in range(10):
                y = y @ x
            np.testing.assert_allclose(eg.get(parallel.unpack(eg.sum(y))), 768, rtol=1e-3)

        groups = [eg.ParallelDevice(everything.components[:count]) for count in (1, 2)]
        one, two = medians(
            *(partial(work, parallel, parallel.pack([host] * len(parallel)) * 1) for parallel in groups),
            rounds=15,
            rest=0.1,
        )
        yield Result("matmuls on 2 components, per matmul", two / 20, "on 1 component", one / 10, round(1 / 1.8, 3))


def _callers_seconds(
    work: Callable[[eg.Tensor], eg.Tensor], ones: list[eg.Tensor], per: int, rounds: int
) -> list[float]:
    """Processor time of all this process's threads, which leaves out the devices that share its cores."""
    contenders = [lambda one=one: work(one).wait() for one in ones]
    # The rest keeps the last frees on many devices from counting against the few.
    return medians(*contenders, rounds=rounds, per=per, rest=0.15, clock=time.process_time)


def _repeated(f: Callable[[eg.Tensor], eg.Tensor], x: eg.Tensor, count: int) -> eg.Tensor:
    for _ in range(count - 1):
        f(x)
    return f(x)


def _chain(one: eg.Tensor, count: int) -> eg.Tensor:
    x = one
    for _ in range(count):
        x = x + one
    return x


def parallel_costs() -> Iterator[Result]:
    with parallel_cpus(8) as eight:
        two = eg.ParallelDevice(eight.components[:2])
        ones = [parallel.pack([np.ones(16, np.float32)] * len(parallel)) * 1 for parallel in (eight, two)]
        assert [x.item() for x in eg.get(eight.unpack(_chain(ones[0], 9)[0]))] == [10] * 8
        many, few = _callers_seconds(partial(_chain, count=20_000), ones, per=20_000, rounds=21)
        yield Result("the caller's cost per op, on 8 components", many, "on 2", few, 1.5)

        def ring(x: eg.Tensor) -> eg.Tensor:
            size = len(eight if x.device == eight.name else two)
            return permute(x, [(rank, (rank + 1) % size) for rank in range(size)])

        collectives = {f.__name__: f for f in (all_reduce, all_gather, reduce_scatter, broadcast)} | {"permute": ring}
        for name, collective in collectives.items():
            many, few = _callers_seconds(partial(_repeated, collective, count=100), ones, per=100, rounds=7)
            yield Result(f"the caller's cost per {name}, on 8", many, "on 2", few, None)
            if collective is all_reduce:
                with bare_actor() as calls:
                    (bare,) = medians(partial(calls, 100), rounds=7, per=100)
                yield Result("", many, "bare actor call", bare, 0.3)


BENCHMARKS = [all_reduces, parallel_scaling, parallel_costs]
