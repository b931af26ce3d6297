import contextlib
import threading

import pytest

from iccl_jax._src.base.threads import Shared, side_by_side, stop_if_asked


def test_a_failure_stops_the_other_work():
    started = threading.Event()
    ended = threading.Event()

    def endless():
        started.set()
        try:
            while not ended.wait(0.001):
                stop_if_asked()
        finally:
            ended.set()

    def failing():
        started.wait()
        raise ZeroDivisionError

    with (
        pytest.raises(ZeroDivisionError),
        contextlib.closing(side_by_side({0: endless, 1: failing})) as results,
    ):
        list(results)
    assert ended.is_set()


def test_a_shared_result_is_made_once():
    shared = Shared()
    made = []
    work = {
        number: lambda: shared.get("key", lambda: made.append(1) or len(made))
        for number in range(8)
    }
    assert dict(side_by_side(work)) == dict.fromkeys(range(8), 1)
