"""Finding the op that made a NaN, and the lines that hold a device's memory."""

from eagre.engine.tools.debugging.memory import memory_by_line
from eagre.engine.tools.debugging.nonfinite import first_nonfinite

__all__ = ["first_nonfinite", "memory_by_line"]
