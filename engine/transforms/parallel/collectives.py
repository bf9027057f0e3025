"""The collectives, as users call them."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from eagre.devices.kernels.collectives import REDUCTIONS, check_reducible
from eagre.devices.protocol.dtypes import float64
from eagre.devices.protocol.errors import InvalidArgumentError
from eagre.engine.base.lazy import optree
from eagre.engine.client.queues import Group
from eagre.engine.core.dispatch import apply
from eagre.engine.core.placing import described, only_group
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.core.tensor_base import unwrapped
from eagre.engine.ops import creation, manipulation, numerics
from eagre.engine.runtime.context import context
from eagre.engine.transforms.parallel import layouts, ops


def all_reduce(tree: Any, op: str = "sum") -> Any:
    """Gives every component the `"sum"`, `"mean"`, `"max"`, `"min"` or `"prod"` over all, with the same bits.

    It takes a tensor, or nested lists, tuples and dicts of them, whose small tensors then share one exchange.
    """
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise ValueError(f"all_reduce: op must be 'sum', 'mean', 'max', 'min' or 'prod', not {op!r}")
    leaves, structure = optree.tree_flatten(tree)
    if not leaves:
        return structure.unflatten([])
    group, tensors = _parallel("all_reduce", leaves)
    for position, x in enumerate(tensors):
        if op == "mean" and x._spec.dtype is not None and x._spec.dtype.kind in "biu":
            tensors[position] = numerics.astype(x, float64)
        else:
            _check_dtype("all_reduce", op, x)
    return structure.unflatten(ops.all_reduce(group, tensors, op))


def all_gather(t: TensorLike) -> Tensor:
    """Gives every component all components, joined along the first axis, whose size may differ between them.

    Scalars are joined into a vector.
    """
    group, (x,) = _parallel("all_gather", [t])
    if len(group.members) == 1 and x._spec.shape is not None:
        return x if x._spec.shape else manipulation.reshape(x, (1,))
    return apply(ops.ALL_GATHER, x, specs=(layouts.gathered_spec(x._spec, len(group.members)),), device=group.device)[0]


def reduce_scatter(t: TensorLike) -> Tensor:
    """Sums the components, and gives each its part of the first axis, split as `np.array_split` would."""
    group, (x,) = _parallel("reduce_scatter", [t])
    _check_dtype("reduce_scatter", "sum", x)
    if len(group.members) == 1 and x._spec.shape:
        return x
    spec = layouts.part_spec(x._spec, 1, len(group.members))
    return apply(ops.REDUCE_SCATTER, x, specs=(spec,), device=group.device)[0]


def broadcast(t: TensorLike, root: int = 0) -> Tensor:
    """Gives every component the value of component `root`."""
    group, (x,) = _parallel("broadcast", [t])
    root = _rank("broadcast", group, root)
    if len(group.members) == 1:
        return x
    return apply(ops.BROADCAST, x, specs=(x._spec,), root=root, device=group.device)[0]


def permute(t: TensorLike, pairs: Iterable[tuple[int, int]]) -> Tensor:
    """Sends components from source to destination, for each such pair. One that is sent nothing gets zeros."""
    group, (x,) = _parallel("permute", [t])
    try:
        given = [(source, destination) for source, destination in pairs]
    except (TypeError, ValueError):
        raise TypeError(f"permute takes pairs of (source, destination), such as [(0, 1)], not {pairs!r}") from None
    checked = tuple((_rank("permute", group, source), _rank("permute", group, to)) for source, to in given)
    for role, ranks in zip(("source", "destination"), zip(*checked, strict=True), strict=False):
        if len(set(ranks)) < len(ranks):
            twice = next(rank for rank in ranks if ranks.count(rank) > 1)
            raise InvalidArgumentError(
                f"component {twice} ({group.members[twice].device}) is a {role} twice", "permute"
            )
    return ops.permute(group, x, x, checked)


def _parallel(name: str, values: Sequence[TensorLike]) -> tuple[Group, list[Tensor]]:
    """The values as tensors of one parallel device: that of one of them, else that of the scope."""
    values = list(map(unwrapped, values))
    first = next((x._value for x in values if isinstance(x, Tensor)), None)
    with (first.context if first else context()).as_default():
        tensors = [Tensor._around(creation.asarray(value)._value) for value in values]
    queues = [x._value.kind.queue for x in tensors]
    if not any(type(queue) is Group for queue in queues):
        tensors[0] = manipulation.identity(tensors[0])
        queues[0] = tensors[0]._value.kind.queue
    group = only_group(name, [queue for queue in queues if type(queue) is Group])
    if group is None:
        raise InvalidArgumentError(
            "it needs a parallel tensor, or `with parallel:` around it to replicate an ordinary one",
            name,
            queues[0].device,
        )
    return group, [ops.placed_on(group.device, x) for x in tensors]


def _check_dtype(name: str, op: str, x: Tensor) -> None:
    try:
        if x._spec.dtype is not None:
            check_reducible(op, x._spec.dtype)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


def _rank(name: str, group: Group, rank: int) -> int:
    if not 0 <= operator.index(rank) < len(group.members):
        raise InvalidArgumentError(f"there is no component {rank} of {described(group)}", name)
    return operator.index(rank)
