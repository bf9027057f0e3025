"""The scheduler's logic without Ray: events go in, and commands are compared."""

import itertools
import random
from dataclasses import replace

import pytest

from eagre.actors import guest_registry, nodes, unread_failures
from eagre.actors import scheduler_state as events
from eagre.actors.placement import Question
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.names import parse_name
from eagre.errors import InvalidArgumentError

LOCAL = [f"/job:localhost/replica:0/task:0/device:CPU:{number}" for number in range(2)]
WORKERS = [f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in range(2)]


@pytest.fixture
def state():
    state = events.SchedulerState()
    assert state.handle(events.DevicesListed(tuple(map(parse_name, reversed(LOCAL + WORKERS))))) == []
    return state


def answer(state, event):
    (command,) = state.handle(event)
    return command.value


def place(state, op="add", dtype="float32", soft=True, host_data=False, **names):
    names = {field: parse_name(name) for field, name in names.items()}
    question = Question(op=op, dtypes=frozenset({dtype}), soft=soft, host_data=host_data, **names)
    return answer(state, events.PlacementAsked(question))


def test_ops_that_run_anywhere_share_a_question_and_get_their_own_answers(state):
    gpu = LOCAL[0].replace("CPU", "GPU")
    state.handle(events.DevicesListed(tuple(map(parse_name, [*LOCAL, *WORKERS, gpu]))))
    scopes = [None, *map(parse_name, ["CPU:1", "GPU:0", "GPU:7", "/job:worker", "/job:worker/task:0/device:GPU:0"])]
    for scope, soft in itertools.product(scopes, (True, False)):
        questions = [
            Question(op, frozenset({dtype}), soft, scope=scope, results=frozenset({dtype}))
            for op, dtype in itertools.product(["add", "matmul", "sum", "identity"], ["float32", "int64", "string"])
        ]
        assert len({each.generalized() for each in questions if "string" not in each.dtypes}) == 1
        for each in questions:
            general, own = (answer(state, events.PlacementAsked(x)) for x in (each.generalized(), each))
            assert general == own


def failure(id, client="a"):
    return Failure(client, id, InvalidArgumentError, f"op {id} failed")


def failed(*ids, client="a"):
    return events.OpsFailed(tuple(failure(id, client) for id in ids))


def unread(state, client="a"):
    return answer(state, events.UnreadAsked(client))


@pytest.mark.parametrize(
    ("question", "device"),
    [
        ({"pinned": "CPU:1", "scope": "CPU:0", "inputs_on": LOCAL[0]}, LOCAL[1]),
        ({"scope": "CPU:1", "inputs_on": LOCAL[0]}, LOCAL[1]),
        ({"scope": "CPU"}, LOCAL[0]),
        ({"scope": "/job:worker"}, WORKERS[0]),
        ({"scope": "/job:worker/task:1"}, WORKERS[1]),
        ({"inputs_on": WORKERS[1]}, WORKERS[1]),
        ({"op": "constant", "host_data": True}, LOCAL[0]),
        ({}, LOCAL[0]),
        ({"scope": "CPU:9"}, LOCAL[0]),
        ({"scope": "GPU:0"}, LOCAL[0]),
    ],
    ids=str,
)
def test_placement_takes_a_name_then_a_scope_then_the_inputs_then_the_first_device(state, question, device):
    placement = place(state, **question)
    assert str(placement.device) == device
    assert placement.reason


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        ({"pinned": "CPU:9"}, "unknown device"),
        ({"scope": "CPU:9", "soft": False}, LOCAL[1]),
        ({"scope": "/job:worker/task:0/device:GPU:42"}, "unknown device"),
        ({"op": "bitwise_and"}, "no kernel for float32"),
        ({"op": "no_such_op"}, "no kernel"),
    ],
    ids=str,
)
def test_an_op_that_cannot_be_placed_gets_the_reason(state, question, reason):
    placement = place(state, **question)
    assert placement.device is None
    assert reason in placement.reason


def test_a_new_list_of_devices_replaces_the_old(state):
    state.handle(events.DevicesListed((parse_name(LOCAL[0]),)))
    assert place(state, pinned="CPU:1").device is None


def test_unread_failures_come_earliest_first_whatever_the_order_of_the_reports(state):
    assert unread(state) == (None, 0)
    assert [answer(state, failed(7, 3)), answer(state, failed(5, 3))] == [{3, 7}, {3, 5, 7}]
    assert unread(state) == (failure(3), 3)
    state.handle(events.FailureRead("a", 3))
    assert unread(state) == (failure(5), 2)


@pytest.mark.parametrize(
    "dismissal", [events.FailureRead("a", 1), events.FailuresCleared("a", 2)], ids=["read", "clear"]
)
def test_a_dismissed_failure_stays_dismissed_in_any_order_of_events(dismissal):
    for order in itertools.permutations([failed(1), failed(1, 2), dismissal]):
        state = events.SchedulerState()
        for event in order:
            state.handle(event)
        assert unread(state) == (failure(2), 1)


def test_each_client_has_its_own_failures(state):
    state.handle(failed(1, client="a"))
    state.handle(failed(1, client="b"))
    state.handle(events.FailuresCleared("a", 10))
    assert [unread(state, "a"), unread(state, "b")] == [(None, 0), (failure(1, "b"), 1)]


def test_a_flood_of_failures_is_counted_and_the_earliest_is_kept(state):
    count = unread_failures.CAPACITY + 50
    state.handle(failed(*range(1, count)))
    state.handle(failed(0))  # from a slower device
    assert unread(state) == (failure(0), count)
    state.handle(events.FailuresCleared("a", count))
    assert unread(state) == (None, 0)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(unread_failures, "CAPACITY", 3)
    monkeypatch.setattr(unread_failures, "ID_CAPACITY", 100)


