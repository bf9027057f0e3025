"""The table of kernels. Each takes the array module first, so that NumPy and CuPy share it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from eagre.devices.protocol import dtypes

Array: TypeAlias = Any  # of NumPy or CuPy
Module: TypeAlias = Any  # numpy or cupy


@dataclass(frozen=True)
class Kernel:
    run: Callable[..., Any]  # (xp, *operands, **attributes) -> an array, or a list of them
    dtypes: frozenset[str] = dtypes.ANY  # of its data inputs or, if it has none, of its outputs
    writes_out: bool = False  # accepts `out=`, a C-ordered array of the output's spec
    overwrites: int = 0  # `out` may be any of this many leading operands
    may_view: bool = False  # its result may need no memory of its own
    never_copies: bool = False  # its view is kept as one, however small a part of the buffer it is
    cancellable: bool = True
    handles_failures: bool = False  # is given failed inputs, and passes them on itself
    per_component: bool = False  # on a parallel device it takes `component=`, which says where it runs
    bind: Callable[..., Callable[..., Any]] | None = None  # a ufunc's call for given operand types


def scipy_module(xp: Module, name: str) -> Module:
    """A SciPy subpackage, or CuPy's version of it, imported on first use."""
    return importlib.import_module(f"{'cupyx.' if xp.__name__ == 'cupy' else ''}scipy.{name}")


KERNELS: dict[str, Kernel] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(accepts: frozenset[str] = dtypes.ANY, **traits: Any) -> Callable[[_Function], _Function]:
    """Registers a function as the kernel of the op of the same name, less a trailing underscore."""

    def register(run: _Function) -> _Function:
        KERNELS[run.__name__.removesuffix("_")] = Kernel(run, accepts, **traits)
        return run

    return register
