"""Whole models on the Triton kernels in this process: against transformers, and against themselves in other batches."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.gpu.taped import Tapes
from tests.models import oracle
from tests.models.margins import DecisiveRouters
from tests.models.served import Served, answer, generate, score
from tests.rotation import WHOLE_PRODUCT
from tests.support import local_executor
from tests.tiny import CONFIGS, FAMILIES, GEMMA4_MIXTURE, HYBRIDS, make_checkpoint
from tprank.backends.triton.backend import TritonBackend
from tprank.backends.triton.graphs import Graphs
from tprank.backends.triton.self_check import sound_tiles
from tprank.batch import Draw
from tprank.engine.executor import with_draws
from tprank.kernels import reference
from tprank.models.registry import declare
from tprank.models.runtime.model_runner import ModelRunner
from tprank.parallel.partition import Partition
from tprank.parallel.tensors import Distributed
from tprank.worker.warm_up import compile_and_record, first_tokens

MODELS = {family: (family, {}) for family in FAMILIES if family not in HYBRIDS and "index_topk" not in CONFIGS[family]}
MODELS["gemma4_mixture"] = "gemma4_text", GEMMA4_MIXTURE

WIRINGS = {"llama": torch.bfloat16, "gpt_oss": torch.float16, "deepseek_v3": torch.float32}
"""Between them they launch every kernel. The interpreter is slow, so only a GPU compares the other families' bits."""

ALL_LAYERS = {"llama", "gemma2", "gemma3_text", "gemma4_text", "gemma4_mixture", "smollm3", "gpt_oss"}
ALL_LAYERS |= {"glm4_moe", "glm4_moe_lite", "deepseek_v3"}
"""Llama, and the models whose layers differ. The interpreter runs one layer of each of the others."""

PROMPTS = [oracle.PROMPTS[1][:25], oracle.PROMPTS[2][:4]]


def load(folder, device, dtype, records=False):
    backend = TritonBackend(device, dtype, "auto", reference, sound_tiles(device, dtype))
    if records:
        backend.graphs = Graphs() if device.type == "cuda" else Tapes()
    return backend, ModelRunner.alone(declare(folder)[2], backend, "auto", 512, 600)


def served(runner, folder, *rounds, rows=600, **options):
    capacity = replace(runner.capacity, max_batch_tokens=rows, max_logit_rows=min(rows, runner.capacity.max_logit_rows))
    return Served(**answer(local_executor(runner.step), capacity, folder, options, rounds))


def bits(result):
    return [(each.token_ids, each.logprobs) for completion in result.completions for each in completion.choices]


@pytest.mark.parametrize("name", MODELS)
def test_every_covered_family_matches_transformers(device, tmp_path, name):
    family, config = MODELS[name]
    if device.type == "cpu" and name not in ALL_LAYERS and not WHOLE_PRODUCT:
        config = config | {"n_layer" if "n_layer" in CONFIGS[family] else "num_hidden_layers": 1}
    model = oracle.load(make_checkpoint(tmp_path, family, **config))
    with torch.no_grad(), DecisiveRouters():
        expected = [oracle.chosen(model(torch.tensor([prompt])).logits[0, :-1], prompt[1:]) for prompt in PROMPTS]
    actual = served(load(tmp_path, device, torch.float32)[1], tmp_path, map(score, PROMPTS))
    oracle.assert_near(actual.logprobs, np.concatenate(expected))


