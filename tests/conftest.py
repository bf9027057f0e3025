"""One private Ray and one default context serve the whole run."""

import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

import eagre as eg

os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # a stray Ray call must not start a stock Ray
os.environ["RAY_allow_out_of_band_object_ref_serialization"] = "0"  # noqa: SIM112
os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it once, on import

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run the GPU tests on a real GPU; fail without one")


@pytest.fixture(scope="session")
def shared_context():
    yield eg.init(cpu_devices=2, gpus=0)
    eg.shutdown()


@pytest.fixture(scope="session")
def shared_gpu_context(shared_context, request):
    real = request.config.getoption("--real-gpu")
    with contextlib.closing(eg.Context(gpus=1 if real else 0, simulated_gpus=1 if real else 2)) as context:
        if len(context.list_logical_devices("GPU")) < 2:
            pytest.fail("--real-gpu was given, but Ray sees no GPU or CuPy is not installed")
        yield context


@pytest.fixture
def ctx(shared_context):
    """The default context, with two CPU devices. A test must leave no failure unread."""
    yield from _lent(shared_context)


@pytest.fixture
def gpu(shared_gpu_context):
    """A current context with one CPU and two GPUs. `GPU:0` is real under `--real-gpu`; otherwise both are simulated."""
    with shared_gpu_context.as_default():
        yield from _lent(shared_gpu_context)


def _lent(context):
    yield context
    context.synchronous = False
    context.soft_device_placement = True
    context.log_device_placement = False
    context.device_policy = "silent"
    try:
        eg.async_wait(timeout=60)
    finally:
        eg.async_clear_error()


@pytest.fixture(params=["asynchronous", "synchronous"])
def either_mode(request, ctx):
    ctx.synchronous = request.param == "synchronous"
    return ctx


@pytest.fixture
def new_context(shared_context):
    """Makes contexts with actors of their own, each current until the test ends."""
    with contextlib.ExitStack() as stack:

        def make(**options):
            context = stack.enter_context(contextlib.closing(eg.Context(**options)))
            return stack.enter_context(context.as_default())

        yield make
