"""What the cost model is given: a model's sizes, and the probe's timings where `serve` would put its ranks."""

import os
import subprocess

import torch
from transformers import AutoModelForCausalLM

from tprank.errors import StartupError
from tprank.launcher import environment, messages
from tprank.launcher.plan import plan
from tprank.models.registry import DECODERS, read_config
from tprank.planner.costs import BYTES_A_WEIGHT, Cluster, Interconnect, Shape, Slot
from tprank.settings import Settings
from tprank.weights.hub import fetch

_PROBE_SECONDS = 600
_BARRIER = Interconnect(latency=1e-6, bytes_a_second=float("inf"))  # within a host, when only the network was measured


def shape_of(settings: Settings) -> Shape:
    """A model's sizes, from its config alone: nobody should download a model to learn that it doesn't fit."""
    config = read_config(fetch(settings.model, settings.revision, weights=False))
    if config.model_type not in DECODERS or hasattr(config, "num_experts_per_tok") or settings.uses_torch:
        raise StartupError(
            "plan knows the costs of dense decoders of the native families, on the native kernels; for this "
            f"{config.model_type} model, serve it with a few rank counts and measure"
        )
    stored = str(config.dtype or "float32").removeprefix("torch.")
    weights: str = settings.weights
    table_weights = {"auto": stored, "int4": "int8"}.get(weights, weights)
    if weights == "auto":
        weights = "int4" if getattr(config, "quantization_config", None) else stored
    if table_weights not in BYTES_A_WEIGHT:
        raise StartupError(f"the model's config gives its type as {stored}; choose one with --weights")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    head = model.get_output_embeddings().weight
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables = sum(weight.numel() for weight in embeddings if weight is not head)
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Shape(
        weights=weights,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        hidden=max(
            size for weight in model.base_model.parameters() if weight not in embeddings for size in weight.shape
        ),
        kv_width=getattr(config, "num_key_value_heads", heads) * head_dim,
        body=sum(weight.numel() for weight in model.parameters()) - head.numel() - tables,
        head=head.numel(),
        tables=tables,
        table_weights=table_weights,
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
            env=environment.launcher_environment() | launch.variables,
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"can't measure the hosts: {type(error).__name__} from {launch.command[0]}") from None
    report = messages.first_event(run.stdout.splitlines())
    if report.get("event") != "measured":
        raise StartupError(f"can't measure the hosts: {report.get('cause') or f'exit status {run.returncode}'}")
    slots = [Slot(**slot) for slot in report["slots"]]
    link = Interconnect(report["link"][0], report["link"][1], len(slots)) if report["link"] else None
    one_host = len({slot.host for slot in slots}) == 1
    return Cluster(slots, link, None) if one_host else Cluster(slots, _BARRIER, link), report["kernels"]
