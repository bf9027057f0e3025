"""Writes a loop as CUDA C++. Neighbouring threads take neighbouring items, and the grid strides over the rest."""

from string import Template

from eagre.devices.backends.compiler.formulas import ELEMENTARY, type_name
from eagre.devices.backends.compiler.loops import TILE, Loop

OPTIONS = ("--std=c++17", "--fmad=false")  # arithmetic rounds as it does op by op
THREADS = 256  # of a block
_WARP = 32
_UNROLL = 4  # loads in flight for each thread
_MAX_BLOCKS = 1 << 16

_PRELUDE = """\
typedef bool boolean;
typedef signed char int8; typedef short int16; typedef int int32; typedef long long int64;
typedef unsigned char uint8; typedef unsigned short uint16;
typedef unsigned uint32; typedef unsigned long long uint64;
typedef float float32; typedef double float64;
#define INF __longlong_as_double(0x7ff0000000000000LL)
template <class T> __device__ T select(bool c, T a, T b) { return c ? a : b; }
template <class T> __device__ T fold_add(T a, T b) { return a + b; }
template <class T> __device__ T fold_multiply(T a, T b) { return a * b; }
template <class T> __device__ T fold_maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ T fold_minimum(T a, T b) { return a < b || a != a ? a : b; }
""" + "".join(f"#define {name}_float32 {name}f\n#define {name}_float64 {name}\n" for name in ELEMENTARY)

_MAP = Template(f"""\
  const uint64 size = $size, stride = uint64(gridDim.x) * {THREADS * _UNROLL};
  for (uint64 at = uint64(blockIdx.x) * {THREADS * _UNROLL} + threadIdx.x; at < size; at += stride) {{
    if (at + {THREADS * (_UNROLL - 1)} < size) {{
      #pragma unroll
      for (int k = 0; k < {_UNROLL}; ++k) item(at + k * {THREADS});
    }} else {{
      for (uint64 i = at; i < size; i += {THREADS}) item(i);
    }}
  }}""")

# A warp reduces a tile. There are no atomics, so the result is the same on every run.
_REDUCE = Template(f"""\
  const uint64 across = (extent + {TILE - 1}) / {TILE}, tiles = $size / extent * across;
  const uint64 lane = threadIdx.x % {_WARP}, stride = uint64(gridDim.x) * {THREADS // _WARP};
  for (uint64 tile = (uint64(blockIdx.x) * {THREADS} + threadIdx.x) / {_WARP}; tile < tiles; tile += stride) {{
    const uint64 begin = tile % across * {TILE}, end = select(begin + {TILE} < extent, begin + {TILE}, extent);
    $type total = $start, other;
    #pragma unroll {_UNROLL}
    for (uint64 i = begin + lane; i < end; i += {_WARP}) {{
      other = item(tile / across * extent + i);
      total = $fold;
    }}
    for (int distance = {_WARP // 2}; distance; distance /= 2) {{
      other = __shfl_down_sync(0xffffffffu, total, distance);
      total = $fold;
    }}
    if (lane == 0) partials[tile] = total;
  }}""")


def cuda_source(loop: Loop) -> str:
    axes = range(len(loop.sizes))
    parameters = [
        *(f"const {x.type}* __restrict__ x{k}" for k, x in enumerate(loop.inputs)),
        *(f"{type_name(spec.dtype)}* __restrict__ y{k}" for k, spec in enumerate(loop.stored.values())),
        *([f"{type_name(loop.fold.dtype)}* __restrict__ partials", "uint64 extent"] if loop.fold else []),
        *(f"uint64 n{axis}" for axis in axes),
        *(f"{type_name(scalar.dtype)} c{k}" for k, scalar in enumerate(loop.scalars)),
    ]
    item = []
    if len(axes) > 1:
        item.append("uint64 rest = i;")
        item += [f"const uint64 i{axis} = rest % n{axis}; rest /= n{axis};" for axis in reversed(axes[1:])]
    indices = ["rest", *(f"i{axis}" for axis in axes[1:])]
    for k, x in enumerate(loop.inputs):
        item.append(f"const auto v{k} = x{k}[{'i' if all(x.varies) else loop.offset(x.varies, indices)}];")
    item += [f"const auto {statement};" for statement in loop.statements]
    item += [f"y{k}[i] = {value};" for k, value in enumerate(loop.stored)]
    size = " * ".join(f"n{axis}" for axis in axes)
    if loop.fold:
        item.append(f"return {loop.folded};")
        fold = loop.fold.write("total", "other")
        walk = _REDUCE.substitute(size=size, type=type_name(loop.fold.dtype), start=loop.start, fold=fold)
    else:
        walk = _MAP.substitute(size=size)
    lines = [
        _PRELUDE,
        'extern "C" __global__ void fused(',
        ",\n".join(f"    {parameter}" for parameter in parameters) + ") {",
        "  const auto item = [&](uint64 i) {",
        *(f"    {line}" for line in item),
        "  };",
        walk,
        "}",
    ]
    return "\n".join(lines) + "\n"


def tile_count(loop: Loop) -> int:
    """Of a loop with a reduction."""
    return loop.size // loop.extent * -(-loop.extent // TILE)


def block_count(loop: Loop) -> int:
    threads = tile_count(loop) * _WARP if loop.fold else -(-loop.size // _UNROLL)
    return min(-(-threads // THREADS), _MAX_BLOCKS)
