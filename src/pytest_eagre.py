"""eagre's pytest plugin. It stands outside the package, so that a suite that does not use eagre never imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from eagre import Context
    from eagre.engine.tools.testing.context_pool import ContextPool

_POOL: pytest.StashKey[ContextPool] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("eagre_timeout", "seconds to wait for the ops that a test leaves pending", default="60")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "eagre(**options): run the test in an eagre context with these options")


def pytest_sessionfinish(session: pytest.Session) -> None:
    if _POOL in session.config.stash:
        session.config.stash[_POOL].close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """The marker is enough. The context comes first, so that the test's other fixtures use it too."""
    names = getattr(item, "fixturenames", None)
    if names is not None and ("eagre_context" in names or item.get_closest_marker("eagre")):
        definitions = item._fixtureinfo.name2fixturedefs  # type: ignore[attr-defined]
        wider = [name for name in names if name in definitions and definitions[name][-1].scope != "function"]
        item.fixturenames = list(dict.fromkeys([*wider, "eagre_context", *names]))  # type: ignore[attr-defined]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fails a test that leaves a failure unread. If it has failed anyway, that failure may be the reason."""
    try:
        yield
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        if problems := _check(item.config):
            error.add_note(problems)
        raise
    if problems := _check(item.config):
        pytest.fail(problems, pytrace=False)


@pytest.fixture
def eagre_context(request: pytest.FixtureRequest, eagre_context_factory: Callable[..., Context]) -> Context:
    """The default context for one test, in a clean state, with the options of `@pytest.mark.eagre(**options)`."""
    options: dict[str, Any] = {}
    for marker in request.node.iter_markers("eagre"):  # the closest comes first, and wins
        if marker.args:
            pytest.fail("@pytest.mark.eagre takes keywords alone, such as cpu_devices=2", pytrace=False)
        options = {**marker.kwargs, **options}
    return eagre_context_factory(**options)


@pytest.fixture
def eagre_context_factory(pytestconfig: pytest.Config) -> Iterator[Callable[..., Context]]:
    """A function from options to a clean context, for fixtures. The first that it gives is the default context."""
    pool = _pool(pytestconfig)
    yield pool.acquire
    try:
        if problems := _check(pytestconfig):  # from the other fixtures
            pytest.fail(problems, pytrace=False)
    finally:
        pool.release_all()


def _pool(config: pytest.Config) -> ContextPool:
    from eagre.engine.tools.testing.context_pool import ContextPool

    return config.stash.setdefault(_POOL, ContextPool(float(config.getini("eagre_timeout"))))


def _check(config: pytest.Config) -> str:
    if "eagre" not in sys.modules:
        return ""
    return "\n".join(f"eagre: {problem}" for problem in _pool(config).check())
