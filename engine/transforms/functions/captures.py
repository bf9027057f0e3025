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
    value: Value
    site: Site


class Captures:
    """The handles through which traced code reached outside values. Other handles on those values do not count."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._captures: dict[int, _Capture] = {}

    def add(self, handle: Tensor, site: Site | None = None) -> None:
        known = self._captures.get(id(handle))
        if known is None or known.handle() is not handle:  # a dropped handle's id may be reused
            self._captures[id(handle)] = _Capture(weakref.ref(handle), handle._value, site or current_site())

    def discard(self, handle: Tensor) -> None:
        self._captures.pop(id(handle), None)

    def alive(self) -> Iterator[tuple[Tensor, Site]]:
        return ((handle, x.site) for x in self._captures.values() if (handle := x.handle()) is not None)

    def forget_dropped(self) -> None:
        """Called after tracing, when only the traced code's own temporaries have been dropped."""
        self._captures = {key: x for key, x in self._captures.items() if x.handle() is not None}

    def warn_if_updated(self) -> None:
        """As by `model.w += 1`."""
        for reference, value, site in self._captures.values():
            if (handle := reference()) is not None and handle._value is not value:
                self._warn("updated in place", site)
                break

    def warn_if_dropped(self) -> None:
        """As by `model.w = model.w + 1`."""
        for reference, _, site in self._captures.values():
            if reference() is None:
                self._warn("replaced or deleted", site)
                break

    def _warn(self, change: str, site: Site) -> None:
        pitfalls.warn(
            f"{self._name} still uses the old value of a tensor that was {change} after it was captured at\n{site}\n"
            "Pass the tensor as an argument, or make it an eg.Variable and assign to that"
        )
