"""One rank of test_group.py's job: it writes what it saw to FOLDER/RANK.json."""

import json
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

from tprank.errors import StartupError
from tprank.parallel import collectives
from tprank.parallel.group import FIRST_MESSAGE, Group
from tprank.parallel.placement import place
from tprank.weights import hub


def broadcasts(group):
    lengths = []
    for length in (0, FIRST_MESSAGE - 1, FIRST_MESSAGE, 100_000):
        if group.rank == 0:
            group.broadcast(np.arange(length, dtype=np.int32))
        else:
            lengths.append(int((group.receive(idle=False) == np.arange(length)).sum()))
    return lengths


def polls_while_rank_0_is_away(group):
    """How often a waiting rank looks at its request in half a second."""

    class Counted:
        polls, request = 0, None

        def Test(self):
            self.polls += 1
            return self.request.Test()

    group.barrier()
    time.sleep(0.5 if group.rank == 0 else 0)
    counted = Counted()
    counted.request = group.world.Ibarrier()
    group.wait(counted, idle=True)
    return counted.polls


def transports(group):
    names = [collectives.connect(group, [(4, 4)], native=native)[0].name for native in (True, False)]
    with patch.object(collectives, "shared_memory_left", return_value=1 << 20):
        return [*names, collectives.connect(group, [(4, 4)], native=True)[0].name]


def downloads(group, failing_rank=None):
    """Ranks 1 and 2 pretend to be a second host."""
    calls = []

    def fetch(model, revision, *, code):
        calls.append(revision)
        if group.rank == failing_rank:
            raise StartupError("no network")
        return Path("/", group.host, "snapshots", "c0ffee")

    with patch.object(hub, "fetch", fetch), patch.object(group, "host", "second" if group.rank else "first"):
        try:
            return [str(hub.fetch_together(group, "owner/name", "main")), calls]
        except StartupError as error:
            return str(error)


def on_two_hosts(rank, **options):
    """Ranks 1 and 2 pretend to be a second host."""
    with patch("socket.gethostname", return_value="second" if rank else "first"):
        try:
            world = Group(**options)
        except StartupError as error:
            return str(error)
        host, both = world.part([1, 2] if rank else [0]), world.part([2, 0] if rank != 1 else [1])
        return {
            "sealed": [world.is_sealed, host.is_sealed, both.is_sealed],
            "exchange": both.exchange(rank),
            "broadcasts": broadcasts(world),
        }


def with_a_swapped_key(group, folder):
    """The key that reaches rank 0 is not the one that rank 2 has posted."""
    from tprank.parallel.sealing import Handshake, party

    rank = group.rank
    handshake = Handshake(party(rank), folder)
    if rank == 2:
        handshake = Handshake(party(rank))
    if rank == 0:
        refusal = on_two_hosts(rank, handshake=handshake)
        group.exchange([b"", b""])  # a real job would abort; here the others must be let go
        return refusal
    try:
        return on_two_hosts(rank, handshake=handshake)
    except ConnectionError:
        return None


def placements(group):
    mask = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, mask[-1:] if group.rank == 0 else mask[:2])
    placement = place(group, None)
    return {"mask": mask, "cores": placement.cores, "threads": placement.threads, "bound": [*os.sched_getaffinity(0)]}


if __name__ == "__main__":
    group = Group("auto")
    seen = {
        "torch": "torch" in sys.modules,
        "library": group.library,
        "exchange": group.exchange({"rank": group.rank, "text": "é" * 1000 * group.rank}),
        "broadcasts": broadcasts(group),
        "polls": polls_while_rank_0_is_away(group),
        "transports": transports(group),
        "downloads": downloads(group),
        "failed_downloads": [downloads(group, failing_rank) for failing_rank in (0, 1)],
        "placement": placements(group),
        "one_host": [group.is_sealed, "cryptography" in sys.modules],
        "two_hosts": on_two_hosts(group.rank),
        "trusted": on_two_hosts(group.rank, trusted_network=True),
        "half_trusted": on_two_hosts(group.rank, trusted_network=group.rank == 0),
        "swapped_key": with_a_swapped_key(group, Path(sys.argv[1], "handshake")),
    }
    Path(sys.argv[1], f"{group.rank}.json").write_text(json.dumps(seen))
