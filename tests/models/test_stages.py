"""Pipeline stages, uneven shares and gathers between hosts, on real ranks. A host here is only a name."""

import random

import pytest

from tests.models import encoder_decoders
from tests.models.encoders import make_encoder
from tests.models.served import generate, score
from tests.tiny import FAMILIES, make_checkpoint, make_target_and_draft
from tprank.errors import StartupError
from tprank.settings import Settings

LAYOUTS = {
    "2 stages": (2, {"stages": 2}),
    "3 uneven stages": (4, {"stages": 3, "hosts": "abbc"}),
    "2 stages of 2 ranks": (4, {"stages": 2, "hosts": "abab"}),
    "a stage a layer": (4, {"stages": 4}),
    "shares of 3 to 1": (2, {"balance": "3,1"}),
    "stages of 3 to 1": (2, {"stages": 2, "balance": "3,1"}),
    "measured shares": (2, {"balance": "speed"}),
    "two levels": (4, {"hosts": "abab"}),
    "two uneven levels": (3, {"hosts": "aab", "balance": "1,2,4"}),
}
TIGHT = {"kv_cache_tokens": 176, "max_batch_tokens": 64}


def tokens(length, seed=0):
    return random.Random(seed).choices(range(2, 301), k=length)


def mixed(seed):
    """Requests of every kind, which share prefixes, and together overfill a TIGHT cache."""
    common = {"max_tokens": 24, "min_tokens": 24, "logprobs": 1}
    return [
        generate(tokens(100), temperature=1, seed=seed, **common),
        generate(tokens(40) + tokens(9, seed + 1), temperature=0.8, n=3, **common),
        generate(tokens(30, 5), temperature=1, cancel_after=3, **common),
        generate(tokens(33), num_beams=3, n=2, **common),
        score(tokens(20), tokens(150, seed)),
        generate([7, 8] * 10, logit_bias={"7": 5}, **common),
        generate(tokens(5, 6), regex="[a-f ]{40}", temperature=1, max_tokens=30),
        generate(tokens(90, 7), n=2, temperature=1, cancel_after=2, **common),
    ]


def answers(served):
    """All but how the replies were cut into chunks, and what the prefix cache happened to hold."""
    kept = [reply for reply in served.replies if reply["type"] != "error"]
    assert [error for error in served.errors if error not in (None, "cancelled")] == []
    return [reply | {"cached_tokens": 0} for reply in kept]


def folder_of(tmp_path, family):
    if family == "gemma3_text":
        kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
        return make_checkpoint(tmp_path, family, num_hidden_layers=6, layer_types=kinds)
    return make_checkpoint(tmp_path, family, num_hidden_layers=4)


@pytest.mark.parametrize(("family", "weights"), [("llama", "int8"), ("gemma3_text", "auto")])
def test_every_layout_has_one_ranks_bits_with_cancels_and_preemption(ranks, tmp_path, family, weights):
    folder, rounds = folder_of(tmp_path, family), [mixed(0), mixed(1)]
    expected = answers(ranks.on(1, folder, *rounds, weights=weights))
    assert len(expected) == 12
    for name, (count, options) in LAYOUTS.items():
        served = ranks.on(count, folder, *rounds, weights=weights, **TIGHT, **options)
        assert answers(served) == expected, name
        assert served.stats["preemptions"] > 0 == served.stats["kv_tokens_used"], name


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_runs_in_stages(ranks, tmp_path, family):
    folder = make_checkpoint(tmp_path, family)
    requests = [score(tokens(70)), generate(tokens(70, 1), max_tokens=5, logprobs=1)]
    staged = ranks.on(3, folder, requests, stages=2, max_batch_tokens=64)
    assert answers(staged) == answers(ranks.on(1, folder, requests))


def test_a_rank_holds_only_its_own_layers_and_their_cache(ranks, tmp_path):
    folder = folder_of(tmp_path, "gemma3_text")
    [whole] = ranks.on(1, folder).info["ranks"]
    info = ranks.on(2, folder, stages=2).info
    first, second = info["ranks"]
    assert (info["stages"], first["stage"], second["stage"]) == (2, 0, 1)
    assert (whole["layers"], first["layers"], second["layers"]) == ([0, 6], [0, 3], [3, 6])
    assert first["weight_bytes"] + second["weight_bytes"] == whole["weight_bytes"]
    assert first["kv_bytes_per_token"] == second["kv_bytes_per_token"] == whole["kv_bytes_per_token"] / 2


