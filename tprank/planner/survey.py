"""What the cost model is given: a model's sizes, and the probe's timings where `serve` would put its ranks."""

import os
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tprank.errors import StartupError
from tprank.launcher import environment, messages
from tprank.launcher.plan import plan
from tprank.layers.latent_attention import LatentAttentionSpec
from tprank.models import registry
from tprank.models.families import FAMILIES, Family, mtp
from tprank.models.multimodal import language_config
from tprank.models.omissions import prediction_layers
from tprank.models.options import Config
from tprank.models.spec import MtpSpec
from tprank.planner.costs import BYTES_A_WEIGHT, Cluster, Interconnect, Shape, Slot
from tprank.settings import Settings
from tprank.weights.checkpoint import BlankCheckpoint
from tprank.weights.formats.registry import keeps
from tprank.weights.formats.scaled import NAMES
from tprank.weights.hub import fetch, fetch_model
from tprank.weights.schemes import Scheme, read_scheme
from tprank.weights.source import FolderSource, ModelSource, open_source
from tprank.worker.startup import weight_bytes, weights_name

_PROBE_SECONDS = 600
_BARRIER = Interconnect(latency=1e-6, bytes_a_second=float("inf"))  # within a host, when only the network was measured


def shape_of(settings: Settings, folder: Path | None = None) -> Shape:
    """A model's sizes, from its config alone: nobody should download a model to learn that it doesn't fit.

    A GGUF file is its own config, and has to be here.
    """
    source = open_source(folder or fetch_model(settings, partial(fetch, weights=False)).base)
    config, family = _costed_part(source, settings)
    uses_mtp = settings.mtp and settings.speculation and not settings.draft and _has_mtp(source)
    blank, scheme = BlankCheckpoint(source, mtp.PROJECTIONS if uses_mtp else ()), read_scheme(source.fields)
    spec = family.decoder(config, blank) if family.decoder else None
    matrices = spec.matrices() if spec else family.blueprint(config, blank).matrices
    indexers = spec.transformer.indexers if spec else []
    wider = {matrix.weight.name for matrix in matrices if matrix.min_bits > 4}
    ends = {matrix.weight.name for matrix in (*spec.tables(), spec.lm_head)} if spec else wider
    of_mtp = _names_of(spec.mtp, blank) if spec and spec.mtp else set()
    body = {name: size for name, size in blank.sizes.items() if name not in ends and name not in of_mtp}
    head = blank.sizes[spec.lm_head.weight.name] if spec else 0
    moes = spec.transformer.moes if spec else []
    experts = [matrix for moe in moes for side in moe.experts for matrix in side]
    dense = [name for name in body if ".experts." not in name and settings.weights == "auto"]
    unconverted = [name for name in dense if scheme and not scheme.converts(name.removesuffix(".weight"))]
    unconverted += wider - ends if settings.weights == "int4" else ()
    heads = [attention.shape for attention in spec.transformer.attentions] if spec else []
    kv_width = sum(each.dim // 2 if each.latent else each.kv_heads * each.dim for each in heads)
    kv_width += sum(indexer.key.outputs // 2 for indexer in indexers)
    weights, table_weights = _formats(settings, config.dtype, scheme)
    shape = Shape(
        weights=weights,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        hidden=moes[0].top_k * experts[0].outputs if moes else max(matrix.inputs for matrix in matrices),
        kv_width=kv_width // config.num_hidden_layers,
        body=sum(body.values()),
        head=head,
        tables=sum(blank.sizes[name] for name in ends) - head,
        table_weights=table_weights,
        expert_weights=sum(matrix.outputs * matrix.inputs for matrix in experts),
        experts=len(moes[0].experts.ups) if moes else 1,
        top_k=moes[0].top_k if moes else 1,
        unconverted=sum(body[name] for name in unconverted),
        latent_width=max((each.heads * each.dim for each in heads if each.latent), default=0),
        selected=max(each.selected for each in spec.transformer.mixers(LatentAttentionSpec))
        if indexers and spec
        else 0,
        indexers=len(indexers),
        index_width=indexers[0].query.outputs if indexers else 0,
        mtp=sum(blank.sizes[name] for name in of_mtp),
    )
    return shape if isinstance(source, FolderSource) else _as_held(shape, source.path, settings)


def _has_mtp(source: ModelSource) -> bool:
    """By its weights if they are here, since transformers saves a config that promises a head without the head."""
    if not isinstance(source, FolderSource):  # a GGUF file's is not read
        return False
    try:
        return any(f"{name}." in tensor.name for tensor in source.tensors() for name in mtp.PROJECTIONS)
    except StartupError:
        return bool(prediction_layers(source.fields))


def _names_of(head: MtpSpec, blank: BlankCheckpoint) -> set[str]:
    """The tensors of a multi-token prediction head: all in the module that has its projection."""
    module = head.projection.weight.name.rsplit(".", 2)[0]
    return {name for name in blank.sizes if name.startswith(f"{module}.")}


def _as_held(shape: Shape, file: Path, settings: Settings) -> Shape:
    """A GGUF file mixes types. It gets its true size, and the speed of its main type."""
    sizes = weight_bytes(registry.redeclare(file).blueprint, settings.weights, packed=True)
    weights, a_weight = weights_name(sizes, settings.weights), sizes.total() / (shape.body + shape.head + shape.tables)
    size_factor = a_weight / BYTES_A_WEIGHT[weights]
    return replace(shape, weights=weights, table_weights=weights, size_factor=size_factor)


def _costed_part(source: ModelSource, settings: Settings) -> tuple[Config, Family]:
    """The config and the family of the decoder or encoder whose steps are costed."""
    resolved = registry.recall_or_resolve(source)
    if resolved and not settings.uses_torch:
        config = language_config(resolved.config)
        if config.model_type in ("qwen3_5", "qwen3_5_moe"):
            config = config.text_config
        family = FAMILIES.get(config.model_type)
        if family and family.kind in ("decoder", "encoder"):
            return config, family
    raise StartupError(
        "plan knows the costs of the native decoders and encoders, on the native kernels; for this "
        f"{source.fields['model_type']} model, serve it with a few rank counts and measure"
    )


def _formats(settings: Settings, dtype: str | None, scheme: Scheme | None) -> tuple[str, str]:
    """The format of the layers' weights, and that of the tables and the LM head."""
    weights: str = (dtype or "float32") if settings.weights == "auto" else settings.weights
    table_weights = "int8" if weights == "int4" else weights
    if scheme and scheme.grids and keeps(scheme.grids[0].coding, settings.weights):
        weights = scheme.method if scheme.method in BYTES_A_WEIGHT else NAMES[scheme.grids[0].coding]
        table_weights = "bfloat16" if dtype is None and settings.weights == "auto" else table_weights
    if table_weights not in BYTES_A_WEIGHT:
        raise StartupError(f"the model's config gives its type as {dtype}; choose one with --weights")
    return weights, table_weights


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
