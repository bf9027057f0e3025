"""Finds the source line that issued an op."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from eagre.devices.failures import Site

_ENGINE = os.path.dirname(__file__) + os.sep

user_files: set[str] = set()  # files known to lie outside eagre; dispatch tests this before it walks


replayed_site: ContextVar[Site | None] = ContextVar("eagre_site", default=None)


def issuing_frame(frame: FrameType) -> FrameType:
    """The innermost frame outside eagre."""
    while frame.f_code.co_filename.startswith(_ENGINE):
        if frame.f_back is None:
            return frame
        frame = frame.f_back
    user_files.add(frame.f_code.co_filename)
    return frame


def site_of(frame: FrameType) -> Site:
    """Reads the line now, once per plan: a file or notebook cell may change before an error is shown."""
    code, lineno = frame.f_code, frame.f_lineno
    return Site(code.co_filename, lineno, code.co_name, linecache.getline(code.co_filename, lineno).strip()[:400])


def current_site() -> Site:
    return replayed_site.get() or site_of(issuing_frame(sys._getframe(1)))


@contextmanager
def issued_at(site: Site) -> Iterator[None]:
    """Makes the ops inside count as issued at a line of a traced function."""
    token = replayed_site.set(site)
    try:
        yield
    finally:
        replayed_site.reset(token)
