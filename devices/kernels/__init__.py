"""Kernel sets: the ops that a type of device can run, and the array module that runs them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from eagre.devices.kernels import (  # noqa: F401  (importing a family registers its kernels)
    checks,
    creation,
    elementwise,
    fourier,
    gpu,
    indexing,
    linear_algebra,
    manipulation,
    nn,
    random,
    reductions,
    sets,
    solvers,
    sparse,
    state,
)
from eagre.devices.kernels.registry import KERNELS, Kernel, Module


@dataclass(frozen=True)
class KernelSet:
    xp: Module
    kernels: dict[str, Kernel]


def numpy_kernels() -> KernelSet:
    return KernelSet(np, KERNELS)


@cache
def kernel_table(device_type: str) -> dict[str, frozenset[str]]:
    """The ops of a type of device, each with its dtypes."""
    kernels = gpu.kernels() if device_type == "GPU" else KERNELS
    return {name: kernel.dtypes for name, kernel in kernels.items() if kernel.dtypes}
