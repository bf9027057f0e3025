"""Warns when a tensor that a trace captured has changed since: the trace still has its old value."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

from eagre.devices.protocol.failures import Site
from eagre.engine.base.sites import current_site
from eagre.engine.core import pitfalls
from eagre.engine.core.tensor import Tensor
from eagre.engine.runtime.value import Value


class _Capture(NamedTuple):
    handle: weakref.ref[Tensor]
    value: Value | None  # none for an array, whose current value each call reads
    site: Site


class Captures:
    """The handles through which traced code reached outside values. Other handles on those values do not count."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._captures: dict[int, _Capture] = {}

    def add(self, handle: Tensor, site: Site | None = None, *, by_reference: bool = False) -> None:
        known = self._captures.get(id(handle))
        if known is None or known.handle() is not handle:  # a dropped handle's id may be reused
            value = None if by_reference else handle._value
            self._captures[id(handle)] = _Capture(weakref.ref(handle), value, site or current_site())

    def discard(self, handle: Tensor) -> None:
        self._captures.pop(id(handle), None)

    def alive(self) -> Iterator[tuple[Tensor, Site]]:
        """Those that were captured by value."""
        return ((handle, x.site) for x in self._captures.values() if x.value and (handle := x.handle()) is not None)

    def forget_dropped(self) -> None:
        """Called after tracing, when only the traced code's own temporaries have been dropped."""
        self._captures = {key: x for key, x in self._captures.items() if x.handle() is not None}

    def warn_if_updated(self) -> None:
        """As by `model.w += 1`."""
        for reference, value, site in self._captures.values():
            if value and (handle := reference()) is not None and handle._value is not value:
                self._warn("updated in place", site)
                break

    def warn_if_dropped(self) -> None:
        """As by `model.w = model.w + 1`."""
        for reference, value, site in self._captures.values():
            if reference() is None:
                self._warn("replaced or deleted", site, is_array=value is None)
                break

    def _warn(self, change: str, site: Site, *, is_array: bool = False) -> None:
        thing, advice = (
            ("an array", "Pass the array as an argument, or update it in place, as with `a[...] = new`")
            if is_array
            else ("a tensor", "Pass the tensor as an argument, or make it an eg.Variable and assign to that")
        )
        pitfalls.warn(
            f"{self._name} still uses the old value of {thing} that was {change} after it was captured at\n{site}\n"
            + advice
        )
