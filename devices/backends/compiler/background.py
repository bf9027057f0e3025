"""Decides when a loop is worth compiling, and compiles it on a thread of its own, so that no op waits for that."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from eagre.devices.backends.compiler.loops import Structure

_CAPACITY = 1024  # loops
# A loop is compiled once running it in other ways has taken about as long as compiling it will.
BASE_SECONDS, SECONDS_PER_OPERATION = 0.004, 0.0002


class Code:
    """A structure's compiled function, once there is one."""

    def __init__(self, structure: Structure, start: Callable[["Code"], object]) -> None:
        self.structure, self._start = structure, start
        self.function: Any = None
        self.obstacle = "it had not yet run long enough to be worth compiling"
        self._credit: float | None = BASE_SECONDS + SECONDS_PER_OPERATION * len(structure.operations)

    def spend(self, seconds: float) -> None:
        """Counts time that is about to be spent for want of the function."""
        if self._credit is not None:
            self._credit -= seconds
            if self._credit <= 0:
                self._credit, self.obstacle = None, "it was being compiled"
                self._start(self)


class Compiler:
    def __init__(self, load: Callable[[], Callable[[Structure], Any]]) -> None:
        """`load` imports what it takes to compile, which is slow, and gives the function that does."""
        self._load, self._codes = cache(load), dict[Structure, Code]()
        self._thread = ThreadPoolExecutor(1, "eagre-compiler")

    def preload(self) -> None:
        """Loading holds the GIL for some 40 ms, which should pass while the program is still setting up."""
        self._thread.submit(self._load)

    def code(self, structure: Structure) -> Code:
        code = self._codes.pop(structure, None) or Code(structure, self._start)
        self._codes[structure] = code
        if len(self._codes) > _CAPACITY:
            del self._codes[next(iter(self._codes))]
        return code

    def wait(self) -> None:
        """Until all that was started has been compiled."""
        self._thread.submit(lambda: None).result()

    def _start(self, code: Code) -> None:
        self._thread.submit(self._compile, code)

    def _compile(self, code: Code) -> None:
        try:
            code.function = self._load()(code.structure)
        except Exception as error:
            logging.getLogger("eagre").debug("eagre: a loop was not compiled", exc_info=True)
            code.obstacle = f"compiling it failed: {error!r}"[:200]
