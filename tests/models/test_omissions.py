"""Whatever a checkpoint holds that is not served gets a warning, and an ordinary checkpoint gets none."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.gpu.alone import MODELS
from tests.models.encoders import make_encoder, mean_states
from tests.models.oracle import assert_near
from tests.models.ranks import Ranks
from tests.models.served import embed, rows
from tests.published import Packer
from tests.tiny import CONFIGS, edit_json, make_checkpoint
from tprank.models.omissions import omissions
from tprank.models.registry import check_config, declare


def warnings(folder, trust_remote_code=False):
    _, checkpoint, blueprint = declare(folder, trust_remote_code)
    return list(omissions(checkpoint, blueprint, trust_remote_code))


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


@pytest.mark.parametrize("name", MODELS)
def test_an_ordinary_checkpoint_gets_no_warning_and_passes_without_its_weights(tmp_path, name):
    MODELS[name](tmp_path)
    assert warnings(tmp_path) == []
    (tmp_path / "model.safetensors").unlink()
    check_config(tmp_path)


def test_nor_do_saved_constants_and_autogptqs_empty_biases(tmp_path):
    Packer("gptq")(folder := make_checkpoint(tmp_path / "model", "llama"))
    layer = "model.layers.0.self_attn"
    add_tensors(folder, {f"{layer}.rotary_emb.inv_freq": torch.ones(4), f"{layer}.q_proj.bias": torch.zeros(72)})
    assert warnings(folder) == []


@pytest.mark.parametrize(
    ("head", "tensor"),
    [
        ("TokenClassification", "classifier.weight"),
        ("QuestionAnswering", "qa_outputs"),
        ("MaskedLM", "cls.predictions"),
    ],
)
def test_an_encoders_other_head_is_named(tmp_path, head, tensor):
    (warning,) = warnings(make_encoder(tmp_path, kind=getattr(transformers, f"AutoModelFor{head}")))
    assert warning.startswith(f"this BertFor{head} checkpoint only embeds")
    assert tensor in warning


def test_a_tagger_still_embeds_and_one_rank_says_so(tmp_path, capfd):
    folder = make_encoder(tmp_path / "model", kind=transformers.AutoModelForTokenClassification)
    with Ranks(tmp_path) as ranks:  # a job of its own, whose stderr is this test's
        served = ranks.on(2, folder, [embed(["Ada lives in London."])])
    assert_near(rows(served.replies[0]), mean_states(folder, ["Ada lives in London."]))
    assert capfd.readouterr().err.count("this BertForTokenClassification checkpoint only embeds") == 1


@pytest.mark.parametrize("family", ["llama", "olmo3"], ids=["native", "adapter"])
def test_tensors_that_the_config_has_no_place_for_are_named(tmp_path, family):
    folder = make_checkpoint(tmp_path, family, **CONFIGS["llama"] | {"pad_token_id": None})
    add_tensors(folder, {"model.layers.0.mlp.up_proj.bias": torch.ones(100), "v_head.weight": torch.ones(1, 72)})
    (warning,) = warnings(folder)
    assert "the tensors model.layers.0.mlp.up_proj.bias, v_head.weight, so they are not used" in warning


def test_so_are_layers_beyond_the_configs(tmp_path):
    edit_json(make_checkpoint(tmp_path, "llama") / "config.json", num_hidden_layers=1)
    (warning,) = warnings(tmp_path)
    assert "model.layers.1.input_layernorm.weight" in warning
    assert "and 5 more" in warning


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "modules.json"])
def test_a_file_that_is_not_applied_is_named(tmp_path, name):
    (make_checkpoint(tmp_path, "llama") / name).write_text("{}")
    (warning,) = warnings(tmp_path)
    assert warning.startswith(name)
    assert "not applied" in warning


@pytest.mark.parametrize(
    ("fields", "trusted", "expected"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, False, "llama; --trust-remote-code runs it"),
        ({"auto_map": {"AutoModel": "own.Model"}}, True, "own code (own.Model) is not run"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, False, "dual_chunk_attention_config, which is not"),
    ],
)
def test_so_is_a_config_field(tmp_path, fields, trusted, expected):
    edit_json(make_checkpoint(tmp_path, "llama") / "config.json", **fields)
    (warning,) = warnings(tmp_path, trusted)
    assert expected in warning
