"""Real servers on the Triton kernels. Ranks share a GPU if there are too few."""

import math
import os
import signal

import numpy as np
import pytest
import torch

import tprank
from tests.launcher.harness import rank_pid
from tests.models import oracle
from tests.support import bits, wait_until
from tests.tiny import make_checkpoint

PROMPTS = [oracle.PROMPTS[2], oracle.PROMPTS[1][:3]]


def serve(folder, device, ranks, **options):
    kernels = "auto" if device.type == "cuda" else "triton"
    options = {"kernels": kernels, "kv_cache_tokens": 4096, "threads": 1, "quiet": True} | options
    return tprank.serve(folder, ranks=ranks, device=device.type, **options)


def answers(client, tokens):
    sampled = client.generate(PROMPTS, max_tokens=tokens, ignore_eos=True, seed=1, temperature=1, top_p=0.9, logprobs=0)
    return [*map(bits, sampled), *client.score(PROMPTS)]


def streamed(client, tokens):
    return client.stream(PROMPTS[1], max_tokens=tokens, ignore_eos=True, seed=2, temperature=1, logprobs=0)


def joined(chunks):
    return [pair for chunk in chunks for pair in zip(chunk.token_ids, chunk.logprobs, strict=True)]


def test_one_rank_and_three_give_the_same_bits_and_transformers_values(device, tmp_path):
    folder, results = make_checkpoint(tmp_path, "mixtral", num_hidden_layers=1), []
    for ranks in (1, 3):
        with serve(folder, device, ranks) as server, server.client() as client:
            assert (client.info()["device"], client.info()["kernels"]) == (device.type, "triton")
            results.append((client.info()["rounding"], answers(client, 3)))
    assert results[0] == results[1]
    with torch.no_grad():
        expected = oracle.chosen(oracle.load(folder)(torch.tensor(PROMPTS[:1])).logits[0, :-1], PROMPTS[0][1:])
    oracle.assert_near(np.array(results[0][1][2].logprobs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"ranks": 2}),
        ("gpt_oss", {"ranks": 3}),
        ("deepseek_v3", {"ranks": 3}),
        ("gemma2", {"ranks": 3, "stages": 2}),
    ],
    ids=str,
)
def test_16_bit_models_have_one_ranks_bits_on_any_layout(device, tmp_path, family, layout):
    folder = make_checkpoint(tmp_path, family, dtype=torch.bfloat16)
    with serve(folder, device, 1) as server, server.client() as client:
        expected = answers(client, 30)
    with serve(folder, device, **layout) as server, server.client() as client:
        largest_stage = math.ceil(layout["ranks"] / layout.get("stages", 1))
        assert client.info()["collectives"] == ("nccl" if largest_stage <= torch.cuda.device_count() else "mpi")
        assert answers(client, 30) == expected


@pytest.mark.gpu
def test_a_stream_survives_a_killed_rank_with_its_bits(device, tmp_path):
    folder = make_checkpoint(tmp_path, "llama", dtype=torch.bfloat16)
    with serve(folder, device, 2, no_speculation=True) as server, server.client() as client:
        expected, victim = joined(streamed(client, 300)), rank_pid(client, 1)
        first = next(stream := streamed(client, 300))
        os.kill(victim, signal.SIGKILL)
        assert joined([first, *stream]) == expected
        assert client.stats()["requests_done"] == 1  # by the new ranks
        assert wait_until(lambda: rank_pid(client, 1) != victim)


@pytest.mark.gpu
def test_a_model_that_triton_does_not_cover_runs_on_torch_and_says_so(device, tmp_path, capfd):
    folder = make_checkpoint(tmp_path, "qwen3_5_text")
    with serve(folder, device, 2) as server, server.client() as client:
        assert client.info()["kernels"] == "torch"
        actual = np.concatenate([score.logprobs for score in client.score(oracle.PROMPTS)])
    oracle.assert_near(actual, oracle.scores(oracle.load(folder)))
    assert "since they don't cover recurrent layers. That is slower, and not deterministic" in capfd.readouterr().err
