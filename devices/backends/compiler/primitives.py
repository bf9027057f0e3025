"""The functions that formulas call, each one LLVM instruction, so that loops over them are vectorised."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic


def _primitive(arity: int, emit: Callable[..., Any]) -> Any:
    """`emit` takes the builder and the operands. The result has the last operand's type."""

    def typed(*types: Any) -> tuple[Any, Any]:
        return types[-1](*types), lambda context, builder, signature, operands: emit(builder, *operands)

    # Numba reads the number of operands from the signature.
    definitions = (lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c))
    return intrinsic(definitions[arity - 1])


def _llvm(name: str, arity: int) -> Any:
    def emit(builder: Any, *operands: Any) -> Any:
        real = operands[0].type
        function = builder.module.declare_intrinsic(f"llvm.{name}", [real], ir.FunctionType(real, [real] * arity))
        return builder.call(function, operands)

    return _primitive(arity, emit)


select = _primitive(3, lambda builder, condition, a, b: builder.select(condition, a, b))
fma = _llvm("fmuladd", 3)  # rounded once where the processor can
copysign = _llvm("copysign", 2)
fabs = _llvm("fabs", 1)
floor = _llvm("floor", 1)

PRIMITIVES = {
    "ceil": _llvm("ceil", 1),
    "copysign": copysign,
    "fabs": fabs,
    "floor": floor,
    "fold_add": _primitive(2, lambda builder, a, b: builder.fadd(a, b, flags=("reassoc",))),
    "fold_maximum": _llvm("maximum", 2),
    "fold_minimum": _llvm("minimum", 2),
    "fold_multiply": _primitive(2, lambda builder, a, b: builder.fmul(a, b, flags=("reassoc",))),
    "select": select,
    "sqrt": _llvm("sqrt", 1),
    "trunc": _llvm("trunc", 1),
}
