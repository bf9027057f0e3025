"""What can be checked of the CuPy path without a GPU."""

import ast
import functools
import pathlib
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from device_programs import Device

import eagre as eg
from eagre.actors import nodes
from eagre.devices import kernels
from eagre.devices.backends.cuda_graphs import is_capturable
from eagre.devices.backends.hardware import Hardware
from eagre.devices.kernels.elementwise import UFUNCS
from eagre.engine.transforms.functions.executable import executable_for

DEVICES = pathlib.Path(kernels.__file__).parent.parent

needs_cupy = pytest.mark.skipif(sys.platform != "linux", reason="CuPy has no build for this platform")


def _dotted(node):
    if isinstance(node, ast.Attribute):
        return (*_dotted(node.value), node.attr)
    if isinstance(node, ast.Call) and _dotted(node.func) == ("scipy_module",):
        return ("cupyx", "scipy", node.args[1].value)
    return (node.id,) if isinstance(node, ast.Name) else ("",)


def _names_used():
    for path in DEVICES.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            root, *rest = _dotted(node)
            if root in ("xp", "cupy", "cupyx") and rest:
                yield ("cupy" if root == "xp" else root, *rest)
    yield from (("cupy", name) for name in UFUNCS)


@needs_cupy
def test_cupy_has_every_function_that_the_kernels_name():
    with warnings.catch_warnings(action="ignore"):  # it may miss the CUDA toolkit
        import cupy
        import cupyx.scipy.special

    def exists(name):
        if name[:3] == ("cupyx", "scipy", "linalg"):  # importing it takes cuBLAS, so its source is read instead
            source = (pathlib.Path(cupyx.scipy.__file__).parent / "linalg" / "__init__.py").read_text()
            return name[3:] == () or f"import {name[3]}" in source
        try:
            return functools.reduce(getattr, name[1:], {"cupy": cupy, "cupyx": cupyx}[name[0]]) is not None
        except AttributeError:
            return False

    names = set(_names_used())
    assert len(names) > 120 and not exists(("cupy", "no_such_function"))
    assert [".".join(name) for name in sorted(names) if not exists(name)] == []


@needs_cupy
def test_a_sticky_cuda_error_ends_the_device():
    program = """
import cupy
from eagre.devices.backends.cuda import CudaGpu

def illegal_address():
    raise cupy.cuda.runtime.CUDARuntimeError(700)

cupy.cuda.runtime.deviceSynchronize = illegal_address
CudaGpu.synchronize(None)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert ended.returncode == 1 and "ends after a CUDA error: cudaErrorIllegalAddress" in ended.stderr


def test_a_gpu_without_cupy_gets_one_warning_that_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(nodes, "_warned", False)
    table = [{"NodeID": "here", "NodeManagerAddress": "127.0.0.1", "Alive": True, "Resources": {"GPU": 2}}]
    with pytest.warns(UserWarning, match=r"eagre\[cuda12\]") as caught:
        listed = [nodes.devices_of(table, "here", "a session", nodes.Layout(1, 1, None, 0)) for _ in range(2)]
    assert len(caught) == 1 and [info.name.type for info in listed[1]] == ["CPU"]


def test_only_programs_of_small_plain_kernels_become_cuda_graphs(ctx):
    def capturable(step, size=16, count=20):
        f = eg.function(lambda x: functools.reduce(lambda x, _: step(x), range(count), x))
        x = eg.ones(size)
        (stage,) = executable_for(ctx, f.get_concrete_function(x)._flow, [x]).stages
        return is_capturable(stage.program)

    assert capturable(lambda x: x + 1)
    assert not capturable(lambda x: x + 1, count=2) and not capturable(lambda x: x + 1, size=1 << 20)
    assert not capturable(lambda x: x**x) and not capturable(eg.check_numerics)  # these wait for the card


def test_an_assignment_does_not_keep_a_program_from_becoming_a_cuda_graph(ctx):
    total, x = eg.Variable(eg.zeros(16)), eg.ones(16)
    f = eg.function(lambda x: total.assign(functools.reduce(lambda x, _: x + 1, range(20), x)))
    assert is_capturable(executable_for(ctx, f.get_concrete_function(x)._flow, [x]).stages[0].program)


@pytest.mark.gpu
def test_a_long_function_of_small_ops_is_right_on_every_call(gpu):
    f = eg.function(lambda x: functools.reduce(lambda x, _: x + 1, range(50), x))
    results = [f(eg.full(16, float(start), device="GPU:0")) for start in range(5)]
    assert [result[0].item() for result in results] == [50, 51, 52, 53, 54]


@needs_cupy
def test_the_thread_that_runs_a_batch_has_singular_matrices_raise():
    import cupyx

    from eagre.devices.backends.cuda import CudaGpu

    class Pretend(Hardware):
        prepare_thread = CudaGpu.prepare_thread

    device = Device(hardware=Pretend)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(device.run, []).result()
        assert thread.submit(cupyx.geterr).result()["linalg"] == "raise"
