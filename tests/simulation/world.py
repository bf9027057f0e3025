"""A cluster without Ray, with Ray's ways of failing. The client, the scheduler and the devices in it are the real ones.

Calls keep their order only from one caller to one thread of an actor; replies keep none, and die with their sender.
"""

import pickle
import queue
from collections import Counter, defaultdict, deque
from functools import partial
from types import SimpleNamespace

from clockwork import Clockwork, Queue

from eagre.actors import scheduler
from eagre.actors.nodes import devices_of
from eagre.actors.scheduler_state import OpsFailed, SchedulerState
from eagre.devices.backends.hardware import Hardware
from eagre.devices.execution.progress import Progress
from eagre.devices.protocol.answers import unpack
from eagre.devices.protocol.errors import FailedPreconditionError, UnavailableError
from eagre.devices.protocol.network import LostObjectError
from eagre.devices.server import imports, snapshots
from eagre.devices.server.service import CONTROL_METHODS, Service
from eagre.engine.base import deadlines
from eagre.engine.client import history, sender
from eagre.engine.client.recovery import checkpoints, supervisor
from eagre.engine.ops import creation
from eagre.engine.runtime import runtime

HEAD, WORKER = "head", "worker"
SMALL = 64  # bytes that count as large here
NODE_DEATH_SECONDS, OBJECT_LOSS_SECONDS = 3, 6  # until Ray knows
_shared = []  # references and handles, which pass through pickle by their place here


def _shared_at(index):
    return _shared[index]


class Shared:
    def __init__(self):
        self._index = len(_shared)
        _shared.append(self)

    def __reduce__(self):
        return _shared_at, (self._index,)


class Ref(Shared):
    def __init__(self, clock):
        super().__init__()
        self._clock, self.data, self.node, self.owner = clock, None, None, None
        self.fails_at = float("inf")

    def ended(self):
        return self.data is not None or self._clock.now >= self.fails_at

    def lose(self, delay):
        self.data, self.fails_at = None, self._clock.now + delay

    def get(self, timeout, error):
        if not self._clock.wait(self.ended, timeout):
            raise TimeoutError
        if self.data is None:
            raise error("it died")
        return pickle.loads(self.data)


class Actor(Shared):
    def __init__(self, world, name, node, make):
        super().__init__()
        self.world, self.name, self.node = world, name, node
        self.dead_at, self.alive, self.doing, self.op = float("inf"), True, "nothing", None
        self._inboxes, self._unanswered = defaultdict(deque), []
        self._tasks = [world.clock.spawn(partial(self._serve, group)) for group in ("main", "control")]
        self.target = make(self)
        world.actors.append(self)

    def __getattr__(self, method):
        return SimpleNamespace(remote=partial(self.call, "scheduler", method))

    def call(self, caller, method, *args):
        ref = Ref(self.world.clock)
        ref.fails_at = self.dead_at
        group = "control" if method in CONTROL_METHODS else "main"
        self._inboxes[group, caller].append((method, pickle.dumps(args), ref))
        self._unanswered.append(ref)
        return ref

    def _serve(self, group):
        clock = self.world.clock

        def waiting():
            return [inbox for (ours, _), inbox in self._inboxes.items() if ours == group and inbox]

        clock.sleep(clock.draw.random() / 4)
        while clock.wait(waiting):
            method, args, ref = clock.draw.choice(waiting()).popleft()
            if group == "main":
                self.doing = method
            answer = getattr(self.target, method)(*pickle.loads(args))
            if group == "main":
                self.doing = "nothing"
            self._tasks.append(clock.spawn(partial(self._reply, ref, answer, pickle.dumps(answer))))

    def _reply(self, ref, answer, data):
        self._unanswered.remove(ref)
        ref.data, ref.node = data, self.node if getattr(answer, "nbytes", 0) > SMALL else None

    def kill(self, delay=0.0):
        if self.alive:
            self.alive, self.dead_at = False, self.world.clock.now + delay
            for task in self._tasks:
                self.world.clock.freeze(task)
            for ref in (*self._unanswered, *(ref for ref in _shared if type(ref) is Ref and ref.owner is self)):
                ref.lose(delay)


class Network:
    def __init__(self, actor, scheduler):
        self._actor, self._scheduler = actor, scheduler

    def get(self, ref, timeout):
        return ref.get(timeout, LostObjectError)

    def put(self, data):
        self._actor.doing = "snapshot"
        self._actor.world.clock.pause()
        return self._actor.world.store(data, self._actor)

    def report(self, failures):
        try:
            return self._scheduler.call(self._actor, "handle", OpsFailed(tuple(failures))).get(5, LostObjectError)
        except (LostObjectError, TimeoutError):
            return None

    def attach(self, scheduler):
        self._scheduler = scheduler


class Running:
    """The progress's word for the running op. Before each op, anything may happen."""

    def __init__(self, actor, word):
        self._actor, self._word = actor, word

    def __setitem__(self, index, op):
        self._word[index] = self._actor.op = op
        if op >= 0:
            self._actor.world.current = None
            self._actor.world.clock.pause()
            self._actor.world.current = self._actor


