"""Helpers for testing programs that use eagre."""

from eagre.engine.testing_assertions import assert_close, assert_equal

__all__ = ["assert_close", "assert_equal"]
