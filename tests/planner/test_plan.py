import json
import re
import shlex
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

from tests.models import encoder_decoders
from tests.models.encoders import make_encoder
from tests.models.mtp import add_head
from tests.published import Packer
from tests.scaled import Mxfp4
from tests.support import GPT2, SMOLLM, cli
from tests.tiny import CONFIGS, make_checkpoint
from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.kernels.interface import STORAGE
from tprank.models.registry import declare
from tprank.planner import costs
from tprank.planner.advice import faster_layout
from tprank.planner.survey import shape_of
from tprank.settings import Settings
from tprank.weights.formats.coded import CodedPanels
from tprank.weights.formats.registry import TYPICAL
from tprank.worker.balance import sample_matmul
from tprank.worker.startup import weight_bytes

LARGE = costs.Shape(
    "bfloat16", 80, 8192, 28672, 1024, body=68 * 10**9, head=10**9, tables=10**9, table_weights="bfloat16"
)
SMALL = costs.Shape("int4", 32, 960, 2560, 320, body=315 * 10**6, head=47 * 10**6, tables=0, table_weights="int8")


def cluster(hosts, memory, latency):
    slots = [costs.Slot(f"h{index}", 32, memory, (1e-11, 2e-11, 3e-10), 1e-12) for index in range(hosts)]
    return costs.Cluster(slots, None, costs.Interconnect(latency, 1e10))


def test_a_slow_link_keeps_a_small_model_on_one_host_and_spreads_replicas():
    slow = cluster(4, 64e9, 200e-6)
    assert costs.for_latency(SMALL, slow).ranks == 1
    throughput = costs.for_throughput(SMALL, slow, 64)
    assert (throughput.ranks, throughput.replicas) == (1, 4)


def test_a_large_model_is_spread_as_far_as_it_must_be():
    """Its weights take 105 GB."""
    hosts = cluster(8, 48e9, 200e-6)
    assert costs.for_latency(LARGE, hosts).ranks == 8
    assert costs.for_throughput(LARGE, hosts, 512).ranks >= 3
    assert costs.for_latency(LARGE, cluster(2, 48e9, 200e-6)) is None
    assert costs.for_latency(replace(LARGE, weights="int4"), cluster(1, 48e9, 1)).ranks == 1


def test_one_stream_of_a_large_model_runs_at_the_speed_of_memory():
    assert costs.Layout(LARGE, cluster(4, 1e12, 0), 4).decode_speed() == pytest.approx(4 / (69e9 * 1e-11), rel=0.03)


def test_a_slow_link_gets_stages_and_a_fast_one_tensor_parallelism():
    def on(bytes_a_second, latency):
        return replace(cluster(8, 64e9, 0), across_hosts=costs.Interconnect(latency, bytes_a_second))

    ethernet, infiniband = on(1.2e8, 2e-3), on(5e10, 2e-6)
    assert costs.for_long_prompts(LARGE, ethernet).options == ["-n", "8", "--stages", "8"]
    assert costs.for_latency(LARGE, ethernet).stages > 1
    assert costs.for_latency(LARGE, infiniband).options == ["-n", "8"]
    assert "--stages" in faster_layout(costs.Layout(LARGE, ethernet, 8))
    assert faster_layout(costs.Layout(LARGE, infiniband, 8)) is None


def test_unlike_hosts_get_shares_by_speed():
    even = cluster(2, 1e12, 0)
    slow = replace(even.slots[1], seconds_a_weight=(3e-11, 6e-11, 9e-10), seconds_a_float_product=3e-12)
    best = costs.for_latency(LARGE, replace(even, slots=[even.slots[0], slow]))
    assert (best.options, best.shares) == (["-n", "2", "--balance", "speed"], pytest.approx([0.75, 0.25]))


@pytest.mark.parametrize(("family", "experts", "hidden"), [("mixtral", 5, 100), ("qwen3_moe", 6, 36)])
def test_a_mixtures_experts_are_found(tmp_path, family, experts, hidden):
    shape = shape_of(Settings(model=str(make_checkpoint(tmp_path, family))))
    assert (shape.experts, shape.top_k, shape.hidden) == (experts, 3, 3 * hidden)
    assert shape.expert_weights == 2 * experts * 3 * hidden * shape.width


def test_a_published_format_is_sized_as_it_is_held(tmp_path):
    Mxfp4()(folder := make_checkpoint(tmp_path / "model", "gpt_oss", dtype=torch.bfloat16, num_local_experts=32))
    shape = shape_of(Settings(model=str(folder)))
    assert (shape.weights, shape.hidden) == ("mxfp4", 3 * 96)
    assert shape.weight_bytes == pytest.approx(weight_bytes(declare(folder)[2], "auto", packed=True).total(), rel=0.07)


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_awq_and_gptq_are_costed_as_themselves(tmp_path, method):
    Packer(method)(folder := make_checkpoint(tmp_path / "model", "llama"))
    assert shape_of(Settings(model=str(folder))).weights == method


