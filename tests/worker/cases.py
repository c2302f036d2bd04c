"""The tiny models that the lockstep jobs loop over: each family, and each config value that changes the maths."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file

from tests.published import Packer
from tests.tiny import DELTA_NETS, FAMILIES, make_checkpoint


@dataclass(frozen=True)
class Case:
    family: str
    config: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    edit: object = None  # changes the saved folder
    rounds: bool = False  # its activations or its KV cache, which the float32 reference does not

    def build(self, folder):
        make_checkpoint(folder, self.family, dtype=self.dtype, **self.config)
        if self.edit:
            self.edit(folder)


def rope(kind, **parameters):
    return Case("llama", {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}})


def config_edit(drop=None, **fields):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        config.pop(drop, None)
        (folder / "config.json").write_text(json.dumps(config | fields))

    return edit


def tensor_edit(change):
    def edit(folder):
        save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})

    return edit


def split_in_shards(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "model.safetensors").unlink()


def without_prefix(tensors):
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}


def head_only(tensors):
    return {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()}


def with_head_copy(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def mixed_dtypes(tensors):
    return {name: tensor.bfloat16() if "q_proj" in name else tensor for name, tensor in tensors.items()}


def gentler_norms(tensors):
    """These norms add 1 to their weights. Gains near 1, and not 2, keep transformers within 2e-4 of its own float64."""
    names = [name for name in tensors if name.endswith("norm.weight") and "linear_attn" not in name]
    return tensors | {name: tensors[name] - 1 for name in names}


TIED = {"tie_word_embeddings": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
ALTERNATING = ["sliding_attention", "full_attention"]
ORIGINAL = {"original_max_position_embeddings": 128}
EXACT_CACHE = {"kv_dtype": "float32"}


def rounded(family, weights, **config):
    return Case(family, config, {"weights": weights, **EXACT_CACHE}, rounds=True)


def published(family, packer, weights="auto"):
    return Case(family, settings={"weights": weights, **EXACT_CACHE}, edit=packer, rounds=weights != "float32")


CASES = {
    **{family: Case(family) for family in FAMILIES},
    **{family: Case(family, {"rms_norm_eps": 1e-3}, edit=tensor_edit(gentler_norms)) for family in DELTA_NETS},
    "biases": Case("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "hidden_act": "gelu"}),
    "tied": Case("llama", TIED | {"rms_norm_eps": 0.01}),
    "tied, head only": Case("llama", TIED, edit=tensor_edit(head_only)),
    "tied, stored twice": Case("llama", TIED, edit=tensor_edit(with_head_copy)),
    "tied, but different": Case("llama", edit=config_edit(**TIED)),
    "shards": Case("qwen3", {"attention_bias": True}, edit=split_in_shards),
    "no prefix": Case("gpt2", edit=tensor_edit(without_prefix)),
    "old rope layout": Case(
        "llama", edit=config_edit("rope_parameters", rope_theta=50.0, rope_scaling={"type": "linear", "factor": 3.0})
    ),
    "dynamic rope": rope("dynamic", factor=2.0),
    "yarn": rope("yarn", factor=4.0, **ORIGINAL),
    "llama3 rope": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "longrope": rope("longrope", short_factor=[1.0, 1.5, 2.0, 3.0], long_factor=[9.0] * 4, **ORIGINAL),
    "proportional rope": rope("proportional", partial_rotary_factor=0.5),
    "no window": Case("mistral", {"sliding_window": None}),
    "mistral layer types": Case("mistral", edit=config_edit(layer_types=ALTERNATING)),
    "upper windows": Case("qwen2", WINDOW | {"max_window_layers": 1}),
    "unused window": Case("qwen2", edit=config_edit("layer_types", sliding_window=5, max_window_layers=0)),
    "layer types": Case("qwen3", WINDOW | {"layer_types": ALTERNATING}),
    "scale by layer": Case("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    "unscaled": Case("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False, "n_inner": 20}),
    "multi-head": Case("gpt_bigcode", {"multi_query": False}),
    "bfloat16": Case("llama", settings=EXACT_CACHE | {"activations": "float32"}, dtype=torch.bfloat16),
    "bfloat16 activations": Case(
        "mistral", settings=EXACT_CACHE | {"activations": "bfloat16"}, dtype=torch.bfloat16, rounds=True
    ),
    "float16": Case("gpt2", settings=EXACT_CACHE, dtype=torch.float16),
    "widened": Case("qwen2", settings={"weights": "float32"}, dtype=torch.bfloat16),
    "mixed dtypes": Case("llama", edit=tensor_edit(mixed_dtypes)),
    "float16 cache": Case("qwen3", dtype=torch.bfloat16, rounds=True),
    "bfloat16 cache": Case("gpt_bigcode", settings={"kv_dtype": "bfloat16"}, rounds=True),
    "int8": rounded("mistral", "int8"),
    "int8, learned positions": rounded("gpt2", "int8"),
    "int4": rounded("qwen3", "int4"),
    "int4, tied": rounded("gpt_bigcode", "int4", multi_query=False),
    "awq": published("llama", Packer("awq")),
    "awq, partly": published("qwen2", Packer("awq", 64, unconverted=("k_proj", "gate_proj"))),
    "awq, scaled activation": published("gpt_bigcode", Packer("awq", -1)),
    "awq, widened": published("gpt_bigcode", Packer("awq"), "float32"),
    "awq and int4": published("mistral", Packer("awq", unconverted=("v_proj", "down_proj")), "int4"),
    "gptq": published("gpt2", Packer("gptq", symmetric=True)),
    "gptq, ordered": published("mistral", Packer("gptq", order="shared", head=True)),
    "gptq, each in its order": published("qwen3", Packer("gptq", layout="gptq_v2", order="own")),
    "gptq, widened": published("llama", Packer("gptq", 64, order="own"), "float32"),
}
