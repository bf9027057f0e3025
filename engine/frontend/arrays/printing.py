"""NumPy's text for an array. Of a large one, only the items that are shown are fetched."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagre.engine.base.deadlines import FOREVER, Deadline
from eagre.engine.frontend.arrays import handles, indexing
from eagre.engine.frontend.arrays.handles import Handle
from eagre.engine.runtime.scope import current_trace


def text(x: Handle, show: Callable[[Any], str], deadline: Deadline = FOREVER) -> str:
    """`show` is `str` or `repr`."""
    if current_trace() is not None:
        return f"<traced array {x._spec}>"
    options: Any = np.get_printoptions()
    shape, edge = x._layout.shape, options["edgeitems"]
    if x._layout.size <= options["threshold"] or options["override_repr"] or not edge or not shape:
        (data,) = handles.read_all([x], deadline)
        return show(data[()] if x._is_scalar else data)
    # One item more than is shown, for NumPy to replace with its ellipsis.
    kept = [np.r_[: edge + 1, size - edge : size] if size > 2 * edge else np.arange(size) for size in shape]
    (edges,) = handles.read_all([indexing.getitem(x, np.ix_(*kept))], deadline)
    with np.printoptions(threshold=0):
        items, found, rest = show(edges).rpartition(f"shape={edges.shape}")
    if not found:
        return rest
    items, rest = items.rstrip(), f"shape={shape}{rest}"
    fits = len(items) - items.rfind("\n") + len(rest) <= options["linewidth"]
    return items + (" " if fits else "\n" + " " * len("array(")) + rest
