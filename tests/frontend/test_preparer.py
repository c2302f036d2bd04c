from tests.support import wait_until
from tprank.frontend.ledger import Ticket
from tprank.frontend.preparer import Preparer


def test_clients_take_turns_and_a_discarded_request_is_skipped():
    preparer, done = Preparer(), []
    tickets = {name: Ticket(name[0].encode(), name.encode(), 0, 0) for name in ("a1", "a2", "a3", "a4", "b1")}
    for name, ticket in tickets.items():
        preparer.add(ticket, name.upper)
    preparer.discard(tickets["a3"])
    wait_until(lambda: done.extend(future.result() for _, future in preparer.collect()) or not preparer.busy)
    assert done == ["A1", "B1", "A2", "A4"]
