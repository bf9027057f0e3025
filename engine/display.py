"""How tensors print. Printing waits only briefly, and never raises."""

import numpy as np

from eagre.devices.errors import DeadlineExceededError, OpError
from eagre.devices.kernels.indexing import OPERAND
from eagre.engine.dispatch import apply
from eagre.engine.ops.indexing import GETITEM
from eagre.engine.planning import Beside
from eagre.engine.tensor import Tensor

_PATIENCE_SECONDS = 2.0  # enough for a device to start


def describe(tensor: Tensor) -> str:
    try:
        body = _items(tensor)
    except DeadlineExceededError:
        body = "pending"
    except TypeError:  # it stands for a value inside a trace
        body = "traced"
    except OpError as error:
        body = f"failed with {type(error).__name__}: {error}"
    separator = "\n" if "\n" in body else " "
    device = tensor.device.removeprefix("/job:localhost/replica:0/task:0/device:")
    return f"<{type(tensor).__name__} {tensor._spec} on {device}:{separator}{body}>"


def _items(tensor: Tensor) -> str:
    """The items as NumPy prints them. Of a large tensor, only those that are shown are fetched."""
    options = np.get_printoptions()
    if not tensor._spec.complete:
        tensor.wait(_PATIENCE_SECONDS)
    if tensor.size <= options["threshold"]:
        return np.array2string(tensor.numpy(_PATIENCE_SECONDS))
    edge = options["edgeitems"]
    # One item more than is shown, for NumPy to replace with its ellipsis.
    kept = [np.r_[: edge + 1, size - edge : size] if size > 2 * edge else np.arange(size) for size in tensor.shape]
    edges = apply(GETITEM, tensor, *np.ix_(*kept), pattern=(OPERAND,) * len(kept), device=Beside(tensor._value.kind))
    return np.array2string(edges.numpy(_PATIENCE_SECONDS), threshold=0)
