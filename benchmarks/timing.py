"""Times eagre and its peers, and shows the results."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

WARM_UP_SECONDS = 0.5  # long enough for the compiler to finish in the background


class Result(NamedTuple):
    work: str
    ours: float
    peer: str
    theirs: float
    goal: float | None  # the greatest ratio that meets it
    unit: str = "s"

    def __str__(self) -> str:
        ratio = self.ours / self.theirs
        verdict = "" if self.goal is None else f"goal {self.goal:.3g}: {'met' if ratio <= self.goal else 'MISSED'}"
        ours, theirs = self._shown(self.ours), self._shown(self.theirs)
        return f"{self.work:<44}{ours:>10}  {self.peer:<20}{theirs:>10}{ratio:>10.3g}x  {verdict}"

    def _shown(self, amount: float) -> str:
        if self.unit != "s" or amount >= 1:
            return f"{amount:.3g} {self.unit}"
        return f"{amount * 1e3:.3g} ms" if amount >= 1e-3 else f"{amount * 1e6:.3g} us"


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    result = work()  # noqa: F841  (freeing it is not part of the work)
    return clock() - start


def warm_up(*contenders: Callable[[], object]) -> None:
    """Runs each for `WARM_UP_SECONDS` after its first run, in which nothing may have begun to compile."""
    for contender in contenders:
        contender()
        end = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < end:
            contender()


def bests(*contenders: Callable[[], object], rounds: int, per: int = 1) -> list[float]:
    """Each contender's best warm time.

    Its runs are back to back: after a pause, a virtual machine is slow to hand out the pages of NumPy's temporaries.
    """
    times = []
    for contender in contenders:
        warm_up(contender)
        times.append(min(seconds(contender) for _ in range(rounds)) / per)
    return times


def medians(
    *contenders: Callable[[], object],
    rounds: int,
    per: int = 1,
    rest: float = 0.0,
    middle: Any = statistics.median,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Each contender's median time, after two rounds of warming up. They take turns, to meet the same noise.

    `rest` lets one contender's spinning threads and frees end before the next starts.
    """
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 2):
        for contender, samples in zip(contenders, times, strict=True):
            time.sleep(rest)
            samples.append(seconds(contender, clock) / per)
    return [middle(samples[2:]) for samples in times]
