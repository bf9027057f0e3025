"""Scalars: what `a[i]` and `a.sum()` return, at once. One is read when Python first needs its value."""

import math
import sys
from typing import Any

from eagre.engine.base.sites import is_users
from eagre.engine.core import pitfalls, reading
from eagre.engine.frontend.arrays import calls, handles, mirrors, ufuncs
from eagre.engine.frontend.arrays.members import Members


class scalar(Members):
    """A NumPy scalar that is on a device. It is immutable."""

    __slots__ = ()

    _is_scalar = True
    _item: Any = None
    _origin: Any = None  # of an integer that was taken from an array: see `mirrors.py`
    __iter__ = None  # or Python would iterate through `__getitem__`

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` takes it for the NumPy scalar, and a `float64` for a `float`."""
        return self.dtype.type

    def _read(self) -> Any:
        pitfalls.warn_if_differentiated(self)
        return self._fetched()

    def _fetched(self) -> Any:
        if self._item is None:
            mirrored = self._origin and mirrors.look_up(*self._origin)
            self._item = reading.fetch([handles.current(self)._value])[0][()] if mirrored is None else mirrored
        return self._item

    def __setitem__(self, key: Any, value: Any) -> None:
        """Only for libraries, which take their own results for the Array API's arrays of rank 0."""
        if is_users(sys._getframe(1).f_code.co_filename):
            raise TypeError(f"'numpy.{self.dtype}' object does not support item assignment")
        array = handles.array_of(self._tensor())
        array[key] = value
        self._value, self._item, self._origin = array._tensor()._value, None, None

    def item(self, *args: Any) -> Any:
        return self._fetched().item(*args)

    def __bool__(self) -> bool:
        return bool(self._fetched())

    def __int__(self) -> int:
        return int(self._fetched())

    def __hash__(self) -> int:
        return hash(self._fetched())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._fetched()) if ndigits is None else self.round(ndigits)

    def __trunc__(self) -> int:
        return math.trunc(self._fetched())

    def __floor__(self) -> int:
        return math.floor(self._fetched())

    def __ceil__(self) -> int:
        return math.ceil(self._fetched())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._fetched().__reduce_ex__(protocol)

    def is_integer(self) -> bool:
        return self._fetched().is_integer()

    def as_integer_ratio(self) -> tuple[int, int]:
        return self._fetched().as_integer_ratio()

    def bit_count(self) -> int:
        return self._fetched().bit_count()

    def hex(self) -> str:
        return self._fetched().hex()

    numerator = property(lambda self: self._fetched().numerator)
    denominator = property(lambda self: self._fetched().denominator)
    flags = property(lambda self: self._layout[()].flags)
    flat = property(lambda self: self.ravel().flat)


scalar.__module__ = "eagre.numpy"
handles.classes.scalar = scalar
for _family in handles.OF_ITEMS, ufuncs.OF_OPERATORS, ufuncs.OF_UFUNCS, calls.OF_CALLS:
    _family.scalar_result = scalar