@pytest.mark.parametrize("family", WIRINGS)
def test_a_request_has_the_same_bits_alone_batched_chunked_and_replayed(device, tmp_path, family):
    make_checkpoint(tmp_path, family)
    (_, eager), (backend, recorded) = (load(tmp_path, device, WIRINGS[family], records) for records in (False, True))
    requests = [generate(prompt, max_tokens=2, logprobs=0, temperature=1, top_p=0.9) for prompt in PROMPTS]
    alone = bits(served(eager, tmp_path, *([request] for request in requests)))
    assert bits(served(recorded, tmp_path, requests)) == alone
    assert bits(served(recorded, tmp_path, requests, rows=10)) == alone
    assert backend.graphs.replays >= 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_nor_do_many_requests_speculation_or_a_graphs_replay_change_a_bit(device, tmp_path, name):
    family, config = MODELS[name]
    make_checkpoint(tmp_path, family, dtype=torch.bfloat16, **config)
    random, options = np.random.default_rng(0), {"logprobs": 0, "ignore_eos": True, "temperature": 0.1, "top_k": 20}
    requests = [
        generate(random.integers(2, 290, length).tolist(), max_tokens=3 + length % 20, **options)
        for length in (400, *random.integers(1, 70, 20).tolist())
    ]
    (_, eager), (backend, recorded) = (load(tmp_path, device, torch.bfloat16, records) for records in (False, True))
    alone = bits(served(eager, tmp_path, *([request] for request in requests), speculation=False))
    assert bits(served(eager, tmp_path, requests)) == alone
    for rows in (600, 37):
        assert bits(served(recorded, tmp_path, requests, rows=rows)) == alone
    assert backend.graphs.replays > 30


def test_the_warm_up_records_each_bucket_and_finds_a_replay_that_differs(device, tmp_path):
    backend, runner = load(make_checkpoint(tmp_path, "llama", num_hidden_layers=1), device, torch.float32, True)
    runner.capacity = replace(runner.capacity, max_batch_tokens=2)
    assert compile_and_record(runner, 0, (1, 2))
    assert backend.graphs.replays == 5  # of 8 runs, 3 were the first of their kind
    backend.graphs.repeat = Mock(side_effect=lambda key, views, rotations, run: key[2] == 1 or run())
    assert not compile_and_record(runner, 0, (1, 2))


def test_a_step_says_that_it_is_launched_before_it_waits_for_the_device(device, tmp_path):
    backend, runner = load(make_checkpoint(tmp_path, "llama", num_hidden_layers=1), device, torch.float32)
    calls = Mock()
    runner.on_launched, backend.synchronise, backend.sample = calls.launched, calls.synchronise, calls.sample
    runner.step(with_draws(first_tokens(runner.capacity, 0), {(0, 0): Draw(0, 0.0, 0, 1.0, 0.0, 0.0)}))
    assert [name for name, *_ in calls.mock_calls] == ["sample", "launched", "synchronise"]


def test_the_devices_sampler_draws_the_hosts_tokens(device, tmp_path):
    """Rows with a penalty or a grammar, and beams, are the host's in both runs, and share their steps with the rest."""
    backend, runner = load(make_checkpoint(tmp_path, "llama", num_hidden_layers=1), device, torch.float32)
    kinds = [{}, {"top_k": 5, "n": 2}, {"top_p": 0.5, "logprobs": 2}, {"min_p": 0.1, "min_tokens": 1}]
    kinds += [{"temperature": 0}, {"repetition_penalty": 3}, {"regex": "[ab]+"}, {"num_beams": 2, "temperature": 0}]
    requests = [generate([5, 6], max_tokens=3, **{"temperature": 1.5} | kind) for kind in kinds]
    on_device = served(runner, tmp_path, requests)
    backend.outputs = backend.download
    assert on_device.completions == served(runner, tmp_path, requests).completions


@pytest.mark.gpu
def test_a_graph_replays_nccls_gathers(device):
    """One rank's: NCCL lets no two share a GPU. With more GPUs, the servers' tests gather between them."""
    group = Mock(rank=0, size=1, hosts=[], exchange=lambda value: [value])
    gathers, columns, graphs = Distributed(group, device), Partition.by_shares(8, (1.0,)), Graphs()
    x = torch.ones((2, 8), device=device)
    for _ in range(4):
        graphs.repeat("key", [], [], lambda: gathers.gather(x.mul_(2), columns))
    graphs.release()
    assert (graphs.replays, x.unique().tolist()) == (3, [16])
