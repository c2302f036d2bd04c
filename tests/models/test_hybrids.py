"""Models whose layers keep unlike caches: right by transformers, and the same bits however a cache is reached."""

from dataclasses import replace

import pytest
import torch

from tests.models.oracle import PROMPTS, SCORES, WITHOUT_ROUNDING, assert_near, generated, load, scores
from tests.models.served import generate, score
from tests.models.test_omissions import warnings
from tests.rotation import in_turn
from tests.support import local_executor
from tests.tiny import GEMMA4_MIXTURE, HYBRIDS, edit_json, make_checkpoint
from tprank.backends.native.backend import NativeBackend
from tprank.client.results import Completion
from tprank.engine.engine import Engine
from tprank.engine.tasks.score import ScoreTask
from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.models.registry import declare
from tprank.models.runtime.model_runner import ModelRunner
from tprank.verify.reference import reference_model

KINDS = ("qwen3_5_text", "nemotron_h", "lfm2", "gemma4_text")
"""A family for each kind of recurrent layer, and one with shared keys and values."""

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
    return {family: make_checkpoint(tmp_path_factory.mktemp(family), family) for family in {*HYBRIDS, *KINDS}}


def answers(served):
    assert not any(served.errors), served.errors
    return [
        Completion.from_reply(reply).choices if "chunks" in reply else reply["logprobs"] for reply in served.replies
    ]


@pytest.mark.parametrize("family", [*HYBRIDS, "gemma4_text"])
def test_a_hybrid_matches_transformers_with_the_same_bits_on_any_ranks(ranks, folders, family):
    folder = folders[family]
    whole, expected = ranks.on(1, folder, SCORES), scores(load(folder))
    assert (whole.info["path"], warnings(folder)) == ("native", [])
    assert_near(whole.logprobs, expected)
    assert_near(ranks.on(2, folder, SCORES, kernels="torch", max_batch_tokens=19).logprobs, expected)
    assert ranks.on(2, folder, SCORES, max_batch_tokens=1, threads=2).replies == whole.replies
    assert ranks.on(3, folder, SCORES, max_batch_tokens=7, wrapper="audited").replies == whole.replies
    assert ranks.on(4, folder, SCORES, max_batch_tokens=17, hosts="aabb").replies == whole.replies
    stages = 3 if family in HYBRIDS else 2
    assert ranks.on(4, folder, SCORES, max_batch_tokens=16, stages=stages, hosts="abcc").replies == whole.replies


@pytest.mark.parametrize("family", KINDS)
def test_chunks_of_every_length_give_the_same_bits(folders, family):
    blueprint, backend = declare(folders[family])[2], NativeBackend(dispatch.rounder(), "auto")
    runner, seen = ModelRunner.alone(blueprint, backend, "auto", 64, rows=64), set()
    for rows in range(1, 36):
        engine = Engine(local_executor(runner.run), replace(runner.capacity, max_batch_tokens=rows), False, False)
        engine.add(ScoreTask(0, PROMPTS[0][:1], PROMPTS[0][1:36]))
        updates = iter(lambda engine=engine: engine.busy and engine.step(), False)
        outputs = (output for step in updates for update in step.values() for output in update.outputs)
        seen.add(tuple(token.logprob for output in outputs for token in output.tokens))
    assert [len(logprobs) for logprobs in seen] == [35]


def test_stages_keep_shared_keys_with_their_readers(ranks, folders, tmp_path):
    with pytest.raises(StartupError, match="at most 2, since the last 4 layers share keys and values"):
        ranks.on(3, folders["gemma4_text"], SCORES, stages=3)
    folder = make_checkpoint(tmp_path, "gemma4_text", **GEMMA4_MIXTURE | {"hidden_size_per_layer_input": 12})
    assert ranks.on(4, folder, SCORES, stages=4).replies == ranks.on(1, folder, SCORES).replies


@pytest.mark.parametrize(("family", "weights"), in_turn(KINDS, ["int4", "bfloat16"]))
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
def test_a_state_is_the_same_after_a_prefix_hit_a_fork_a_preemption_and_a_resume(ranks, folders, family):
    folder = folders[family]
    expected = [answers(ranks.on(1, folder, [request], speculation=False))[0] for request in WORK]
    warm = ranks.on(2, folder, WORK, WORK, kv_cache_tokens=2000)
    assert answers(warm) == expected * 2
    assert warm.replies[len(WORK)]["cached_tokens"] == 64
    crowded = ranks.on(
        3, folder, [*WORK, WORK[0] | {"cancel_after": 3}][::-1], kv_cache_tokens=200, max_batch_tokens=13, stages=2
    )
    crowded.replies = crowded.replies[:0:-1]
    assert answers(crowded) == expected
    assert crowded.stats["preemptions"]
    (choice,) = expected[3]
    (rest,) = answers(ranks.on(4, folder, [WORK[3] | {"resume": [choice.token_ids[:11]]}]))[0]
    assert (rest.token_ids, rest.logprobs) == (choice.token_ids[11:], choice.logprobs[11:])
    assert warm.stats["states_used"] == crowded.stats["states_used"] == 0


@pytest.mark.parametrize("family", KINDS)
def test_right_and_wrong_guesses_change_no_bit(ranks, folders, tmp_path, family):
    """Two tokens, one of them likelier, give n-grams much to guess. The draft model guesses where those don't."""
    requests = [generate(PROMPTS[1], temperature=4, logit_bias={"5": 110, "6": 102}, **LONG | {"max_tokens": 80})]
    small = {"num_hidden_layers": 1, "hidden_size": 18, "intermediate_size": 16, "tie_word_embeddings": True}
    drafted = ranks.on(2, folders[family], requests, draft=str(make_checkpoint(tmp_path, "llama", **small)))
    assert 0 < drafted.stats["tokens_accepted"] < drafted.stats["tokens_drafted"]
    assert drafted.stats["draft_steps"]
    assert answers(drafted) == answers(ranks.on(1, folders[family], requests, speculation=False))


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
