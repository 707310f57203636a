import faulthandler
import signal
import threading

import pytest

from rlbuffers.signals import deferred_signals


@pytest.fixture
def calls():
    """SIGUSR1 raises, and SIGUSR2 does not. Both are noted."""
    noted = []

    def handler(number, frame):
        noted.append(number)
        if number == signal.SIGUSR1:
            raise TimeoutError

    earlier = {
        number: signal.signal(number, handler) for number in (signal.SIGUSR1, signal.SIGUSR2)
    }
    yield noted
    for number, old in earlier.items():
        assert signal.signal(number, old) is handler


def test_handlers_run_in_order_at_the_end_of_the_outer_block_even_if_one_raises(calls):
    with pytest.raises(TimeoutError), deferred_signals():
        with deferred_signals():
            signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        calls.append("end")
    assert calls == ["end", signal.SIGUSR1, signal.SIGUSR2]


def test_a_block_that_fails_still_runs_the_handlers(calls):
    with pytest.raises(KeyError), deferred_signals():
        signal.raise_signal(signal.SIGUSR2)
        raise KeyError
    assert calls == [signal.SIGUSR2]


def test_a_block_in_another_thread_holds_nothing_back(calls):
    inside, done = threading.Event(), threading.Event()

    def work():
        with deferred_signals():
            inside.set()
            done.wait()

    (thread := threading.Thread(target=work)).start()
    assert inside.wait(10)
    signal.raise_signal(signal.SIGUSR2)
    assert calls == [signal.SIGUSR2]
    done.set()
    thread.join()


def test_a_handler_in_c_outlasts_the_block(calls, tmp_path):
    with open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGUSR2, file, all_threads=False, chain=True)
        with deferred_signals():
            pass
        signal.raise_signal(signal.SIGUSR2)
        faulthandler.unregister(signal.SIGUSR2)
    assert (calls, "outlasts_the_block" in (tmp_path / "stack").read_text()) == (
        [signal.SIGUSR2],
        True,
    )
