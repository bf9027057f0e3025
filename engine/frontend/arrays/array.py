"""`ndarray`: what arrays have and scalars lack, which is mostly the ways to change one."""

import copyreg
import math
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import numpy as np

from eagre.devices.protocol.numpy_calls import order_of
from eagre.engine.core.tensor import Tensor
from eagre.engine.frontend.arrays import calls, handles, indexing, iterators, layouts, namespace, ufuncs, views
from eagre.engine.frontend.arrays.iterators import flatiter
from eagre.engine.frontend.arrays.members import Members, Method, method, shortcut


def _in_place(ufunc: np.ufunc) -> Method:
    return lambda self, other, /: ufuncs.call_into(ufunc, (self, other), self)


class _AlsoNumPys(type):
    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any], **options: Any) -> Any:
        """A user's subclass is one of NumPy's own class, and its arrays stay on the host."""
        if not any(isinstance(base, cls) for base in bases):
            return super().__new__(cls, name, bases, members)
        return type(name, tuple(np.ndarray if isinstance(base, cls) else base for base in bases), members, **options)

    def __instancecheck__(cls, instance: Any) -> bool:
        """What devices cannot hold stays a NumPy array, which is an `np.ndarray` to the program too."""
        return isinstance(instance, np.ndarray)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, np.ndarray)


