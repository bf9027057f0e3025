"""Random tensors, repeatable by seed."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from eagre.engine.frontend.suggestions import missing as _missing
from eagre.engine.ops.random import Generator, integers, normal, permutation, uniform

__all__ = ["Generator", "integers", "normal", "permutation", "uniform"]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _missing(__name__, name)
