"""Reserves whole GPUs through Ray, for devices to share.

Devices that asked for a fraction of a GPU themselves could share one, but Ray would then put GPU:0 and GPU:1
on the same card. So an actor of its own holds each card, and the devices of all contexts use that card.
"""

import os
import weakref
from typing import Any

import ray

from eagre.actors.nodes import DeviceInfo


class _Holder:
    def card(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


class Reservation:
    """Ray frees the card when the last context drops this."""

    def __init__(self, strategy: Any) -> None:
        holder: Any = ray.remote(num_cpus=0, num_gpus=1)(_Holder)
        self._holder = holder.options(scheduling_strategy=strategy).remote()
        self.card = self._holder.card.remote()


_reservations: weakref.WeakValueDictionary[tuple[str, int | None], Reservation] = weakref.WeakValueDictionary()


def reserve(device: DeviceInfo, strategy: Any) -> Reservation:
    key = (device.node.id, device.card_number)
    return _reservations.get(key) or _reservations.setdefault(key, Reservation(strategy))
