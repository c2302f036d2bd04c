"""Large mixtures as they are published: their formats, their names, and what a rank holds of them."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.oracle import PROMPTS, SCORES, WITHOUT_ROUNDING, assert_near, load, scores
from tests.models.served import generate
from tests.models.test_omissions import add_tensors, warnings
from tests.published import Packer
from tests.scaled import Compressed, Fp8, Mxfp4, kimis
from tests.support import ROOT
from tests.tiny import CONFIGS, edit_json, make_checkpoint
from tprank.errors import StartupError
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.models.registry import check_config, declare
from tprank.verify.reference import reference_model

WHOLE_GROUPS = {"hidden_size": 64, "moe_intermediate_size": 32, "kv_lora_rank": 32}
BLOCKS = Fp8((16, 32))
PUBLISHED = {
    "DeepSeek-V3": ("deepseek_v3", {}, BLOCKS, "fp8"),
    "Kimi K2.5": ("deepseek_v3", WHOLE_GROUPS, kimis(), "compressed-int4"),
    "MiniMax-M2": ("minimax_m2", {}, BLOCKS, "fp8"),
    "Qwen3 in FP8": ("qwen3_moe", {}, Fp8((128, 128)), "fp8"),
    "GLM-4.5 in FP8": ("glm4_moe", {}, Compressed("float-quantized", type="float", strategy="channel"), "fp8"),
    "Qwen2 in int8": ("qwen2_moe", {}, Compressed("int-quantized", strategy="channel"), "compressed-int8"),
    "gpt-oss": ("gpt_oss", {}, Mxfp4(), "mxfp4"),
    "experts in orders of their own": ("mixtral", {}, Packer("gptq", order="sibling", unconverted=(".gate",)), "gptq"),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_format_matches_transformers_with_the_same_bits_on_any_ranks(ranks, tmp_path, name):
    family, config, write, form = PUBLISHED[name]
    write(folder := make_checkpoint(tmp_path / "model", family, **config))
    expected = scores(load(folder / "dequantised"))
    assert_near(scores(reference_model(folder, "auto")), expected, 1e-5)
    for kernels in WITHOUT_ROUNDING:
        served = ranks.on(2, folder, SCORES, **kernels)
        assert (served.info["path"], served.info["weights"]) == ("native", form)
        assert_near(served.logprobs, expected)
    whole = ranks.on(1, folder, SCORES).replies
    assert ranks.on(3, folder, SCORES, max_batch_tokens=17).replies == whole
    assert ranks.on(4, folder, SCORES, stages=2, hosts="abcd").replies == whole


@pytest.mark.parametrize(("name", "weights"), [("DeepSeek-V3", "int4"), ("gpt-oss", "bfloat16")])
def test_weights_converts_a_published_format(ranks, tmp_path, name, weights):
    family, config, write, _ = PUBLISHED[name]
    write(folder := make_checkpoint(tmp_path / "model", family, **config))
    served = ranks.on(2, folder, SCORES, weights=weights, **WITHOUT_ROUNDING[0])
    assert served.info["weights"] == weights
    assert_near(served.logprobs, scores(reference_model(folder / "dequantised", weights)))


@pytest.mark.parametrize("write", [BLOCKS, kimis()], ids=["fp8", "compressed"])
def test_the_adapter_reads_them_too(ranks, tmp_path, write):
    config = CONFIGS["llama"] | {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 6}
    write(folder := make_checkpoint(tmp_path / "model", "olmoe", **config, num_experts=4, num_experts_per_tok=2))
    served = ranks.on(2, folder, SCORES, **WITHOUT_ROUNDING[1])
    assert served.info["path"] == "adapter"
    assert_near(served.logprobs, scores(load(folder / "dequantised")))


def test_a_whole_model_that_compressed_tensors_saved_matches_transformers_loading_of_it(ranks, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = load(make_checkpoint(tmp_path, "llama", hidden_size=288, intermediate_size=96))
    scheme = Compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False).scheme
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.uniform_(0.02, 0.04, generator=generator)
            module.weight_zero_point.data.random_(-2, 3, generator=generator)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    served = ranks.on(2, tmp_path, SCORES, **WITHOUT_ROUNDING[0])
    assert (served.info["weights"], warnings(tmp_path)) == ("compressed-int4", [])
    assert_near(served.logprobs, scores(load(tmp_path)))


def as_kimi(folder, family):
    """With the published checkpoint's names, and code that would fail if it ran."""
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    if family == "kimi_k25":
        code = {"AutoModelForCausalLM": "modeling_kimi_k25.KimiK25ForConditionalGeneration"}
        config = {"model_type": family, "text_config": config, "auto_map": code, "tie_word_embeddings": False}
        tensors = {f"language_model.{name}": each for name, each in load_file(folder / "model.safetensors").items()}
        save_file(tensors | {"vision_tower.patch_embed.proj.weight": torch.ones(3)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("deepseek", "kimi_k25"):
        (folder / f"modeling_{name}.py").write_text("raise SystemExit")


@pytest.mark.parametrize("family", ["kimi_k2", "kimi_k25"])
def test_kimi_is_deepseek_and_its_model_code_never_runs(ranks, tmp_path, family):
    expected = scores(load(folder := make_checkpoint(tmp_path, "deepseek_v3")))
    as_kimi(folder, family)
    for trusts in (False, True):
        served = ranks.on(2, folder, SCORES, trust_remote_code=trusts)
        assert (served.info["family"], served.info["path"]) == (family, "native")
        assert_near(served.logprobs, expected)
        assert_near(scores(reference_model(folder, "auto", trusts)), expected, 1e-5)
        assert len(load_tokenizer(folder, trusts)) == 301
    assert warnings(folder) == ["its towers are left unread, so it takes text alone"] * (family == "kimi_k25")


@pytest.mark.parametrize(
    ("family", "field", "tensor"),
    [
        ("glm4_moe", "num_nextn_predict_layers", "model.layers.2.eh_proj.weight"),
        ("minimax_m2", "num_mtp_modules", "model.layers.2.eh_proj.weight"),
        ("minimax_m2", "use_mtp", "model.mtp.0.norm.weight"),
    ],
)
def test_a_multi_token_prediction_head_is_left_unread_and_start_up_says_so(tmp_path, family, field, tensor):
    add_tensors(folder := make_checkpoint(tmp_path, family), {tensor: torch.ones(3)})
    edit_json(folder / "config.json", **{field: 1})
    (only,) = warnings(folder)
    assert "multi-token prediction head is left unread" in only
    add_tensors(folder, {"model.layers.20.x.weight": torch.ones(1)})
    with pytest.raises(StartupError, match=r"no place for the tensors model\.layers\.20\.x\.weight,"):
        declare(folder)


def test_start_up_says_that_activations_are_not_quantised(tmp_path):
    BLOCKS(folder := make_checkpoint(tmp_path / "model", "llama"))
    add_tensors(folder, {"model.layers.0.mlp.up_proj.input_scale": torch.ones(())})
    (only,) = warnings(folder)
    assert "rounding of activations is not applied" in only


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method = 'greedy'"),
        ("kimi", {"n_group": 5}, "n_group = 5"),
        ("kimi", {"topk_group": 1, "num_experts_per_tok": 4}, "3 experts to choose from"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha = 1.0"),
    ],
)
def test_options_that_it_can_not_honour_are_refused(tmp_path, family, fields, cause):
    folder = make_checkpoint(tmp_path, "deepseek_v3" if family == "kimi" else family)
    edit_json(folder / "config.json", **fields, model_type="kimi_k2" if family == "kimi" else family)
    with pytest.raises(StartupError, match=cause):
        declare(folder)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("gpt_oss", "num_experts_per_tok", 0),
        ("kimi_k2", "first_k_dense_replace", None),
        ("kimi_k2", "moe_intermediate_size", -1),
        ("qwen3_moe", "decoder_sparse_step", 0),
    ],
)
def test_an_impossible_size_is_refused_before_the_download(tmp_path, family, field, value):
    folder = make_checkpoint(tmp_path, family.replace("kimi_k2", "deepseek_v3"))
    edit_json(folder / "config.json", model_type=family, **{field: value})
    with pytest.raises(StartupError, match=f"{field} = {value}|impossible shape"):
        check_config(folder)


