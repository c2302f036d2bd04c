"""No native model has a race on its gathered buffers."""

import pytest

from tests.gpu.alone import MODELS
from tests.models.race_check import RecordedRanks
from tests.models.served import answer, generate
from tests.models.test_decoders import VARIANTS
from tests.support import local_executor
from tests.tiny import make_checkpoint
from tprank.layers.context import LOGITS, TOKENS
from tprank.models.registry import declare

CHUNKED = [generate([5, 200] * 40, max_tokens=2, ignore_eos=True)]  # a step without logits, then some with


def recorded(folder, requests, shares_memory=False):
    ranks = RecordedRanks(declare(folder)[2], 3, shares_memory)
    replies = answer(local_executor(ranks.run), ranks.capacity, folder, {}, [requests])["replies"]
    assert {reply["type"] for reply in replies} == {"result"}
    return ranks


@pytest.mark.parametrize("name", MODELS)
def test_a_family_has_no_race(tmp_path, name):
    requests, _ = MODELS[name](tmp_path)
    recorded(
        tmp_path, [request | {"max_tokens": 2} if "max_tokens" in request else request for request in requests]
    ).check()


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_nor_has_a_variant(tmp_path, family, config):
    recorded(make_checkpoint(tmp_path, family, **config), CHUNKED).check()


@pytest.mark.parametrize("family", ["llama", "mixtral", "olmo2", "opt", "deepseek_v3"])
def test_the_check_fails_without_any_one_gather(tmp_path, family):
    ranks = recorded(make_checkpoint(tmp_path, family), CHUNKED)
    gathers = [number for number, buffer in enumerate(ranks.meetings) if buffer]
    assert len(gathers) > 20
    for number in gathers:
        with pytest.raises(AssertionError, match=r"before a gather|while another"):
            ranks.check(without=number)


@pytest.mark.parametrize("family", ["llama", "gemma2", "opt"])
def test_ranks_that_share_the_sampling_have_no_race_but_for_want_of_a_gather(tmp_path, family):
    streams = [generate([5, number], max_tokens=3, ignore_eos=True) for number in range(4)]
    ranks = recorded(make_checkpoint(tmp_path, family, num_hidden_layers=1), CHUNKED + streams, shares_memory=True)
    ranks.check()
    assert any(buffer and buffer[0] == TOKENS for buffer in ranks.meetings)
    for number in (number for number, buffer in enumerate(ranks.meetings) if buffer and buffer[0] in (LOGITS, TOKENS)):
        with pytest.raises(AssertionError, match=r"before a gather|while another"):
            ranks.check(without=number)


def test_the_check_fails_without_the_barrier_after_a_step_that_has_no_logits(tmp_path):
    ranks = recorded(make_checkpoint(tmp_path, "llama", num_hidden_layers=1), CHUNKED)
    ranks.check()
    with pytest.raises(AssertionError, match="while another uses it"):
        ranks.check(without=ranks.meetings.index(None))
