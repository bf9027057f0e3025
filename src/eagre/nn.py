"""Building blocks of neural networks."""

from eagre.engine.ops.manipulation import flatten
from eagre.engine.ops.nn import gelu, log_softmax, logsumexp, one_hot, relu, sigmoid, softmax

__all__ = ["flatten", "gelu", "log_softmax", "logsumexp", "one_hot", "relu", "sigmoid", "softmax"]
