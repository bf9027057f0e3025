"""Shares a large op that is not elementwise among a device's threads.

A *rule* takes a `Split` and the function's own arguments. It returns what the function would, with the same bits and
memory order, or `None`. If it returns `None` or raises, the op runs whole, and gives its own result or error.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from eagre.devices.backends.splitting import axes, copies, selection, sparse
from eagre.devices.backends.splitting.pieces import Split
from eagre.devices.backends.workers import Workers
from eagre.devices.kernels import arrays, views
from eagre.devices.protocol.instructions import Step
from eagre.devices.protocol.numpy_calls import PREFIX, Call, Node, leaves
from eagre.devices.protocol.specs import Spec

Rule = Callable[..., Any]

MEGABYTE = 1 << 20
_MASK = "getitem.mask"  # the name here of a `getitem` whose only index is boolean
_TRUTHS = "sum.mask"  # and of the sum or mean of a whole boolean array
_TOTALS = frozenset(PREFIX + owner + name for name in ("sum", "mean") for owner in ("", "ndarray."))
_logger = logging.getLogger("eagre")

# A rule; the megabytes of an argument or result from which it gains, which is about a millisecond of work; and the
# names of the tensors' ops and of NumPy's functions.
_TABLE: list[tuple[Rule, float, str, str]] = [
    (axes.reduction, 12, "prod max min count_nonzero", "sum mean prod max min amax amin ptp count_nonzero"),
    (axes.total, 12, "sum mean", ""),
    (axes.total, 4, "var std", ""),
    (axes.reduction, 4, "", "var std nansum nanmean nanvar nanstd"),
    (partial(axes.reduction, position=1), 4, "", "linalg.norm"),
    (axes.along, 4, "argmax argmin", "argmax argmin"),
    (axes.along, 1, "", "median"),
    (partial(axes.along, position=1), 1, "", "percentile quantile"),
    (partial(axes.along, default=-1), 2, "sort argsort", "sort argsort"),
    (axes.cumsum, 1, "", "cumsum"),
    (partial(axes.along, position=1, default=-1), 4, "", "fft.fft fft.ifft fft.rfft fft.irfft"),
    *[(partial(axes.transform, name), 2, "", f"fft.{name}2 fft.{name}n") for name in axes.TRANSFORMS],
    *[(partial(axes.tensor_transform, name), 2, f"{name}n", "") for name in axes.TRANSFORMS],
    (selection.masked, 0.25, _MASK, ""),
    (selection.truths, 1 / 64, _TRUTHS, ""),
    (selection.gather, 4, "getitem", "getitem"),
    (selection.take, 4, "take", "take"),
    (selection.nonzero, 0.25, "nonzero", ""),
    (selection.histogram, 2, "", "histogram"),
    (copies.concatenate, 4, "", "concatenate"),
    (copies.stack, 4, "", "stack"),
    (lambda split, *parts, **attrs: copies.concatenate(split, parts, **attrs), 4, "concat", ""),
    (lambda split, *parts, **attrs: copies.stack(split, parts, **attrs), 4, "stack", ""),
    (copies.roll, 3, "roll", "roll"),
    (sparse.product, 4, "sparse_matmul", ""),
]
_RULES = {
    op: (rule, megabytes)
    for rule, megabytes, ops, functions in _TABLE
    for op in ops.split() + [PREFIX + owner + name for name in functions.split() for owner in ("", "ndarray.")]
}


def shared(step: Step, call: Callable[..., Any], workers: Workers) -> Callable[..., Any]:
    """`call`, the step's bound kernel on NumPy, or a function with the same results that uses the threads."""
    if step.op not in _RULES:
        return call
    generic, specs = step.attrs.get("call"), step.inputs
    if step.late or (generic and (generic.result is None or generic.written)):
        return call
    is_mask = step.op == "getitem" and len(specs) == 2 and specs[1].dtype == np.bool_
    is_count = step.op in _TOTALS and generic and [node[:2] for node in generic.template.nodes] == [("array", bool)]
    rule, megabytes = _RULES[_MASK if is_mask else _TRUTHS if is_count else step.op]
    first = int(rule in (selection.masked, selection.gather, selection.take))  # the array picked from is no work
    unknown = [at for at in range(first, len(specs)) if not specs[at].complete]
    if generic:  # a view may be far smaller than its value
        specs = tuple(Spec(*node[1:3]) for node in leaves(generic.template.nodes) if node[0] == "array")
    least, sizes = int(megabytes * MEGABYTE), [spec.nbytes for spec in specs[first:]]
    if generic and generic.template.nodes[0][0] == "sequence":  # NumPy makes one array of them
        sizes.append(sum(sizes))
    is_large = any(sizes) and max(*sizes, step.outputs[0].nbytes) >= least
    if not (is_large or unknown):
        return call
    split = Split(workers, arrays.function_named(np, generic.function) if generic else call, least)
    attempt = partial(_call_numpy, rule, split, generic) if generic else partial(rule, split, **step.attrs)

    def run(*operands: Any, **out: Any) -> Any:
        is_worth_trying = is_large or getattr(operands[unknown[0]], "nbytes", 0) >= least
        result = _attempted(attempt, operands, out) if is_worth_trying else None
        return call(*operands, **out) if result is None else result

    return run


def _attempted(attempt: Rule, operands: Sequence[Any], out: dict[str, Any]) -> Any:
    if any(x.dtype.kind not in "biufc" for x in operands if hasattr(x, "dtype")):
        return None
    try:
        return arrays.silently(attempt, operands, out)
    except Exception:
        _logger.debug("eagre: an op could not be split, so it runs whole", exc_info=True)
        return None


def _call_numpy(rule: Rule, split: Split, call: Call, *operands: Any) -> Any:
    """The outputs of the generic op, for a call that writes nothing and whose results are known."""
    assert call.result is not None
    supply = iter(operands)

    def argument(node: Node) -> Any:
        x = next(supply)
        if node[0] != "array":
            return node[1](x) if node[0] == "number" else x[()]
        x = np.asarray(x, order="C").view() if node[3] is None else views.seen(np, x, node[1:4], next(supply))
        x.setflags(write=False)
        return x

    args, kwargs = call.template.filled(argument)
    if (returned := rule(split, *args, **kwargs)) is None:
        return None
    pairs = zip(returned if type(returned) is tuple else [returned], call.result.outputs, strict=True)
    outputs = [np.asarray(x.transpose(output.order) if output.order else x, order="C") for x, output in pairs]
    return outputs if len(outputs) > 1 else outputs[0]