def test_a_model_that_one_host_can_not_hold_is_served_by_two(ranks, tmp_path):
    folder, requests = make_checkpoint(tmp_path, "llama", num_hidden_layers=12), [score(tokens(20))]
    alone = ranks.on(1, folder, requests)
    size, small = alone.info["ranks"][0]["weight_bytes"], {"kv_cache_tokens": 32}
    memory = {"a": int(0.7 * size), "b": int(0.7 * size)}
    with pytest.raises(StartupError, match=r"the weights need 1\.9 MB on a, which has 1\.4 MB"):
        ranks.on(1, folder, hosts="a", memory=memory, **small)
    assert ranks.on(2, folder, requests, stages=2, hosts="ab", memory=memory, **small).replies == alone.replies

    unlike = {"hosts": "ab", "memory": {"a": 2 * size, "b": size // 4}, "stages": 2, **small}
    with pytest.raises(StartupError, match="on b"):
        ranks.on(2, folder, **unlike)
    assert ranks.on(2, folder, requests, balance="speed", **unlike).replies == alone.replies


def test_a_replica_that_has_lost_a_host_keeps_what_cache_it_can(ranks, tmp_path):
    folder = make_checkpoint(tmp_path, "llama")
    a_token = ranks.on(1, folder).info["ranks"][0]["kv_bytes_per_token"]

    def size(**options):
        return ranks.on(1, folder, hosts="a", memory={"a": 1280 * a_token}, **options).stats["kv_tokens_total"]

    assert size(kv_cache_tokens=None) == 320
    assert size(kv_cache_tokens=None, earlier_cache_tokens=5000) == 512  # the context
    assert size(kv_cache_tokens=5000, earlier_cache_tokens=5000) == 1024


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"weights": "bfloat16", "activations": "bfloat16"}], ids=str)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_gathers_between_hosts_travel_rounded_and_once_a_host(ranks, tmp_path, family, options):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    folder, requests = make_checkpoint(tmp_path, family, **sizes), [generate(tokens(256), max_tokens=1, logprobs=5)]
    two, four = (ranks.on(len(hosts), folder, requests, hosts=hosts, **options) for hosts in ("ab", "abab"))
    assert two.replies == four.replies == ranks.on(1, folder, requests, **options).replies
    assert (two.info["collectives"], four.info["collectives"]) == ("mpi", "shared memory and mpi")
    sent_by_two, sent_by_four, unrounded = (
        sum(meter["bytes_between_hosts"] for meter in served.meters)
        for served in (two, four, ranks.on(2, folder, requests, hosts="ab"))
    )
    assert sent_by_four < 1.02 * sent_by_two < 0.75 * unrounded  # the step itself goes to each rank


def test_a_draft_model_guesses_from_the_first_stage(ranks, tmp_path):
    target, draft = make_target_and_draft(tmp_path, "llama")
    requests = [
        generate(tokens(9, seed), max_tokens=40, min_tokens=40, temperature=seed, logprobs=0) for seed in (0, 1)
    ]
    staged = ranks.on(3, target, requests, stages=2, draft=str(draft))
    assert staged.completions == ranks.on(1, target, requests).completions
    assert staged.stats["tokens_accepted"] > 10


def test_torch_runs_in_stages(ranks, tmp_path):
    folder, requests = folder_of(tmp_path, "llama"), [score(tokens(100))]
    staged = ranks.on(4, folder, requests, stages=2, kernels="torch", collectives="torch")
    assert staged.info["collectives"] == "gloo"
    assert staged.logprobs == pytest.approx(ranks.on(1, folder, requests).logprobs, abs=1e-3)


def test_what_can_not_be_staged_is_refused_by_name(ranks, tmp_path):
    llama = make_checkpoint(tmp_path / "llama", "llama")
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    for count, folder, options, cause in [
        (2, encoder_decoders.make(tmp_path / "t5", "t5"), {"stages": 2}, "stages: .* is an encoder-decoder"),
        (2, make_encoder(tmp_path / "bert"), {"stages": 2}, "stages: .* is an encoder$"),
        (
            2,
            make_checkpoint(tmp_path / "olmo", "olmo", **small),
            {"stages": 2},
            "stages: .* is on the transformers backend",
        ),
        (3, llama, {"stages": 3}, "stages: is 3, but there are only 2 layers"),
        (1, llama, {"stages": 2}, "stages: is 2, but"),
        (2, llama, {"balance": "1,2,3"}, "balance: has 3 shares for 2 ranks"),
    ]:
        with pytest.raises(StartupError, match=cause):
            ranks.on(count, folder, **options)


@pytest.mark.parametrize("balance", ["", "fast", "1,0", "1,-2", "1,nan", "1;2", "inf", []], ids=repr)
def test_shares_are_positive_numbers(balance):
    with pytest.raises(
        StartupError, match="balance: the value should be even, speed, or a positive number for each rank"
    ):
        Settings.from_options("model", balance=balance)


def test_the_options_take_pythons_lists_and_vllms_name():
    settings = Settings.from_options("model", balance=[3, 0.5], pipeline_parallel_size=2)
    assert (settings.shares, settings.stages) == ([3, 0.5], 2)
