"""Which parts of transformers' module are swapped for sharded ones, and the module as a model of ours."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from tprank.backends.interface import AttentionMetadata, Buffer, CacheLayouts, Caches
from tprank.batch import Batch, Capacity, Ints
from tprank.kernels.interface import Activation
from tprank.kernels.tensors import ACTIVATIONS
from tprank.layers.context import LOGITS, BufferRows, ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.layers.moe import Experts
from tprank.models.blueprint import Blueprint
from tprank.models.options import Config
from tprank.models.transformers_backend import stock, swaps
from tprank.models.transformers_backend.attention import PagedAttention
from tprank.models.transformers_backend.buffers import device_of, from_torch
from tprank.models.transformers_backend.sources import Sources
from tprank.models.transformers_backend.stock import Unfit
from tprank.weights import tensors
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix

_ROUTERS = ("gate", "router", "shared_expert_gate")
_TURNS = ("first", "second")


@dataclass
class Plan:
    """What to swap, by the names of modules or of parameters. The rest, every rank holds whole."""

    module: Any
    sources: Sources
    embedding: tuple[str, Matrix]
    head: tuple[str, Matrix]
    linears: dict[str, Matrix] = field(default_factory=dict)
    moes: dict[str, tuple[Experts, Activation]] = field(default_factory=dict)
    whole: dict[str, list[list[tensors.Tensor]]] = field(default_factory=dict)


def declare(config: Config, checkpoint: Checkpoint, trust_remote_code: bool, called: Collection[str]) -> Blueprint:
    """A blueprint that swaps only the kinds of module that are `called`: others' weights may be read directly."""
    plan = _plan(stock.build(config, trust_remote_code, empty=True), checkpoint, called)
    (_, embedding), (_, head) = plan.embedding, plan.head
    experts = [matrix for sides, _ in plan.moes.values() for side in sides for matrix in side]
    body = [*plan.linears.values(), *experts]
    widest = max(embedding.inputs, *(max(matrix.inputs, matrix.outputs) for matrix in body), 0)
    max_context, longest = stock.context(plan.module)

    def buffers(capacity: Capacity) -> BufferRows:
        turns = BufferRows({(turn, widest): capacity.max_batch_tokens for turn in _TURNS})
        return turns | BufferRows({(LOGITS, head.outputs): capacity.max_logit_rows})

    return Blueprint(
        kind="decoder",
        path="adapter",
        vocab_size=min(embedding.outputs, head.outputs),
        max_context=max_context,
        stretches_to=longest,
        layers=len(plan.linears) + len(plan.moes),
        matrices=list(dict.fromkeys([embedding, *body, head])),
        read_shares={} if embedding is head else {embedding: 0.0},
        other_weights=sum(int(np.prod(part.shape)) for runs in plan.whole.values() for run in runs for part in run),
        buffers=buffers,
        build=partial(TransformersModel, plan, widest),
    )


def _plan(model: Any, checkpoint: Checkpoint, called: Collection[str]) -> Plan:
    sources, names = Sources(model, checkpoint), {module: name for name, module in model.named_modules()}
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    if not (isinstance(first, nn.Embedding) and isinstance(last, nn.Linear) and stock.kind_of(names[last]) in called):
        raise Unfit("it doesn't begin with one embedding and end with one linear head")
    embedding = replace(sources.matrix(names[first], first.num_embeddings, first.embedding_dim), min_bits=8)
    if not isinstance(embedding.weight, tensors.Tensor):
        raise Unfit("its embedding is quantised")
    head = sources.matrix(names[last], last.out_features, last.in_features, bias=last.bias is not None)
    head = replace(head, min_bits=8)
    if sources.are_tied(names[last], names[first]) and (head.weight == embedding.weight or head.equals(embedding)):
        embedding = head
    plan = Plan(model, sources, (names[first], embedding), (names[last], head))

    for module, name in names.items():
        if stock.kind_of(name) not in called or module is last:
            continue
        if isinstance(module, nn.Linear | Conv1D) and module.weight.ndim == 2:
            transposed = isinstance(module, Conv1D)
            shape = module.weight.shape[:: -1 if transposed else 1]
            matrix = sources.matrix(name, *shape, bias=module.bias is not None, transposed=transposed)
            plan.linears[name] = replace(matrix, precise=any(part in _ROUTERS for part in name.split(".")))
        elif (activation := _plain_experts(module)) is not None:
            count, width, inner = module.down_proj.shape
            plan.moes[name] = sources.experts(name, count, inner, width), activation

    swapped = {names[first], names[last], *plan.linears, *plan.moes}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in model.state_dict():
        owner, _, part = name.rpartition(".")
        if owner in swapped and name in parameters:
            if part not in ("weight", "bias", "gate_up_proj", "down_proj"):
                raise Unfit(f"its layer {owner} has a parameter of its own, {part}")
        elif names[model.get_submodule(owner)] == owner and (runs := sources.whole(name, required=name in parameters)):
            plan.whole[name] = runs
    return plan


