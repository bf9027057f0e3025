"""Kernel sets: the ops that a type of device can run, and the array module that runs them."""

from dataclasses import dataclass

import numpy as np

from eagre.devices.instructions import Step
from eagre.devices.kernels import (  # noqa: F401  (importing a family registers its kernels)
    checks,
    creation,
    elementwise,
    fourier,
    indexing,
    linear_algebra,
    manipulation,
    nn,
    random,
    reductions,
    sets,
    solvers,
    state,
)
from eagre.devices.kernels.registry import KERNELS, Kernel, Module


@dataclass(frozen=True)
class KernelSet:
    xp: Module
    kernels: dict[str, Kernel]

    def find(self, step: Step) -> Kernel:
        return self.kernels[step.op]


def numpy_kernels() -> KernelSet:
    return KernelSet(np, KERNELS)


def kernel_table(device_type: str) -> dict[str, frozenset[str]]:
    """The ops of a type of device, each with its dtypes."""
    return {name: kernel.dtypes for name, kernel in KERNELS.items()}
