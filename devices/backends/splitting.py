"""Shares a large op that is not elementwise among a device's threads."""

from collections.abc import Callable
from typing import Any

from eagre.devices.backends.workers import Workers
from eagre.devices.protocol.instructions import Step


def shared(step: Step, call: Callable[..., Any], workers: Workers) -> Callable[..., Any]:
    """`call`, the step's bound kernel on NumPy, or a function with the same results that uses the threads."""
    return call
