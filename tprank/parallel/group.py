"""The ranks of one MPI job, and the messages between them, which are encrypted if the ranks are on several hosts."""

import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import mpi4py
import msgpack
import numpy as np
from numpy.typing import NDArray

from tprank.batch import Ints
from tprank.errors import StartupError
from tprank.settings import Collectives

if TYPE_CHECKING:
    from tprank.parallel.sealing import GroupKey, Handshake

mpi4py.rc(initialize=False, finalize=True)

from mpi4py import MPI  # noqa: E402  (it would start MPI, but for the line above)

Bytes = NDArray[np.uint8]

Audience = Literal["all", "first", "next"]
"""Who opens a rank's message. Each must open all that the rank seals for that audience, in order."""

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


@cache
def _node() -> list[int]:
    """The world's ranks that MPI finds on this machine. Two machines may have one name, as containers often do."""
    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    ranks = node.Get_group().Translate_ranks(None, MPI.COMM_WORLD.Get_group())
    node.Free()
    return ranks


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
    """MPI's world, or some of its ranks. One thread at a time may call its methods; any may read its attributes.

    A blocking MPI call would spin on a core that another rank may need, so every wait here polls a request instead.

    The ranks of a world on several hosts agree on a key, unless the network is trusted. `handshake` is this rank's
    part in that, if it has posted a public key. What is sent straight through `world` is not encrypted.
    """

    def __init__(
        self,
        collectives: Collectives = "auto",
        world: MPI.Intracomm | None = None,
        activity: Activity | None = None,
        key: "GroupKey | None" = None,
        *,
        trusted_network: bool = False,
        handshake: "Handshake | None" = None,
    ) -> None:
        if not MPI.Is_initialized():
            MPI.Init_thread(MPI.THREAD_SERIALIZED)
        self.collectives = collectives
        self.world = world or MPI.COMM_WORLD
        self.rank = self.world.Get_rank()
        self.size = self.world.Get_size()
        self.host = socket.gethostname()
        self.library = library()
        self.activity = activity or Activity()
        self._key = key
        if world is None:
            self._key = self._agree_on_key(trusted_network, handshake)
        places = [(host, node) for host, node in self.exchange([self.host, _node()[0]])]
        self.hosts: list[str] = [host for host, _ in places]
        self.machines = len(set(places))
        if self.machines == 1:
            self._key = None

    def _agree_on_key(self, trusted_network: bool, handshake: "Handshake | None") -> "GroupKey | None":
        """Rank 0 makes the job's key, and seals it for each other rank."""
        is_spread = len(_node()) < self.size
        hosts, trusting = zip(*self.exchange([self.host, trusted_network]), strict=True)
        if len(set(trusting)) > 1:
            raise StartupError("must be given to every rank, or to none", "trusted_network")
        if trusted_network or not (is_spread or len(set(hosts)) > 1):
            return None
        from tprank.parallel.sealing import GroupKey, Handshake, party

        handshake = handshake or Handshake(party(self.rank))
        publics = self.exchange(handshake.public)
        if self.rank == 0:
            key = GroupKey()
            self.exchange([handshake.seal_for(party(rank), publics[rank], key.secret) for rank in range(1, self.size)])
            return key
        sealed = self.exchange(None)[0][self.rank - 1]
        return GroupKey(handshake.open_from(party(0), publics[0], sealed))

    @staticmethod
    def may_change_threads() -> bool:
        """Whether this MPI library takes calls from another thread than the main one."""
        return MPI.Query_thread() >= MPI.THREAD_SERIALIZED

    @property
    def is_sealed(self) -> bool:
        return self._key is not None

    def part(self, ranks: Sequence[int]) -> "Group":
        """The group of these ranks, in this order. All ranks call it together, and each names a part that it is in."""
        self.barrier()  # the split spins until every rank is there
        world = MPI.Intracomm(self.world.Split(ranks[0], ranks.index(self.rank)))
        return Group(self.collectives, world, self.activity, self._key and self._key.part(ranks[0]))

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

    def seal(self, words: Ints, audience: Audience) -> Ints:
        """This rank's message as it travels. Sealing adds a whole number of words."""
        if self._key is None:
            return words
        return self._key.stream(audience, self.rank).seal(words.view(np.uint8)).view(np.int32)

    def open(self, words: Ints, audience: Audience, sender: int) -> Ints:
        if self._key is None:
            return words
        return self._key.stream(audience, sender).open(words.view(np.uint8)).view(np.int32)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order, after a round trip through msgpack."""
        mine = np.frombuffer(msgpack.packb(value), np.uint8)
        length, lengths = np.array([len(mine)], np.int64), np.empty(self.size, np.int64)
        self.wait(self.world.Iallgather(length, lengths))
        everyone, sizes = np.empty(lengths.sum(), np.uint8), lengths.tolist()
        self.gather(mine, everyone, sizes)
        return [msgpack.unpackb(part.tobytes(), strict_map_key=False) for part in cut(everyone, sizes)]

    def gather(self, mine: Bytes, everyone: Bytes | None, sizes: list[int], *, to_first: bool = False) -> None:
        """Fill `everyone` with the ranks' parts, one after another. With `to_first`, only rank 0 has an `everyone`."""
        start = self.world.Igatherv if to_first else self.world.Iallgatherv
        if self._key is None:
            self.wait(start(mine, None if everyone is None else (everyone, sizes)))
            return
        audience = "first" if to_first else "all"
        sealed = self._key.stream(audience, self.rank).seal(mine)
        if everyone is None:
            self.wait(start(sealed, None))
            return
        sealed_sizes = [self._key.sealed_size(size) for size in sizes]
        arrived = np.empty(sum(sealed_sizes), np.uint8)
        self.wait(start(sealed, (arrived, sealed_sizes)))
        for rank, (part, sealed) in enumerate(zip(cut(everyone, sizes), cut(arrived, sealed_sizes), strict=True)):
            if rank == self.rank:
                part[:] = mine
            else:
                self._key.stream(audience, rank).open(sealed, part)

    def all_gather(self, mine: Bytes, everyone: Bytes) -> None:
        """Parts of one size, in rank order. The time counts as a gather's."""
        start = time.perf_counter()
        self.count_sent(mine.nbytes)
        self.gather(mine.reshape(-1), everyone.reshape(-1), [mine.size] * self.size)
        self.beat(time.perf_counter() - start)

    def broadcast(self, message: Ints) -> None:
        """On rank 0: send `message` to the ranks that wait in `receive`."""
        if self.size == 1:
            return
        framed = np.zeros(max(FIRST_MESSAGE, 1 + len(message)), np.int32)
        framed[0] = len(message)
        framed[1 : 1 + len(message)] = message
        self.count_sent(framed.nbytes)
        self.wait(self.world.Ibcast(self.seal(framed[:FIRST_MESSAGE], "all")))
        if len(framed) > FIRST_MESSAGE:
            self.wait(self.world.Ibcast(self.seal(framed[FIRST_MESSAGE:], "all")))

    def receive(self, *, idle: bool) -> Ints:
        """On the other ranks: rank 0's next broadcast."""
        framed = np.empty(FIRST_MESSAGE, np.int32)
        self._receive_into(framed, idle=idle)
        stop = 1 + int(framed[0])
        if stop > FIRST_MESSAGE:
            framed = np.resize(framed, stop)
            self._receive_into(framed[FIRST_MESSAGE:])
        return framed[1:stop]

    def _receive_into(self, words: Ints, *, idle: bool = False) -> None:
        if self._key is None:
            self.wait(self.world.Ibcast(words), idle=idle)
            return
        sealed = np.empty(self._key.sealed_size(words.nbytes), np.uint8)
        self.wait(self.world.Ibcast(sealed.view(np.int32)), idle=idle)
        self._key.stream("all", 0).open(sealed, words.view(np.uint8))


def cut(data: Bytes, sizes: Sequence[int]) -> list[Bytes]:
    """The consecutive parts of `data` that have these sizes."""
    return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def abort(code: int) -> NoReturn:
    """End every rank now. A normal exit would wait for the others in MPI_Finalize."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        MPI.COMM_WORLD.Abort(code)
    finally:
        os._exit(code)
