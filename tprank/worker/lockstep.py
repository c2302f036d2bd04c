"""One stage's ranks in lockstep: its first rank broadcasts each message, and all do what it says."""

import time

import numpy as np

from tprank.batch import Batch, Floats, Ints, Outputs
from tprank.parallel.group import Group
from tprank.worker import messages
from tprank.worker.loader import Shard
from tprank.worker.messages import Command
from tprank.worker.meter import Meter

_NO_ROWS = np.empty((0, 0), np.float32)


class Lockstep:
    def __init__(self, group: Group, shard: Shard, draft: Shard | None) -> None:
        self.group, self.meter = group, Meter()
        self._shard, self._draft = shard, draft
        self._kv_bytes_per_token = shard.kv_bytes_per_token

    def lead(self, message: Ints) -> Outputs:
        """On the first rank: have the stage do what the message says."""
        self.group.broadcast(message)
        return self.perform(message)

    def follow(self) -> None:
        """On the other ranks: do what the first says, until it says stop."""
        idle = True
        while (message := self.group.receive(idle=idle))[0] != Command.STOP:
            idle = message[0] == Command.TICK
            self.perform(message)

    def perform(self, message: Ints) -> Outputs:
        """This rank's part. The rows that it comes to are whole on the first rank, and valid until the next call."""
        match message[0]:
            case Command.STEP:
                return self.step(messages.decode(message))
            case Command.DRAFT:
                assert self._draft
                return self._draft.runner.run(messages.decode(message))
            case Command.HEAD:
                return self._head(messages.rows_of(message))
            case Command.METERS:
                self._exchange_meters()
            case Command.TICK:
                self.group.barrier(idle=True)
        return _NO_ROWS

    def meters(self) -> list[dict[str, float]]:
        """On the first rank: the meters of the stage's ranks."""
        self.group.broadcast(messages.bare(Command.METERS))
        return self._exchange_meters()

    def _exchange_meters(self) -> list[dict[str, float]]:
        return self.group.exchange(self.meter.read(self.group.activity.bytes_between_hosts))

    def step(self, batch: Batch) -> Outputs:
        start, waited = time.perf_counter(), self.group.activity.wait_seconds
        rows = self._shard.runner.run(batch)
        context = sum(batch.positions.item(stop - 1) for stop in batch.starts.tolist()[1:])
        read = self._shard.streamed_bytes + context * self._kv_bytes_per_token
        self.meter.record(*self._since(start, waited), read, batch.sequences, len(batch.tokens), len(batch.tile_sizes))
        return rows

    def _head(self, hidden: Floats) -> Outputs:
        start, waited = time.perf_counter(), self.group.activity.wait_seconds
        logits = self._shard.runner.run_head(hidden)
        self.meter.record_head(*self._since(start, waited))
        return logits

    def _since(self, start: float, waited: float) -> tuple[float, float]:
        return time.perf_counter() - start, self.group.activity.wait_seconds - waited
