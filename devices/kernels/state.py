"""Kernels of variables. A variable is two values: what a read gives, and its last good value."""

from typing import Any

import numpy as np

from eagre.devices.kernels.registry import Array, Module, kernel
from eagre.devices.protocol.casts import check_fits
from eagre.devices.protocol.dtypes import WITH_VARIANTS
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.specs import Spec, spec_of


@kernel(WITH_VARIANTS, may_view=True, handles_failures=True)
def assign(xp: Module, current: Any, good: Any, new: Any, *, spec: Spec, fresh: bool) -> list[Any]:
    """A failure sticks to `current`, unless the variable is `fresh`: new, or just cleared."""
    spoiled = type(current) is Failure and not fresh
    return [current if spoiled else new, good if type(new) is Failure else new]


@kernel(WITH_VARIANTS, may_view=True)
def update(xp: Module, x: Array, *like: Array, spec: Spec) -> Array:
    """`x` as the new value of something of this spec, or of the spec of `like` if that is not all known."""
    spec = spec_of(like[0]) if like else spec
    check_assignable(spec_of(x), spec)
    check_fits(x, spec.dtype)
    return x.astype(spec.dtype, copy=False)


def check_assignable(new: Spec, old: Spec) -> None:
    if not np.can_cast(new.dtype, old.dtype, "same_kind"):
        raise TypeError(f"a {old} tensor cannot take a {new} value in place; cast it with eg.astype")
    if not Spec(None, old.shape).admits(new):
        raise ValueError(f"a tensor of shape {old.shape} cannot take a value of shape {new.shape} in place")


@kernel()
def read_variable(xp: Module) -> Array:
    raise NotImplementedError("only the read of an uninitialized variable is an op, and it never runs")
