"""What the cost model is given: a model's sizes, and the probe's timings where `serve` would put its ranks."""

import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM

from tprank.errors import StartupError
from tprank.launcher import environment, messages
from tprank.launcher.plan import plan
from tprank.models.config import read_fields
from tprank.models.multimodal import language_config
from tprank.models.registry import DECODERS, ENCODERS, read_config
from tprank.planner.costs import BYTES_A_WEIGHT, Cluster, Interconnect, Shape, Slot
from tprank.settings import Settings
from tprank.weights.formats.registry import keeps
from tprank.weights.hub import fetch, fetch_model
from tprank.weights.schemes import read_scheme

_PROBE_SECONDS = 600
_ATTENDING = ("full_attention", "sliding_attention")
_BARRIER = Interconnect(latency=1e-6, bytes_a_second=float("inf"))  # within a host, when only the network was measured


def shape_of(settings: Settings, folder: Path | None = None) -> Shape:
    """A model's sizes, from its config alone: nobody should download a model to learn that it doesn't fit."""
    config = language_config(read_config(folder := folder or fetch_model(settings, partial(fetch, weights=False)).base))
    config = (
        config.text_config if config.model_type.startswith("qwen3_5") and hasattr(config, "text_config") else config
    )
    is_encoder = config.model_type in ENCODERS and not getattr(config, "is_decoder", False)
    if not (is_encoder or config.model_type in DECODERS) or settings.uses_torch:
        raise StartupError(
            "plan knows the costs of the native decoders and encoders, on the native kernels; for this "
            f"{config.model_type} model, serve it with a few rank counts and measure"
        )
    stored, scheme = str(config.dtype or "float32").removeprefix("torch."), read_scheme(read_fields(folder))
    weights: str = stored if settings.weights == "auto" else settings.weights
    table_weights = "int8" if weights == "int4" else weights
    if scheme and scheme.grids and keeps(scheme.grids[0].coding, settings.weights):
        weights = scheme.grids[0].coding.value
        table_weights = "bfloat16" if config.dtype is None and settings.weights == "auto" else table_weights
    if table_weights not in BYTES_A_WEIGHT:
        raise StartupError(f"the model's config gives its type as {stored}; choose one with --weights")
    auto_class: Any = AutoModel if is_encoder else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(config)
    head = None if is_encoder else model.get_output_embeddings().weight
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables, head_size = (
        sum(each.numel() for each in embeddings if each is not head),
        0 if head is None else head.numel(),
    )
    named = dict(model.named_parameters()) | {
        name: each for name, each in model.state_dict().items() if name.endswith(("correction_bias", "layer_scalar"))
    }
    body = {name: weight for name, weight in named.items() if weight not in embeddings and weight is not head}
    experts = {name: weight for name, weight in body.items() if weight.ndim == 3 and "conv" not in name}
    visited = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", 1)
    top_k, count = (visited, len(next(iter(experts.values())))) if experts else (1, 1)
    downs = [weight[0].numel() // config.hidden_size for name, weight in experts.items() if name.endswith("down_proj")]
    heads, first = config.num_attention_heads, config.per_layer_config[0]
    head_dim = getattr(first, "head_dim", None) or config.hidden_size // heads
    latent = config.kv_lora_rank + config.qk_rope_head_dim if hasattr(config, "kv_lora_rank") else 0
    kv_width = latent // 2 or getattr(first, "num_key_value_heads", heads) * head_dim
    kinds = getattr(config, "layer_types", None) or _ATTENDING
    dense = (name for name in body if name not in experts and settings.weights == "auto")
    unconverted = [name for name in dense if scheme and not scheme.converts(name.removesuffix(".weight"))]
    return Shape(
        weights=weights,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        hidden=top_k * max(downs or [weight.shape[-1] for weight in body.values() if weight.ndim == 2]),
        kv_width=0 if is_encoder else kv_width * sum(kind in _ATTENDING for kind in kinds) // len(kinds),
        body=sum(weight.numel() for weight in body.values()),
        head=head_size,
        tables=tables,
        table_weights=table_weights,
        expert_weights=sum(weight.numel() for weight in experts.values()),
        experts=count,
        top_k=top_k,
        unconverted=sum(body[name].numel() for name in unconverted),
        latent_width=heads * latent,
    )


def survey(settings: Settings, shape: Shape) -> tuple[Cluster, str]:
    """The cluster as measured, and the name of its kernels."""
    (launch,) = plan(settings)
    if launch.ranks == 1 and not settings.ranks and launch.host is None and (os.cpu_count() or 1) > 1:
        (launch,) = plan(settings.model_copy(update={"ranks": 2}))  # one rank would leave replicas out of the question
    arguments = [settings.model_dump_json(), shape.weights, str(shape.width)]
    try:
        run = subprocess.run(
            [*launch.command, *environment.python_command("tprank.planner.probe"), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=launch.environment,
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"can't measure the hosts: {type(error).__name__} from {launch.command[0]}") from None
    report = messages.first_event(run.stdout.splitlines())
    if report.get("event") != "measured":
        raise StartupError(f"can't measure the hosts: {report.get('cause') or f'exit status {run.returncode}'}")
    return cluster_of(report), report["kernels"]


def cluster_of(report: dict[str, Any]) -> Cluster:
    slots = [Slot(**slot) for slot in report["slots"]]
    link = Interconnect(*report["link"]) if report["link"] else None
    one_host = len({slot.host for slot in slots}) == 1
    return Cluster(slots, link, None) if one_host else Cluster(slots, _BARRIER, link)