@pytest.mark.parametrize("form", TYPICAL)
def test_each_format_is_timed_on_its_own_kernel(monkeypatch, form):
    kernels, given = dispatch.rounder(), []
    sample_matmul(kernels, form, True, 3, 960, 2)()
    monkeypatch.setattr(CodedPanels, "kernel", lambda panels, *_: (given.append(panels.weights), ()))
    sample_matmul(kernels, form, True, 3, 960, 2)
    assert [panels.rotated for panels in given] == ([] if form in STORAGE else [form in ("int8", "int4")])
    assert all((panels.sub_scales is not None) == form.endswith("_K") for panels in given)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_next"])
def test_a_prediction_head_takes_memory_unless_it_is_turned_off(tmp_path, family):
    folder = add_head(make_checkpoint(tmp_path, family), family)
    with safe_open(folder / "model.safetensors", "np") as file:
        copies = ("layers.2.embed_tokens", "shared_head.head")
        stored = sum(file.get_tensor(name).nbytes for name in file.keys() if not any(map(name.count, copies)))  # noqa: SIM118
    with_head, without = (shape_of(Settings(model=str(folder), mtp=is_on)) for is_on in (True, False))
    assert without.weight_bytes < with_head.weight_bytes == stored
    assert replace(with_head, mtp=0) == without
    (folder / "model.safetensors").unlink()
    assert shape_of(Settings(model=str(folder))) == with_head


def test_sparse_attention_costs_its_indexer_and_only_the_selected_positions(tmp_path):
    folder = make_checkpoint(tmp_path, "deepseek_v32")
    config, shape = json.loads((folder / "config.json").read_text()), shape_of(Settings(model=str(folder)))
    assert (shape.selected, shape.indexers) == (config["index_topk"], 2)
    assert shape.tables == config["vocab_size"] * config["hidden_size"]

    def seconds(shape, context):
        return sum(costs.Layout(shape, cluster(1, 1e12, 0), 1)._replicas[0].times(1, 1, context))

    dense = replace(LARGE, latent_width=128 * 576)
    sparse = replace(dense, selected=2048, indexers=80, index_width=64 * 128)
    growth = [seconds(each, 34_000) - seconds(each, 4000) for each in (sparse, dense)]
    assert seconds(sparse, 2000) == seconds(dense, 2000)
    assert growth[0] / growth[1] == pytest.approx(64 * 128 / (2 * 128 * 576))


def test_so_many_hosts_as_it_says_are_the_fewest_that_hold_a_model():
    needed = costs.hosts_needed(LARGE, cluster(1, 24e9, 0))
    assert [costs.Layout(LARGE, cluster(count, 24e9, 0), count).fits for count in (needed - 1, needed)] == [False, True]


def test_one_stream_reads_only_the_experts_that_it_visits():
    mixture = replace(LARGE, expert_weights=64 * 10**9, experts=64, top_k=4)
    assert costs.Layout(mixture, cluster(1, 1e12, 0), 1).decode_speed() == pytest.approx(1 / (9e9 * 1e-11), rel=0.1)


def test_an_encoder_gets_replicas_and_never_stages(tmp_path):
    shape = shape_of(Settings(model=str(make_encoder(tmp_path))))
    assert costs.for_throughput(shape, cluster(4, 64e9, 200e-6), 64).options == ["-n", "1", "--replicas", "4"]


def test_a_model_whose_costs_are_not_modelled_is_refused(tmp_path):
    with pytest.raises(StartupError, match="native decoders and encoders"):
        shape_of(Settings(model=str(encoder_decoders.make(tmp_path, "t5"))))


@pytest.mark.parametrize("family", CONFIGS)
def test_the_config_alone_gives_the_checkpoints_size(tmp_path, family):
    with safe_open(make_checkpoint(tmp_path, family) / "model.safetensors", "np") as file:
        stored = sum(file.get_tensor(name).nbytes for name in file.keys())  # noqa: SIM118
    assert shape_of(Settings(model=str(tmp_path))).weight_bytes == stored


@pytest.mark.parametrize(("model", "weights", "millions"), [(SMOLLM, "bfloat16", 134), (GPT2, "float32", 124)])
def test_real_configs(model, weights, millions):
    shape = shape_of(Settings(model=model))
    assert (shape.weights, (shape.body + shape.head + shape.tables) // 10**6) == (weights, millions)


def test_plan_measures_this_host_and_prints_a_command():
    """test_probe.py has the figures' values, on a made-up clock."""
    flags = ["--forward-env=HOME", "--forward-env=PATH", "--no-mtp", "--trusted-network", "--weights=int4"]
    run = cli("plan", SMOLLM, *flags, "--json")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    (host,) = report["hosts"]
    words = shlex.split(report["latency"]["command"])  # beside other work, the probe may find one core the slower
    assert (words[:5], sorted(words[-5:])) == (
        ["tprank", "serve", SMOLLM, "-n", str(report["latency"]["ranks"])],
        sorted(flags),
    )
    assert report["gather_microseconds"] > 0
    assert 0 < report["latency"]["decode"] < 2 * host["gb_per_second"] / report["weight_gb"]


def test_plan_refuses_a_model_that_does_not_fit(tmp_path):
    config = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 2**22, "num_hidden_layers": 200}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run = cli("plan", tmp_path)
    assert run.returncode == 1
    assert re.search(r"doesn't fit.* use \d+ hosts like the first", run.stderr)
