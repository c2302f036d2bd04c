"""What can't be computed as transformers computes it is refused before loading, in one line that names the cause."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.published import Packer
from tests.tiny import edit_json, make_checkpoint
from tests.worker.cases import split_in_shards
from tprank.errors import StartupError
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.models.registry import check_config, declare

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {family: make_checkpoint(tmp_path_factory.mktemp(family), family) for family in ("llama", "qwen2", "gpt2")}


@pytest.fixture
def llama(originals, tmp_path):
    return shutil.copytree(originals["llama"], tmp_path / "model")


def edit_config(folder, **fields):
    edit_json(folder / "config.json", **fields)


def assert_refused(folder, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        declare(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("llama", {"model_type": "unheard-of"}, "'unheard-of'.*doesn't know it"),
        ("llama", {"model_type": "pegasus"}, "'pegasus'.*t5, bart, marian"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "that head writes no text"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, r"quantised \(bitsandbytes\)"),
        ("llama", {"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ("llama", {"quantization": {"bits": 4, "group_size": 64}}, "method not named"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ("llama", {"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 0.0}}, "finite frequencies"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size"),
        ("llama", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2\."),
        ("llama", {"attention_bias": True}, r"lacks the tensor .*q_proj\.bias"),
        ("llama", {"intermediate_size": 99}, r"shape \[100, 72\].*\[99, 72\]"),
        ("llama", {"hidden_size": "wide"}, "transformers rejects.*hidden_size"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "no sliding_window"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"tie_word_embeddings": False}, r"lacks the tensor lm_head\.weight"),
        ("gpt2", {"n_head": 4}, "n_head"),
    ],
)
def test_config_values(originals, tmp_path, family, fields, cause):
    folder = shutil.copytree(originals[family], tmp_path / "model")
    edit_config(folder, **fields)
    assert_refused(folder, cause)
    (folder / "model.safetensors").unlink()
    if cause.startswith(("lacks the tensor", "shape")):
        check_config(folder)
    else:
        with pytest.raises(StartupError, match=cause):
            check_config(folder)


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("qwen2_5_vl", {}, "it is a vision-language model of no native family"),
        ("jamba", {}, "it has layers of the kind linear_attention$"),
        (
            "lfm3",
            {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
            "it has layers of the kind conv$",
        ),
        ("roberta", {"is_decoder": True, "num_hidden_layers": 1}, "it doesn't count positions from 0"),
        # The 16-bit checkpoint is the cure for a quantisation only where the architecture can be served.
        ("axk2", {"quantization_config": {"quant_method": "hqq"}}, "layers of the kind indexed_attention"),
        ("olmo3", {"quantization_config": {"quant_method": "hqq"}, "num_hidden_layers": 1}, r"quantised \(hqq\)"),
        ("llava", {"text_config": {"quantization_config": {"quant_method": "hqq"}}}, r"quantised \(hqq\)"),
    ],
)
def test_a_config_alone_is_refused_with_its_true_cause(tmp_path, family, fields, cause):
    AutoConfig.for_model(family, **fields).to_json_file(tmp_path / "config.json")
    with pytest.raises(StartupError, match=cause):
        check_config(tmp_path)


@pytest.mark.parametrize(
    ("method", "fields", "cause"),
    [
        ("awq", {"version": "gemv"}, "awq checkpoint has version = 'gemv'"),
        ("awq", {"format": "marlin"}, "format = 'marlin'"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"zero_point": False}, "zero_point = False"),
        ("awq", {"group_size": 64}, r"qzeros has the shape \[3, 9\]"),
        ("gptq", {"bits": 8}, "gptq checkpoint has bits = 8"),
        ("gptq", {"group_size": 16}, "group_size = 16"),
        ("gptq", {"checkpoint_format": "bitblas"}, "bitblas"),
        ("gptq", {"checkpoint_format": "gptq", "format": "gptq_v2"}, "two layouts"),
        ("gptq", {"is_marlin_format": True}, "marlin"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"rotation": "hadamard"}, "rotation = 'hadamard'"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
    ],
)
def test_other_kinds_of_awq_and_gptq(llama, method, fields, cause):
    Packer(method)(llama)
    declare(llama)
    edit_config(llama, quantization_config=Packer(method).config() | fields)
    assert_refused(llama, cause)


def test_quantised_tensors_that_the_config_doesnt_explain(llama):
    Packer("gptq")(llama)
    edit_config(llama, quantization_config=None)
    assert_refused(llama, "q_proj is quantised, but config.json has no quantization_config")


def test_integer_weights(llama):
    tensors = load_file(llama / "model.safetensors")
    save_file(tensors | {UP: tensors[UP].to(torch.int8)}, llama / "model.safetensors")
    assert_refused(llama, f"{UP} is stored as I8")


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: data[:100], "cut short"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "only a Git LFS pointer"),
        ("model.safetensors", lambda _: b"<html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", None, "is missing"),
        ("config.json", lambda data: data[:20], "not valid JSON"),
        ("config.json", None, r"has no config\.json"),
    ],
)
def test_damaged_files(llama, name, damage, cause):
    path = llama / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert_refused(llama, cause)


def test_a_missing_shard(llama):
    split_in_shards(llama)
    declare(llama)
    (llama / "model-00002-of-00003.safetensors").unlink()
    assert_refused(llama, "00002-of-00003.safetensors is missing")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"model-q4.gguf": "GGUF"}, "is a folder of GGUF files: give one.*model-q4.gguf"),
        ({"model.bin": "", "config.json": '{"bos_token": "<s>"}'}, "is a CTranslate2 model"),
        ({"adapter_config.json": "{}"}, "is a PEFT adapter.*--lora"),
    ],
)
def test_other_programs_formats(tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_beside_the_weights(llama, weights):
    (llama / weights).touch()
    assert_refused(llama, r"adapter's weights .* without their adapter_config\.json")
    (llama / "adapter_config.json").write_text("{}")
    assert_refused(llama, f"has a PEFT adapter .{weights}. beside a model's weights.*whether it was merged.*--lora")


def test_an_adapter_among_the_weights(llama):
    lora = UP.replace("weight", "lora_A.default.weight")
    save_file(load_file(llama / "model.safetensors") | {lora: torch.ones(4, 72)}, llama / "model.safetensors")
    assert_refused(llama, f"has a PEFT adapter .{lora}")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no tokenizer files, such as tokenizer.json"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1"}, "tokenizer.json is only a Git LFS pointer"),
        ({"vocab.txt": "a"}, "can't build this model's tokenizer from vocab.txt"),
    ],
)
def test_a_missing_tokenizer_is_not_blamed_on_a_package(llama, files, cause):
    (llama / "tokenizer.json").unlink()
    for name, text in files.items():
        (llama / name).write_text(text)
    with pytest.raises(StartupError, match=cause) as caught:
        load_tokenizer(llama)
    assert "install" not in str(caught.value)


def test_torchs_files_are_read_for_their_weights_alone(llama):
    class Program:
        def __reduce__(self):
            return (llama / "ran").touch, ()

    tensors, path = load_file(llama / "model.safetensors"), llama / "pytorch_model.bin"
    (llama / "model.safetensors").unlink()
    torch.save(tensors | {"extra": Program()}, path)
    assert_refused(llama, "holds more than weights")
    assert not (llama / "ran").exists()
    torch.save(tensors, path)
    path.write_bytes(path.read_bytes()[:-99])
    assert_refused(llama, "cut short")


def test_longrope_caps_the_context_where_it_would_switch(llama):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 96}
    edit_config(llama, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors})
    assert declare(llama)[2].max_context == 96
