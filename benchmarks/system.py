"""Starting, and placing ops in a large cluster."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

from timing import Result, medians

import eagre as eg


def placement() -> Iterator[Result]:
    """The scheduler's state machine alone, without Ray."""
    from eagre.actors.placement import Question
    from eagre.actors.scheduler_state import DevicesListed, PlacementAsked, SchedulerState
    from eagre.devices.protocol.names import LOCAL_CPU, DeviceName, parse_name

    kinds = [("CPU", 0), *(("GPU", number) for number in range(8))]
    workers = [DeviceName("worker", 0, task, *kind) for task in range(1000) for kind in kinds]
    state = SchedulerState()
    state.handle(DevicesListed((LOCAL_CPU, *workers)))
    scopes = ["GPU:0", "/job:worker", "/job:worker/task:999/device:GPU:7", "/job:worker/device:GPU:42"]
    questions = [
        Question("add", frozenset({dtype}), True, scope=parse_name(scope))
        for scope in scopes
        for dtype in ("float32", "string")
    ]
    assert state.handle(PlacementAsked(questions[4]))[0].value.device == workers[-1]
    slowest = max(medians(*(lambda q=q: state.handle(PlacementAsked(q)) for q in questions), rounds=101))
    yield Result("slowest placement among 8,000 GPUs", slowest, "allowed", 1e-3, 1.0)


_STOCK_RAY = """
import ray
ray.init("local")
ray.get(ray.remote(type("Bare", (), {"call": lambda self: 1})).remote().call.remote())
"""


def _seconds(program: str, **environment: str) -> float:
    timed = f"import time\nstart = time.perf_counter()\n{program}\nprint(time.perf_counter() - start)"
    command, variables = [sys.executable, "-c", timed], os.environ | environment
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # the peers were compiled when they were installed
    return float(
        subprocess.run(command, env=variables, capture_output=True, check=True, timeout=120).stdout.split()[-1]
    )


def start() -> Iterator[Result]:
    import tempfile

    eg.shutdown()
    with tempfile.TemporaryDirectory() as home:
        # With this file Ray asks no cloud who it is; with these variables it stays on loopback.
        with open(os.path.join(home, "ray_bootstrap_config.yaml"), "w") as file:
            file.write("{}")
        quiet = {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        first = "import eagre as eg\nassert (eg.ones(3) + 1).tolist() == [2, 2, 2]"
        starts = [(_seconds(first), _seconds(_STOCK_RAY, **quiet)) for _ in range(3)]
    ours, ray = map(statistics.median, zip(*starts, strict=True))
    yield Result("from import to the first result", ours, "stock Ray, one call", ray, 1.0)
    imports = [(_seconds("import eagre"), _seconds("import numpy")) for _ in range(15)]
    ours, numpy = map(statistics.median, zip(*imports, strict=True))
    yield Result("import eagre", ours, "import numpy", numpy, 2.0)


BENCHMARKS = [placement, start]
