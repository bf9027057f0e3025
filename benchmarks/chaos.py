"""Kills devices and the scheduler at random moments, and checks that nothing but the time changes.

Usage: python benchmarks/chaos.py [KILLS]
"""

import contextlib
import faulthandler
import logging
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

import eagre as eg
from eagre.devices.protocol.instructions import STEP, Step
from eagre.engine.base.deadlines import NO_ANSWER, wait_for
from eagre.engine.runtime.requests import control

DEVICES = "CPU:0", "CPU:1"
HANG_SECONDS = 600  # for one run
MAX_STREAK = 4  # of kills during one replay; after 8, a device is given up
LOG_BYTES = 2 << 20  # a twelfth of the usual, so that kills also meet checkpoints


def training() -> list[Any]:
    """Data-parallel SGD with variables, dropout, a traced step and an all-reduce."""
    rng, parallel = np.random.default_rng(0), eg.ParallelDevice(DEVICES)
    eg.context().set_global_seed(0)
    with parallel:
        weights = [eg.Variable(0.1 * rng.standard_normal(shape, np.float32)) for shape in ((256, 128), (128, 1))]

    def loss(weights: Any, x: Any, y: Any) -> Any:
        hidden = eg.tanh(x @ weights[0])
        return eg.mean(((hidden * (eg.random.uniform(hidden.shape) > 0.1)) @ weights[1] - y) ** 2)

    @eg.function
    def step(x: Any, y: Any) -> Any:
        with parallel:
            value, gradients = eg.collective.all_reduce(eg.value_and_grad(loss)(weights, x, y), "mean")
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.assign_sub(0.05 * gradient)
        return value

    losses = []
    for number in range(400):
        x = rng.standard_normal((256, 256), np.float32)
        value = step(parallel.shard(x), parallel.shard(np.sin(x[:, :1])))
        if number % 20 == 0:
            losses.append(parallel.unpack(value)[0].numpy())
    assert losses[-1] < losses[0]
    return [*losses, *eg.get([parallel.unpack(weight) for weight in weights])]


def solver() -> list[Any]:
    """Conjugate gradients, op by op, with half of the matrix's rows on each device."""
    factor = np.random.default_rng(0).standard_normal((600, 600))
    matrix = factor @ factor.T + 0.01 * np.eye(600)
    halves = [eg.asarray(half, device=device) for half, device in zip(np.split(matrix, 2), DEVICES, strict=True)]
    r = p = eg.ones(600, dtype=eg.float64, device=DEVICES[0])
    x, rr, residuals = eg.zeros_like(r), r @ r, []
    for number in range(1500):
        q = eg.concat([(half @ p).to_device(DEVICES[0]) for half in halves])
        alpha = rr / (p @ q)
        x, r = x + alpha * p, r - alpha * q
        rr, before = r @ r, rr
        p = r + rr / before * p
        if number % 50 == 0:
            residuals.append(rr.numpy())
    np.testing.assert_allclose(matrix @ x.numpy(), 1, atol=1e-3)
    return [*residuals, x.numpy()]