class Reply:
    def __init__(self, ref):
        self.ref = ref

    def get(self, timeout=0.1):
        try:
            return unpack(self.ref.get(min(timeout, 0.1), UnavailableError))
        except TimeoutError:
            raise queue.Empty from None

    def get_small(self, timeout):
        return self.get() if self.done(timeout) and self.ref.data else None

    def done(self, timeout=0):
        return self.ref is None or self.ref._clock.wait(self.ref.ended, timeout)

    def release(self):
        self.ref = None


class World:
    """It is also the client's `Cluster`."""

    sends_at_once = True

    def __init__(self, seed, folder, monkeypatch, *, head_memory=1 << 30):
        _shared.clear()
        self.clock = clock = Clockwork(seed)
        self.actors, self.devices, self.current = [], {}, None
        self.seen = Counter()  # the kinds of moment at which something died
        self.died_in = Counter()  # by device and op
        self._folder, self._closed = folder, None
        self._memory = {HEAD: head_memory, WORKER: 1 << 30}
        self._node_ends = {HEAD: float("inf"), WORKER: float("inf")}
        self.start_scheduler(SchedulerState())
        for module in (checkpoints, deadlines, imports, supervisor):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(sender, "threading", clock)
        monkeypatch.setattr(sender, "SimpleQueue", partial(Queue, clock, queue.Empty))
        monkeypatch.setattr(sender, "History", partial(history.History, clock.draw.choice([20_000, 60_000, 10**6])))
        monkeypatch.setattr(runtime, "open_cluster", lambda address: self)
        monkeypatch.setattr(scheduler, "ray", SimpleNamespace(wait=self._wait_for_all))
        for module in (creation, snapshots):
            monkeypatch.setattr(module, "INLINE_BYTES", SMALL)

    def _wait_for_all(self, refs, num_returns, timeout):
        self.clock.wait(lambda: all(ref.ended() for ref in refs), timeout)

    def store(self, data, owner=None):
        ref = Ref(self.clock)
        ref.data, ref.owner = pickle.dumps(data), owner
        return ref

    # Faults.

    def crash(self, actor, delay=0.0):
        if actor.alive:
            self.seen[actor.doing if actor.name != "scheduler" else "scheduler"] += 1
            self.died_in[actor.name, actor.op] += actor.op not in (None, -1)
            actor.kill(delay)

    def crash_node(self):
        if self._node_ends[WORKER] > self.clock.now + NODE_DEATH_SECONDS:
            self.seen["node"] += 1
            self._node_ends[WORKER] = self.clock.now + NODE_DEATH_SECONDS
            for actor in self.actors:
                if actor.node == WORKER:
                    self.crash(actor, 0.5)
            for ref in _shared:
                if type(ref) is Ref and ref.node == WORKER:
                    ref.lose(OBJECT_LOSS_SECONDS)

    # The cluster.

    def check(self):
        if self._closed:
            raise FailedPreconditionError(self._closed)

    def guarded(self, work, *args):
        return work(*args)

    def start_scheduler(self, state):
        self.scheduler = Actor(
            self, "scheduler", HEAD, lambda _: scheduler.Scheduler(pickle.loads(pickle.dumps(state)))
        )
        return self.scheduler

    def tell(self, event):
        return Reply(self.scheduler.call("client", "handle", event))

    def list_devices(self, layout):
        table = [
            {
                "NodeID": node,
                "NodeManagerAddress": node,
                "Alive": self.clock.now < end,
                "Resources": {"memory": self._memory[node], "object_store_memory": 1 << 30},
            }
            for node, end in self._node_ends.items()
        ]
        return devices_of(table, HEAD, "simulation", layout)

    def start_device(self, options):
        name, node = str(options.info.name), options.info.node.id

        def make(actor):
            progress = Progress.at(self._folder / "-".join(map(str, (options.owner, *options.info.name, node))))
            progress.running = Running(actor, progress.running)
            return Service(Hardware(None), Network(actor, self.scheduler), options.owner, progress, options.loss)

        if name in self.devices:
            self.devices[name].kill()
        actor = self.devices[name] = Actor(self, name, node, make)
        if self._node_ends[node] != float("inf"):  # it waits for its node until Ray knows better
            actor.kill(max(0, self._node_ends[node] - self.clock.now))
        return actor

    def scheduler_is_dead(self):
        return self.clock.now >= self.scheduler.dead_at

    def device_is_dead(self, device):
        return self.clock.now >= self.devices[device].dead_at

    def call(self, device, method, *args):
        return Reply(self.devices[device].call("client", method, *args))

    def run(self, device, payload, sources):
        return self.call(device, "run", payload, sources)

    def put(self, data):
        return self.store(data)

    def reply_of(self, ref):
        return Reply(ref)

    def sizes(self, refs):
        return [len(ref.data or b"") for ref in refs]

    def in_background(self, work):
        self.clock.spawn(work)

    def close(self, reason):
        self._closed = reason
