"""Causal models without a native family. tests/models/sweep.py tries all of them."""

import pytest
import torch

from tests.models.oracle import PROMPTS, SCORES, assert_near, generated, load, scores
from tests.models.served import generate
from tests.published import Packer
from tests.tiny import CONFIGS, edit_json, make_checkpoint
from tprank.errors import StartupError
from tprank.models.registry import declare
from tprank.verify.reference import reference_model

LLAMA = CONFIGS["llama"]
GPTJ = {"n_embd": 64, "n_head": 4, "n_layer": 2, "rotary_dim": 8, "n_positions": 512}
MODELS = {
    "codegen": GPTJ,
    "gptj": GPTJ,
    "phi": LLAMA,
    "granite": CONFIGS["granite"] | {"hidden_act": "mish"},  # which its native family lacks
    "olmo2": LLAMA | {"sliding_window": 13},
    "olmo3": LLAMA | {"pad_token_id": None},
    "granitemoeshared": LLAMA
    | {"shared_intermediate_size": 30}
    | {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.2},
    "starcoder2": LLAMA | {"sliding_window": 13},
    "olmoe": LLAMA | {"num_experts": 4, "num_experts_per_tok": 2},
    "granite_swa": LLAMA | {"sliding_window": 13},  # with sinks
}
CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = {}
        return output
"""


@pytest.mark.parametrize("family", MODELS)
def test_a_model_matches_transformers_on_any_ranks(ranks, tmp_path, family):
    folder = make_checkpoint(tmp_path, family, **MODELS[family])
    expected = scores(load(folder))
    for served in ranks.each(folder, SCORES, max_batch_tokens=40):
        assert served.info["path"] == "adapter"
        assert 0.9 < served.info["sharded_share"] <= 1
        assert_near(served.logprobs, expected)


def test_it_generates_and_takes_other_weights_and_kernels(ranks, tmp_path):
    folder = make_checkpoint(tmp_path, "phi", **MODELS["phi"])
    served = ranks.on(2, folder, SCORES, weights="int4", kv_dtype="float32", kernels="torch", collectives="torch")
    assert_near(served.logprobs, scores(reference_model(folder, "int4")))

    model = load(folder)
    expected = generated(model, 32, input_ids=torch.tensor(PROMPTS[1:2]), max_new_tokens=9, num_beams=3)
    assert [ranks.on(2, folder, [generate(PROMPTS[1], max_tokens=9, num_beams=3)]).completions[0].token_ids] == expected


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_it_reads_published_four_bit_checkpoints(ranks, tmp_path, method):
    Packer(method)(folder := make_checkpoint(tmp_path / "model", "olmo3", **MODELS["olmo3"]))
    served = ranks.on(2, folder, SCORES, kv_dtype="float32", kernels="torch")
    assert (served.info["path"], served.info["weights"]) == ("adapter", method)
    assert_near(served.logprobs, scores(load(folder / "dequantised")))


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("mamba", {"hidden_size": 32, "num_hidden_layers": 2}, "mamba model"),
        ("mpt", {"d_model": 32, "n_heads": 4, "n_layers": 2}, "applies the mask itself"),
        ("phi", LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "is_causal": False}, "phi model"),
    ],
)
def test_what_the_proof_cant_reproduce_is_refused(tmp_path, family, config, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        declare(make_checkpoint(tmp_path, family, **config))
    assert "\n" not in str(caught.value)


def with_code(folder, logits):
    make_checkpoint(folder, "llama")
    (folder / "own.py").write_text(CODE.format(logits))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    return folder


def test_a_models_own_code_runs_only_when_trusted(ranks, tmp_path):
    folder = with_code(tmp_path / "sound", "output.logits.tanh() * 3")
    with pytest.raises(StartupError, match="--trust-remote-code"):
        ranks.on(2, folder)
    assert_near(
        ranks.on(2, folder, SCORES, trust_remote_code=True).logprobs, scores(load(folder, trust_remote_code=True))
    )


def test_code_that_mixes_rows_fails_the_proof(ranks, tmp_path):
    folder = with_code(tmp_path / "mixing", "output.logits.cumsum(1)")
    with pytest.raises(StartupError, match="state from elsewhere than the KV cache"):
        ranks.on(2, folder, trust_remote_code=True)