def test_a_failure_beyond_the_budget_surfaces_until_it_is_read(state, small_budget):
    assert answer(state, failed(1, 2, 3, 4, 5)) == {1, 2, 3, 5}
    state.handle(failed(4, 5))  # a replay reports them again
    news, known = answer(state, events.NewFailuresAsked("a", frozenset({1, 2, 3})))
    assert (news.id, known) == (4, {1, 2, 3, 4, 5}) and answer(state, events.NewFailuresAsked("a", known))[0] is None
    for id in (1, 2, 3, 4, 4):
        state.handle(events.FailureRead("a", id))
    last, count = unread(state)
    assert (last.client, last.id, count) == ("a", 5, 1) and "details were not kept" in last.as_unread(count)
    state.handle(events.FailureRead("a", 5))
    assert unread(state) == (None, 0)


def test_failures_beyond_every_budget_surface_once_as_a_count(state, small_budget):
    state.handle(failed(*range(110)))
    state.handle(events.FailuresCleared("a", 103))
    summary, count = unread(state)
    assert count == 7 and "7 more ops failed" in summary.message
    state.handle(events.FailureRead("a", summary.id))
    assert unread(state) == (None, 0)


def test_a_tasks_failures_beyond_the_budget_reach_the_owner_and_not_the_next_task(state, small_budget):
    state.handle(failed(*range(8)))
    state.handle(guest_registry.TaskEnded("a", 7))
    assert answer(state, guest_registry.GuestRequestsAsked()).unread == ((failure(0), 7),)
    assert unread(state)[1] == 1


@pytest.mark.parametrize("capacity", [2, unread_failures.CAPACITY])
@pytest.mark.parametrize("seed", range(5))
def test_unread_failures_agree_with_a_model_after_every_event(state, seed, capacity, monkeypatch):
    monkeypatch.setattr(unread_failures, "CAPACITY", capacity)
    draw, reported, dismissed = random.Random(seed), set(), set()
    for step in range(300):
        id, choice = draw.randrange(step, step + 20), draw.random()
        if choice < 0.6:
            state.handle(failed(id))
            reported.add(id)
        elif choice < 0.95:
            state.handle(events.FailureRead("a", id))
            dismissed.add(id)
        else:
            state.handle(events.FailuresCleared("a", id))
            dismissed.update(range(id))
        expected = reported - dismissed
        if capacity > 2:
            assert unread(state) == (failure(min(expected)) if expected else None, len(expected))
        earliest, count = unread(state)
        assert count == len(expected) and (earliest.id in expected if expected else earliest is None)


def test_cancelling_reaches_every_running_device(state):
    assert state.handle(events.CancelAsked("a", 5)) == []
    for number, device in enumerate(LOCAL):
        state.handle(events.DeviceStarted(device, 0, f"handle {number}"))
    assert state.handle(events.CancelAsked("a", 9)) == [events.CancelWork(f"handle {n}", "a", 9) for n in range(2)]


def test_a_failed_call_on_a_parallel_device_is_stopped_once(state):
    for handle, device in enumerate(LOCAL):
        state.handle(events.DeviceStarted(device, 0, handle))
    first, second = (replace(failure(id), call=7) for id in (8, 9))
    *commands, _ = state.handle(events.OpsFailed((failure(3), first)))
    assert commands == [events.StopCall(0, first), events.StopCall(1, first)]
    assert state.handle(events.OpsFailed((second,))) == [events.Answer({3, 8, 9})]
    assert len(state.handle(events.OpsFailed((replace(first, client="b"),)))) == 3


def test_a_dead_device_is_replaced_once_however_often_its_death_is_reported(state):
    death = events.DeviceDied(LOCAL[0], 0)
    state.handle(events.DeviceStarted(LOCAL[0], 0, "old"))
    assert answer(state, death) == answer(state, death) == events.RestartDecision(1)
    assert state.handle(events.CancelAsked("a", 9)) == []
    state.handle(events.DeviceStarted(LOCAL[0], 1, "new"))
    assert answer(state, death) == events.RestartDecision(1)
    assert state.handle(events.CancelAsked("a", 9)) == [events.CancelWork("new", "a", 9)]


def test_a_device_is_given_up_only_after_many_deaths_in_a_row_without_progress(state):
    no_progress = [True] * (events.MAX_FAILED_RESTARTS - 1) + [False] + [True] * events.MAX_FAILED_RESTARTS
    verdicts = [answer(state, events.DeviceDied(LOCAL[0], *death)) for death in enumerate(no_progress)]
    assert [decision.give_up for decision in verdicts] == [False] * (len(no_progress) - 1) + [True]


def test_a_lost_device_moves_to_the_node_with_most_room_and_a_gpu_to_a_free_card():
    gone, small, large = (
        nodes.ClusterNode("a", "a", 1, 50),
        nodes.ClusterNode("b", "b", 2, 10),
        nodes.ClusterNode("c", "c", 0, 100),
    )

    def device(node, name):
        return nodes.DeviceInfo(parse_name(name), node, simulated=False, share=1)

    cpu, gpu = device(gone, "CPU:0"), device(gone, "GPU:0")
    assert nodes.choose_node(cpu, 10, [small, large], []).node == large
    assert nodes.choose_node(cpu, 10, [small, large], [(device(large, "CPU:0"), 95)]).node == small
    assert nodes.choose_node(cpu, 101, [small, large], []) is None
    used = [(device(small, "GPU:1"), 0)]
    moved = nodes.choose_node(gpu, 10**12, [small, large], used)
    assert (moved.name, moved.node, moved.card_number) == (gpu.name, small, 0)
    assert nodes.choose_node(gpu, 0, [small, large], [*used, (moved, 0)]) is None
