"""Stock transformers, as the oracle of `tprank verify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tprank.kernels import choice, twins
from tprank.kernels.interface import STORAGE, Stored
from tprank.kernels.tensors import as_tensor, widen
from tprank.models.families import declare
from tprank.settings import Settings, Weights
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.forms import form_of
from tprank.weights.hub import fetch
from tprank.weights.matrix import Matrix
from tprank.weights.quantised import rounded


@torch.no_grad()
def reference_logprobs(settings: Settings, sequences: list[list[int]]) -> list[float]:
    """The log-probability of every token but each sequence's first."""
    model = reference_model(fetch(settings.model, settings.revision), settings.weights)
    values: list[float] = []
    for tokens in map(torch.tensor, sequences):
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        values += logprobs.gather(1, tokens[1:, None])[:, 0].tolist()
    return values


@torch.no_grad()
def reference_model(folder: Path, wanted: Weights) -> Any:
    """The model in float32, with the values that tprank holds for `--weights wanted`."""
    _, checkpoint, spec = declare(folder)
    if checkpoint.scheme:
        model = _without_quantised_layers(folder, checkpoint, tied=spec.head is spec.embedding)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def module_of(matrix: Matrix) -> Any:
        name = matrix.weight.name.rpartition(".")[0]
        return (model if hasattr(model, name.partition(".")[0]) else model.base_model).get_submodule(name)

    for matrix in spec.matrices():
        module, form = module_of(matrix), form_of(matrix, wanted)
        weight = module.weight if isinstance(module, torch.nn.Linear | torch.nn.Embedding) else module.weight.T
        if checkpoint.scheme or form != matrix.weight.dtype:
            for chunk, values in _held(matrix, form):
                weight[torch.tensor(matrix.picked[chunk])] = values.float()
    for mlp in (block.mlp for block in spec.blocks):
        if mlp.divisors:
            module_of(mlp.down).weight /= _floats(mlp.divisors.read())
    return model


def _without_quantised_layers(folder: Path, checkpoint: Checkpoint, *, tied: bool) -> Any:
    """transformers reads AWQ and GPTQ only through other packages, so it gets the float tensors alone."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, tie_word_embeddings=tied)
    config.quantization_config = None
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if tensor := checkpoint.find(name):
            parameter.copy_(_floats(tensor.read()))
    return model


def _held(matrix: Matrix, form: str) -> Iterator[tuple[slice, torch.Tensor]]:
    if form in ("int8", "int4"):
        for chunk, codes in rounded(matrix, form, next(iter(choice.native_sets().values()), twins)):
            yield chunk, as_tensor(codes.weights()[:, : matrix.inputs])
    else:
        for chunk, values in matrix.chunks():
            yield chunk, _floats(values).to(getattr(torch, form if form in STORAGE else "float32"))


def _floats(values: Stored) -> torch.Tensor:
    return as_tensor(widen(values))
