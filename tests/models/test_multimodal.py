"""Multimodal checkpoints of which only the language model is served."""

import copy

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.models.oracle import SCORES, assert_near, load, scores
from tests.models.served import generate
from tests.models.test_omissions import warnings
from tests.tiny import CONFIGS, make_tokenizer, randomised
from tprank.verify.reference import reference_model

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"final_logit_softcapping": 2.0}, _TOWER | {"image_size": 256, "patch_size": 16}),
    "gemma4": ("gemma4_text", {}, _TOWER | {"head_dim": 8, "position_embedding_size": 8}),
    "mistral3": ("mistral", {}, _TOWER | {"head_dim": 8}),
}


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_serves_text_and_leaves_its_tower_unread(ranks, tmp_path, family):
    language, fields, tower = MULTIMODAL[family]
    text = CONFIGS[language] | fields | {"model_type": language, "vocab_size": 301}
    config = AutoConfig.for_model(family, text_config=copy.deepcopy(text), vision_config=dict(tower))
    randomised(AutoModelForImageTextToText.from_config(config), text["hidden_size"]).save_pretrained(tmp_path)
    make_tokenizer(301).save_pretrained(tmp_path)
    picture = {"role": "user", "content": [{"type": "image", "image": b"\x89PNG"}]}
    served = ranks.on(2, tmp_path, [*SCORES, generate(messages=[picture])])
    assert "image" in served.errors[-1]
    served.replies.pop()
    assert served.info["path"] == "native"
    assert_near(served.logprobs, expected := scores(load(tmp_path, AutoModelForImageTextToText)))
    assert_near(scores(reference_model(tmp_path, "auto")), expected, 1e-4)
    assert warnings(tmp_path) == ["its towers are left unread, so it takes text alone"]
