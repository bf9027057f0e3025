"""Functions over nested lists, tuples and dicts of tensors."""

from collections.abc import Callable
from typing import Any

from eagre.engine.base.deadlines import Deadline
from eagre.engine.base.lazy import optree
from eagre.engine.core import reading
from eagre.engine.core.tensor import Tensor
from eagre.engine.core.tensor_base import unwrapped


def get(tree: Any, timeout: float | None = None) -> Any:
    """The same structure with each tensor or array read as a NumPy array, in one round trip for each device."""
    leaves, structure = optree.tree_flatten(tree)
    leaves = list(map(unwrapped, leaves))
    positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    arrays = reading.fetch([leaves[position]._used_value() for position in positions], Deadline(timeout))
    for position, array in zip(positions, arrays, strict=True):
        leaves[position] = reading.owned_copy(array)
    return optree.tree_unflatten(structure, leaves)


def tree_map(f: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """The same structure with `f` applied to each leaf, and to the matching leaves of `others`."""
    return optree.tree_map(f, tree, *others)
