"""How many sequences a step takes."""

from dataclasses import replace

import pytest

from tests.models.served import generate
from tprank.models.registry import declare
from tprank.models.runtime.model_runner import capacity_of


@pytest.mark.parametrize(
    ("vocab_size", "tokens", "sequences"),
    [(301, 64, 64), (301, 256, 128), (301, 2048, 1024), (152_000, 2048, 441), (10**6, 2048, 128)],
)
def test_a_step_takes_half_as_many_sequences_as_tokens_if_their_logits_fit(tiny_model, vocab_size, tokens, sequences):
    blueprint = replace(declare(tiny_model)[2], vocab_size=vocab_size)
    assert capacity_of(blueprint, 512, tokens).max_logit_rows == sequences


def test_two_hundred_sequences_share_their_steps(ranks, tiny_model):
    requests = [generate([number], max_tokens=3, min_tokens=3, logprobs=0) for number in range(200)]
    wide, narrow = (ranks.on(2, tiny_model, requests, max_batch_tokens=tokens) for tokens in (512, 256))
    assert wide.replies == narrow.replies
    assert wide.stats["steps"] == 3 < narrow.stats["steps"]
