"""One rank's shard of the model, and its place among the stages."""

import logging
import os
from collections import deque
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tprank.batch import Batch
from tprank.engine.device_sampler import reduce_outputs
from tprank.engine.sampler import Results, RowNeed, reduce_rows
from tprank.engine.speculation.draft_model import DraftModel
from tprank.models.omissions import omissions
from tprank.parallel.group import Group
from tprank.parallel.interface import Alone
from tprank.parallel.placement import Placement
from tprank.parallel.ring import Ring
from tprank.settings import Settings, Weights
from tprank.version import __version__
from tprank.worker import messages, startup
from tprank.worker.balance import stages_of
from tprank.worker.executors import Pipeline, SingleStage, relay
from tprank.worker.loader import Loader, Part
from tprank.worker.lockstep import Lockstep
from tprank.worker.messages import Command
from tprank.worker.warm_up import first_tokens

logger = logging.getLogger(__name__)

SHARED_SETTINGS = {
    *("weights", "activations", "kv_dtype", "draft_weights", "max_context", "max_batch_tokens", "kv_cache_tokens"),
    *("collectives", "device", "stages", "balance", "max_image_pixels"),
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
        earlier_cache_tokens: int = 0,
        lora: Path | None = None,
    ) -> None:
        startup.require_same(group, "tprank version", __version__)
        startup.require_same(group, "options", settings.model_dump(include=SHARED_SETTINGS))
        loader = Loader(group, settings, placement)
        self._logit_kernels = loader.logit_kernels

        family, checkpoint, blueprint = startup.declare_together(group, folder, settings.trust_remote_code, lora)
        for omission in omissions(checkpoint, blueprint, settings.trust_remote_code) if group.rank == 0 else ():
            logger.warning("%s", omission)
        capacity = loader.capacity(blueprint)
        self.has_lm_head, self.pools = blueprint.has_lm_head, blueprint.pools
        declared = loader.declare_draft(draft_folder, blueprint, capacity) if draft_folder else None
        with loader.device.loading():
            self._stages = stages = stages_of(group, settings, blueprint, loader.kernels, loader.device)
            self._stage = stage = next(stage for stage in stages if group.rank in stage.ranks)
            ranks, is_first, staging = group.part(stage.ranks), stage is stages[0], blueprint.staging
            own = staging.cut(stage.layers) if staging and len(stages) > 1 else blueprint
            shard = loader.load(ranks, stage.shares, Part(blueprint, own, capacity, settings.weights), progress)
            assert shard
            self._draft = None
            if declared:
                # Rounding a draft model changes no answer, and its steps are quicker.
                rounded: Weights = settings.draft_weights or ("int8" if loader.kernels else "auto")
                part = Part(declared[0], declared[0] if is_first else None, declared[1], rounded, is_draft=True)
                self._draft = loader.load(ranks, stage.shares, part, lambda *_: None)
            loader.allocate_caches(shard, self._draft, earlier_cache_tokens)
            self.capacity, share = shard.runner.capacity, shard.runner.model.share
            self._lockstep = Lockstep(ranks, shard, self._draft)
            width = staging.width if staging else 0
            for each in (shard, self._draft):
                loader.warm_up(each, width)
            # It does little but read the weights, and so finds the bandwidth.
            self._lockstep.step(first_tokens(self.capacity, width))

        leaders = [stage.ranks[0] for stage in stages]
        peers = group.part([group.rank] if ranks.rank else leaders)
        self._ring = Ring(peers) if peers.size > 1 else None
        self._executor = Pipeline(self._lockstep, self._ring) if self._ring else SingleStage(self._lockstep)
        self._needs: deque[list[RowNeed]] = deque()
        streamed = group.exchange(shard.streamed_bytes)
        self._streamed_bytes = sum(streamed[rank] for rank in leaders)

        layers = stage.layers if staging else range(blueprint.layers)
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
            "device": loader.device.name,
            "kernels": shard.kernels,
            "threads": placement.threads,
            "cores": placement.cores,
            "stage": stages.index(stage),
            "layers": [layers.start, layers.stop],
            "share": stage.shares[ranks.rank] * len(stage.layers) / stages[-1].layers.stop,
            "heads": [share.heads.start, share.heads.stop],
            "kv_heads": [share.kv_heads.start, share.kv_heads.stop],
            "weight_bytes": shard.weight_bytes + (self._draft.weight_bytes if self._draft else 0),
            "kv_bytes_per_token": shard.kv_bytes_per_token_with(self._draft),
            "state_bytes": shard.runner.state_bytes,
        }
        self.description: dict[str, Any] = {
            "family": family,
            "kind": blueprint.kind,
            "path": blueprint.path,
            "sharded_share": blueprint.sharded_share,
            "device": loader.device.type,
            "kernels": shard.kernels,
            "rounding": shard.rounding,
            "weights": shard.weights,
            "activations": shard.activations,
            "draft_weights": self._draft.weights if self._draft else None,
            "kv_dtype": shard.kv_dtype,
            "collectives": max(group.exchange(shard.transport), key=lambda name: (name != Alone.name, len(name))),
            "stages": len(stages),
            "state_slots": self.capacity.state_slots,
            "ranks": group.exchange(mine),
        }

    def draft_model(self) -> DraftModel | None:
        if self._draft is None:
            return None
        cost = _DRAFT_OVERHEAD * self._draft.streamed_bytes / max(1, self._streamed_bytes)
        if cost > 0.4:
            logger.warning("the draft model is too large beside this one to save much time, and will seldom be asked")
        return DraftModel(self._run_draft, self._draft.runner.capacity, cost)

    def submit(self, batch: Batch, needs: list[RowNeed]) -> None:
        messages.check(batch, self.capacity)
        self._needs.append(needs)
        self._executor.submit(messages.encode(batch))

    def is_done(self) -> bool:
        return self._executor.is_done()

    def collect(self) -> Results:
        """The oldest submitted step's results. A sequence that overflowed a float16 cache harms no other."""
        return reduce_outputs(
            self._executor.collect(), self._needs.popleft(), self._logit_kernels, self.capacity.vocab_size
        )

    def _run_draft(self, batch: Batch, needs: list[RowNeed]) -> Results:
        """A whole step of the draft model. Models of one family may pad their vocabularies differently."""
        assert self._draft
        messages.check(batch, self._draft.runner.capacity)
        width, own = self.capacity.vocab_size, self._draft.runner.capacity.vocab_size
        logits = self._executor.run_here(messages.encode(batch, Command.DRAFT))[:, : min(width, own)]
        if missing := width - logits.shape[1]:
            logits = np.pad(logits, ((0, 0), (0, missing)), constant_values=-np.inf)
        return reduce_rows(logits, needs, self._logit_kernels)

    def tick(self) -> None:
        """Show that every rank is alive: it returns only once all have answered."""
        self._executor.tick()

    def meters(self) -> list[dict[str, float]]:
        """Every rank's meter, in rank order."""
        by_rank = dict(zip(chain(*(stage.ranks for stage in self._stages)), self._executor.meters(), strict=True))
        return [by_rank[rank] for rank in sorted(by_rank)]

    def stop(self) -> None:
        """Make `follow` return on the other ranks."""
        self._executor.stop()

    def follow(self) -> None:
        """Do what rank 0 says, until it says stop."""
        if self._ring:
            relay(self._lockstep, self._ring, is_last=self._stage is self._stages[-1])
        else:
            self._lockstep.follow()
