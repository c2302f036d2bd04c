"""One rank's shard of the model, and the loop that keeps all ranks in step."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tprank.backends.torch import gpus
from tprank.batch import Batch, Capacity, Floats
from tprank.engine.logits import NUMPY, LogitKernels
from tprank.engine.sampler import Results, RowNeed, reduce_rows
from tprank.engine.speculation.draft_model import DraftModel
from tprank.kernels import dispatch
from tprank.models.omissions import omissions
from tprank.models.registry import declare
from tprank.parallel.group import Group
from tprank.parallel.placement import Placement
from tprank.settings import Settings, Weights
from tprank.version import __version__
from tprank.worker import messages, startup
from tprank.worker.loader import Loader
from tprank.worker.messages import Command

logger = logging.getLogger(__name__)

SHARED_SETTINGS = {
    *("weights", "activations", "kv_dtype", "draft_weights", "max_context", "max_batch_tokens", "kv_cache_tokens"),
    *("collectives", "device"),
}

_DRAFT_OVERHEAD = 1.5
"""A draft model's step over what its bytes alone would take: its kernels are short, and Python lies between steps."""


class Worker:
    """All ranks build one together. Then rank 0's is the engine's executor, while the others are in `follow`.

    `capacity` is the same on every rank. `progress(done, total)` is called as layers load.
    """

    def __init__(
        self,
        group: Group,
        folder: Path,
        settings: Settings,
        placement: Placement,
        progress: Callable[[int, int], None],
        draft_folder: Path | None = None,
    ) -> None:
        self._group = group
        startup.require_same(group, "tprank version", __version__)
        startup.require_same(group, "options", settings.model_dump(include=SHARED_SETTINGS))
        loader = Loader(group, settings, placement)
        self._logit_kernels: LogitKernels = loader.kernels or NUMPY

        family, checkpoint, blueprint = declare(folder, settings.trust_remote_code)
        startup.require_same(group, "checkpoint", checkpoint.fingerprint())
        for omission in omissions(checkpoint, blueprint, settings.trust_remote_code) if group.rank == 0 else ():
            logger.warning("%s", omission)
        capacity = loader.capacity(blueprint)
        declared = loader.declare_draft(draft_folder, blueprint.kind, capacity) if draft_folder else None
        with gpus.loading(loader.device):
            self._shard = shard = loader.load(blueprint, capacity, settings.weights, progress)
            # Rounding a draft model changes no answer, and its steps are quicker.
            rounded: Weights = settings.draft_weights or ("int8" if loader.kernels else "auto")
            self._draft = loader.load(*declared, rounded, lambda *_: None) if declared else None
            loader.allocate_caches(shard, self._draft)
            self.capacity, share = shard.runner.capacity, shard.runner.model.share
            self._kv_bytes_per_token = shard.kv_bytes_per_token
            self._meter = Meter()
            self._meters: list[dict[str, float]] | None = None
            self._step(_first_token(self.capacity))  # it does little but read the weights, and so finds the bandwidth

        used = ["auto", shard.activations, *([self._draft.activations] if self._draft else [])]
        if settings.activations not in used and group.rank == 0:
            logger.warning(
                "--activations is for bfloat16 weights on the native kernels; these %s weights multiply %s",
                *(shard.weights, shard.activations),
            )
        mine = {
            "rank": group.rank,
            "host": group.host,
            "pid": os.getpid(),
            "device": str(loader.device),
            "kernels": loader.kernels_name,
            "threads": placement.threads,
            "cores": placement.cores,
            "heads": [share.heads.start, share.heads.stop],
            "kv_heads": [share.kv_heads.start, share.kv_heads.stop],
            "weight_bytes": shard.weight_bytes + (self._draft.weight_bytes if self._draft else 0),
            "kv_bytes_per_token": shard.kv_bytes_per_token_with(self._draft),
        }
        self.description: dict[str, Any] = {
            "family": family,
            "kind": blueprint.kind,
            "path": blueprint.path,
            "sharded_share": blueprint.sharded_share,
            "device": loader.device.type,
            "kernels": loader.kernels_name,
            "rounding": dispatch.digest(loader.kernels)[:12] if isinstance(loader.kernels, ModuleType) else "torch",
            "weights": shard.weights,
            "activations": shard.activations,
            "draft_weights": self._draft.weights if self._draft else None,
            "kv_dtype": shard.kv_dtype,
            "collectives": shard.transport,
            "ranks": group.exchange(mine),
        }

    def draft_model(self) -> DraftModel | None:
        if self._draft is None:
            return None
        cost = _DRAFT_OVERHEAD * self._draft.streamed_bytes / max(1, self._shard.streamed_bytes)
        if cost > 0.4:
            logger.warning("the draft model is too large beside this one to save much time, and will seldom be asked")
        return DraftModel(self._run_draft, self._draft.runner.capacity, cost)

    def submit(self, batch: Batch, needs: list[RowNeed]) -> None:
        """Broadcast a step, which the other ranks begin at once. Only `collect` may follow."""
        self._meters = None
        self._submitted = self._broadcast(batch, self.capacity, Command.STEP), needs

    def collect(self) -> Results:
        """Do rank 0's share of the submitted step. A sequence that overflowed a float16 cache harms no other."""
        batch, needs = self._submitted
        return reduce_rows(self._step(batch), needs, self._logit_kernels)

    def _run_draft(self, batch: Batch, needs: list[RowNeed]) -> Results:
        """A whole step of the draft model. Models of one family may pad their vocabularies differently."""
        assert self._draft
        runner, width = self._draft.runner, self.capacity.vocab_size
        logits = runner.run(self._broadcast(batch, runner.capacity, Command.DRAFT))[:, :width]
        if missing := width - logits.shape[1]:
            logits = np.pad(logits, ((0, 0), (0, missing)), constant_values=-np.inf)
        return reduce_rows(logits, needs, self._logit_kernels)

    def _broadcast(self, batch: Batch, capacity: Capacity, command: Command) -> Batch:
        """Returns the batch as the other ranks get it."""
        messages.check(batch, capacity)
        message = messages.encode(batch, command)
        self._group.broadcast(message)
        return messages.decode(message)

    def tick(self) -> None:
        """Show that every rank is alive: it returns only once all have answered."""
        self._group.broadcast(np.array([Command.TICK], np.int32))
        self._group.barrier(idle=True)

    def meters(self) -> list[dict[str, float]]:
        """Every rank's meter."""
        if self._meters is None:
            self._group.broadcast(np.array([Command.METERS], np.int32))
            self._meters = self._group.exchange(self._meter.read())
        return self._meters

    def stop(self) -> None:
        """Make `follow` return on the other ranks."""
        self._group.broadcast(np.array([Command.STOP], np.int32))

    def follow(self) -> None:
        """Do what rank 0 says, until it says stop."""
        idle = True
        while (message := self._group.receive(idle=idle))[0] != Command.STOP:
            idle = message[0] == Command.TICK
            if idle:
                self._group.barrier(idle=True)
            elif message[0] == Command.METERS:
                self._group.exchange(self._meter.read())
            elif message[0] == Command.DRAFT:
                assert self._draft
                self._draft.runner.run(messages.decode(message))
            else:
                self._step(messages.decode(message))

    def _step(self, batch: Batch) -> Floats:
        start, waited = time.perf_counter(), self._group.wait_seconds
        logits = self._shard.runner.run(batch)
        context = sum(batch.positions.item(stop - 1) for stop in batch.starts.tolist()[1:])
        read = self._shard.streamed_bytes + context * self._kv_bytes_per_token
        seconds, waited = time.perf_counter() - start, self._group.wait_seconds - waited
        self._meter.record(seconds, waited, read, batch.sequences, len(batch.tokens))
        return logits


