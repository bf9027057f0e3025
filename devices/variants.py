"""Variants."""

from typing import Any

import numpy as np


def as_variant_array(obj: Any) -> Any:
    raise TypeError(f"{type(obj).__name__} is not a registered variant type")


def to_wire(array: Any) -> Any:
    return np.asarray(array, order="C")
