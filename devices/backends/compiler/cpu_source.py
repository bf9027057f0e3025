"""Writes a loop as Python for Numba. A call works through a range of tiles, each a stretch of one row."""

from eagre.devices.backends.compiler.formulas import type_name
from eagre.devices.backends.compiler.loops import TILE, Loop


def cpu_source(loop: Loop) -> str:
    inner = len(loop.sizes) - 1
    indices = [f"i{axis}" for axis in range(inner + 1)]
    parameters = [
        *(f"x{k}: reads({x.type})" for k, x in enumerate(loop.inputs)),
        *(f"y{k}: writes({type_name(spec.dtype)})" for k, spec in enumerate(loop.stored.values())),
        *([f"partials: writes({type_name(loop.fold.dtype)})"] if loop.fold else []),
        *(f"n{axis}: uint64" for axis in range(inner + 1)),  # unsigned, so that no index is tested for its sign
        *(f"c{k}: {type_name(scalar.dtype)}" for k, scalar in enumerate(loop.scalars)),
        "first: uint64",
        "last: uint64",
    ]
    per_tile = ["row = rest = tile // across", f"begin = (tile - row * across) * uint64({TILE})"]
    for axis in range(inner - 1, 0, -1):
        per_tile.append(f"i{axis}, rest = rest % n{axis}, rest // n{axis}")
    if inner:
        per_tile.append("i0 = rest")
    per_item: list[str] = []
    for k, x in enumerate(loop.inputs):
        (per_item if x.varies[inner] else per_tile).append(f"v{k} = x{k}[{loop.offset(x.varies, indices)}]")
    per_item += loop.statements
    per_item += [f"y{k}[row * n{inner} + i{inner}] = {value}" for k, value in enumerate(loop.stored)]
    if loop.fold:
        per_tile.append(f"total = {loop.start}")
        per_item.append(f"total = {loop.fold.write('total', loop.folded)}")
    lines = [
        "def fused(",
        *(f"    {parameter}," for parameter in parameters),
        "):",
        f"    across = (n{inner} + uint64({TILE - 1})) // uint64({TILE})",
        "    for tile in range(first, last):",
        *(f"        {line}" for line in per_tile),
        f"        for i{inner} in range(begin, min(begin + uint64({TILE}), n{inner})):",
        *(f"            {line}" for line in per_item),
        *(["        partials[tile] = total"] if loop.fold else []),
    ]
    return "\n".join(lines) + "\n"


def tile_count(loop: Loop) -> int:
    return loop.size // loop.sizes[-1] * -(-loop.sizes[-1] // TILE)
