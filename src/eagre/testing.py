"""Helpers for testing programs that use eagre."""

from eagre.engine.tools.testing.assertions import assert_close, assert_equal
from eagre.engine.tools.testing.faults import kill_device, kill_scheduler

__all__ = ["assert_close", "assert_equal", "kill_device", "kill_scheduler"]
