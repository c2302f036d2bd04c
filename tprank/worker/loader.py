"""Loading one rank's shard of a model, and of its draft model. All ranks do it together."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from tprank.backends.device import CPU, has_idle_gpu, take_device
from tprank.backends.interface import Backend
from tprank.backends.native.backend import NativeBackend
from tprank.backends.native.micro_batches import MicroBatcher
from tprank.backends.native.recorder import Recorder
from tprank.batch import Capacity
from tprank.engine.speculation.ngram import MOST_SEQUENCES
from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.layers.context import PRECISE, BufferRows, ParallelContext
from tprank.models.blueprint import Blueprint, weights_read
from tprank.models.runtime.model_runner import ModelRunner, capacity_of, gathered_buffers
from tprank.parallel.collectives import SharedMemory, connect
from tprank.parallel.group import Group
from tprank.parallel.interface import Collectives
from tprank.parallel.placement import Placement
from tprank.settings import Settings, Weights, about_draft
from tprank.worker import startup
from tprank.worker.triton_choice import choose_triton, uncovered
from tprank.worker.warm_up import compile_and_record

if TYPE_CHECKING:
    from tprank.backends.triton.self_check import Checked

logger = logging.getLogger(__name__)

TRITON = "triton"


@dataclass(frozen=True)
class Shard:
    """One rank's part of a model, with its weights but no KV cache yet."""

    runner: ModelRunner
    kernels: str
    rounding: str  # the same wherever results have the same bits
    weights: str  # the name of their format
    activations: str
    kv_dtype: str
    transport: str
    weight_bytes: int
    streamed_bytes: float  # those that a step reads

    @cached_property
    def kv_bytes_per_token(self) -> int:
        return self.runner.kv_bytes_per_token(self.kv_dtype)

    def kv_bytes_per_token_with(self, draft: "Shard | None") -> int:
        """A draft model's cache has a block in each of its groups for every block of the target's."""
        return self.kv_bytes_per_token + (
            len(self.runner.capacity.cache_groups) * draft.kv_bytes_per_token if draft else 0
        )


def mtp_shard(target: Shard, blueprint: Blueprint) -> Shard:
    """The multi-token prediction head that was loaded with the target, as a draft model."""
    assert blueprint.mtp
    assert blueprint.lm_head
    read = weights_read([*blueprint.mtp.matrices(), blueprint.lm_head], blueprint.mtp.transformer.read_shares)
    streamed = target.weight_bytes * read / weights_read(blueprint.matrices, {})
    return replace(target, runner=target.runner.of_mtp_head(), weight_bytes=0, streamed_bytes=streamed)


class Part(NamedTuple):
    """What a stage is to load of a model."""

    whole: Blueprint
    blueprint: Blueprint | None
    capacity: Capacity
    weights: Weights
    is_draft: bool = False
    has_mtp: bool = False  # its multi-token prediction head is loaded with it


