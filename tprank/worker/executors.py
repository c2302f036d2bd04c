"""How rank 0 runs a step: on a single stage, or round a pipeline, whose other stages `relay` it."""

import time
from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np

from tprank.batch import Floats, Ints, Outputs, nothing
from tprank.parallel.ring import Ring
from tprank.worker import messages
from tprank.worker.lockstep import Lockstep
from tprank.worker.messages import Command

Meters = list[dict[str, float]]

METER_SECONDS = 0.5
"""How often a busy pipeline's meters are read. Reading them only when asked would drain it."""


class SingleStage:
    def __init__(self, stage: Lockstep) -> None:
        self._stage = stage
        self._meters: Meters | None = None

    def submit(self, step: Ints) -> None:
        """The other ranks begin at once, and rank 0 in `collect`, which must come next."""
        self._meters, self._step = None, step
        self._stage.group.broadcast(step)

    def is_done(self) -> bool:
        return True

    def collect(self) -> Outputs:
        return self._stage.perform(self._step)

    def run_here(self, message: Ints) -> Outputs:
        return self._stage.lead(message)

    def tick(self) -> None:
        self._stage.lead(messages.bare(Command.TICK))

    def meters(self) -> Meters:
        self._meters = self._meters or self._stage.meters()
        return self._meters

    def stop(self) -> None:
        self._stage.lead(messages.bare(Command.STOP))


class Pipeline:
    """A step passes through the stages, and its final rows come back for the LM head, so logits never travel."""

    def __init__(self, stage: Lockstep, ring: Ring) -> None:
        self._stage, self._ring = stage, ring
        self._submitted: deque[float] = deque()  # when each step in flight was
        self._returned: deque[tuple[Ints, float]] = deque()  # each with its seconds between stages
        self._away = 0  # messages
        self._meters: Meters = []
        self._metered = self._collected = 0.0

    def submit(self, step: Ints) -> None:
        self._submitted.append(now := time.perf_counter())
        self._send(_passed_on(step, self.run_here(step)[:]))
        if now - self._metered > METER_SECONDS:
            self._ask_for_meters()

    def is_done(self) -> bool:
        while not self._returned and self._receive(block=False):
            pass
        return bool(self._returned)

    def collect(self) -> Outputs:
        while not self._returned:
            self._receive()
        message, transit = self._returned.popleft()
        logits = self.run_here(message) if len(rows := messages.rows_of(message)) else rows
        since, self._collected = max(self._collected, self._submitted.popleft()), time.perf_counter()
        self._stage.meter.record_trip(self._collected - since, transit)
        return logits

    def run_here(self, message: Ints) -> Outputs:
        """Runs a step on the first stage alone."""
        with self._ring.working():
            return self._stage.lead(message)

    def tick(self) -> None:
        self._stage.lead(message := messages.bare(Command.TICK))
        self._send(message)
        self._drain(idle=True)

    def meters(self) -> Meters:
        """Stage by stage. While steps are in flight, as they were last read."""
        if not (self._submitted and self._meters):
            self._ask_for_meters()
            self._drain()
        return self._meters

    def stop(self) -> None:
        self._drain()
        self._send(message := messages.bare(Command.STOP))
        self._ring.close()
        self._drain()
        self._stage.lead(message)

    def _ask_for_meters(self) -> None:
        self._metered = time.perf_counter()
        self._send(messages.with_meters(self._stage.meters()))

    def _send(self, message: Ints) -> None:
        self._away += 1
        self._ring.send(message)

    def _drain(self, *, idle: bool = False) -> None:
        while self._away:
            self._receive(idle=idle)

    def _receive(self, *, idle: bool = False, block: bool = True) -> bool:
        if (message := self._ring.receive(partial(_pulse, self._stage), idle=idle, block=block)) is None:
            return False
        self._away -= 1
        if message[0] == Command.HEAD:
            self._returned.append((message, self._ring.transit_seconds))
        elif message[0] == Command.METERS:
            self._meters = messages.meters_of(message)
        return True


def relay(stage: Lockstep, ring: Ring, *, is_last: bool) -> None:
    """On a later stage's first rank: do what comes round the ring and pass it on, until that is the word to stop."""
    command = Command.TICK
    while command != Command.STOP:
        message = ring.receive(partial(_pulse, stage), idle=command == Command.TICK)
        assert message is not None
        command = Command(message[0])
        if command == Command.STEP:
            with ring.working():
                rows = stage.lead(message)[:]
            message = messages.with_rows(rows) if is_last else _passed_on(message, rows)
        elif command == Command.METERS:
            message = messages.with_meters(messages.meters_of(message) + stage.meters())
        else:
            stage.lead(message)
        ring.send(message)
    ring.close()


def _pulse(stage: Lockstep) -> None:
    stage.lead(messages.bare(Command.PULSE))


def _passed_on(step: Ints, residual: Floats) -> Ints:
    batch = messages.decode(step)
    without_tiles = replace(batch, tiles=nothing(), tile_sizes=nothing(), feature_slots=nothing())
    return messages.encode(replace(without_tiles, hidden=residual.view(np.int32)))
