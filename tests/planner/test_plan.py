import json
import shlex
from dataclasses import replace

import pytest
from safetensors import safe_open

from tests.support import GPT2, SMOLLM, cli
from tests.tiny import FAMILIES, make_checkpoint
from tprank.errors import StartupError
from tprank.planner import costs
from tprank.planner.survey import shape_of
from tprank.settings import Settings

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
    hosts = cluster(8, 64e9, 200e-6)
    assert costs.for_latency(LARGE, hosts).ranks == 8
    assert costs.for_throughput(LARGE, hosts, 512).ranks >= 3
    assert costs.for_latency(LARGE, cluster(2, 64e9, 200e-6)) is None
    assert costs.for_latency(replace(LARGE, weights="int4"), cluster(1, 64e9, 1)).ranks == 1


def test_one_stream_of_a_large_model_runs_at_the_speed_of_memory():
    assert costs.Layout(LARGE, cluster(4, 1e12, 0), 4).decode_speed() == pytest.approx(4 / (69e9 * 1e-11), rel=0.03)


MIXTURES = ("mixtral", "qwen3_moe")


@pytest.mark.parametrize("family", MIXTURES)
def test_a_model_whose_costs_are_not_modelled_is_refused(tmp_path, family):
    with pytest.raises(StartupError, match="dense decoders"):
        shape_of(Settings(model=str(make_checkpoint(tmp_path, family))))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MIXTURES])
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
    report = json.loads(cli("plan", SMOLLM, "--weights", "int4", "--json").stdout)
    (host,) = report["hosts"]
    assert shlex.split(report["latency"]["command"]) == ["tprank", "serve", SMOLLM, "-n", "2", "--weights=int4"]
    assert report["gather_microseconds"] > 0
    assert 0 < report["latency"]["decode"] < 2 * host["gb_per_second"] / report["weight_gb"]


def test_plan_refuses_a_model_that_does_not_fit(tmp_path):
    config = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 2**22, "num_hidden_layers": 200}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run = cli("plan", tmp_path)
    assert run.returncode == 1
    assert "doesn't fit" in run.stderr