def _plain_experts(module: Any) -> Activation | None:
    """The activation of a module of gated experts that has nothing else to it."""
    flags = ("has_gate", "is_concatenated", "has_bias", "is_transposed", "has_post_expert_norm")
    if [getattr(module, flag, None) for flag in flags] != [True, True, False, False, False]:
        return None
    if type(module)._apply_gate is not _default_apply_gate:
        return None
    x = torch.linspace(-30, 30, 601)
    return next(
        (kind for kind, ours in ACTIVATIONS.items() if torch.allclose(ours(x), module.act_fn(x), 0, 1e-5)), None
    )


class TransformersModel:
    def __init__(self, plan: Plan, widest: int, ctx: ParallelContext) -> None:
        self._ctx, self._module, self._logits = ctx, plan.module, ctx.gathered[LOGITS, plan.head[1].outputs]
        self._vocab_size = ctx.capacity.vocab_size
        self._gather = gather = swaps.Gatherer(ctx, [ctx.gathered[turn, widest] for turn in _TURNS])
        device = device_of(ctx.backend)
        find = self._module.get_submodule
        for name, runs in plan.whole.items():
            owner, _, part = name.rpartition(".")
            values, is_parameter = plan.sources.read(name, runs), part in find(owner)._parameters
            setattr(find(owner), part, nn.Parameter(values.to(device), False) if is_parameter else values)
        for module in self._module.modules():
            for part, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, part, buffer.to(device))
        for name, matrix in plan.linears.items():
            base = Conv1D if isinstance(find(name), Conv1D) else nn.Linear
            swaps.install(find(name), base, swaps.linear(gather, matrix), device)
            ctx.on_layer()
        for name, (matrices, activation) in plan.moes.items():
            swaps.install(find(name), type(find(name)), swaps.moe(gather, matrices, activation), device)
            ctx.on_layer()
        (first, embedding), (last, head) = plan.embedding, plan.head
        self._head = VocabParallelEmbedding(ctx, head)
        table = self._head if embedding is head else VocabParallelEmbedding(ctx, embedding)
        swaps.install(find(first), nn.Embedding, swaps.look_up(gather, table, embedding.inputs), device)
        swaps.install(find(last), nn.Linear, self._score, device)

        self._attention = PagedAttention(gather)
        self._attention.attach(self._module)
        self._wanted = zero = np.zeros(1, np.int32)
        self._run(zero, zero)
        self.share, layout = self._attention.survey()
        self.cache_layouts = CacheLayouts((layout,))

    def forward(self, batch: Batch, caches: Caches) -> Buffer:
        backend, (cache,) = self._ctx.backend, caches.kv
        self._attention.begin(cache.view(AttentionMetadata.causal(batch.positions, batch.starts, batch.block_tables)))
        self._wanted = batch.logit_rows if len(batch.logit_rows) else np.zeros(1, np.int32)
        return from_torch(
            backend, self._run(batch.tokens, batch.positions)[: len(batch.logit_rows), : self._vocab_size]
        )

    @torch.no_grad()
    def _run(self, tokens: Ints, positions: Ints) -> Tensor:
        ids, offsets = self._indices(tokens)[None], self._indices(positions)[None]
        output = self._module(input_ids=ids, position_ids=offsets, attention_mask=torch.ones_like(ids), use_cache=False)
        logits: Tensor = output.logits[0]
        return logits

    def _score(self, x: Tensor) -> Tensor:
        """The head, on the wanted rows alone. Only rank 0's result means anything."""
        logits = self._logits[: len(self._wanted)]
        self._head.logits(logits, from_torch(self._ctx.backend, x[0, self._indices(self._wanted)]))
        return self._gather.own_copy(logits)[None]

    def _indices(self, values: Ints) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=device_of(self._ctx.backend))
