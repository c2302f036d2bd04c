"""No native model has a race on its gathered buffers."""

import pytest

from tests.gpu.alone import MODELS
from tests.models.race_check import RecordedRanks
from tests.models.served import answer, generate
from tests.models.test_decoders import VARIANTS
from tests.tiny import make_checkpoint
from tprank.engine.engine import LocalExecutor
from tprank.models.registry import declare

CHUNKED = [generate([5, 200] * 40, max_tokens=2, ignore_eos=True)]  # a step without logits, then some with


def recorded(folder, requests):
    ranks = RecordedRanks(declare(folder)[2], 3)
    replies = answer(LocalExecutor(ranks.run), ranks.capacity, folder, {}, [requests])["replies"]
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


def test_the_check_fails_without_the_barrier_after_a_step_that_has_no_logits(tmp_path):
    ranks = recorded(make_checkpoint(tmp_path, "llama", num_hidden_layers=1), CHUNKED)
    ranks.check()
    with pytest.raises(AssertionError, match="while another uses it"):
        ranks.check(without=ranks.meetings.index(None))
