"""The native decoders: each config value that changes the maths, each format of weights, and the torch kernels."""

import pytest
import torch

from tests.models import encoder_decoders, encoders, vision
from tests.models.oracle import SCORES, TORCH_PATHS, WITHOUT_ROUNDING, assert_near, load, scores
from tests.published import Packer
from tests.rotation import in_turn
from tests.scaled import ROUTERS
from tests.tiny import CONFIGS, DELTA_NETS, FAMILIES, GEMMA4_MIXTURE, make_checkpoint
from tprank.models.families import types_of
from tprank.verify.reference import reference_model

NEW_FALCON = {"new_decoder_architecture": True, "num_attention_heads": 10, "hidden_size": 80, "num_kv_heads": 2}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
VARIANTS = [
    ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 11, "tie_word_embeddings": True}),
    ("mixtral", {"sliding_window": 11, "num_experts_per_tok": 1}),
    ("qwen3_moe", {"norm_topk_prob": True, "attention_bias": True, "mlp_only_layers": [0]}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}),
    ("gemma3_text", {"rope_parameters": GEMMA_ROPES, "final_logit_softcapping": 2.0}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    ("bloom", {"apply_residual_connection_post_layernorm": True, "n_head": 2}),
    ("falcon", {"alibi": True, "parallel_attn": False, "multi_query": False, "bias": True}),
    ("falcon", NEW_FALCON),
    ("falcon", NEW_FALCON | {"num_ln_in_parallel_attn": 1}),
    ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 11, "attention_bias": True, "mlp_bias": True}),
    ("olmo2", {"attention_bias": True, "num_key_value_heads": 1}),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    ("opt", {"_remove_final_layer_norm": True, "enable_bias": False, "tie_word_embeddings": False}),
    ("qwen2_moe", {"norm_topk_prob": True, "qkv_bias": False, "use_sliding_window": True, "sliding_window": 9}),
    ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False, "n_shared_experts": 2, "first_k_dense_replace": 0}),
    ("gemma4_text", GEMMA4_MIXTURE),
    ("gemma4_text", {"attention_bias": True, "attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("qwen3_next", {"attention_bias": True, "mlp_only_layers": [0], "linear_conv_kernel_dim": 2}),
    ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True}),
    ("granitemoehybrid", {"mamba_n_groups": 2, "mamba_conv_bias": False, "time_step_limit": (0.5, 1.0)}),
    ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False, "conv_L_cache": 5}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
    ("ministral3", {"sliding_window": 21, "tie_word_embeddings": True}),
    ("glm_moe_dsa", {"num_hidden_layers": 4, "index_topk_pattern": "FSFS", "attention_bias": True}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "n_shared_experts": 0}),
    ("deepseek_v3", {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 24, "rms_norm_eps": 0.01}),
]


FORMATS = [*in_turn(FAMILIES, ["bfloat16", "int8", "float16", "int4"]), *in_turn(FAMILIES, ["awq", "gptq"])]
"""Each family takes a format that tprank converts to, and one that checkpoints are published in."""


def test_every_native_family_has_a_tiny_model():
    assert set(CONFIGS) == set(types_of("decoder"))
    assert set(encoders.FAMILIES) == set(types_of("encoder"))
    assert {"whisper", *(family for family, _ in encoder_decoders.MODELS.values())} == set(types_of("encoder-decoder"))
    assert {options["family"] for options in vision.MODELS.values()} == set(types_of("vision-language"))


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_a_variant_matches_transformers_with_the_same_bits_on_any_ranks(ranks, tmp_path, family, config):
    folder = make_checkpoint(tmp_path, family, **config)
    expected = scores(load(folder))
    served = ranks.alike(folder, SCORES, max_batch_tokens=40)
    assert served.info["path"] == "native"
    assert_near(served.logprobs, expected)
    assert_near(ranks.on(2, folder, SCORES, max_batch_tokens=40, kernels="torch").logprobs, expected)


@pytest.mark.parametrize(("family", "count"), in_turn(FAMILIES, [2, 3]))
def test_gloo_gathers_uneven_shards(ranks, tmp_path, family, count):
    """tests/worker has the other transports."""
    folder = make_checkpoint(tmp_path, family)
    served = ranks.on(count, folder, SCORES, **TORCH_PATHS[1])
    assert (served.info["collectives"], served.info["path"]) == ("gloo", "native")
    assert_near(served.logprobs, scores(load(folder)))


def test_tensors_can_be_staged_through_mpi_as_for_ranks_that_share_a_gpu(ranks, tmp_path):
    served = ranks.on(3, make_checkpoint(tmp_path, "mixtral"), SCORES, kernels="torch", collectives="mpi")
    assert served.info["collectives"] == "mpi"
    assert_near(served.logprobs, scores(load(tmp_path)))


@pytest.mark.parametrize(("family", "weights"), FORMATS)
def test_every_family_takes_every_format(ranks, tmp_path, family, weights):
    folder = make_checkpoint(tmp_path / "model", family)
    if weights in ("awq", "gptq"):
        Packer(weights, order="shared" if weights == "gptq" else None, unconverted=ROUTERS)(folder)
        expected, options = scores(load(folder / "dequantised")), {}
    else:
        expected, options = scores(reference_model(folder, weights)), {"weights": weights}
    for kernels in WITHOUT_ROUNDING:
        served = ranks.on(2, folder, SCORES, **kernels, **options)
        assert served.info["weights"] == weights
        assert_near(served.logprobs, expected, 1e-3 if family in DELTA_NETS else 1e-4)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize("legacy", [False, True])
def test_torchs_own_files_give_the_bits_of_safetensors(ranks, tmp_path, family, legacy):
    """A model's own state has a mixture's experts stacked, and tied weights twice."""
    folder = make_checkpoint(tmp_path, family)
    expected = ranks.on(2, folder, SCORES).replies
    torch.save(load(folder).state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=not legacy)
    (folder / "model.safetensors").unlink()
    assert ranks.on(2, folder, SCORES).replies == expected
