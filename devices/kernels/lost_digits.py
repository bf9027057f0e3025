"""Notices the lines at which a Python float makes an op round 64-bit integers to `float32`.

Most such integers are small, like indices and counts, so only their values can tell whether a warning is due.
"""

from collections.abc import Callable
from typing import Any

from eagre.devices.protocol.dtypes import int64, uint64
from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import Step

_EXACT = 1 << 24  # `float32` holds every integer up to this
_COMPARISONS = ("equal", "not_equal", "greater", "less", "logical")  # they are made in double precision


def may_lose_digits(step: Step) -> bool:
    """Whether an op may round 64-bit integers to the default float. Some of its dtypes may not be known yet."""
    if step.attrs.get("precision") != 32 or step.custom or step.refusal or step.op.startswith(_COMPARISONS):
        return False
    types = [spec.dtype for spec in step.inputs[_first_promoted(step) :]]
    arrays = [dtype for dtype in types if not isinstance(dtype, type)]
    return (
        any(dtype is float or dtype is complex for dtype in types)
        and all(dtype is None or dtype.kind in "biu" for dtype in arrays)
        and any(dtype is None or dtype in (int64, uint64) for dtype in arrays)
    )


def _first_promoted(step: Step) -> int:
    return int(step.op == "where")  # its condition takes no part


class LostDigits:
    """Several threads may run a watched op, and answer reads."""

    def __init__(self) -> None:
        self._sites: dict[Site, bool] = {}  # whether each has been reported

    def watched(self, step: Step, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call`, looking at its operands until its line has lost digits once."""
        if not may_lose_digits(step):
            return call
        first = _first_promoted(step)

        def watching(*operands: Any, **out: Any) -> Any:
            if step.site not in self._sites and _loses_digits(operands[first:]):
                self._sites[step.site] = False
            return call(*operands, **out)

        return watching

    def report(self, *, repeat: bool) -> list[Site]:
        """The lines that have not been reported or, with `repeat`, all of them."""
        if not self._sites:
            return []
        sites = [site for site, reported in self._sites.copy().items() if repeat or not reported]
        self._sites.update(dict.fromkeys(sites, True))
        return sites

    def clear(self) -> None:
        self._sites.clear()


def _loses_digits(operands: tuple[Any, ...]) -> bool:
    arrays = [x for x in operands if hasattr(x, "dtype")]
    return all(x.dtype.kind in "biu" for x in arrays) and any(
        x.itemsize == 8
        and x.size
        and (x.max().item() > _EXACT or x.min().item() < -_EXACT)
        and (x.astype("float32").astype(x.dtype) != x).any()
        for x in arrays
    )
