"""Random tensors, repeatable by seed."""

from eagre.engine.ops.random import Generator, integers, normal, permutation, uniform

__all__ = ["Generator", "integers", "normal", "permutation", "uniform"]
