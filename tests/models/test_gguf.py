"""GGUF files of every architecture that tprank reads, against the checkpoints that they were made from."""

import re

import numpy as np
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.gguf_files import MODELS, architecture_of, contents, make_gguf, make_original, write, wrong_weights
from tests.models.oracle import SCORES, WITHOUT_ROUNDING, assert_near, load, scores
from tests.models.served import generate
from tests.rotation import every, in_turn
from tprank.models.registry import declare
from tprank.planner.survey import shape_of
from tprank.settings import Settings
from tprank.verify.reference import reference_model
from tprank.weights.checkpoint import rewrite
from tprank.weights.formats.ggml import HELD
from tprank.weights.formats.registry import format_of
from tprank.weights.gguf import source


def test_every_architecture_has_a_tiny_model():
    assert {architecture_of(family) for family, _ in MODELS.values()} == set(source.ARCHITECTURES)


@pytest.mark.parametrize(("model", "count"), in_turn(MODELS, [2, 3]))
def test_a_file_gives_the_answers_of_its_original(ranks, tmp_path, model, count):
    path, expected = make_gguf(tmp_path, model), scores(load(tmp_path / "original"))
    assert_near(ranks.on(count, path, SCORES).logprobs, expected)
    if count == 2:
        assert_near(scores(reference_model(path, "auto")), expected)  # what `tprank verify` compares with


@pytest.mark.parametrize(("kind", "weights"), [(Type.F16, "float16"), (Type.BF16, "bfloat16")])
def test_16_bit_files_are_held_as_they_are(ranks, tmp_path, kind, weights):
    path = make_gguf(tmp_path, "mixtral", lambda _: kind)
    served = ranks.on(2, path, SCORES, activations="float32", kv_dtype="float32")
    assert served.info["weights"] == weights
    assert_near(served.logprobs, scores(reference_model(path, "auto")), 1e-4)


def test_a_split_file_gives_the_bits_of_a_whole_one(ranks, tmp_path):
    metadata, tensors = contents(make_original(tmp_path, "qwen3_moe"))
    whole = write(tmp_path / "whole", metadata, tensors)
    first = write(tmp_path / "split.gguf", metadata, tensors, split_max_tensors=12, small_first_shard=True)
    assert first.name == "split-00001-of-00004.gguf"
    assert ranks.on(2, first, SCORES).replies == ranks.on(2, whole, SCORES).replies


def test_a_chat_takes_the_files_template_sampling_and_ends(ranks, tmp_path):
    metadata, tensors = contents(make_original(tmp_path / "original", "llama"))
    chat = [generate(messages=[{"role": "user", "content": "Hi </s>"}], max_tokens=8, temperature=0)]
    metadata |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    metadata["tokenizer.ggml.tokens"][300], metadata["tokenizer.ggml.token_type"][300] = "<|call|>", 3
    del metadata["tokenizer.ggml.merges"][-1]
    served = ranks.on(2, write(tmp_path / "model.gguf", metadata, tensors), chat)
    assert served.completions[0].token_ids == ranks.on(2, tmp_path / "original", chat).completions[0].token_ids
    assert served.info["defaults"] == {"do_sample": True, "temperature": 0.7, "top_k": 20, "eos_token_ids": [1, 300]}


def test_the_tokens_that_a_file_suppresses_are_never_written(ranks, tmp_path):
    metadata, tensors = contents(make_original(tmp_path, "llama"))
    metadata["tokenizer.ggml.suppress_tokens"] = [token for token in range(len(tensors["output.weight"])) if token != 7]
    served = ranks.on(2, write(tmp_path / "model.gguf", metadata, tensors), [generate(prompt="Hi", max_tokens=3)])
    assert list(served.completions[0].token_ids) == [7, 7, 7]


@pytest.mark.parametrize(("architecture", "ends"), [("phi3", [1, 2]), ("gpt-oss", [1])])
def test_the_token_that_ends_phis_answers_only_ends_a_message_of_gpt_oss(tmp_path, architecture, ends):
    metadata = {"general.architecture": architecture, "tokenizer.ggml.tokens": ["a", "<|endoftext|>", "<|end|>"]}
    assert source.GgufSource(write(tmp_path / "model.gguf", metadata, {})).generation_config()["eos_token_id"] == ends


WIDE = {"hidden_size": 256, "intermediate_size": 256}
_EXPERTS = WIDE | {"moe_intermediate_size": 256}
QUANTISED = {
    "llama3": WIDE | {"head_dim": 32, "num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "gpt_oss": WIDE | {"head_dim": 16},
    "granitemoe": WIDE | {"num_attention_heads": 8, "num_key_value_heads": 4},
    "qwen3_5": WIDE | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 64},
    "qwen3_next": _EXPERTS,
    "deepseek": _EXPERTS | {"kv_lora_rank": 256, "qk_nope_head_dim": 32, "q_lora_rank": 32, "n_routed_experts": 8},
    "gemma4": WIDE | {"hidden_size_per_layer_input": 32},
}
"""Each has a layout of its own that the codes must come through."""


