"""The ranks of one MPI job, and the messages between them."""

import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import mpi4py
import msgpack
import numpy as np
from numpy.typing import NDArray

from tprank.batch import Ints
from tprank.settings import Collectives

mpi4py.rc(initialize=False, finalize=True)

from mpi4py import MPI  # noqa: E402  (it would start MPI, but for the line above)

EAGER_SECONDS = 0.02
"""How long a wait polls without sleeping: more than rank 0 takes between two steps."""

LONGEST_NAP = 0.005

IDLE_NAP = 0.0125
"""Waking can cost a virtual machine 70 µs. The first step after an idle second waits half a nap, on average."""

SLOW_YIELD, CROWDED_SECONDS, CROWDED_NAP = 0.001, 0.1, 0.00002
"""Beside a busy process a yield gives a whole time slice away. After a slow one, waits nap instead for a while."""

FIRST_MESSAGE = 512
"""Integers in a broadcast's first message. Most decode steps need no second one."""


def library() -> str:
    """The MPI library's name and version, which can be asked before MPI starts."""
    return " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split(",")[0].split())


@dataclass
class Activity:
    """What a rank has done, in all of its groups.

    `beats` counts finished waits and gathers, so it stands still exactly when the job is stuck.
    """

    beats: int = 0
    wait_seconds: float = 0.0  # in gathers
    bytes_between_hosts: int = 0  # that it has sent
    on_beat: Callable[[], None] | None = None
    crowded_until: float = 0.0


class Group:
    """MPI's world, or some of its ranks. Only the main thread may call its methods; any may read its attributes.

    A blocking MPI call would spin on a core that another rank may need, so every wait here polls a request instead.
    """

    def __init__(
        self, collectives: Collectives = "auto", world: MPI.Intracomm | None = None, activity: Activity | None = None
    ) -> None:
        if not MPI.Is_initialized():
            MPI.Init_thread(MPI.THREAD_FUNNELED)
        self.collectives = collectives
        self.world = world or MPI.COMM_WORLD
        self.rank = self.world.Get_rank()
        self.size = self.world.Get_size()
        self.host = socket.gethostname()
        self.library = library()
        self.activity = activity or Activity()
        self.hosts: list[str] = self.exchange(self.host)

    def part(self, ranks: Sequence[int]) -> "Group":
        """The group of these ranks, in this order. All ranks call it together, and each names a part that it is in."""
        self.barrier()  # the split spins until every rank is there
        return Group(self.collectives, MPI.Intracomm(self.world.Split(ranks[0], ranks.index(self.rank))), self.activity)

    def by_host(self) -> "Group":
        """The same ranks, with each host's next to each other."""
        return self.part(sorted(range(self.size), key=lambda rank: self.hosts.index(self.hosts[rank])))

    def wait(self, request: MPI.Request, *, idle: bool = False) -> float:
        return self.wait_until(request.Test, idle=idle)

    def wait_until(self, is_done: Callable[[], bool], *, idle: bool = False) -> float:
        """Poll, and return the seconds that it took.

        It yields the core at first, then takes naps that grow with the wait, so they add at most a twentieth to it. An
        `idle` wait takes long naps from the start.
        """
        start = time.perf_counter()
        while not is_done():
            waited = time.perf_counter() - start
            if idle or waited > EAGER_SECONDS:
                time.sleep(IDLE_NAP if idle else min(LONGEST_NAP, waited / 20))
                # A collective moves on by one round a poll, and each round shouldn't cost a nap.
                if is_done() or is_done():
                    break
            elif start < self.activity.crowded_until:
                time.sleep(CROWDED_NAP)
            else:
                os.sched_yield()
                if (now := time.perf_counter()) - start - waited > SLOW_YIELD:
                    self.activity.crowded_until = now + CROWDED_SECONDS
        self.beat()
        return time.perf_counter() - start

    def beat(self, waited: float = 0.0) -> None:
        """Count progress, and the seconds that it spent in gathers."""
        activity = self.activity
        activity.wait_seconds += waited
        activity.beats += 1
        if activity.on_beat:
            activity.on_beat()

    def count_sent(self, size: int, ranks: Sequence[int] | None = None) -> None:
        """Count the bytes that go to these ranks, by default all, if they are on other hosts."""
        hosts = self.hosts if ranks is None else [self.hosts[rank] for rank in ranks]
        self.activity.bytes_between_hosts += size * (len(hosts) - hosts.count(self.host))

    def barrier(self, *, idle: bool = False) -> None:
        self.wait(self.world.Ibarrier(), idle=idle)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order, after a round trip through msgpack."""
        mine = np.frombuffer(msgpack.packb(value), np.uint8)
        length, lengths = np.array([len(mine)], np.int64), np.empty(self.size, np.int64)
        self.wait(self.world.Iallgather(length, lengths))
        everyone = np.empty(lengths.sum(), np.uint8)
        self.wait(self.world.Iallgatherv(mine, (everyone, lengths.tolist())))
        parts = np.split(everyone, lengths.cumsum()[:-1])
        return [msgpack.unpackb(part.tobytes(), strict_map_key=False) for part in parts]

    def all_gather(self, mine: NDArray[np.uint8], everyone: NDArray[np.uint8]) -> None:
        """Parts of one size, in rank order. The time counts as a gather's."""
        self.count_sent(mine.nbytes)
        self.beat(self.wait(self.world.Iallgather(mine, everyone)))

    def broadcast(self, message: Ints) -> None:
        """On rank 0: send `message` to the ranks that wait in `receive`."""
        if self.size == 1:
            return
        framed = np.zeros(max(FIRST_MESSAGE, 1 + len(message)), np.int32)
        framed[0] = len(message)
        framed[1 : 1 + len(message)] = message
        self.count_sent(framed.nbytes)
        self.wait(self.world.Ibcast(framed[:FIRST_MESSAGE]))
        if len(framed) > FIRST_MESSAGE:
            self.wait(self.world.Ibcast(framed[FIRST_MESSAGE:]))

    def receive(self, *, idle: bool) -> Ints:
        """On the other ranks: rank 0's next broadcast."""
        framed = np.empty(FIRST_MESSAGE, np.int32)
        self.wait(self.world.Ibcast(framed), idle=idle)
        stop = 1 + int(framed[0])
        if stop > FIRST_MESSAGE:
            framed = np.resize(framed, stop)
            self.wait(self.world.Ibcast(framed[FIRST_MESSAGE:]))
        return framed[1:stop]

    def abort(self, code: int) -> NoReturn:
        """End every rank now. A normal exit would wait for the others in MPI_Finalize."""
        try:
            sys.stdout.flush()
            sys.stderr.flush()
            MPI.COMM_WORLD.Abort(code)
        finally:
            os._exit(code)
