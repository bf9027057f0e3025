"""A variant type that wraps one array and notes each direction in which it is copied."""

from dataclasses import dataclass, field

import numpy as np

import eagre as eg


@dataclass
class Box:
    value: np.ndarray
    copies: list[str] = field(default_factory=list)


eg.register_variant(
    "tests.Box",
    Box,
    encode=lambda box: (box.copies, [box.value]),
    decode=lambda copies, arrays: Box(arrays[0], copies),
    copy=lambda box, direction, copy_array: Box(copy_array(box.value), [*box.copies, direction]),
)
