"""Finds the source line that issued an op: the user's, also when a library stands between it and eagre."""

import linecache
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from eagre.devices.protocol.failures import Site
from eagre.engine.base.blocks import Block, setting

_ENGINE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = (os.path.dirname(linecache.__file__) + os.sep, "<frozen ")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}

_MAX_USER_CODE = 4096

# Code that is known to be neither eagre's nor a library's, by id. Dispatch looks here before it walks the stack.
user_code: dict[int, CodeType] = {}

shown_name: Callable[[str], str] = str  # gives a file's name for messages; in a notebook, cells go by their numbers


class GradientOf(NamedTuple):
    """Credits ops to the forward line whose gradient they compute, and only then to the line that issues them."""

    forward: Site


replayed_site: ContextVar[Site | GradientOf | None] = ContextVar("eagre_site", default=None)


class _ThroughLibrary:
    """Stands in for a user's frame that called a library. Its `f_lasti` identifies both lines in a plan's key."""

    __slots__ = ("f_code", "f_lasti", "library", "user")

    def __init__(self, user: FrameType, library: FrameType) -> None:
        self.user, self.library, self.f_code = user, library, user.f_code
        self.f_lasti = user.f_lasti, library.f_code.co_filename, library.f_code.co_firstlineno, library.f_lasti


def frame_outside(frame: FrameType) -> FrameType:
    """The innermost frame outside eagre."""
    while frame.f_code.co_filename.startswith(_ENGINE) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def issuing_frame(frame: FrameType) -> Any:
    """The frame to which an op is credited, or a stand-in with its `f_code` and `f_lasti`."""
    while frame.f_code.co_filename.startswith(_ENGINE):
        if frame.f_back is None:
            return frame
        frame = frame.f_back
    if id(frame.f_code) in user_code:
        return frame
    user: FrameType | None = frame
    while user is not None:
        if _is_users((code := user.f_code).co_filename):
            if user is not frame:
                return _ThroughLibrary(user, frame)
            if len(user_code) >= _MAX_USER_CODE:
                user_code.clear()
            user_code[id(code)] = code
            return frame
        user = user.f_back
    return frame  # every frame is in an installed package


@cache
def _is_users(filename: str) -> bool:
    return not (filename.startswith((_ENGINE, *_STANDARD_LIBRARY)) or _PACKAGE_FOLDERS & set(filename.split(os.sep)))


def site_of(frame: FrameType | _ThroughLibrary) -> Site:
    """Reads the line now, once per plan: a file or notebook cell may change before an error is shown."""
    if isinstance(frame, _ThroughLibrary):
        return site_of(frame.user)._replace(library=site_of(frame.library))
    code, lineno = frame.f_code, frame.f_lineno
    source = linecache.getline(code.co_filename, lineno).strip()[:400]
    return Site(shown_name(code.co_filename), lineno, code.co_name, source)


def credited_site(frame: FrameType | _ThroughLibrary) -> Site:
    """The site of an op that this frame issues now."""
    site = replayed_site.get()
    if isinstance(site, GradientOf):
        return site.forward._replace(backward=site_of(frame))
    return site or site_of(frame)


def current_site() -> Site:
    site = replayed_site.get()
    return site if isinstance(site, Site) else credited_site(issuing_frame(sys._getframe(1)))


def issued_at(site: Site | None) -> Block[Site | None]:
    """Makes the ops inside count as issued at a line of a traced function or, with `None`, at their own lines."""
    return setting(replayed_site, site)
