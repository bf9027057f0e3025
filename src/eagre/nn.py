"""Building blocks of neural networks."""

from eagre.engine.ops.manipulation import flatten

__all__ = ["flatten"]
