"""From a model to its blueprint: by its record in `FAMILIES`, or else through the transformers backend."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tprank import disk_cache
from tprank.errors import StartupError
from tprank.models import lora_folder, omissions
from tprank.models.adapters import adapted
from tprank.models.blueprint import Blueprint
from tprank.models.config import brings_code, has_native_code, parse
from tprank.models.families import FAMILIES, Family, check_fields, deepseek, types_of
from tprank.models.lora_folder import LoraFolders
from tprank.models.options import Config, refuse
from tprank.models.pooling.classifier import classifies
from tprank.models.resolved import ResolvedConfig, ResolvedModel, renamings_of
from tprank.weights.checkpoint import BlankCheckpoint, Checkpoint
from tprank.weights.files import has_processor
from tprank.weights.schemes import read_scheme
from tprank.weights.source import FolderSource, ModelSource, open_source

_RECURRENT = {"linear_attention", "conv"}
_LARGE_ACTIVATIONS = ("t5", "gemma")
_OTHER_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice", "MaskedLM")
_CACHED_FILE = "model.msgpack"


class Declared(NamedTuple):
    family: str
    checkpoint: Checkpoint
    blueprint: Blueprint


def declare(folder: Path, trust_remote_code: bool = False, lora: LoraFolders = None) -> Declared:
    """A model, for this process alone. Every tensor's presence and shape is checked; none is loaded."""
    source = open_source(folder)
    declared = declare_resolved(source, resolve(source, trust_remote_code), trust_remote_code, lora)
    if lora:
        lora_folder.require_same_settings(lora, source, trust_remote_code)
    return declared


def declare_resolved(
    source: ModelSource, resolved: ResolvedModel | None, trust_remote_code: bool, lora: LoraFolders
) -> Declared:
    """A model that `resolve` has seen. Once any process has declared it, that needs neither torch nor transformers."""
    fields = source.fields
    if resolved:
        make_blueprint: Callable[[Checkpoint], Blueprint] = partial(_native_blueprint, resolved)
        knows_code = resolved.knows_code
    else:
        make_blueprint = _proven_on_transformers(source, trust_remote_code)
        knows_code = omissions.knows_code(fields, trust_remote_code)
    blueprint = make_blueprint(checkpoint := Checkpoint(source, read_scheme(fields)))
    if lora:
        checkpoint, blueprint = adapted(checkpoint, blueprint, make_blueprint, lora, resolved)
    if resolved:
        blueprint = replace(blueprint, outgrows_float16=resolved.outgrows_float16)
    omissions.refuse_ignored_settings(fields, blueprint.pools, trust_remote_code, knows_code)
    omissions.refuse_unused_weights(checkpoint, fields)
    return Declared(fields["model_type"], checkpoint, omissions.within_plain_attention(blueprint, fields))


def check_config(folder: Path, trust_remote_code: bool = False) -> None:
    """Raises whatever `declare` would raise about the config, and needs no weights."""
    source = open_source(folder)
    fields, resolved, pools = source.fields, resolve(source, trust_remote_code), False
    if resolved:
        pools = _native_blueprint(resolved, BlankCheckpoint(source)).pools
        remember(source, trust_remote_code, resolved)
    else:
        _proven_on_transformers(source, trust_remote_code)
        read_scheme(fields)
    omissions.refuse_ignored_settings(fields, pools, trust_remote_code, omissions.knows_code(fields, trust_remote_code))


def resolve(source: ModelSource, trust_remote_code: bool = False) -> ResolvedModel | None:
    """A native model as plain data. None if it is for the transformers backend, which is then yet to check it."""
    fields = source.fields
    family = _native_family(fields, trust_remote_code)
    if family is None:
        return None
    may_fall_back = family.falls_back and isinstance(source, FolderSource) and not deepseek.routes_otherwise(fields)
    if may_fall_back and _falls_back(family, source, trust_remote_code):
        return None
    check_fields(fields)
    read_scheme(fields)
    config = _read_config(source, trust_remote_code, family)
    knows_code = omissions.knows_code(fields, trust_remote_code)
    return ResolvedModel(ResolvedConfig.of(config), _outgrows_float16(config), knows_code, renamings_of(config))


def recall_or_resolve(source: ModelSource, trust_remote_code: bool = False) -> ResolvedModel | None:
    """`resolve`, unless an earlier start resolved the same config with the same libraries."""
    if (entry := _cache_entry(source, trust_remote_code)) and disk_cache.is_intact(entry):
        with contextlib.suppress(OSError):  # the entry has just been deleted
            return ResolvedModel.unpack((entry / _CACHED_FILE).read_bytes())
    return resolve(source, trust_remote_code)


