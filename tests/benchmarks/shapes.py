"""Checkpoints of random weights with the shapes of published models, for benchmarks in which only speed counts."""

import shutil

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.benchmarks.report import MODEL
from tprank.weights.hub import fetch

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN_2_5_500M = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}


def random_llama(folder, **sizes):
    """In bfloat16, with tied embeddings, so that a decode step reads every weight."""
    config = LlamaConfig(tie_word_embeddings=True, **sizes)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in LlamaForCausalLM(config).named_parameters()}
    noise = (torch.randn(1_000_003) * 0.02).bfloat16()

    def values(shape):
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)

    config.save_pretrained(folder)
    save_file({name: values(shape) for name, shape in shapes.items()}, f"{folder}/model.safetensors")
    for path in fetch(MODEL).glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return folder
