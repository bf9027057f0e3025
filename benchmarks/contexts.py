"""Fresh contexts, for timing a first run."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import eagre as eg


@contextlib.contextmanager
def cold_context(**options: Any) -> Iterator[None]:
    """Makes a new context current. Its compiler's cache is empty, and its device has started."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, EAGRE_CACHE_DIR=cache),
        contextlib.closing(eg.Context(**options)) as context,
        context.as_default(),
    ):
        (eg.zeros(1) + 1).wait()
        yield
