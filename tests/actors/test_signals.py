"""Signal handlers run after a call into Ray, and are left as they were."""

import faulthandler
import signal

import pytest

from eagre.actors.signals import deferring_signals


@pytest.fixture
def seen():
    """The signals that have been handled. The handler of the two user signals raises."""

    def handler(number, frame):
        numbers.append(number)
        raise LookupError(number)

    numbers = []
    before = {number: signal.signal(number, handler) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    yield numbers
    for number, old in before.items():
        assert signal.signal(number, old) is handler


def test_each_handler_runs_after_the_call_although_an_earlier_one_raises(seen):
    def call():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        seen.append("the call ended")

    with pytest.raises(LookupError):
        deferring_signals(call)
    assert seen == ["the call ended", signal.SIGUSR1, signal.SIGUSR2]


def test_a_handler_that_c_code_put_in_front_stays(seen, tmp_path):
    with open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            assert deferring_signals(divmod, 7, 2) == (3, 1)
            with pytest.raises(LookupError):
                signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "test_signals.py" in (tmp_path / "stack").read_text()
