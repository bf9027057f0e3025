"""The kernel of assertions."""

from typing import Any

import numpy as np

from eagre.devices.kernels.registry import Array, Module, kernel
from eagre.devices.protocol.dtypes import NUMBER


@kernel(NUMBER)
def assert_(xp: Module, condition: Any, *values: Any, texts: tuple[str | None, ...]) -> Array:
    """Each `None` in `texts` stands for the next value."""
    holds = xp.asarray(condition).all()
    if not holds:
        supply = iter(values)
        with np.printoptions(threshold=12):
            details = " ".join(str(next(supply)) if text is None else text for text in texts)
        raise ValueError(f"assertion failed: {details}" if details else "assertion failed")
    return holds
