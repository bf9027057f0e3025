"""`with` blocks that close wherever Ctrl-C strikes.

Python can raise `KeyboardInterrupt` on entry to any function and after any call, so also before the first line of
an `__exit__`. A `contextmanager` then stays open for as long as the traceback lives, and closes out of order.
"""

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Exit = TypeVar("Exit", bound=Callable[..., None])


class Changes:
    """What a block has changed, as the steps that undo it."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []

    def make(self, start: Callable[["Changes"], T]) -> T:
        """Calls `start` to make the changes. If it fails, none remains."""
        try:
            return start(self)
        except BaseException:
            self.undo()
            raise

    def undo_with(self, step: Callable[[], object]) -> None:
        """Call this before the change. A step may find its change not made, and runs again if it is interrupted."""
        self.steps.append(step)

    def set(self, variable: ContextVar[T], value: T) -> None:
        # The token comes from a `set` that changes nothing, so it does no harm if Ctrl-C loses it.
        self.steps.append(functools.partial(_reset, variable.set(variable.get())))
        variable.set(value)

    def undo(self) -> None:
        while self.steps:
            self.steps[-1]()
            del self.steps[-1]


def _reset(token: Token[Any]) -> None:
    try:
        token.var.reset(token)
    except RuntimeError:  # the token has been used
        return


class _GuardedExit:
    """A `with` statement looks up `__exit__` before it enters, and drops it when it ends, however it ends.

    So each look-up gives a new object, and dropping that object undoes the changes unless `__exit__` has returned.
    """

    def __init__(self, exit: Callable[..., None]) -> None:
        self._exit = exit

    def __get__(self, manager: Any, owner: type | None = None) -> Callable[..., None]:
        if manager is None:
            return self._exit
        guard: list[object] = []
        held = functools.partial(self._call, guard, manager)
        guard.append(weakref.ref(held, functools.partial(self._dropped, manager, manager._open_changes())))
        return held

    def _call(self, guard: list[object], *args: Any) -> None:
        self._exit(*args)
        guard.clear()  # Python ignores exceptions in a callback, so one that always ran could lose a Ctrl-C

    @staticmethod
    def _dropped(manager: Any, open_before: Changes | None, reference: object) -> None:
        if (changes := manager._open_changes()) not in (None, open_before):
            changes.undo()


def guarded(exit: Exit) -> Exit:
    """Decorates the `__exit__` of a class whose `_open_changes()` gives what it would undo now, or `None`."""
    return _GuardedExit(exit)  # type: ignore[return-value]


class Block(Generic[T]):
    """A context manager, or a decorator. `start` makes its changes and returns the value for `as`.

    `check` runs at the end of a body that raised nothing, before the changes are undone.
    """

    def __init__(self, start: Callable[[Changes], T], check: Callable[[], None] | None = None) -> None:
        self._start, self._check, self._changes = start, check, Changes()

    def __enter__(self) -> T:
        if self._changes.steps:
            raise RuntimeError("this scope is already open; make a new one for each `with`")
        return self._changes.make(self._start)

    @guarded
    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None and self._check is not None:
                self._check()
        finally:
            self._changes.undo()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def inside(*args: P.args, **kwargs: P.kwargs) -> R:
            with Block(self._start, self._check):
                return function(*args, **kwargs)

        return inside

    def _open_changes(self) -> Changes | None:
        return self._changes if self._changes.steps else None


def setting(variable: ContextVar[Any], value: T) -> Block[T]:
    """A block in which a context variable has this value."""

    def start(changes: Changes) -> T:
        changes.set(variable, value)
        return value

    return Block(start)
