"""What eagre does inside IPython: short tracebacks, cells by name, and a note after a cell about unread failures.

IPython is never imported from here: if it is not running, nothing happens.
"""

import sys
from contextlib import suppress
from functools import partial, wraps
from types import TracebackType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from eagre.actors import scheduler_state as events
from eagre.devices.protocol.errors import DeadlineExceededError
from eagre.engine.base import sites
from eagre.engine.base.deadlines import NO_ANSWER, Deadline
from eagre.engine.core.tensor_base import DeviceArray
from eagre.engine.runtime import lifetime, requests
from eagre.engine.runtime.runtime import Runtime
from eagre.engine.tools.notebook_progress import Screen

_GRACE_SECONDS = 0.1  # enough for the quick ops at the end of a cell, and too short to notice
_SCHEDULER_SECONDS = 5
_NOTEBOOK = {"IPython", "dateutil", "ipykernel", "jupyter_client", "traitlets", "zmq"}  # they show progress
_HIDDEN_PACKAGES = sys.stdlib_module_names | {"numpy", "optree", "ray"} | _NOTEBOOK

# Reported failures stay unread, so that whether `async_wait` raises does not depend on where a cell ends.
_reported: WeakKeyDictionary[Runtime, frozenset[int]] = WeakKeyDictionary()


def attach() -> None:
    """Hooks into the running shell, if there is one."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None or hasattr(shell, "_eagre_attached"):
        return
    shell._eagre_attached = True
    sites.shown_name = partial(_cell_name, shell)
    shell.events.register("post_run_cell", _report_unread)
    _shorten_tracebacks(shell)
    _show_lazy_scalars(shell.display_formatter.formatters["text/plain"])
    if hasattr(shell, "kernel"):  # a terminal cannot update what it has shown
        screen = Screen(shell)
        requests.watch_wait = screen.watch
        shell.events.register("post_run_cell", screen.leave_cell)


def _show_lazy_scalars(formatter: Any) -> None:
    """IPython takes one for the NumPy scalar that it claims to be, and would wait for its `repr`."""

    def show(usual: Any, scalar: Any, printer: Any, cycle: bool) -> None:
        if isinstance(scalar, DeviceArray):
            scalar._repr_pretty_(printer, cycle)
        elif usual is not None:
            usual(scalar, printer, cycle)
        else:
            printer.text(repr(scalar))

    for kind in {np.dtype(code).type for code in "?bhilBHILefdFD"}:
        formatter.for_type(kind, partial(show, formatter.for_type(kind)))


def _cell_name(shell: Any, filename: str) -> str:
    """`Cell In[3]`, as IPython's tracebacks have it, in place of the name of a temporary file."""
    name = shell.compile.format_code_name(filename) if hasattr(shell.compile, "format_code_name") else None
    return " ".join(name) if name else filename


def _report_unread(result: Any) -> None:
    grace = Deadline(_GRACE_SECONDS)
    for runtime in lifetime.running():
        with suppress(*NO_ANSWER):  # it has just been closed, or the scheduler is slow: the next cell asks again
            _report(runtime, grace)


def _report(runtime: Runtime, grace: Deadline) -> None:
    with suppress(DeadlineExceededError):  # what fails later is reported after a later cell
        requests.wait_for_pending(runtime, grace)
    known = _reported.get(runtime, frozenset())
    question = events.NewFailuresAsked(runtime.client, known)
    failure, _reported[runtime] = runtime.ask(question, Deadline(_SCHEDULER_SECONDS))
    if failure is not None:
        print(f"eagre: {failure.as_unread(len(_reported[runtime] - known))}", file=sys.stderr)


def _shorten_tracebacks(shell: Any) -> None:
    """Wraps the shell's method, as `set_custom_exc` has one slot for all libraries. `%xmode verbose` shows all."""
    show = shell.showtraceback

    @wraps(show)
    def showtraceback(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        kind, error, traceback = exc_tuple or sys.exc_info()
        if error is not None and getattr(shell.InteractiveTB, "mode", None) != "Verbose":
            _shorten_chain(error, set())
            exc_tuple = kind, error, _without_eagre(traceback)
        show(exc_tuple, *args, **kwargs)

    shell.showtraceback = showtraceback


def _shorten_chain(error: BaseException | None, seen: set[int]) -> None:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = _without_eagre(error.__traceback__)
        for linked in (error.__cause__, error.__context__, *getattr(error, "exceptions", ())):
            _shorten_chain(linked if isinstance(linked, BaseException) else None, seen)


def _without_eagre(traceback: TracebackType | None) -> TracebackType | None:
    """Drops eagre's frames, and those of the libraries that they called. Users' code that they called stays."""
    kept, inside = [], False
    while traceback is not None:
        package = str(traceback.tb_frame.f_globals.get("__name__")).partition(".")[0]
        inside = package == "eagre" or (inside and package in _HIDDEN_PACKAGES)
        if not inside:
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
