"""Stock transformers, as the oracle of `tprank verify`."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from tprank.kernels import dispatch
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import STORAGE
from tprank.kernels.tensors import as_tensor
from tprank.models import multimodal, registry
from tprank.models.blueprint import Blueprint
from tprank.models.config import KIMI, has_native_code, parse
from tprank.models.families import types_of
from tprank.models.pooling.classifier import classifies
from tprank.models.pooling.sentence_transformers import SentenceTransformersConfig
from tprank.models.transformers_backend.stock import PLAIN, quiet
from tprank.settings import Settings, Weights
from tprank.weights.checkpoint import Checkpoint, rewrite
from tprank.weights.formats.published import PublishedWeight
from tprank.weights.formats.registry import format_of
from tprank.weights.hub import fetch_model
from tprank.weights.matrix import Matrix, Rows
from tprank.weights.source import open_source

State = dict[str, torch.Tensor]

_QUANTISATION = re.compile(r"(_scale_inv|_proj_scale|\.(weight|input|output)_scale|[._]activation_scale|_zero_point)$")


@torch.no_grad()
def reference_values(settings: Settings, prompts: list[list[int]], answers: list[list[int]]) -> list[float]:
    """What `verify` gets from a server: log-probabilities, or an encoder's embeddings and logits."""
    _, folder, lora = fetch_model(settings)
    model, values = reference_model(folder, settings.weights, settings.trust_remote_code, lora), []
    for prompt, answer in zip(prompts, answers, strict=True):
        if not answer:
            values += _encoded(model, folder, prompt)
            continue
        if model.config.is_encoder_decoder:
            start = model.generation_config.decoder_start_token_id
            tokens = [model.generation_config.bos_token_id if start is None else start, *answer]
            logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([tokens])).logits
        else:
            tokens = prompt + answer
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
        values += logits[0, :-1].log_softmax(-1).gather(1, torch.tensor(tokens)[1:, None])[:, 0].tolist()
    return values


def _encoded(model: Any, folder: Path, tokens: list[int]) -> list[float]:
    ids = torch.tensor([tokens])
    if model.config.is_encoder_decoder:  # it only classifies
        return list(model(input_ids=ids).logits[0].tolist())
    embed = SentenceTransformersConfig.read(folder, model.config.hidden_size).embedding
    values: list[float] = embed(model.base_model(input_ids=ids).last_hidden_state[0].numpy(), 0).tolist()
    return values + (model(input_ids=ids).logits[0].tolist() if classifies(model.config.architectures) else [])


@torch.no_grad()
def reference_model(folder: Path, wanted: Weights, trust_remote_code: bool = False, lora: Path | None = None) -> Any:
    """The model in float32, with the values that tprank holds for `--weights wanted`."""
    family, checkpoint, blueprint = registry.declare(folder, trust_remote_code, lora)
    config = parse(source := open_source(folder), trust_remote_code)
    trust_remote_code &= not has_native_code(source.fields)
    is_alone = blueprint.path == "native" and family in (*KIMI, *multimodal.TYPES)
    config = multimodal.language_config(config) if is_alone else config
    kind = _auto_class(family, config, blueprint)
    with quiet():
        held = (format_of(each, wanted).name in (each.weight.dtype, "float32") for each in blueprint.matrices)
        if folder.is_dir() and not (checkpoint.scheme or is_alone or lora) and all(held):
            return kind.from_pretrained(folder, trust_remote_code=trust_remote_code, **PLAIN)
        if hasattr(config, "quantization_config"):  # transformers reads most only through other packages
            del config.quantization_config
        with torch.device("meta"):
            own_class = type(kind.from_config(config, trust_remote_code=trust_remote_code))
        state = _held_state(family, checkpoint, blueprint, wanted)
        if lora and "lm_head.weight" in state:  # it may have changed one of two tied tensors
            config.tie_word_embeddings = False
        if is_alone:
            state = {rewrite(name, multimodal.NAMES): tensor for name, tensor in state.items()}
        model = own_class.from_pretrained(None, config=config, state_dict=state, **PLAIN)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _auto_class(family: str, config: Any, blueprint: Blueprint) -> Any:
    if not blueprint.has_lm_head:
        has_head = classifies(config.architectures)
        return transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
    if blueprint.kind == "encoder-decoder":
        return transformers.AutoModelForSeq2SeqLM
    has_tower = blueprint.path == "native" and family in types_of("vision-language")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def _held_state(family: str, checkpoint: Checkpoint, blueprint: Blueprint, wanted: Weights) -> State:
    """The checkpoint's float tensors, with each of the blueprint's matrices as it is held."""
    stored = checkpoint.stored
    state = {
        name: as_tensor(widen(tensor.read()))
        for name, tensor in stored.items()
        if tensor.dtype in STORAGE and not (checkpoint.scheme and _QUANTISATION.search(name))
    }
    for matrix in blueprint.matrices:
        weight, turned = _place_of(matrix, state, family, checkpoint)
        # A tied table may be stored under several names.
        copies = [
            other
            for other in state.values()
            if matrix.min_bits == 8 and other.shape == weight.shape and other.equal(weight)
        ]
        for chunk, values in format_of(matrix, wanted).dequantise(matrix, dispatch.rounder()):
            for copy in copies or [weight]:
                (copy.T if turned else copy)[torch.tensor(matrix.picked[chunk])] = as_tensor(values)
    for name, matrix in {each.weight.name: each for each in blueprint.matrices}.items():
        for a, b, scale, _ in filter(None, blueprint.lora.factors.get(name, ())):
            weight, turned = _place_of(matrix, state, family, checkpoint)
            if matrix is blueprint.lm_head and not re.search("lm_head|embed_out", name):  # the table stays as it is
                weight = state["lm_head.weight"] = weight.clone()
            (weight.T if turned else weight).add_(as_tensor(widen(b.read()) @ widen(a.read())), alpha=scale)
    for name in [name for name in state if name.endswith(".scales")]:
        scales = state.pop(name)
        if found := re.fullmatch(r"(.*)\.(act|gelu_impl)\.scales", name):  # AWQ divides the next layer's inputs
            down = next(key for part in ("c_proj", "dense_4h_to_h") if (key := f"{found[1]}.{part}.weight") in state)
            state[down] /= scales
    return state


def _place_of(matrix: Matrix, state: State, family: str, checkpoint: Checkpoint) -> tuple[torch.Tensor, bool]:
    """The part of `state` that a matrix is of, and whether that is transposed. A quantised one's is added first."""
    source = matrix.weight.whole if isinstance(matrix.weight, Rows) else matrix.weight
    name, _, expert = source.name.removesuffix("]").partition("[")
    turned, shape = matrix.transposed and source is matrix.weight, source.shape
    if isinstance(source, PublishedWeight):
        turned = (family == "gpt2" and "lm_head" not in name) or (family == "gpt_oss" and bool(expert))
        shape = shape[:: -1 if turned else 1]
        if name not in state:
            stack = checkpoint.stored[source.codes.name.partition("[")[0]].shape[:1] if expert else ()
            state[name] = torch.zeros(*stack, *shape)
    weight = (state[name][int(expert)] if expert else state[name]).view(shape)
    if isinstance(matrix.weight, Rows):
        return weight[matrix.weight.rows.start : matrix.weight.rows.stop], True
    return weight, turned
