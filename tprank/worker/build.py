"""Start-up: all ranks together load their shards and become workers. Rank 0 then gets the engine's executor."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tprank.engine.speculation.costs import StepCosts
from tprank.models.blueprint import Blueprint
from tprank.models.lora_folder import LoraFolders
from tprank.models.omissions import omissions
from tprank.models.runtime.mtp import with_head
from tprank.parallel.group import Group
from tprank.parallel.interface import Alone
from tprank.parallel.placement import Placement
from tprank.parallel.ring import Ring
from tprank.settings import Settings, Weights
from tprank.version import __version__
from tprank.worker import startup
from tprank.worker.balance import stages_of
from tprank.worker.executor import AsyncExecutor, StageExecutor
from tprank.worker.loader import Loader, Part, mtp_shard
from tprank.worker.messages import Command
from tprank.worker.pipeline import PipelineExecutor, relay
from tprank.worker.warm_up import first_tokens
from tprank.worker.worker import Worker

if TYPE_CHECKING:
    from tprank.engine.speculation.draft_model import DraftModel

logger = logging.getLogger(__name__)

SHARED_SETTINGS = {
    *("weights", "activations", "kv_dtype", "draft_weights", "max_context", "max_batch_tokens", "kv_cache_tokens"),
    *("collectives", "device", "stages", "balance", "max_image_pixels", "speculation", "mtp"),
}

_DEAR_DRAFT = 0.6  # of the target's step: no rate of acceptance saves much then


class Loaded(NamedTuple):
    worker: Worker
    blueprint: Blueprint
    description: dict[str, Any]  # the workers' part of `info`
    draft_cost: float  # of a step of the draft model, in steps of the target, as estimated from their bytes


def load_worker(
    group: Group,
    folder: Path,
    settings: Settings,
    placement: Placement,
    progress: Callable[[int, int], None],
    draft_folder: Path | None = None,
    earlier_cache_tokens: int = 0,
    lora: LoraFolders = None,
) -> Loaded:
    """All ranks call it together. `progress(done, total)` is called as layers load."""
    startup.require_same(group, "tprank version", __version__)
    startup.require_same(group, "options", settings.model_dump(include=SHARED_SETTINGS))
    loader = Loader(group, settings, placement)

    family, checkpoint, blueprint = startup.declare_together(group, folder, settings.trust_remote_code, lora)
    for omission in omissions(checkpoint, blueprint, settings.trust_remote_code) if group.rank == 0 else ():
        logger.warning("%s", omission)
    if group.rank == 0 and (widening := startup.widening(blueprint, settings.weights)):
        logger.warning("%s", widening)
    if has_mtp := loader.uses_mtp(blueprint):
        blueprint = with_head(blueprint)
    capacity, overlaps = loader.capacity(blueprint), _overlaps(settings, blueprint, loader, placement)
    declared = loader.declare_draft(draft_folder, blueprint, capacity) if draft_folder else None
    with loader.device.loading():
        stages = stages_of(group, settings, blueprint, loader.kernels, loader.device)
        stage = next(stage for stage in stages if group.rank in stage.ranks)
        ranks, is_first, staging = group.part(stage.ranks), stage is stages[0], blueprint.staging
        own = staging.cut(stage.layers) if staging and len(stages) > 1 else blueprint
        part = Part(blueprint, own, capacity, settings.weights, has_mtp=has_mtp)
        shard = loader.load(ranks, stage.shares, part, progress)
        assert shard
        draft = mtp_shard(shard, own) if has_mtp and is_first else None
        if declared:
            # Rounding a draft model changes no answer, and its steps are quicker.
            rounded: Weights = settings.draft_weights or ("int8" if loader.kernels else "auto")
            part = Part(declared[0], declared[0] if is_first else None, declared[1], rounded, is_draft=True)
            draft = loader.load(ranks, stage.shares, part, lambda *_: None)
        loader.allocate_caches(shard, draft, earlier_cache_tokens)
        width = staging.width if staging else 0
        for each in (shard, draft):
            loader.warm_up(each, width)
        leaders = [each.ranks[0] for each in stages]
        peers = group.part([group.rank] if ranks.rank else leaders)
        worker = Worker(
            group=ranks,
            shard=shard,
            draft=draft,
            device=loader.device,
            kernels=loader.host_kernels,
            capacity=replace(shard.runner.capacity, async_scheduling=overlaps),
            stages=stages,
            is_last_stage=stage is stages[-1],
            ring=Ring(peers) if peers.size > 1 else None,
        )
        # This step does little but read the weights, so the meter finds the bandwidth.
        worker.run(Command.STEP, first_tokens(worker.capacity, width))

    used = ["auto", shard.activations, *([draft.activations] if draft else [])]
    if settings.activations not in used and group.rank == 0:
        logger.warning(
            "--activations is for bfloat16 and FP8 weights on the native kernels; these %s weights multiply %s",
            *(shard.weights, shard.activations),
        )
    streamed = group.exchange(shard.streamed_bytes)
    draft_cost = draft.streamed_bytes / max(1, sum(streamed[rank] for rank in leaders)) if draft else 0
    return Loaded(
        worker,
        blueprint,
        {"family": family, "mtp": has_mtp} | _describe(group, worker, blueprint, placement),
        draft_cost,
    )


def _overlaps(settings: Settings, blueprint: Blueprint, loader: Loader, placement: Placement) -> bool:
    """Whether rank 0 schedules a step while the last one runs. A pipeline has several in flight in any case."""
    if settings.stages > 1 or not Group.may_change_threads():
        return False
    if settings.async_scheduling != "auto":
        return settings.async_scheduling == "on"
    # While Python has one thread's core, the other threads take over its micro-batches.
    shares_out = blueprint.kind == "encoder" and loader.has_micro_batches and placement.threads > 1
    return shares_out or loader.device.leaves_a_processor_free(len(placement.cores), placement.threads)


def _describe(group: Group, worker: Worker, blueprint: Blueprint, placement: Placement) -> dict[str, Any]:
    shard, draft, stages, share = worker.shard, worker.draft, worker.stages, worker.shard.runner.model.share
    number, stage = next((number, stage) for number, stage in enumerate(stages) if group.rank in stage.ranks)
    layers = stage.layers if blueprint.staging else range(blueprint.layers)
    mine = {
        "rank": group.rank,
        "host": group.host,
        "pid": os.getpid(),
        "device": worker.device.name,
        "kernels": shard.kernels,
        "threads": placement.threads,
        "cores": placement.cores,
        "stage": number,
        "layers": [layers.start, layers.stop],
        "share": stage.shares[worker.group.rank] * len(stage.layers) / stages[-1].layers.stop,
        "heads": [share.heads.start, share.heads.stop],
        "kv_heads": [share.kv_heads.start, share.kv_heads.stop],
        "weight_bytes": shard.weight_bytes + (draft.weight_bytes if draft else 0),
        "kv_bytes_per_token": shard.kv_bytes_per_token_with(draft),
        "state_bytes": shard.runner.state_bytes,
    }
    return {
        "kind": blueprint.kind,
        "path": blueprint.path,
        "sharded_share": blueprint.sharded_share,
        "device": worker.device.type,
        "kernels": shard.kernels,
        "rounding": shard.rounding,
        "weights": shard.weights,
        "activations": shard.activations,
        "draft_weights": draft.weights if draft else None,
        "kv_dtype": shard.kv_dtype,
        "collectives": max(group.exchange(shard.transport), key=lambda name: (name != Alone.name, len(name))),
        "stages": len(stages),
        "async_scheduling": worker.capacity.async_scheduling,
        "state_slots": worker.capacity.state_slots,
        "ranks": group.exchange(mine),
    }


def executor_of(worker: Worker) -> StageExecutor:
    """On rank 0."""
    if worker.ring:
        return PipelineExecutor(worker, worker.ring)
    return AsyncExecutor(worker) if worker.capacity.async_scheduling else StageExecutor(worker)


def draft_model_of(loaded: Loaded, executor: StageExecutor) -> "DraftModel | None":
    from tprank.engine.speculation.draft_model import DraftModel  # the other ranks need no scheduler

    if loaded.worker.draft is None:
        return None
    is_mtp = loaded.description["mtp"]
    if loaded.draft_cost > _DEAR_DRAFT and not is_mtp:
        logger.warning("the draft model is too large beside this one to save much time, and will seldom be asked")
    executor.costs = StepCosts(loaded.draft_cost)
    return DraftModel(executor.run_draft, loaded.worker.draft.runner.capacity, executor.costs, is_mtp)


def follow(worker: Worker) -> None:
    """On the other ranks: do what rank 0 says, until it says stop."""
    if worker.ring:
        relay(worker, worker.ring)
    else:
        worker.follow()
