"""Gradients of collectives, `pack` and `unpack`. Each is that of the sum of the components' losses."""

from typing import Any

from eagre.devices.protocol.dtypes import int32
from eagre.engine.client.queues import Group
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import manipulation
from eagre.engine.ops.filling import zeros_like
from eagre.engine.ops.numerics import astype, where
from eagre.engine.ops.reductions import cumulative_sum
from eagre.engine.transforms.gradients.registry import Cotangents, OpCall, rule
from eagre.engine.transforms.gradients.shapes import known_shape
from eagre.engine.transforms.parallel import collectives, ops


def _group(x: Tensor) -> Any:
    return x._value.kind.queue


def _on_group(call: OpCall, cotangents: Cotangents) -> Tensor:
    (g,) = cotangents
    assert g is not None
    return ops.placed_on(call.outputs[0].device, g)


@rule(ops.PACK)
def _pack(call: OpCall, cotangents: Cotangents) -> Cotangents:
    g = _on_group(call, cotangents)
    return [ops.component(_group(g), g, rank) if needed else None for rank, needed in enumerate(call.needed)]


@rule(ops.UNPACK)
def _unpack(call: OpCall, cotangents: Any) -> Cotangents:
    (x,), (g,), own = call.inputs, cotangents, call.attrs["rank"]
    if type(_group(g)) is Group:  # the component was replicated again
        g = ops.component(_group(g), collectives.all_reduce(g), 0)
    group, zeros = _group(x), zeros_like(x, dtype=g.dtype, device=x.device)
    parts = [g if rank == own else ops.component(group, zeros, rank) for rank in range(len(group.members))]
    return [ops.pack(group, parts)]


@rule(ops.ALL_REDUCE)
def _all_reduce(call: OpCall, cotangents: Cotangents) -> Cotangents:
    group, reduction = _group(call.outputs[0]), call.attrs["reduction"]
    wanted = {at: g for at, g in enumerate(cotangents) if g is not None and call.needed[at]}
    linear = "mean" if reduction == "mean" else "sum"
    totals = dict(zip(wanted, ops.all_reduce(group, list(wanted.values()), linear) if wanted else (), strict=True))
    for at, g in totals.items():
        if reduction != linear:
            x = astype(call.inputs[at], g.dtype, copy=False)
            totals[at] = g * (_product_of_others if reduction == "prod" else _share)(x, call.outputs[at])
    return [totals.get(at) for at in range(len(cotangents))]


def _share(x: Tensor, extreme: Tensor) -> Tensor:
    """Components that tie share the gradient equally."""
    chosen = astype(x == extreme, x.dtype)
    return chosen / collectives.all_reduce(chosen)


def _product_of_others(x: Tensor, product: Tensor) -> Tensor:
    """A division would fail at a zero, so zeros are counted apart."""
    is_zero = astype(x == 0, int32)
    nonzero = where(x == 0, 1, x)
    return where(collectives.all_reduce(is_zero) > is_zero, 0, collectives.all_reduce(nonzero, "prod") / nonzero)


@rule(ops.ALL_GATHER)
def _all_gather(call: OpCall, cotangents: Cotangents) -> Cotangents:
    g, shape = _on_group(call, cotangents), known_shape(call.inputs[0])
    if not shape or shape[0] is not None:
        own = collectives.reduce_scatter(g)
        return [own if shape else own[0]]
    length = manipulation.shape(call.inputs[0])[0]
    end = cumulative_sum(collectives.all_gather(length))[ops.replica_id(_group(g))]
    return [collectives.all_reduce(g)[end - length : end]]


@rule(ops.REDUCE_SCATTER)
def _reduce_scatter(call: OpCall, cotangents: Cotangents) -> Cotangents:
    return [collectives.all_gather(_on_group(call, cotangents))]


@rule(ops.BROADCAST)
def _broadcast(call: OpCall, cotangents: Cotangents) -> Cotangents:
    g = _on_group(call, cotangents)
    return [where(ops.replica_id(_group(g)) == call.attrs["root"], collectives.all_reduce(g), 0)]


@rule(ops.PERMUTE)
def _permute(call: OpCall, cotangents: Cotangents) -> Cotangents:
    g = _on_group(call, cotangents)
    return [ops.permute(_group(g), g, call.inputs[0], tuple(pair[::-1] for pair in call.attrs["pairs"])), None]
