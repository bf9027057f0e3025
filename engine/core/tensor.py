"""The tensor: a handle on a remote value."""

from __future__ import annotations

import copyreg
import math
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from eagre.devices.protocol.dtypes import WEAK_TYPES, DType
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.base.promise import FOREVER, Deadline
from eagre.engine.base.shapes import TensorShape
from eagre.engine.core import pitfalls, reading
from eagre.engine.core.provenance import Provenance
from eagre.engine.frontend.methods import ArrayMethods
from eagre.engine.ops import ufuncs
from eagre.engine.runtime.requests import is_ready
from eagre.engine.runtime.scope import current_trace
from eagre.engine.runtime.value import Value

if TYPE_CHECKING:
    from eagre.engine.runtime.context import DeviceRecord
    from eagre.engine.tools.debugging.explain import Explanation

TensorLike: TypeAlias = Any  # a tensor, or anything that `asarray` takes
_Binary: TypeAlias = Callable[["Tensor", Any], "Tensor"]
_COMPARABLE = (int, float, complex, str, list, tuple, range)
_DLPACK_HOST = (1, 0)  # wherever a value lives, a read brings it to this process's main memory
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _operators(name: str) -> tuple[_Binary, _Binary, _Binary]:
    """An elementwise op's operator, its reflection and its in-place form."""
    op = ufuncs.OPS[name]

    def forward(self: Tensor, other: TensorLike, /) -> Tensor:
        return apply_operator(op, self, other)

    def reflected(self: Tensor, other: TensorLike, /) -> Tensor:
        return apply(op, other, self)

    def in_place(self: Tensor, other: TensorLike, /) -> Tensor:
        if self._is_view and lost_updates.is_stored_back(sys._getframe(1)):
            self._is_view = False
        return self._update(op, other)

    return forward, reflected, in_place


