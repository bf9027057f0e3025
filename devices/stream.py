"""One client's view of a device: it runs the client's batches and answers the requests that end them."""

import threading
from typing import Any

from eagre.devices import variants
from eagre.devices.executor import Executor, Receive
from eagre.devices.failures import Failure
from eagre.devices.instructions import Batch, Request
from eagre.devices.specs import Spec, spec_of
from eagre.devices.transfers import DEVICE_TO_HOST


class Stream:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._claims = threading.Lock()
        self._reached = -1  # the last batch whose request was taken up in order
        self._overtaken: set[int] = set()  # later batches whose requests are answered already

    def run(self, batch: Batch, receive: Receive) -> Any:
        if batch.definitions:
            self.executor.define(batch.definitions)
        self.executor.run(batch.entries, receive)
        for key in batch.forgotten:
            self.executor.forget(key)
        with self._claims:
            self._reached = batch.number
            if batch.request is None or batch.number in self._overtaken:
                self._overtaken.discard(batch.number)
                return None
        return self._answer(batch.request)

    def overtake(self, number: int, request: Request) -> Any:
        """From another thread, answers a read whose values exist but which waits behind later ops."""
        with self._claims:
            if number <= self._reached or not self.holds(*request.args):
                return None
            self._overtaken.add(number)
        return self._answer(request)

    def holds(self, *ids: int) -> bool:
        return all(id in self.executor.store.values for id in ids)

    def _answer(self, request: Request) -> Any:
        return getattr(self, request.method)(*request.args)

    # The requests.

    def fetch(self, *ids: int) -> list[Any]:
        return [self.export(id, DEVICE_TO_HOST) for id in ids]

    def describe(self, *ids: int) -> list[Spec | Failure]:
        self.executor.hardware.synchronize()
        values = map(self.executor.value, ids)
        return [value if type(value) is Failure else spec_of(value) for value in values]

    def export(self, id: int, direction: str) -> Any:
        """The value for another device, or its failure as data."""
        return self.executor.outgoing(id, direction)

    def publish(self, id: int) -> Any:
        """The value for a user's object reference, whose `ray.get` must raise the failure."""
        value = self.export(id, DEVICE_TO_HOST)
        if type(value) is Failure:
            raise value.exception()
        return variants.from_wire(value)

    def transfer_totals(self) -> dict[str, dict[str, int]]:
        return self.executor.transfers.totals

    def settle(self) -> list[Failure]:
        """Marks the end of the work so far, and hands over what the scheduler could not be told."""
        self.executor.hardware.synchronize()
        return list(self.executor.failures)

    def memory_stats(self) -> dict[str, int]:
        return self.executor.store.memory.stats()

    def reset_memory_stats(self) -> None:
        self.executor.store.memory.reset_peak()
