import threading

import pytest

from tests.support import wait_until
from tprank.frontend.preparer import Preparer
from tprank.frontend.request_table import RequestState


def state_of(name):
    """Its client is its first letter."""
    return RequestState(name[0].encode(), name.encode(), 0, 0)


def drained(preparer):
    done = []
    wait_until(lambda: done.extend(future for _, future in preparer.collect()) or not preparer.busy)
    return done


@pytest.mark.parametrize("ahead", [1, 16])
def test_clients_take_turns_and_a_discarded_request_is_skipped(ahead):
    preparer, states = Preparer(ahead), {name: state_of(name) for name in ("a1", "a2", "a3", "a4", "b1")}
    for name, state in states.items():
        preparer.add(state, name.upper)
    preparer.discard(states["a3"])
    assert [future.result() for future in drained(preparer)] == ["A1", "B1", "A2", "A4"]


def test_a_newcomer_passes_requests_whose_turns_are_under_way_and_an_error_is_its_requests_alone():
    preparer, started, release = Preparer(16), threading.Event(), threading.Event()
    preparer.add(state_of("a1"), lambda: started.set() or release.wait())
    preparer.add(state_of("a2"), lambda: 1 / 0)
    preparer.add(discarded := state_of("a3"), "a3".upper)
    assert list(preparer.collect()) == []
    assert started.wait(10)
    preparer.add(state_of("b1"), "b1".upper)
    preparer.discard(discarded)
    release.set()
    first, second, third = drained(preparer)
    assert (first.result(), second.result(), type(third.exception())) == (True, "B1", ZeroDivisionError)


def test_one_visit_starts_as_many_requests_as_may_be_ahead_and_a_pause_none():
    preparer, begun = Preparer(3), []
    for number in range(5):
        preparer.add(state_of(f"a{number}"), lambda number=number: begun.append(number))
    for pause, expected in ((True, []), (False, [0, 1, 2])):
        assert list(preparer.collect(pause)) == []
        preparer._thread.submit(int).result()
        assert begun == expected
    assert len(list(preparer.collect(pause=True))) == 3
