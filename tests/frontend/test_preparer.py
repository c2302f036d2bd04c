from tests.support import wait_until
from tprank.frontend.request_table import Preparer, RequestState


def test_clients_take_turns_and_a_discarded_request_is_skipped():
    preparer, done = Preparer(), []
    states = {name: RequestState(name[0].encode(), name.encode(), 0, 0) for name in ("a1", "a2", "a3", "a4", "b1")}
    for name, state in states.items():
        preparer.add(state, name.upper)
    preparer.discard(states["a3"])
    wait_until(lambda: done.extend(future.result() for _, future in preparer.collect()) or not preparer.busy)
    assert done == ["A1", "B1", "A2", "A4"]