class Killer(threading.Thread):
    """Sends SIGKILL to a process of this context's, at a random moment after it has come up."""

    def __init__(self, context: eg.Context, kills: int) -> None:
        super().__init__(daemon=True)
        self._context, self._kills, self._draw = context, kills, random.Random(kills)
        self.victims: Counter[str] = Counter()
        self.during_replay = self.during_exchange = 0

    def run(self) -> None:
        last, streaks = None, Counter[str]()
        while self.victims.total() < self._kills:
            rows = [row for row in self._context.status() if row.pid]
            if len(rows) < len(DEVICES):
                continue
            if last is not None:
                was_replaying = self._died_during_replay(last)
                self.during_replay += was_replaying
                streaks[last] = streaks[last] + 1 if was_replaying else 0
                if streaks[last] >= MAX_STREAK:
                    self._context.get_memory_info(last)  # waits for the replay
            # Soon after a start, a device is still replaying. Later, it is as often as not amid an exchange.
            time.sleep(self._draw.uniform(0, self._draw.choice([0.1, 0.8])))
            if self._draw.random() < 0.1:
                eg.testing.kill_scheduler()
                self.victims["the scheduler"] += 1
                last = None
            else:
                victim = self._draw.choice(rows)
                self._kill(victim.pid)
                self.victims["a device"] += 1
                last = victim.device
                while any(row.pid == victim.pid for row in self._context.status()):
                    pass

    def _kill(self, pid: int) -> None:
        """Never twice in one op, as eagre would rightly take that op for the cause."""
        process, sender = psutil.Process(pid), self._context._runtime.sender
        (progress,) = {each.path for each in process.memory_maps() if f"eagre-{sender.client}-" in each.path}
        while True:
            process.suspend()
            while process.status() != psutil.STATUS_STOPPED:
                time.sleep(0.001)
            op, *earlier = np.fromfile(progress, np.int64)[1::2].tolist()
            if op < 0 or op not in earlier:
                break
            process.resume()
            time.sleep(0.005)
        record = sender.run(lambda: sender.history.find(op)) if op >= 0 else None
        self.during_exchange += record is not None and Step.decode(record[STEP]).is_move
        process.kill()

    def _died_during_replay(self, device: str) -> bool:
        with contextlib.suppress(*NO_ANSWER):
            return wait_for(control(self._context._runtime, self._context._queue(device), "died_during_replay").reply)
        return False


def timed(program: Callable[[], list[Any]]) -> tuple[list[bytes], float]:
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    start = time.perf_counter()
    results = [np.asarray(result).tobytes() for result in program()]
    eg.async_wait()
    faulthandler.cancel_dump_traceback_later()
    return results, time.perf_counter() - start


def under_fire(program: Callable[[], list[Any]], kills: int) -> None:
    expected, calm = timed(program)
    killer, times = Killer(eg.context(), kills), []
    killer.start()
    while killer.is_alive():
        results, seconds = timed(program)
        if results != expected:
            sys.exit(f"{program.__name__}: run {len(times) + 1} ended with other bits")
        times.append(seconds)
    if killer.victims.total() < kills:
        sys.exit("the killing stopped early")
    victims = ", ".join(f"{count} of {victim}" for victim, count in killer.victims.items())
    name = f"{program.__name__}, transport={eg.context()._options.transport}"
    print(f"{name}: {len(times)} runs ended with the same bits, through {kills} kills ({victims}).")
    print(f"  {killer.during_replay} struck a device amid a replay, and {killer.during_exchange} amid an exchange.")
    print(f"  A run takes {calm:.1f} s, and a kill added {(sum(times) - len(times) * calm) / kills:.1f} s.", flush=True)


def uploads() -> None:
    runtime, data, most = eg.context()._runtime, np.ones(25_000_000, np.float32), 0
    total = eg.zeros(())
    for number in range(200):
        data[1] = number  # or the first uploads would serve for all
        total += eg.asarray(data)[0]
        most = max(most, runtime.sender.history.pinned)
    budget = runtime.supervisor.checkpoints.pinned_budget
    print(f"200 uploads of 100 MB: the log held at most {most / 1e6:.0f} MB of its {budget / 1e6:.0f} MB.")
    if float(total) != 200 or most > budget:
        sys.exit("the uploads went wrong")


def main(kills: int) -> None:
    logging.getLogger("eagre").setLevel(logging.ERROR)
    for transport, share in (("auto", kills - kills // 5), ("ray", kills // 5)):
        eg.shutdown()
        context = eg.init(cpu_devices=len(DEVICES), gpus=0, transport=transport)
        if transport == "auto":
            uploads()
        context._runtime.sender.history.budget = LOG_BYTES
        under_fire(training, share // 2)
        under_fire(solver, share - share // 2)
    family = psutil.Process().children(recursive=True)
    eg.shutdown()
    _, left = psutil.wait_procs(family, timeout=10)
    if left := [process for process in left if process.status() != psutil.STATUS_ZOMBIE]:
        sys.exit(f"these processes were left: {left}")
    print("No process was left.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