def test_on_the_adapter_start_up_says_that_deepseeks_own_code_is_not_run(tmp_path):
    as_kimi(folder := make_checkpoint(tmp_path, "deepseek_v3"), "kimi_k2")
    edit_json(folder / "config.json", model_type="deepseek_v3", hidden_act="mish")
    assert declare(folder, trust_remote_code=True)[2].path == "adapter"
    (only,) = warnings(folder)
    assert "own code (modeling_deepseek.DeepseekV3ForCausalLM) is not run" in only


def test_experts_of_one_panel_are_spread_over_all_ranks_and_hosts(ranks, tmp_path):
    sizes = {
        "hidden_size": 64,
        "num_experts": 64,
        "moe_intermediate_size": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "vocab_size": 320,
    }
    folder = make_checkpoint(tmp_path, "qwen3_moe", **sizes)
    expected = ranks.on(1, folder, SCORES).replies
    for options in ({}, {"collectives": "mpi"}, {"hosts": "aabb"}):
        served = ranks.on(4, folder, SCORES, **options)
        assert served.replies == expected
        held = [rank["weight_bytes"] for rank in served.info["ranks"]]
        assert max(held) < 1.05 * min(held)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_the_cache_holds_the_latent_alone_and_serves_prefixes_and_beams(ranks, tmp_path, kernels):
    folder = make_checkpoint(tmp_path, "deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64)
    request = generate(PROMPTS[0], max_tokens=20, num_beams=3)
    served = ranks.on(2, folder, [request], [request], kv_dtype="bfloat16", kernels=kernels)
    assert [rank["kv_bytes_per_token"] for rank in served.info["ranks"]] == [2 * 576 * 2] * 2
    cold, warm = served.completions
    assert (warm.token_ids, warm.cached_tokens) == (cold.token_ids, 64)


def test_the_adapter_never_allocates_a_layers_experts():
    """One of these tensors is 30 GB in float32."""
    program = """
import resource, psutil, transformers
from tprank.models.transformers_backend import stock
config = transformers.DeepseekV3Config(num_hidden_layers=4)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31,) * 2)
model = stock.build(config, False, empty=True)
assert model.num_parameters() > 1e10 and not any(buffer.is_meta for buffer in model.buffers())
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
