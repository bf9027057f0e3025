"""Threads, queues and a clock whose every turn is drawn from a seed."""

import random
import threading
from collections import deque

from greenlet import GreenletExit, getcurrent, greenlet

HANG_SECONDS = 100  # less than any wait of last resort in the engine


class Clockwork:
    """Runs tasks one at a time, each until it waits. It stands in for the modules `time` and `threading`."""

    Lock, RLock = staticmethod(threading.Lock), staticmethod(threading.RLock)

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.now, self.turns = 0.0, 0
        self._waiting = {}  # task -> (condition, deadline)
        self._frozen, self.stopped = set(), False
        self._hub = getcurrent()

    def spawn(self, work):
        task = greenlet(work, self._hub)
        self._waiting[task] = (lambda: True), self.now
        return task

    def freeze(self, task):
        """As SIGKILL does, it lets no handler run."""
        self._waiting.pop(task, None)
        self._frozen.add(task)

    def wait(self, condition, timeout=float("inf")):
        if self.stopped:
            raise GreenletExit
        task = getcurrent()
        if task not in self._frozen:
            self._waiting[task] = condition, self.now + timeout
        self._hub.switch()
        return condition()

    def pause(self):
        self.wait(lambda: True)

    def run(self, main, between_turns):
        task = self.spawn(main)
        while not task.dead:
            self.turns += 1
            between_turns()
            due = [t for t, (condition, deadline) in self._waiting.items() if deadline <= self.now or condition()]
            if not due or self.draw.random() < 0.02:  # the machine may be slow
                self.now += 0.03 if due else min(deadline for _, deadline in self._waiting.values()) - self.now + 1e-9
                assert self.now < HANG_SECONDS, "it hangs"
                continue
            chosen = self.draw.choice(due)
            del self._waiting[chosen]
            chosen.switch()

    def stop(self):
        """Unwinds every task, so that what it holds is freed."""
        self.stopped = True
        for task in (*self._waiting, *self._frozen):
            task.throw()
        self._waiting, self._frozen = {}, set()

    # What the engine uses of `time`, `threading` and `queue`.

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.wait(lambda: False, seconds)

    def get_ident(self):
        return getcurrent()

    def current_thread(self):
        return None

    def Thread(self, target, **options):
        return Thread(self, target)


class OnThisThread:
    """Stands in for a module, except to the threads of other tests' contexts."""

    def __init__(self, stand_in, module):
        self._choices, self._thread = (module, stand_in), threading.get_ident()

    def __getattr__(self, name):
        return getattr(self._choices[threading.get_ident() == self._thread], name)


class Thread:
    def __init__(self, clock, target):
        self._clock, self._target, self.ident = clock, target, None

    def start(self):
        self.ident = self._clock.spawn(self._target)

    def join(self, timeout):
        if not self._clock.stopped:
            self._clock.wait(lambda: self.ident.dead, timeout)


class Queue:
    def __init__(self, clock, empty):
        self._clock, self._empty, self._items = clock, empty, deque()
        self.put = self._items.append

    def get(self, timeout):
        if not self._clock.wait(lambda: self._items, timeout):
            raise self._empty
        return self._items.popleft()