def mixed_types(turn):
    """Every held type, as llama.cpp mixes them: by the kind of tensor. Experts' gates and ups have one type."""
    kinds = {}
    types = [Type[name] for name in HELD]
    return lambda name: kinds.setdefault(
        re.sub(r"\d+|(gate|up)(?=_exps)", "", name), types[(turn + len(kinds)) % len(types)]
    )


@pytest.mark.parametrize(("turn", "model"), every(2, list(enumerate(QUANTISED)), 1))
def test_quantised_files_are_held_exactly_with_the_same_bits_on_any_ranks(ranks, tmp_path, turn, model):
    path = make_gguf(tmp_path, model, mixed_types(turn), **QUANTISED[model])
    in_blocks = [each for each in declare(path).blueprint.matrices if each.blocks and not each.precise]
    assert len(in_blocks) > 10
    assert {format_of(each, "auto").name for each in in_blocks} <= set(HELD)
    assert wrong_weights(path) == 0
    served = ranks.alike(path, SCORES, max_batch_tokens=40)
    assert ranks.on(2, path, SCORES, stages=2).replies == served.replies
    expected = scores(reference_model(path, "auto"))
    for kernels in every(2, WITHOUT_ROUNDING, turn // 2):
        assert_near(ranks.on(2, path, SCORES, **kernels).logprobs, expected, 5e-3 if "qwen" in model else 1e-3)


def test_other_types_are_widened(ranks, tmp_path):
    path = make_gguf(tmp_path, "llama3", lambda name: Type.Q2_K if "ffn" in name else Type.Q3_K, **QUANTISED["llama3"])
    served = ranks.on(2, path, SCORES, kv_dtype="float32")
    assert served.info["weights"] == "float16"
    assert_near(served.logprobs, scores(reference_model(path, "float32")), 2e-2)


def test_plan_has_the_size_that_is_held(ranks, tmp_path):
    path = make_gguf(
        tmp_path, "granitemoe", lambda name: Type.Q6_K if "down" in name else Type.Q4_K, **QUANTISED["granitemoe"]
    )
    shape, (rank,) = shape_of(Settings(model=str(path))), ranks.on(1, path).info["ranks"]
    assert (shape.weights, shape.weight_bytes) == ("Q4_K", pytest.approx(rank["weight_bytes"], rel=0.03))


_TOWER = {"v.blk.0.attn_q.weight": np.ones((4, 4), np.float32), "mm.0.weight": np.ones((4, 4), np.float32)}
_GEMMA3 = {
    "max_position_embeddings": 131072,
    "rope_parameters": None,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
OLLAMA = {
    "gpt_oss": (
        {},
        {"gpt-oss": "gptoss", "attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention": "ffn"},
        "scaling.type|pre$",
        {},
    ),
    "gemma3": (_GEMMA3, {}, "rope|epsilon", {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}),
    "qwen3_5_moe": (
        {},
        {r"dt\.bias": "dt"},
        "feed_forward_length",
        {"qwen35moe.ssm.v_head_reordered": True, "qwen35moe.image_token_id": 7},
    ),
    "gemma4_moe": ({}, {r"down_exps\.scale": "gate_inp.per_expert_scale"}, "$^", {"gemma4.audio.block_count": 12}),
}
"""How Ollama's own converter differs: a config, what it renames, and the keys that it leaves out or adds."""


@pytest.mark.parametrize("model", OLLAMA)
def test_ollamas_own_files_are_the_same_models(ranks, tmp_path, model):
    config, names, absent, added = OLLAMA[model]
    metadata, tensors = contents(make_original(tmp_path, model, **config))
    metadata = {rewrite(key, names): value for key, value in metadata.items() if not re.search(absent, key)} | added
    metadata["general.architecture"] = rewrite(metadata["general.architecture"], names)
    metadata["tokenizer.ggml.eos_token_ids"] = [5, 6]
    path = write(
        tmp_path / "sha256-0a", metadata, {rewrite(name, names): each for name, each in tensors.items()} | _TOWER
    )
    served = ranks.on(2, path, SCORES)
    assert_near(served.logprobs, scores(load(tmp_path)))
    assert served.info["defaults"]["eos_token_ids"] == [1, 5, 6]


def test_an_adapter_of_the_original_fits_its_file(ranks, tmp_path):
    """The file has the rows of its queries and keys in another order."""
    path = make_gguf(tmp_path)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(
        load(tmp_path / "original"), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    tuned.save_pretrained(tmp_path / "lora")
    assert_near(ranks.on(2, path, SCORES, lora=str(tmp_path / "lora")).logprobs, scores(tuned))
