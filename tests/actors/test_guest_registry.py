"""The scheduler's dealings with guests, without Ray."""

from eagre.actors import guest_registry as guests
from eagre.actors.scheduler_state import (
    DeviceDied,
    DeviceStarted,
    FailureRead,
    OpsFailed,
    SchedulerState,
    UnreadAsked,
)
from eagre.devices.protocol.errors import InvalidArgumentError
from eagre.devices.protocol.failures import Failure


def answer(state, *events):
    """To the last of the events."""
    return [state.handle(event) for event in events][-1][-1].value


def failure(client, id):
    return Failure(client, id, InvalidArgumentError, "planted")


def failed(client, *ids):
    return OpsFailed(tuple(failure(client, id) for id in ids))


def test_the_owner_is_told_to_start_only_what_is_wanted_and_not_running():
    state, started = SchedulerState(), DeviceStarted("b", 0, "handle")
    assert answer(state, guests.DeviceWanted("a"), guests.DeviceWanted("b")) is None
    assert answer(state, started, guests.DeviceWanted("b")) == started
    assert answer(state, guests.GuestRequestsAsked()).devices == ("a",)
    assert answer(state, guests.GuestRequestsAsked()).devices == ()
    assert answer(state, DeviceDied("b", 0), guests.DeviceWanted("b")) is None
    assert answer(state, guests.GuestRequestsAsked()).devices == ("b",)


def test_the_unread_failures_of_a_guest_go_to_the_owner_once_when_it_has_left():
    state = SchedulerState()
    before = guests.GuestArrived("guest", False), failed("guest", 1, 2, 3), FailureRead("guest", 1)
    assert answer(state, *before, guests.GuestRequestsAsked()) == ((), (), 1)
    left = guests.GuestLeft("guest")
    assert answer(state, left, left, guests.GuestRequestsAsked()) == ((), ((failure("guest", 2), 2),), 0)
    assert answer(state, guests.GuestRequestsAsked()).unread == ()
    assert answer(state, UnreadAsked("owner")) == (None, 0)


def test_the_failures_of_an_ended_task_go_to_the_owner_even_if_they_are_reported_late():
    state = SchedulerState()
    events = failed("guest", 1), guests.TaskEnded("guest", 5), failed("guest", 4, 6)
    assert answer(state, *events, UnreadAsked("guest")) == (failure("guest", 6), 1)
    assert answer(state, guests.GuestRequestsAsked()).unread == ((failure("guest", 1), 1), (failure("guest", 4), 1))


def test_a_closing_owner_gets_the_failures_of_the_guests_that_remain_and_not_its_own():
    events = guests.GuestArrived("actor", True), failed("actor", 1), failed("owner", 1)
    assert answer(SchedulerState(), *events, guests.GuestRequestsAsked(last=True)) == (
        (),
        ((failure("actor", 1), 1),),
        0,
    )
