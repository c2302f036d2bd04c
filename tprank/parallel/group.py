"""The ranks of one MPI job, and the messages between them."""

import os
import socket
import sys
import time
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

SLOW_YIELD, CROWDED_SECONDS, CROWDED_NAP = 0.001, 0.1, 0.00002
"""Beside a busy process a yield gives a whole time slice away. After a slow one, waits nap instead for a while."""

FIRST_MESSAGE = 512
"""Integers in a broadcast's first message. Most decode steps need no second one."""


def library() -> str:
    """The MPI library's name and version, which can be asked before MPI starts."""
    return " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split(",")[0].split())


class Group:
    """MPI's world. Only the main thread may call its methods; any thread may read its attributes.

    A blocking MPI call would spin on a core that another rank may need, so every wait here polls a request instead.
    `beats` counts finished waits, so it stands still exactly when the job is stuck. `wait_seconds` is the time spent in
    gathers.
    """

    def __init__(self, collectives: Collectives = "auto") -> None:
        if not MPI.Is_initialized():
            MPI.Init_thread(MPI.THREAD_FUNNELED)
        self.collectives = collectives
        self.world = MPI.COMM_WORLD
        self.rank = self.world.Get_rank()
        self.size = self.world.Get_size()
        self.host = socket.gethostname()
        self.library = library()
        self.beats = 0
        self.wait_seconds = 0.0
        self._crowded_until = 0.0

    def wait(self, request: MPI.Request, *, idle: bool = False) -> float:
        """Wait for `request`, and return the seconds that it took.

        It yields the core at first, then takes naps that grow with the wait, so they add at most a tenth to it. An
        `idle` wait takes the longest naps from the start.
        """
        start = time.perf_counter()
        while not request.Test():
            waited = time.perf_counter() - start
            if idle or waited > EAGER_SECONDS:
                time.sleep(LONGEST_NAP if idle else min(LONGEST_NAP, waited / 20))
                # A collective moves on by one stage a poll, and each stage shouldn't cost a nap.
                if request.Test() or request.Test():
                    break
            elif start < self._crowded_until:
                time.sleep(CROWDED_NAP)
            else:
                os.sched_yield()
                if (now := time.perf_counter()) - start - waited > SLOW_YIELD:
                    self._crowded_until = now + CROWDED_SECONDS
        self.beats += 1
        return time.perf_counter() - start

    def beat(self, waited: float = 0.0) -> None:
        """Count progress that was made outside MPI, and the seconds that it spent in gathers."""
        self.wait_seconds += waited
        self.beats += 1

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
        self.wait_seconds += self.wait(self.world.Iallgather(mine, everyone))

    def broadcast(self, message: Ints) -> None:
        """On rank 0: send `message` to the ranks that wait in `receive`."""
        framed = np.zeros(max(FIRST_MESSAGE, 1 + len(message)), np.int32)
        framed[0] = len(message)
        framed[1 : 1 + len(message)] = message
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
            self.world.Abort(code)
        finally:
            os._exit(code)
