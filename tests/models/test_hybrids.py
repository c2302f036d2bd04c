"""Models with recurrent layers: right by transformers, and the same bits however a state is reached."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.models.oracle import PROMPTS, SCORES, WITHOUT_ROUNDING, assert_near, generated, load, scores
from tests.models.served import generate, score
from tests.models.test_omissions import warnings
from tests.tiny import CONFIGS, HYBRIDS, edit_json, make_checkpoint, make_tokenizer, randomised
from tprank.errors import StartupError
from tprank.models.reference import reference_model
from tprank.models.registry import declare

KINDS = ("qwen3_5_text", "nemotron_h", "lfm2")
"""A family for each kind of recurrent layer."""

REPEATING = PROMPTS[2] * 5
LONG = {"max_tokens": 30, "ignore_eos": True, "logprobs": 0}
WORK = [
    generate(PROMPTS[0], **LONG),
    generate(PROMPTS[0][:50] + PROMPTS[2], temperature=1, n=3, **LONG),
    generate(PROMPTS[1], num_beams=3, max_tokens=12),
    generate(REPEATING, temperature=0.7, **LONG),
    score(PROMPTS[0][:40], PROMPTS[2]),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: make_checkpoint(tmp_path_factory.mktemp(family), family) for family in HYBRIDS}


def answers(served):
    assert not any(served.errors), served.errors
    return [reply.get("choices") or reply["logprobs"] for reply in served.replies]


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_matches_transformers_with_the_same_bits_on_any_ranks(ranks, folders, family):
    folder = folders[family]
    whole, expected = ranks.on(1, folder, SCORES), scores(load(folder))
    assert (whole.info["path"], warnings(folder)) == ("native", [])
    assert_near(whole.logprobs, expected)
    assert_near(ranks.on(2, folder, SCORES, kernels="torch", max_batch_tokens=19).logprobs, expected)
    assert ranks.on(2, folder, SCORES, max_batch_tokens=1, threads=2).replies == whole.replies
    assert ranks.on(3, folder, SCORES, max_batch_tokens=7, wrapper="audited").replies == whole.replies
    assert ranks.on(4, folder, SCORES, max_batch_tokens=17, hosts="aabb").replies == whole.replies
    assert ranks.on(4, folder, SCORES, max_batch_tokens=16, stages=3, hosts="abcc").replies == whole.replies


@pytest.mark.parametrize("weights", ["bfloat16", "int4"])
@pytest.mark.parametrize("family", KINDS)
def test_narrower_weights_match_their_reference(ranks, folders, family, weights):
    served = ranks.on(2, folders[family], SCORES, weights=weights, **WITHOUT_ROUNDING[0])
    assert_near(served.logprobs, scores(reference_model(folders[family], weights)))
    alone = ranks.on(1, folders[family], SCORES, weights=weights).replies
    assert ranks.on(3, folders[family], SCORES, weights=weights, max_batch_tokens=5).replies == alone


@pytest.mark.parametrize("family", KINDS)
def test_greedy_text_and_beams_are_transformers(ranks, folders, family):
    model, prompt = load(folders[family]), PROMPTS[1]
    requests = [generate(prompt, max_tokens=12, num_beams=beams) for beams in (1, 3)]
    for beams, answer in zip((1, 3), ranks.on(2, folders[family], requests).completions, strict=True):
        options = {"input_ids": torch.tensor([prompt]), "max_new_tokens": 12, "num_beams": beams}
        assert [answer.token_ids] == generated(model, len(prompt), **options)


@pytest.mark.parametrize("family", KINDS)
def test_a_state_is_the_same_after_a_prefix_hit_a_fork_a_guess_and_a_preemption(ranks, folders, family):
    folder = folders[family]
    expected = [answers(ranks.on(1, folder, [request], speculation=False))[0] for request in WORK]
    warm = ranks.on(2, folder, WORK, WORK, kv_cache_tokens=2000)
    assert answers(warm) == expected * 2
    assert warm.replies[len(WORK)]["usage"]["cached_tokens"] == 64
    crowded = ranks.on(
        3, folder, [*WORK, WORK[0] | {"cancel_after": 3}][::-1], kv_cache_tokens=200, max_batch_tokens=13, stages=2
    )
    crowded.replies = crowded.replies[:0:-1]
    assert answers(crowded) == expected
    assert crowded.stats["preemptions"]
    assert warm.stats["states_used"] == crowded.stats["states_used"] == 0


@pytest.mark.parametrize("family", KINDS)
def test_a_draft_models_wrong_and_right_guesses_change_no_bit(ranks, folders, tmp_path, family):
    requests = [generate(prompt, temperature=8, **LONG) for prompt in PROMPTS]
    drafted = ranks.on(2, folders[family], requests, draft=str(make_checkpoint(tmp_path, "llama")))
    assert 0 < drafted.stats["tokens_accepted"] < drafted.stats["tokens_drafted"]
    assert answers(drafted) == answers(ranks.on(1, folders[family], requests, speculation=False))


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"final_logit_softcapping": 2.0}, _TOWER | {"image_size": 256, "patch_size": 16}),
    "mistral3": ("mistral", {}, _TOWER | {"head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", {}, _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, _QWEN_TOWER),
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
    assert warnings(tmp_path) == ["its vision tower is left unread, so it takes text alone"]


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("qwen3_next", {"linear_num_key_heads": 4}, "linear_num_key_heads = 4"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "one with attention"),
        ("granitemoehybrid", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ("nemotron_h", {"moe_latent_size": 16}, "moe_latent_size = 16"),
    ],
)
def test_options_that_it_can_not_honour_are_refused(tmp_path, family, fields, cause):
    edit_json(make_checkpoint(tmp_path, family) / "config.json", **fields)
    with pytest.raises(StartupError, match=cause):
        declare(tmp_path)