class Loader:
    def __init__(self, group: Group, settings: Settings, placement: Placement) -> None:
        self._group, self._settings, self._placement = group, settings, placement
        self.device = take_device(settings.device, placement.local_rank)
        if settings.device == "auto" and group.rank == 0 and has_idle_gpu():
            logger.warning("this host has a GPU, which stays idle without --device cuda (experimental)")
        self._kernels_name = name = startup.choose_kernels(group, settings)
        self.kernels = None if name == dispatch.TORCH else dispatch.start(name, placement.threads)
        self.host_kernels = self.kernels or dispatch.rounder()  # beside torch, they quantise weights and read logits
        if self.kernels is None:
            import torch

            torch.set_num_threads(placement.threads)

    @property
    def has_micro_batches(self) -> bool:
        """Whether the threads can each take whole texts through an encoder."""
        return isinstance(self.kernels, ModuleType) and self._group.size == 1

    def capacity(self, blueprint: Blueprint) -> Capacity:
        """What the workers can take, with no cache yet."""
        settings = self._settings
        max_context = settings.max_context or blueprint.max_context
        if max_context > blueprint.context_limit:
            raise StartupError(f"--max-context is {max_context}, but this model's limit is {blueprint.context_limit}")
        budgets, read = self.device.budgets, weights_read(blueprint.matrices, blueprint.read_shares)
        default_rows = budgets.batch_tokens
        if blueprint.kind == "encoder":
            default_rows = budgets.encoder_tokens(read, self._placement.threads if self.has_micro_batches else 1)
        rows = settings.max_batch_tokens or default_rows
        capacity = capacity_of(blueprint, max_context, rows, settings.max_image_pixels, budgets)
        if settings.max_image_pixels and not capacity.tiles:
            raise StartupError("has no use with this model, which takes no images", "max_image_pixels")
        return replace(capacity, stages=settings.stages)

    def load(
        self, stage: Group, shares: tuple[float, ...], part: Part, progress: Callable[[int, int], None]
    ) -> Shard | None:
        """This rank's shard of its stage's part of a model, if the stage has one."""
        whole, blueprint, capacity, wanted, is_draft, has_mtp = part
        group, device, kernels = self._group, self.device, self.kernels
        size = startup.weight_bytes(blueprint, wanted, packed=bool(kernels)).total() if blueprint else 0
        need = shares[stage.rank] * size
        startup.require_memory(
            group, int(need) + 4 * (blueprint.other_weights if blueprint else 0), device, has_mtp=has_mtp
        )
        weights = startup.weights_name(startup.weight_bytes(whole, wanted), wanted)
        activations = dtype = device.compute_dtype(weights, whole.outgrows_float16)
        if device == CPU:
            activations = startup.choose_activations(self._settings.activations, self._kernels_name, weights)
        kv_dtype = self._kv_dtype(part, weights, activations)
        triton = None
        if self._settings.may_use_triton:
            lack = uncovered(whole, capacity, wanted)
            triton = choose_triton(group, self._settings, device, whole, lack, dtype, kv_dtype, is_draft=is_draft)
        if blueprint is None:
            return None
        backend = self._backend(wanted, activations, dtype, kv_dtype, triton)
        collectives, buffers = self._connect(stage, backend, gathered_buffers(blueprint, capacity), dtype)
        self._allow_recording(stage, backend, collectives)
        loaded = count(1)
        ctx = ParallelContext(
            *(stage.rank, shares, backend, collectives, buffers, wanted, capacity),
            on_layer=lambda: progress(next(loaded), blueprint.layers),
        )
        runner = ModelRunner(blueprint, ctx)
        name, rounding = self._kernels_name, dispatch.TORCH
        if triton:
            name, rounding = TRITON, triton.digest[:12]
        elif isinstance(kernels, ModuleType):
            rounding = dispatch.digest(kernels)[:12]
        size = backend.weight_bytes
        formats = weights, activations, kv_dtype
        return Shard(runner, name, rounding, *formats, collectives.name, size, size * blueprint.streamed_share)

    def _kv_dtype(self, part: Part, weights: str, activations: str) -> str:
        wanted = str(self._settings.kv_dtype)
        if wanted == "int8" and not self.kernels:
            raise StartupError("int8 needs the native kernels, on a CPU; use float16 or bfloat16", "kv_dtype")
        if wanted == "int8" and not part.is_draft and any(kind.latent for kind in part.whole.attentions):
            raise StartupError(
                "int8 is not implemented for latent attention (MLA); use float16 or bfloat16", "kv_dtype"
            )
        if wanted != "auto":
            return wanted
        if self.device != CPU or weights == "float32":
            return activations
        # Sparse attention would gain little speed, and its indexer tells nearly equal scores apart.
        return "float16" if activations == "float32" or part.whole.is_sparse else "bfloat16"

    def _connect(
        self, stage: Group, backend: Backend[Any], rows: BufferRows, dtype: str
    ) -> tuple[Collectives[Any], dict[tuple[str, int], Any]]:
        """The stage's transport, and its gathered buffers."""
        wider = {key: count for key, count in rows.items() if key[0] in PRECISE and dtype != "float32"}
        alike = {key: count for key, count in rows.items() if key not in wider}
        collectives, buffers = connect(
            stage,
            [(count, width) for (_, width), count in alike.items()],
            native=all(stage.exchange(bool(dispatch.native_sets()))),
            like=None if self.kernels else backend.empty(0, 0),
            shares_gpu=startup.shares_gpu(stage, self.device),
        )
        precise = {key: backend.empty(count, key[1], precise=True) for key, count in wider.items()}
        return collectives, dict(zip(alike, buffers, strict=True)) | precise

    def _allow_recording(self, stage: Group, backend: Backend[Any], collectives: Collectives[Any]) -> None:
        """A step can be recorded only if its gathers need no Python."""
        if isinstance(backend, NativeBackend):
            if isinstance(self.kernels, ModuleType) and (stage.size == 1 or isinstance(collectives, SharedMemory)):
                backend.recorder = Recorder(self._group.beat)
            if self.has_micro_batches:
                backend.micro_batcher = MicroBatcher(self._group.beat)
            return
        from tprank.backends.torch.backend import TorchBackend

        stays_on_gpus = stage.size == 1 or (collectives.name == "nccl" and len(set(stage.hosts)) == 1)
        if isinstance(backend, TorchBackend) and self.device != CPU and stays_on_gpus:
            backend.record_steps()

    def warm_up(self, shard: Shard | None, width: int) -> None:
        """On a GPU, compile the shard's kernels and record its steps. `width` is that of a later stage's input."""
        is_sound = True
        if shard and shard.kernels == TRITON and self.device != CPU:
            from tprank.backends.triton.tiles import BUCKETS

            is_sound = compile_and_record(shard.runner, width, BUCKETS)
        if not all(self._group.exchange(is_sound)):
            raise StartupError(
                "on this GPU the Triton kernels give a token other bits in another batch, or in a CUDA graph's replay; "
                "use --kernels torch"
            )

    def declare_draft(self, folder: Path, model: Blueprint, target: Capacity) -> tuple[Blueprint, Capacity]:
        """A draft model for this model and its capacity, before either is loaded."""
        if model.kind != "decoder":
            raise StartupError(f"needs a decoder to guess for, and this model is an {model.kind}", "draft")
        if not model.has_lm_head:
            raise StartupError("needs a model that writes text", "draft")
        if 0 not in target.cache_groups:
            cure = f"use --max-context {min(target.cache_groups)} or less"
            raise StartupError(f"needs a model in which some layer sees the whole context; {cure}", "draft")
        with about_draft():
            blueprint = startup.declare_together(self._group, folder, what="draft model").blueprint
        capacity = capacity_of(blueprint, min(target.max_context, blueprint.context_limit), target.max_batch_tokens)
        if blueprint.kind != "decoder" or capacity.tiles or not blueprint.has_lm_head:
            raise StartupError(f"must be a decoder of text alone, which {self._settings.draft} is not", "draft")
        if capacity.state_slots:
            raise StartupError(f"can't have recurrent layers, as {self._settings.draft} does", "draft")
        return blueprint, replace(capacity, max_logit_rows=min(capacity.max_logit_rows, MOST_SEQUENCES))

    def uses_mtp(self, model: Blueprint) -> bool:
        """Whether the model's multi-token prediction head is to draft for it. If it could not, start-up says why."""
        settings = self._settings
        if not (model.mtp and settings.speculation and settings.mtp) or settings.draft:
            return False
        if not self.kernels and self._group.rank == 0:
            logger.warning("its multi-token prediction head is left unread: only the native kernels draft with one")
        return bool(self.kernels)

    def allocate_caches(self, target: Shard, draft: Shard | None, earlier_tokens: int) -> None:
        """`earlier_tokens` is the size of the cache that a replica had before it lost a host, or 0."""
        group, replicas, blocks = self._group, self._placement.replicas, 0
        sharers = self.device.sharers(replicas, group.size)
        if groups := len(target.runner.capacity.cache_groups):
            size = target.kv_bytes_per_token_with(draft)
            pools = groups * max(group.exchange(len(draft.runner.capacity.cache_groups) if draft else 1))
            tokens, promised = self._settings.kv_cache_tokens, min(earlier_tokens, target.runner.capacity.max_context)
            blocks = startup.cache_blocks(group, size, tokens, sharers, self.device, pools, promised)
        states = None
        if target.runner.capacity.state_slots:
            states = startup.state_slots(group, target.runner.state_bytes, sharers, self.device)
        target.runner.allocate_cache(blocks, target.kv_dtype, states)
        if draft:
            draft.runner.allocate_cache(blocks * groups, draft.kv_dtype)

    def _backend(
        self, weights: Weights, activations: str, dtype: str, kv_dtype: str, triton: "Checked | None"
    ) -> Backend[Any]:
        if self.kernels:
            return NativeBackend(self.kernels, weights, activations, kv_dtype)
        import torch

        from tprank.backends.torch.backend import TorchBackend

        device = torch.device(self.device.name)
        if triton:
            from tprank.backends.triton.backend import TritonBackend

            return TritonBackend(device, getattr(torch, dtype), weights, self.host_kernels, triton.tiles)
        return TorchBackend(device, getattr(torch, dtype), weights, self.host_kernels)
