"""One rank's part in each step. A stage's first rank broadcasts a message, and all of its ranks do what that says."""

import time
from dataclasses import dataclass, field

from tprank.backends.device import Device
from tprank.batch import Batch, Capacity, Outputs
from tprank.kernels.interface import Kernels
from tprank.parallel.group import Group
from tprank.parallel.ring import Ring
from tprank.parallel.topology import Stage
from tprank.worker import messages
from tprank.worker.loader import Shard
from tprank.worker.messages import Command
from tprank.worker.meter import Meter, Meters


@dataclass
class Worker:
    group: Group  # the ranks of its stage
    shard: Shard
    draft: Shard | None
    device: Device
    kernels: Kernels  # for logits on the host
    capacity: Capacity  # the same on every rank
    stages: list[Stage]
    is_last_stage: bool
    ring: Ring | None  # on the first rank of each stage of a pipeline
    meter: Meter = field(default_factory=Meter)

    def lead(self, command: Command, batch: Batch) -> Outputs:
        """On the stage's first rank: have all of them run a batch."""
        if self.group.size > 1:
            self.group.broadcast(messages.encode(batch, command))
        return self.run(command, batch)

    def signal(self, command: Command) -> None:
        """On the stage's first rank: give a command that has no batch."""
        self.group.broadcast(messages.bare(command))
        if command == Command.TICK:
            self.group.barrier(idle=True)

    def meters(self) -> Meters:
        """On the stage's first rank: the meters of all of them."""
        self.signal(Command.METERS)
        return self._exchange_meters()

    def follow(self) -> None:
        """On the other ranks: do what the first says, until it says stop."""
        command = Command.TICK
        while command != Command.STOP:
            message = self.group.receive(idle=command == Command.TICK)
            match command := Command(message[0]):
                case Command.STEP | Command.DRAFT | Command.HEAD:
                    self.run(command, messages.decode(message))
                case Command.METERS:
                    self._exchange_meters()
                case Command.TICK:
                    self.group.barrier(idle=True)

    def run(self, command: Command, batch: Batch) -> Outputs:
        """This rank's share of a step, of a pipeline's LM head, or of a step of the draft model."""
        if command == Command.DRAFT:
            assert self.draft
            return self.draft.runner.step(batch)
        runner, activity = self.shard.runner, self.group.activity
        start, waited_before = time.perf_counter(), activity.wait_seconds
        outputs = runner.step(batch) if command == Command.STEP else runner.finish_step(batch)
        seconds, waited = time.perf_counter() - start, activity.wait_seconds - waited_before
        if command == Command.HEAD:
            self.meter.record_head(seconds, waited)
        else:
            context = sum(batch.positions.item(stop - 1) for stop in batch.starts.tolist()[1:])
            read = self.shard.streamed_bytes + context * self.shard.kv_bytes_per_token
            tiles = len(batch.encoder_shapes) if self.capacity.tiles else 0
            self.meter.record(seconds, waited, read, batch.sequences, len(batch.tokens), tiles)
        return outputs

    def _exchange_meters(self) -> Meters:
        sent, replayed = self.group.activity.bytes_between_hosts, self.shard.runner.backend.replay_seconds
        return self.group.exchange(self.meter.read(sent, replayed))
