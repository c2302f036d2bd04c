"""What a checkpoint holds that is not served is refused if it changes answers, and otherwise gets a warning."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.gpu.alone import MODELS
from tests.models.encoders import make_encoder, mean_states, write_modules
from tests.models.oracle import assert_near
from tests.models.ranks import Ranks
from tests.models.served import embed, entities, rows
from tests.published import Packer
from tests.tiny import CONFIGS, edit_json, make_checkpoint
from tprank.errors import StartupError
from tprank.models.omissions import omissions, unserved_head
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
        ("QuestionAnswering", "qa_outputs"),
        ("MaskedLM", "cls.predictions"),
    ],
)
def test_an_encoders_other_head_is_named(tmp_path, head, tensor):
    (warning,) = warnings(make_encoder(tmp_path, kind=getattr(transformers, f"AutoModelFor{head}")))
    assert f"doesn't serve the head of this BertFor{head} checkpoint" in warning
    assert tensor in warning


def test_a_tagger_with_a_crf_only_embeds_and_names_its_head(tmp_path, capfd):
    folder = make_encoder(tmp_path / "model", kind=transformers.AutoModelForTokenClassification)
    add_tensors(folder, {"crf.transitions": torch.ones(3, 3)})
    with Ranks(tmp_path) as ranks:  # a job of its own, whose stderr is this test's
        served = ranks.on(2, folder, [embed(["Ada lives in London."]), entities(["Ada"])])
    assert_near(rows(served.replies[0]), mean_states(folder, ["Ada lives in London."]))
    head = "the head of this BertForTokenClassification checkpoint (crf.transitions)"
    assert served.info["unserved_head"] == head
    assert head in served.errors[1]
    assert capfd.readouterr().err.count(head) == 1


@pytest.mark.parametrize("kind", ["", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM"])
def test_an_embedder_or_a_classifier_has_no_unserved_head(tmp_path, kind):
    make_encoder(tmp_path, kind=getattr(transformers, f"AutoModel{kind}"))
    if kind == "ForMaskedLM":
        write_modules(tmp_path, ("Pooling", {"embedding_dimension": 60}))
    assert unserved_head(*declare(tmp_path)[1:]) is None


@pytest.mark.parametrize("family", ["llama", "olmo3"], ids=["native", "adapter"])
def test_a_further_head_is_named_and_weights_within_the_model_are_refused(tmp_path, family):
    folder = make_checkpoint(tmp_path, family, **CONFIGS["llama"] | {"pad_token_id": None})
    add_tensors(folder, {"v_head.weight": torch.ones(1, 72)})
    (warning,) = warnings(folder)
    assert "the tensors v_head.weight, so they are not used" in warning
    add_tensors(folder, {"model.layers.0.mlp.up_proj.bias": torch.ones(100), "model.norm.bias": torch.ones(72)})
    with pytest.raises(StartupError, match=r"up_proj\.bias, model\.norm\.bias, and would answer without them"):
        declare(folder)


def test_layers_beyond_the_configs_are_refused_unless_they_predict_further_tokens(tmp_path):
    edit_json(make_checkpoint(tmp_path, "llama") / "config.json", num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"model\.layers\.1\.input_layernorm\.weight.* and 5 more"):
        declare(tmp_path)
    add_tensors(tmp_path, {"model.layers.1.eh_proj.weight": torch.ones(72, 144)})
    (warning,) = warnings(tmp_path)
    assert "multi-token prediction" in warning


@pytest.mark.parametrize("name", ["adapter_config.json", "modules.json"])
def test_a_file_that_is_not_applied_is_named(tmp_path, name):
    (make_checkpoint(tmp_path, "llama") / name).write_text("{}")
    (warning,) = warnings(tmp_path)
    assert warning.startswith(name)
    assert "not applied" in warning


@pytest.mark.parametrize(
    ("fields", "trusted", "cause"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, False, r"\(own.Model\).*pass --trust-remote-code"),
        ({"auto_map": {"AutoModel": "own.Model"}}, True, "tprank can't run it.*delete auto_map"),
        ({"sparse_attention_config": {"top_k": 4}}, False, "sparse_attention_config.*dense"),
        ({"dual_chunk_attention_config": {"chunk_size": "long"}}, False, "chunk_size must be"),
    ],
)
def test_a_config_that_asks_for_other_arithmetic_is_refused(tmp_path, fields, trusted, cause):
    edit_json(make_checkpoint(tmp_path, "llama") / "config.json", **fields)
    with pytest.raises(StartupError, match=cause):
        declare(tmp_path, trusted)


def test_code_that_transformers_took_in_is_not_needed_to_write_but_may_be_to_embed(tmp_path):
    code = {"AutoModel": "own.LlamaModel", "AutoModelForCausalLM": "own.LlamaForCausalLM"}
    edit_json(make_checkpoint(tmp_path, "llama") / "config.json", auto_map=code)
    (warning,) = warnings(tmp_path)
    assert "(own.LlamaForCausalLM) is not run" in warning
    write_modules(tmp_path, ("Pooling", {"embedding_dimension": 72}))
    with pytest.raises(StartupError, match="model code of its own"):
        declare(tmp_path)


def test_the_context_ends_with_dual_chunk_attentions_first_chunk(tmp_path):
    chunks = {"chunk_size": 64, "local_size": 8}
    edit_json(make_checkpoint(tmp_path, "qwen2") / "config.json", dual_chunk_attention_config=chunks)
    assert declare(tmp_path)[2].context_limit == 56
    (warning,) = warnings(tmp_path)
    assert "the context ends at 56 tokens" in warning