class Tensor(ArrayMethods):
    """An immutable array on a device. Ops on it return at once; reading it waits, and raises if it failed."""

    __slots__ = ("__dict__", "__weakref__", "_value")

    _value: Value
    _is_view = False  # whether NumPy would have made it a view; see `lost_updates`

    def __init__(self, data: TensorLike) -> None:
        self._value = creation.asarray(data)._value

    @staticmethod
    def _around(value: Value) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor._value = value
        return tensor

    def _as_view(self) -> Self:
        self._is_view = True
        return self

    @property
    def _spec(self) -> Spec:
        """What is known without waiting."""
        return self._value.kind.spec

    def _update(self, op: Op, *operands: Any, **attrs: Any) -> Self:
        """Rebinds this handle to the result of an op on it."""
        return self._replace(apply(op, self, *operands, **attrs), operands)

    def _replace(self, new: Tensor, sources: Sequence[Any] = ()) -> Self:
        """Rebinds this handle to a value, which must keep its spec. Wider `sources` of the value draw a warning."""
        if (trace := current_trace()) is not None:
            trace.note_update(self)
        self._value = state.conformed(new, self._spec, self, sources)._value
        if self._is_view:
            lost_updates.watch(self)
        return self

    # What it is.

    @property
    def dtype(self) -> DType:
        """The element type. Like `shape`, it waits only if the op could not predict it."""
        dtype = self._spec.dtype
        if dtype is None and (dtype := reading.resolve_specs([self._value])[0].dtype) is None:
            raise reading.disagreement(self._value, "dtype")
        return dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes, as a `TensorShape`. It waits only if they depend on data, or the op failed.

        A size that differs between the components of a parallel tensor is `None`.
        """
        shape = self._spec.shape
        if shape is None or None in shape:
            shape = reading.resolve_specs([self._value])[0].shape
            if shape is None:
                raise reading.disagreement(self._value, "rank")
        return TensorShape(shape)  # type: ignore[return-value]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        shape = self._spec.shape
        return len(self.shape if shape is None else shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        if None in (shape := self.shape):
            raise reading.disagreement(self._value, "size")
        return math.prod(shape)

    def get_shape(self) -> TensorShape:
        """`shape`, under the name that eager runtimes give it."""
        return TensorShape(self.shape)

    def set_shape(self, shape: Sequence[int | None] | None) -> None:
        """Raises `ValueError` unless the tensor has this shape, in which `None` matches any size."""
        if shape is not None and not Spec(None, tuple(shape)).admits(Spec(None, self.shape)):
            raise ValueError(f"the tensor's shape {self.shape} is not compatible with {tuple(shape)}")

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a scalar tensor has no len() and cannot be iterated")
        return self._length(0)

    def _length(self, axis: int) -> int:
        """The size of one axis, for code that needs it as a number. It waits only if that size is unknown."""
        known = self._spec.shape
        length: Any = None if known is None else known[axis]
        if length is None and (length := self.shape[axis]) is None:
            raise reading.disagreement(self._value, f"size of axis {axis}")
        return length

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def ref(self) -> TensorRef:
        """A hashable stand-in for this tensor, for sets and dictionary keys."""
        return TensorRef(self)

    # Where it is, and where it came from.

    @property
    def device(self) -> str:
        """The full name of the device on which its op was placed."""
        return self._value.kind.queue.device

    @property
    def backing_device(self) -> str:
        """The full name of the device whose memory holds its bytes."""
        return self._value.kind.backing_device

    @property
    def provenance(self) -> Provenance:
        """The record of the op that made it, whose `inputs` lead further back."""
        return Provenance(self._value.runtime, self._value.record)

    def explain(self, *, timeout: float | None = 2.0, max_rows: int | None = 24) -> Explanation:
        """An account of the ops, lines, devices and moves behind it, with loops folded, and of why it failed.

        It waits up to `timeout` seconds to learn whether the tensor is ready, pending or failed.
        """
        from eagre.engine.tools.debugging.explain import explain  # here, to keep `import eagre` quick

        return explain(self._value, timeout, max_rows)

    def to_device(self, device: str | DeviceRecord, /, *, stream: None = None) -> Tensor:
        """A copy on exactly that device, whatever the scope and the copy policy."""
        if stream is not None:
            raise ValueError("eagre orders its own work, so stream must be None")
        if device is None:
            raise TypeError("to_device needs a device's name, such as 'CPU:0'")
        return manipulation.copy_to(self, device)

    def cpu(self, i: int = 0) -> Tensor:
        """A copy on this node's CPU device `i`."""
        return self.to_device(f"CPU:{i}")

    def gpu(self, i: int = 0) -> Tensor:
        """A copy on this node's GPU `i`."""
        return self.to_device(f"GPU:{i}")

    # Reading it.

    def numpy(self, timeout: float | None = None, *, copy: bool = True) -> np.ndarray[Any, Any]:
        """Waits for the value. The array is the caller's own; with `copy=False` it may be read-only."""
        (array,) = reading.fetch([self._value], FOREVER if timeout is None else Deadline(timeout))
        return reading.owned_copy(array) if copy and not array.flags.writeable else array

    def item(self) -> Any:
        """Reads the only element, as a Python value."""
        return self.numpy(copy=False).item()

    def tolist(self) -> Any:
        """Reads the value, as nested lists of Python values."""
        return self.numpy(copy=False).tolist()

    def ready(self) -> bool:
        """Whether the op has ended, well or badly."""
        value = self._value
        return all(is_ready(value.runtime, queue, value.id) for queue in value.kind.queue.members)

    def wait(self, timeout: float | None = None) -> Self:
        """Waits for the value without fetching it, and raises if its op failed."""
        reading.resolve_specs([self._value], Deadline(timeout))
        return self

    def object_ref(self) -> Any:
        """A `ray.ObjectRef` of the value as a NumPy array, at once. `ray.get` raises if the op failed."""
        return reading.object_ref(self._value)

    def __await__(self) -> Generator[Any, None, np.ndarray[Any, Any]]:
        return _read_when_ready(Tensor._around(self._value)).__await__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        pitfalls.warn_if_differentiated(self._value)
        return np.asarray(self.numpy(copy=copy is not False), dtype)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"the truth of a tensor of shape {self.shape} is ambiguous; use eg.any or eg.all")
        return bool(self.item())

    def __int__(self) -> int:
        return int(self._real_scalar("int"))

    def __float__(self) -> float:
        pitfalls.warn_if_differentiated(self._value)
        return float(self._real_scalar("float"))

    def __complex__(self) -> complex:
        pitfalls.warn_if_differentiated(self._value)
        return complex(self._scalar("complex"))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"only an integer tensor can be used as an index, not {self._spec}")
        return self._scalar("an index")

    def __format__(self, format_spec: str) -> str:
        return format(self._scalar("a formatted number"), format_spec) if format_spec else str(self)

    def __repr__(self) -> str:
        return display.snapshot(self).text()

    def _repr_html_(self) -> str:
        return display.snapshot(self).bundle()["text/html"]

    def _repr_mimebundle_(self, **selection: Any) -> dict[str, str]:
        return display.snapshot(self).bundle()

    def _scalar(self, target: str) -> Any:
        if self.ndim:
            raise TypeError(f"only a scalar tensor can become {target}; this one has shape {self.shape}")
        return self.item()

    def _real_scalar(self, target: str) -> Any:
        scalar = self._scalar(target)
        if isinstance(scalar, complex):
            warnings.warn(f"{target}() drops the imaginary part", np.exceptions.ComplexWarning, stacklevel=3)
            return scalar.real
        return scalar

    # Operators. In place, they rebind this handle; no other tensor ever changes.

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__ = _operators("less")[0]
    __le__ = _operators("less_equal")[0]
    __gt__ = _operators("greater")[0]
    __ge__ = _operators("greater_equal")[0]
    __hash__ = None  # type: ignore[assignment]
    __pandas_priority__ = 5000  # above pandas' own classes, so that `series + tensor` comes here too

    def __eq__(self, other: object, /) -> Tensor:  # type: ignore[override]
        comparable = isinstance(other, _COMPARABLE) or hasattr(other, "__array__")
        return apply(ufuncs.OPS["equal"], self, other) if comparable else NotImplemented

    def __ne__(self, other: object, /) -> Tensor:  # type: ignore[override]
        comparable = isinstance(other, _COMPARABLE) or hasattr(other, "__array__")
        return apply(ufuncs.OPS["not_equal"], self, other) if comparable else NotImplemented

    def __neg__(self) -> Tensor:
        return apply(ufuncs.OPS["negative"], self)

    def __pos__(self) -> Tensor:
        return apply(ufuncs.OPS["positive"], self)

    def __abs__(self) -> Tensor:
        return apply(ufuncs.OPS["abs"], self)

    def __invert__(self) -> Tensor:
        return apply(ufuncs.OPS["bitwise_invert"], self)

    def __matmul__(self, other: TensorLike, /) -> Tensor:
        return linear_algebra.matmul(self, other)

    def __rmatmul__(self, other: TensorLike, /) -> Tensor:
        return linear_algebra.matmul(other, self)

    def __imatmul__(self, other: TensorLike, /) -> Self:
        return self._update(linear_algebra.MATMUL, other, transpose_a=False, transpose_b=False)

    def __getitem__(self, key: Any, /) -> Tensor:
        pattern, operands = indexing.split_key(key, self._spec.shape)
        return apply(indexing.GETITEM, self, *operands, pattern=pattern)._as_view()

    def __setitem__(self, key: Any, value: TensorLike, /) -> None:
        if sys.getrefcount(self) <= pitfalls.TEMPORARY_REFERENCES and pitfalls.warn_if_temporary(
            self, sys._getframe(1)
        ):
            self._is_view = False  # one warning is enough
        pattern, operands = indexing.split_key(key, self._spec.shape)
        if not isinstance(value, Tensor) and type(value) not in WEAK_TYPES:
            with self._value.context.as_default():
                value = creation.assignable(value, self._spec.dtype)
        self._update(indexing.SETITEM, value, *operands, pattern=pattern)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return apply(manipulation.PERMUTE_DIMS, self, axes=None)._as_view()

    # Other protocols.

    def __copy__(self) -> Tensor:
        return Tensor._around(self._value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        from eagre.engine.tools.guests.passing import pack  # it imports this module

        return copyreg._reconstructor, (Tensor, object, None), pack(self)  # type: ignore[attr-defined]

    def __setstate__(self, state: Any) -> None:
        from eagre.engine.tools.guests.passing import unpack

        unpack(self, state)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"eagre implements the Array API versions {', '.join(API_VERSIONS)}, not {api_version!r}")
        return sys.modules["eagre"]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        from eagre.engine.frontend.numpy_protocols import call_ufunc  # it imports every op, and they import this module

        return call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any, /) -> Any:
        from eagre.engine.frontend.numpy_protocols import call_function

        return call_function(function, args, kwargs)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Reads the value. The consumer always gets its own copy, as DLPack cannot keep it from writing."""
        return self.numpy().__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_HOST


Tensor.__module__ = "eagre"


class TensorRef:
    """Compares and hashes by the identity of its tensor."""

    __slots__ = ("__weakref__", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def deref(self) -> Tensor:
        return self._tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorRef) and other._tensor is self._tensor

    def __hash__(self) -> int:
        return id(self._tensor)


async def _read_when_ready(tensor: Tensor) -> np.ndarray[Any, Any]:
    """Waits in short steps, so that a cancelled task leaves no thread waiting."""
    import asyncio

    pause = 0.001
    while not await asyncio.to_thread(tensor.ready):
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.05)
    return await asyncio.to_thread(tensor.numpy)


# These import this module, and are used only once it has loaded.
from eagre.engine.core.dispatch import apply, apply_operator  # noqa: E402
from eagre.engine.frontend import lost_updates  # noqa: E402
from eagre.engine.ops import creation, indexing, linear_algebra, manipulation, state  # noqa: E402
from eagre.engine.tools import display  # noqa: E402
