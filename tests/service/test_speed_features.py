"""Speculation and the speed report, on a real model."""

import pytest

from tests.support import bits, cli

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
