"""The adapter's proof passes a deep model whose miniature is chaotic, and finds a fault in any one of its layers."""

import pytest
from transformers import AutoConfig

from tests.models.oracle import SCORES, assert_near, load, scores
from tests.tiny import CONFIGS, edit_json, make_checkpoint
from tprank.errors import StartupError
from tprank.models.transformers_backend import attention, proof, prove, swaps

DEPTH = 24


@pytest.fixture
def deep():
    """Gemma 4 doesn't scale its scores, so with random weights each layer magnifies rounding."""
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    return AutoConfig.for_model("gemma4_text", num_hidden_layers=DEPTH, **sizes)


def test_rounding_that_compounds_refuses_no_model(deep, monkeypatch):
    assert "model.layers..mlp.up_proj" in prove(deep, False)
    monkeypatch.setattr(proof, "ROUNDING", 0)
    with pytest.raises(StartupError):
        prove(deep, False)


def test_gemma_4_with_shared_keys_and_embeddings_for_each_layer_matches_transformers(ranks, tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 13}
    sizes = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 301}
    folder = make_checkpoint(tmp_path, "gemma4_text", num_kv_shared_layers=2, **CONFIGS["llama"] | layers | sizes)
    edit_json(folder / "config.json", hidden_activation="mish")
    served = ranks.on(2, folder, SCORES, max_batch_tokens=40)
    assert served.info["path"] == "adapter"
    assert_near(served.logprobs, scores(load(folder)))


def test_a_mask_may_be_sliced_only_whole():
    window = attention.Window(5)
    assert window[:, :, -0:, :] is window
    with pytest.raises(StartupError, match="applies the mask itself"):
        window[:, :, -1:, :]


def test_a_small_fault_in_one_late_layer_is_found(deep, monkeypatch):
    def linear(gather, matrix, sound=swaps.linear):
        forward, faulty = sound(gather, matrix), f"layers.{DEPTH - 3}.mlp.gate_proj" in matrix.weight.name
        return (lambda x: forward(x) * 1.02) if faulty else forward

    monkeypatch.setattr(swaps, "linear", linear)
    with pytest.raises(StartupError, match="its layers are not the plain ones"):
        prove(deep, False)


def test_a_window_that_is_one_token_off_is_found(deep, monkeypatch):
    def attend(self, query, key, value, window, *rest, sound=attention.PagedAttention.__call__):
        return sound(self, query, key, value, window and window + 1, *rest)

    monkeypatch.setattr(attention.PagedAttention, "__call__", attend)
    with pytest.raises(StartupError, match="its layers are not the plain ones"):
        prove(deep, False)