def remember(source: ModelSource, trust_remote_code: bool, resolved: ResolvedModel) -> None:
    """Keep a model for `recall_or_resolve`, once a declaration has filled in its tables."""
    entry = _cache_entry(source, trust_remote_code)
    if entry and open_source(source.path).fields == source.fields:  # the config may have been edited meanwhile
        disk_cache.store(entry, lambda folder: (folder / _CACHED_FILE).write_bytes(resolved.pack()))


def native_config(folder: Path) -> Config:
    """The config of a model that has been declared, and is of a native family."""
    resolved = recall_or_resolve(open_source(folder))
    assert resolved
    return resolved.config


def redeclare(folder: Path) -> Declared:
    """`declare` for a model that this host has started."""
    source = open_source(folder)
    return declare_resolved(source, recall_or_resolve(source), trust_remote_code=False, lora=None)


def _native_blueprint(resolved: ResolvedModel, checkpoint: Checkpoint) -> Blueprint:
    """A family finds tensors by the names that they have once transformers has loaded them."""
    family = FAMILIES[checkpoint.source.fields["model_type"]]
    return family.blueprint(resolved.config, checkpoint.renamed(resolved.renamings))


def _cache_entry(source: ModelSource, trust_remote_code: bool) -> Path | None:
    """The families' code is in the key, since it decides which configs are native and which tables they need."""
    if trust_remote_code:
        return None
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return disk_cache.entry(
        "model", ("transformers", "torch"), [*source.config_contents(), bytes([has_processor(source.path)]), *code]
    )


def _native_family(fields: dict[str, Any], trust_remote_code: bool) -> Family | None:
    family = FAMILIES.get(fields["model_type"])
    if family is None or (trust_remote_code and brings_code(fields)):
        return None
    # BERT, BART and their kin can also be saved as decoders.
    if family.kind == "encoder" and fields.get("is_decoder"):
        return None
    return None if family.kind == "encoder-decoder" and fields.get("is_encoder_decoder") is False else family


def _falls_back(family: Family, source: ModelSource, trust_remote_code: bool) -> bool:
    """Whether the native declaration refuses the config. The transformers backend can't serve recurrent layers."""
    assert family.decoder
    config = ResolvedConfig.of(parse(source, trust_remote_code))
    try:
        check_fields(source.fields)
        family.decoder(config, BlankCheckpoint(source))
    except StartupError:
        return _RECURRENT.isdisjoint(getattr(config, "layer_types", None) or ())
    return False


def _proven_on_transformers(source: ModelSource, trust_remote_code: bool) -> Callable[[Checkpoint], Blueprint]:
    """The function that declares this model on the transformers backend.

    Call it before `read_scheme`, whose cure is the 16-bit checkpoint: that is no cure for what the proof refuses.
    """
    from tprank.models import transformers_backend

    config = _read_config(source, trust_remote_code, None)
    runs_code = trust_remote_code and not has_native_code(source.fields)
    called = transformers_backend.prove(config, runs_code)

    def blueprint(checkpoint: Checkpoint) -> Blueprint:
        declared = transformers_backend.blueprint(config, checkpoint, runs_code, called)
        return replace(declared, outgrows_float16=_outgrows_float16(config))

    return blueprint


def _read_config(source: ModelSource, trust_remote_code: bool, family: Family | None) -> Config:
    """transformers' config of a model, unless its type or its head rules it out."""
    fields, kind = source.fields, family and family.kind
    if fields.get("transformers_weights"):
        refuse("transformers_weights", fields["transformers_weights"], "it reads weights from files of the usual names")
    config = parse(source, trust_remote_code)
    if family is None and config.is_encoder_decoder:
        refuse("model_type", fields["model_type"], f"its encoder-decoders are {', '.join(types_of('encoder-decoder'))}")
    can_classify = kind == "decoder" or (kind == "encoder-decoder" and fields["model_type"] == "bart")
    for name in () if kind == "encoder" else config.architectures or ():
        if name.endswith(_OTHER_HEADS) and not (can_classify and classifies([name])):
            encoders = ", ".join(types_of("encoder"))
            others = f"it classifies sequences and tokens with {encoders}, and sequences with bart and native decoders"
            refuse("architectures", name, f"that head writes no text; {others}")
    return config


def _outgrows_float16(config: Config) -> bool:
    return bool(config.get_text_config().model_type.startswith(_LARGE_ACTIVATIONS))