def _first_token(capacity: Capacity) -> Batch:
    zero, starts = np.zeros(1, np.int32), np.arange(2, dtype=np.int32)
    source = (zero[None], zero + 1, zero, starts) if capacity.max_source_tokens else ()
    tables = np.arange(len(capacity.cache_groups), dtype=np.int32)[:, None]
    return Batch(zero, zero, starts, tables, np.zeros((0, 2), np.int32), zero, *source)


HALF_LIFE_SECONDS = 5.0
"""The half-life of a meter's recent figures. Only time in steps counts, so they hold while the server is idle."""


@dataclass
class Meter:
    """Where one rank's time goes."""

    compute_seconds: float = 0.0
    wait_seconds: float = 0.0
    peak_gb_per_second: float = 0.0
    _steps: float = 0.0
    _sequences: float = 0.0
    _rows: float = 0.0
    _bytes: float = 0.0
    _compute: float = 0.0
    _wait: float = 0.0

    def record(self, seconds: float, waited: float, bytes_read: float, sequences: int, rows: int) -> None:
        computed = max(seconds - waited, 1e-9)
        self.compute_seconds += computed
        self.wait_seconds += waited
        self.peak_gb_per_second = max(self.peak_gb_per_second, bytes_read / computed / 1e9)
        kept = 0.5 ** (seconds / HALF_LIFE_SECONDS)
        self._steps = kept * self._steps + 1
        self._sequences = kept * self._sequences + sequences
        self._rows = kept * self._rows + rows
        self._bytes = kept * self._bytes + bytes_read
        self._compute = kept * self._compute + computed
        self._wait = kept * self._wait + waited

    def read(self) -> dict[str, float]:
        """Totals since the start, and means over the recent steps."""
        steps, seconds = self._steps or 1, (self._compute + self._wait) or 1
        return {
            "compute_seconds": self.compute_seconds,
            "wait_seconds": self.wait_seconds,
            "wait_share": self._wait / seconds,
            "gb_per_second": self._bytes / seconds / 1e9,
            "peak_gb_per_second": self.peak_gb_per_second,
            "mean_batch_size": self._sequences / steps,
            "mean_batch_tokens": self._rows / steps,
        }
