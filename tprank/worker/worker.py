"""One rank's shard of the model, and the loop that keeps all ranks in step."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tprank.backends.interface import Backend
from tprank.backends.native import NativeBackend, Recorder
from tprank.backends.torch import gpus
from tprank.backends.torch.backend import TorchBackend
from tprank.batch import Batch, Capacity, Floats
from tprank.engine.sampler import Results, RowNeed, exponentiate_in_numpy, reduce_rows
from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.kernels.interface import Kernels
from tprank.layers.context import ParallelContext
from tprank.models.blueprint import Blueprint
from tprank.models.omissions import omissions
from tprank.models.registry import declare
from tprank.models.runtime.model_runner import ModelRunner, capacity_of
from tprank.parallel.collectives import SharedMemory, connect
from tprank.parallel.group import Group
from tprank.parallel.placement import Placement
from tprank.settings import Settings
from tprank.version import __version__
from tprank.worker import messages, startup
from tprank.worker.messages import Command

logger = logging.getLogger(__name__)

DEFAULT_BATCH_TOKENS = 256
"""A step's rows: enough for the matmul's full speed. More would only make streams wait longer for a prompt."""

GPU_BATCH_TOKENS = 2048

SHARED_SETTINGS = {"weights", "kv_dtype", "max_context", "max_batch_tokens", "kv_cache_tokens", "collectives", "device"}


class Worker:
    """All ranks build one together. Then rank 0's is the engine's executor, while the others are in `follow`.

    `capacity` is the same on every rank. `progress(done, total)` is called as layers load.
    """

    def __init__(
        self, group: Group, folder: Path, settings: Settings, placement: Placement, progress: Callable[[int, int], None]
    ) -> None:
        self._group = group
        startup.require_same(group, "tprank version", __version__)
        startup.require_same(group, "options", settings.model_dump(include=SHARED_SETTINGS))
        device = gpus.take_gpu(placement.local_rank) if settings.device == "cuda" else startup.CPU
        if settings.device == "auto" and group.rank == 0 and gpus.has_idle_gpu():
            logger.warning("this host has a GPU, which stays idle without --device cuda (experimental)")
        kernels_name = startup.choose_kernels(group, settings)

        family, checkpoint, blueprint = declare(folder, settings.trust_remote_code)
        startup.require_same(group, "checkpoint", checkpoint.fingerprint())
        for omission in omissions(checkpoint, blueprint, settings.trust_remote_code) if group.rank == 0 else ():
            logger.warning("%s", omission)
        capacity = _capacity(blueprint, settings)
        sizes = startup.weight_bytes(blueprint, settings)
        startup.require_memory(group, sizes.total() // group.size + 4 * blueprint.other_weights, device)
        weights = startup.weights_name(sizes, settings)
        dtype = gpus.compute_dtype(device, weights, blueprint.outgrows_float16)
        kernels = None if kernels_name == dispatch.TORCH else dispatch.start(kernels_name, placement.threads)
        backend = _backend(kernels, device, dtype, settings, placement.threads)
        self._exponentiate = kernels.exponentiate if kernels else exponentiate_in_numpy

        default_kv_dtype = "float16" if device == startup.CPU and weights != "float32" else str(dtype)
        kv_dtype = default_kv_dtype.removeprefix("torch.") if settings.kv_dtype == "auto" else settings.kv_dtype
        buffer_rows, loaded = blueprint.buffers(capacity), count(1)
        with gpus.loading(device):
            collectives, buffers = connect(
                group,
                [(rows, width) for (_, width), rows in buffer_rows.items()],
                native=all(group.exchange(bool(dispatch.native_sets()))),
                like=None if kernels else backend.empty(0, 0),
                shares_gpu=startup.shares_gpu(group, device),
            )
            all_in_c = isinstance(kernels, ModuleType) and (group.size == 1 or isinstance(collectives, SharedMemory))
            if all_in_c and isinstance(backend, NativeBackend):
                backend.recorder = Recorder(group.beat)
            gathered = dict(zip(buffer_rows, buffers, strict=True))
            ctx = ParallelContext(
                *(group.rank, group.size, backend, collectives, gathered, settings.weights, capacity),
                on_layer=lambda: progress(next(loaded), blueprint.layers),
            )
            self._runner = runner = ModelRunner(blueprint, ctx)
            self._kv_bytes_per_token, blocks = runner.kv_bytes_per_token(kv_dtype), 0
            if groups := len(capacity.cache_groups):
                replicas = placement.replicas if device == startup.CPU else gpus.sharers(placement.replicas, group.size)
                blocks = startup.cache_blocks(
                    group, self._kv_bytes_per_token, settings.kv_cache_tokens, replicas, device, groups
                )
            runner.allocate_cache(blocks, kv_dtype)
            self.capacity, share = runner.capacity, runner.model.share
            self._meter = Meter()
            self._meters: list[dict[str, float]] | None = None
            self._streamed_bytes = backend.weight_bytes * blueprint.streamed_share
            self._step(_first_token(self.capacity))  # it does little but read the weights, and so finds the bandwidth

        mine = {
            "rank": group.rank,
            "host": group.host,
            "pid": os.getpid(),
            "device": str(device),
            "kernels": kernels_name,
            "threads": placement.threads,
            "cores": placement.cores,
            "heads": [share.heads.start, share.heads.stop],
            "kv_heads": [share.kv_heads.start, share.kv_heads.stop],
            "weight_bytes": backend.weight_bytes,
            "kv_bytes_per_token": self._kv_bytes_per_token,
        }
        self.description: dict[str, Any] = {
            "family": family,
            "kind": blueprint.kind,
            "path": blueprint.path,
            "sharded_share": blueprint.sharded_share,
            "device": device.type,
            "kernels": kernels_name,
            "weights": weights,
            "kv_dtype": kv_dtype,
            "collectives": collectives.name,
            "ranks": group.exchange(mine),
        }

    def submit(self, batch: Batch, needs: list[RowNeed]) -> None:
        """Broadcast a step, which the other ranks begin at once. Only `collect` may follow."""
        messages.check(batch, self.capacity)
        self._meters = None
        message = messages.encode(batch)
        self._group.broadcast(message)
        self._submitted = messages.decode(message), needs

    def collect(self) -> Results:
        """Do rank 0's share of the submitted step. A sequence that overflowed a float16 cache harms no other."""
        batch, needs = self._submitted
        return reduce_rows(self._step(batch), needs, self._exponentiate)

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
            else:
                self._step(messages.decode(message))

    def _step(self, batch: Batch) -> Floats:
        start, waited = time.perf_counter(), self._group.wait_seconds
        logits = self._runner.run(batch)
        context = int(batch.positions[batch.starts[1:] - 1].sum())
        read = self._streamed_bytes + context * self._kv_bytes_per_token
        seconds, waited = time.perf_counter() - start, self._group.wait_seconds - waited
        self._meter.record(seconds, waited, read, batch.sequences, len(batch.tokens))
        return logits


def _backend(
    kernels: Kernels | None, device: torch.device, dtype: torch.dtype, settings: Settings, threads: int
) -> Backend[Any]:
    if kernels:
        return NativeBackend(kernels, settings.weights)
    rounder = dispatch.rounder()
    torch.set_num_threads(threads)
    return TorchBackend(device, dtype, settings.weights, rounder)


def _capacity(blueprint: Blueprint, settings: Settings) -> Capacity:
    """What the workers can take, with no cache yet."""
    max_context = settings.max_context or blueprint.max_context
    if max_context > blueprint.context_limit:
        raise StartupError(f"--max-context is {max_context}, but this model's limit is {blueprint.context_limit}")
    rows = settings.max_batch_tokens or (GPU_BATCH_TOKENS if settings.device == "cuda" else DEFAULT_BATCH_TOKENS)
    return capacity_of(blueprint, max_context, rows)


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
