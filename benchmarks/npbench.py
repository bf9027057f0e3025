"""Runs NPBench's programs on NumPy and, with only their import changed, on eagre.

Usage: python benchmarks/npbench.py CHECKOUT [--preset S] [NAME ...], where CHECKOUT is a clone of spcl/npbench.
"""

import argparse
import json
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import eagre as eg

RUNS = 3
LONG_RUN_SECONDS = 5  # a program that takes longer runs once


def load(path: Path, library: str) -> dict[str, Any]:
    source = re.sub(r"\b(import|from) numpy\b", rf"\1 {library}", path.read_text())
    names: dict[str, Any] = {}
    exec(compile(source, path, "exec"), names)
    return names


def run(checkout: Path, program: dict[str, Any], preset: str, library: str) -> tuple[float, list[Any]]:
    """The best time, and the results and array arguments after a run. The set-up is run on the library too, untimed."""
    folder, module = checkout / "npbench" / "benchmarks" / program["relative_path"], program["module_name"]
    kernel, times = load(folder / f"{module}_numpy.py", library)[program["func_name"]], []
    while len(times) < RUNS and sum(times) < LONG_RUN_SECONDS:
        data = dict(program["parameters"][preset])
        if setup := program.get("init"):
            np.random.seed(0)  # some programs draw from the global generator without seeding it
            made = load(folder / f"{module}.py", library)[setup["func_name"]](*(data[x] for x in setup["input_args"]))
            data.update(zip(setup["output_args"], made if len(setup["output_args"]) > 1 else [made], strict=True))
        eg.async_wait()
        start = time.perf_counter()
        returned = kernel(*(data[name] for name in program["input_args"]))
        if library != "numpy":
            eg.async_wait()
        times.append(time.perf_counter() - start)
    results = [] if returned is None else list(returned) if isinstance(returned, tuple) else [returned]
    return min(times), [np.asarray(x) for x in (*results, *(data[name] for name in program["array_args"]))]


def verdict(ours: list[Any], theirs: list[Any]) -> str:
    pairs = list(zip(ours, theirs, strict=True))
    if any((a.dtype, a.shape) != (b.dtype, b.shape) for a, b in pairs):
        return "WRONG"
    if all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
        return "same bits"
    return "close" if all(np.allclose(a, b, equal_nan=True) for a, b in pairs) else "WRONG"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--preset", default="S", choices=["S", "M", "L", "paper"])
    options = parser.parse_intermixed_args()
    files = {path.stem: path for path in sorted(options.checkout.glob("bench_info/*.json"))}
    if not files:
        sys.exit(f"{options.checkout} is no checkout of spcl/npbench: it has no bench_info/*.json")
    if unknown := set(options.names) - set(files):
        sys.exit(f"unknown program {unknown.pop()!r}; choose from {', '.join(files)}")

    eg.zeros(1).wait()
    print(f"{'program':<28}{'NumPy':>11}{'eagre':>11}{'speed':>9}")
    speeds, verdicts = [], []
    for name in options.names or files:
        program = json.loads(files[name].read_text())["benchmark"]
        (theirs, expected), (ours, results) = (
            run(options.checkout, program, options.preset, library) for library in ("numpy", "eagre.numpy")
        )
        speeds.append(theirs / ours)
        verdicts.append(verdict(results, expected))
        print(f"{name:<28}{theirs * 1e3:>8.1f} ms{ours * 1e3:>8.1f} ms{speeds[-1]:>8.3f}x  {verdicts[-1]}", flush=True)
    right, same = len(verdicts) - verdicts.count("WRONG"), verdicts.count("same bits")
    print(
        f"{right} of {len(verdicts)} right, {same} bit for bit; geometric mean {statistics.geometric_mean(speeds):.3g}x"
    )
    sys.exit(right < len(verdicts))


if __name__ == "__main__":
    main()
