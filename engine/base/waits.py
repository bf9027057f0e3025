"""Notes the calls in which the program waits for a device, while a profile is open."""

import functools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

from eagre.devices.protocol.failures import Site
from eagre.engine.base.sites import current_site

P = ParamSpec("P")
T = TypeVar("T")


class Wait(NamedTuple):
    what: str
    site: Site
    thread: str
    start: int  # the time of day, in nanoseconds
    duration: int


listeners: list[Callable[[Wait], None]] = []


def waits(what: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Marks a function whose caller waits."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def noted(*args: P.args, **kwargs: P.kwargs) -> T:
            if not listeners:
                return function(*args, **kwargs)
            start = time.time_ns()
            try:
                return function(*args, **kwargs)
            finally:
                duration = time.time_ns() - start
                wait = Wait(what, current_site(), threading.current_thread().name, start, duration)
                for listener in listeners.copy():
                    listener(wait)

        return noted

    return decorate
