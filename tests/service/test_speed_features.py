"""Speculation and the speed report, on a real model."""

import pytest

import tprank
from tests.support import bits, cli
from tests.tiny import make_target_and_draft

QUOTE = "Repeat: the owl and the pussycat went to sea in a beautiful pea-green boat.\n" * 2 + "Repeat:"


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 1}, {"temperature": 1.2, "top_k": 3, "seed": 2}])
def test_guesses_are_accepted_and_change_no_bit(smollm, sampling):
    params = {"max_tokens": 24, "logprobs": 1} | sampling
    before = smollm.stats()
    alone = smollm.generate(QUOTE, **params)
    after = smollm.stats()
    assert after["tokens_accepted"] > before["tokens_accepted"]
    assert after["steps"] - before["steps"] < alone.completion_tokens

    crowd = smollm.generate([QUOTE] * 12, **params)  # too many for guesses to pay
    assert [bits(answer) for answer in crowd] == [bits(alone)] * 12
    assert smollm.score(QUOTE, alone.token_ids).logprobs == alone.logprobs


def test_a_draft_model_saves_steps_and_changes_no_bit(tmp_path):
    target, draft = make_target_and_draft(tmp_path, "llama")
    params = {"max_tokens": 40, "min_tokens": 40, "logprobs": 1, "temperature": 0.3, "seed": 1}
    with tprank.serve(target, ranks=3, draft=draft, quiet=True) as server, server.client() as client:
        alone = client.generate("abc", **params)
        assert client.stats()["steps"] < 30
        assert client.score("abc", alone.token_ids).logprobs == alone.logprobs
        crowd = client.generate(["abc"] * 12, **params)  # too many for guesses to pay
        assert [bits(answer) for answer in crowd] == [bits(alone)] * 12
        assert client.info()["draft"] == str(draft)
        assert f"draft model {draft}" in cli("status", "--connect", server.endpoint_file).stdout


def test_stats_and_status_explain_the_speed(tiny_server, client):
    before = client.stats()["ranks"]
    client.generate("a", max_tokens=200, ignore_eos=True)
    stats = client.stats()
    for old, new in zip(before, stats["ranks"], strict=True):
        assert new["compute_seconds"] > old["compute_seconds"]
        assert new["wait_seconds"] > old["wait_seconds"]
    assert stats["gb_per_second"] > 0
    assert stats["explanation"].lower().startswith(stats["bottleneck"])
    assert " ".join(stats["explanation"].split()[:3]) in cli("status", "--connect", tiny_server.endpoint_file).stdout
