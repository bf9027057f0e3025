"""Warns when a slice is updated and then dropped unread: code that does so means to write through a NumPy view."""

import sys
import warnings
from typing import Any, Self

from eagre.engine.base.op import Op
from eagre.engine.base.sites import frame_outside
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.runtime.value import Value

_MESSAGE = (
    "this update is lost: it changed a slice, reshape or transpose that was then dropped unread. Those are copies in "
    "eagre, not views; write u[i, j] = value, or call library code that does this with np.asarray(t)"
)


def watch(view: Tensor) -> None:
    """Called after an update of a tensor that would be a view in NumPy."""
    if view._spec.shape == ():  # an item, which NumPy copies too
        return
    frame = frame_outside(sys._getframe(1))
    view.__dict__["_updated_at"] = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
    view.__class__ = _Unread


class _Unread(Tensor):
    """A view from its update to its first use, which makes it a plain tensor again. Other tensors need no check."""

    __slots__ = ()

    @property
    def _value(self) -> Value:
        self._mark_used()
        return self._value

    @_value.setter
    def _value(self, value: Value) -> None:
        self._mark_used()
        self._value = value

    def _mark_used(self) -> None:
        self.__class__, self._is_view = Tensor, False  # type: ignore[assignment]

    # A further update is not a use.

    def _update(self, op: Op, *operands: Any, **attrs: Any) -> Self:
        self.__class__ = Tensor  # type: ignore[assignment]
        return self._update(op, *operands, **attrs)

    def __setitem__(self, key: Any, value: TensorLike, /) -> None:
        self.__class__ = Tensor  # type: ignore[assignment]
        self[key] = value

    def __del__(self, warn: Any = warnings.warn_explicit, message: str = _MESSAGE) -> None:  # globals are gone at exit
        filename, lineno, module = self.__dict__["_updated_at"]
        warn(message, UserWarning, filename, lineno, module, self._shown.setdefault(filename, {}))

    _shown: dict[str, dict[Any, Any]] = {}  # noqa: RUF012  # for each file, so that a line in a loop warns once


_Unread.__name__ = _Unread.__qualname__ = "Tensor"