class ndarray(Members, metaclass=_AlsoNumPys):
    """A NumPy array whose items are on a device. Ops return at once; a read waits, and raises if they failed."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __new__(
        cls, shape: Any, dtype: Any = float, buffer: Any = None, offset: int = 0, strides: Any = None, order: Any = None
    ) -> Any:
        if cls is not ndarray:
            return np.ndarray.__new__(cls, shape, dtype, buffer, offset, strides, order)  # type: ignore[type-var]
        if buffer is None and strides is None:
            return namespace.wrapped("empty")(shape, dtype, order or "C")
        if not views.is_array(buffer):
            return np.ndarray(shape, dtype, buffer, offset, strides, order)  # it shares the buffer's memory
        seen = np.ndarray(shape, dtype, buffer._layout, offset, strides, order)
        return handles.restrided(buffer, (seen.dtype, seen.shape, seen.strides), offset)

    def __class_getitem__(cls, item: Any) -> Any:
        return np.ndarray[item]

    def __len__(self) -> int:
        return len(self._layout)

    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem

    def __delitem__(self, key: Any) -> NoReturn:
        raise ValueError("cannot delete array elements")

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(len(self))) if self.ndim > 1 else iterators.items(self)

    def __contains__(self, item: Any) -> bool:
        return bool(namespace.wrapped("any")(self == item))

    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, (np.divide, np.floor_divide, np.remainder))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __ilshift__, __irshift__ = map(_in_place, (np.left_shift, np.right_shift))

    def __ipow__(self, other: Any, /) -> Self:
        ufunc = shortcut(self, other)
        return (
            ufuncs.call_into(np.power, (self, other), self) if ufunc is None else ufuncs.call_into(ufunc, (self,), self)
        )

    def __matmul__(self, other: Any, /) -> Any:
        return ufuncs.call_operator(np.matmul, self, other)

    def __rmatmul__(self, other: Any, /) -> Any:
        return ufuncs.call_operator(np.matmul, other, self)

    def __imatmul__(self, other: Any, /) -> Self:
        if np.ndim(other) == 1:
            raise ValueError(
                "inplace matrix multiplication requires the first operand to have at least one and the second at "
                "least two dimensions."
            )
        return ufuncs.call_into(np.matmul, (self, other), self)

    argpartition, dot, partition = map(method, ("argpartition", "dot", "partition"))

    @property
    def mT(self) -> Any:
        return handles.view_of(self, self._layout.mT)

    @Members.real.setter  # type: ignore[attr-defined, untyped-decorator]
    def real(self, value: Any) -> None:
        self.real[...] = value

    @Members.imag.setter  # type: ignore[attr-defined, untyped-decorator]
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self.imag[...] = value

    @property
    def flat(self) -> flatiter:
        return flatiter(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    # Changing what it is.

    @Members.shape.setter  # type: ignore[attr-defined, untyped-decorator]
    def shape(self, shape: Any) -> None:
        stand_in = self._layout.view()
        if not stand_in.flags.c_contiguous:  # or NumPy would copy it, only to refuse
            try:
                stand_in.reshape(shape, copy=False)
            except ValueError as error:
                raise AttributeError("Incompatible shape for in-place modification. Use `.reshape()`") from error
        self._become(stand_in.reshape(shape))

    @Members.dtype.setter  # type: ignore[attr-defined, untyped-decorator]
    def dtype(self, dtype: Any) -> None:
        if not views.is_array(seen := self.view(dtype)):
            raise TypeError(f"an array on a device cannot take the dtype {np.dtype(dtype)}")
        self._become(seen._layout)

    def _become(self, stand_in: Any) -> None:
        """A whole array stays whole, and keeps its bytes, so its views still see what they did."""
        if self._cell is None:
            with handles.writing:
                handles.replace(self, handles.view_of(self, stand_in)._tensor())
        if self._stand_in is not None:
            self._stand_in = stand_in

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        if not shape or shape == (None,):
            return
        target = np.broadcast_to(0, shape[0] if len(shape) == 1 else shape).shape
        if not self._layout.flags.c_contiguous:
            raise ValueError("resize only works on single-segment arrays, and in eagre only on those in C order")
        if math.prod(target) == self.size:
            self.shape = target
            return
        if self._base is not None:
            raise ValueError("cannot resize this array: it does not own its data")
        resized = namespace.wrapped("zeros")(target, self.dtype, device=self.device)
        kept = min(resized.size, self.size)
        resized.ravel()[:kept] = self.ravel()[:kept]
        self._cell = self._stand_in = self._offset = None
        handles.replace(self, resized._tensor())

    @property
    def flags(self) -> "flagsobj":
        return flagsobj(self)

    def setflags(self, write: bool | None = None, align: bool | None = None, uic: bool | None = None) -> None:
        if write and self._base is not None and not self._base.flags.writeable:
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        stand_in = self._layout.view()
        stand_in.setflags(write, align, uic)
        self._stand_in = None if self._cell is None and stand_in.flags.writeable else stand_in

    # Leaving the process.

    @property
    def data(self) -> memoryview:
        """A read-only copy."""
        return handles.read(self).data

    @property
    def ctypes(self) -> NoReturn:
        raise AttributeError("this array's memory is in a device's process. Use a.numpy().ctypes, for a copy")

    def to_numpy(self) -> np.ndarray[Any, Any]:
        """The name by which matplotlib converts other libraries' arrays. Without it, it would take rows for columns."""
        return self.numpy()

    def __dlpack__(self, /, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._layout.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as a tensor does: into a Ray task by reference, and otherwise by value."""
        order = order_of(self._layout) or tuple(range(self.ndim))
        tensor = handles.tensor_of(handles.view_of(self, self._layout.transpose(order)), copy=True)
        return copyreg._reconstructor, (ndarray, object, None), (tensor, order)  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[Tensor, tuple[int, ...]]) -> None:
        """The tensor is the cell, since one that Ray is unpickling has no value yet."""
        cell, order = state
        stand_in = layouts.dense(cell._spec).transpose(np.argsort(order))
        self._value, self._cell, self._stand_in = handles.NO_VALUE, cell, stand_in


class flagsobj:
    def __init__(self, array: ndarray) -> None:
        vars(self)["_array"] = array

    def __getattr__(self, name: str) -> Any:
        return self._array._base is None if name == "owndata" else getattr(self._array._layout.flags, name)

    def __getitem__(self, key: str) -> Any:
        return self.owndata if key in ("O", "OWNDATA") else self._array._layout.flags[key]

    def __setattr__(self, name: str, value: bool) -> None:
        if name not in ("writeable", "aligned"):
            raise AttributeError(f"the flag {name!r} cannot be set")
        self._array.setflags(**{"write" if name == "writeable" else "align": bool(value)})

    def __setitem__(self, key: str, value: bool) -> None:
        setattr(self, {"W": "writeable", "A": "aligned"}.get(key, key.lower()), value)

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __repr__(self) -> str:
        return repr(self._array._layout.flags).replace("OWNDATA : False", f"OWNDATA : {self.owndata}")


ndarray.__module__ = "eagre.numpy"
handles.classes.array = ufuncs.OF_OPERATORS.result = ufuncs.OF_UFUNCS.result = calls.OF_CALLS.result = ndarray
