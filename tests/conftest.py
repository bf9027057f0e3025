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


@pytest.fixture(scope="session")
def shared_context():
    yield eg.init(cpu_devices=2)
    eg.shutdown()


@pytest.fixture
def ctx(shared_context):
    """The default context, with two CPU devices. A test must leave no failure unread."""
    yield shared_context
    shared_context.synchronous = False
    shared_context.soft_device_placement = True
    shared_context.log_device_placement = False
    shared_context.device_policy = "silent"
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
