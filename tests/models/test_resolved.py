"""The resolved model: it is plain data, it gives torch's very bits, and the disk cache never outlives its config."""

import json
import struct
import subprocess
import sys
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.t5.modeling_t5 import T5Attention

from tests.models import encoder_decoders, encoders, vision
from tests.pictures import make_vision_model
from tests.published import Packer
from tests.scaled import Fp8, Mxfp4
from tests.tiny import CONFIGS, make_checkpoint
from tprank.errors import StartupError
from tprank.kernels.dtypes import convert, widen
from tprank.kernels.tensors import as_array
from tprank.models import options, registry
from tprank.models.families import falcon, t5
from tprank.models.families.bloom import alibi_slopes
from tprank.models.resolved import ResolvedConfig, ResolvedModel
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.source import open_source

LOAD_EACH = """
import json, sys
from pathlib import Path
from tprank.backends.native.backend import NativeBackend
from tprank.kernels import dispatch
from tprank.models.registry import declare_resolved
from tprank.models.resolved import ResolvedModel
from tprank.models.runtime.model_runner import ModelRunner
from tprank.weights.source import open_source

for name, weights in json.loads(sys.argv[1]):
    resolved = ResolvedModel.unpack(Path(name, "resolved").read_bytes())
    blueprint = declare_resolved(open_source(Path(name)), resolved, False, None).blueprint
    ModelRunner.alone(blueprint, NativeBackend(dispatch.rounder(), weights), weights, 4, 16)
    print(name, sorted({"torch", "transformers"}.intersection(sys.modules)))
"""


def published(family, writer, folder, **fields):
    writer(make_checkpoint(folder, family, **fields))


def test_every_native_family_and_format_loads_without_torch_or_transformers(tmp_path):
    makers = [partial(make_checkpoint, family=family) for family in CONFIGS]
    makers += [partial(make_checkpoint, family="falcon", alibi=True)]
    makers += [partial(encoder_decoders.make, name=name) for name in encoder_decoders.MODELS]
    makers += [partial(encoders.make_encoder, family=family) for family in encoders.FAMILIES]
    makers += [partial(make_vision_model, **how) for how in vision.MODELS.values()]
    cases = list(zip(makers, cycle(["auto", "bfloat16", "float16", "int8", "int4"])))
    for writer in (Packer("awq"), Packer("gptq", order="shared"), Fp8((32, 32))):
        cases.append((partial(published, "llama", writer), "auto"))
    cases.append((partial(published, "gpt_oss", Mxfp4(), dtype=torch.bfloat16), "auto"))
    jobs = []
    for number, (make, weights) in enumerate(cases):
        folder = tmp_path / str(number)
        folder.mkdir()
        make(folder)
        source = open_source(folder)
        resolved = registry.resolve(source)
        registry.declare_resolved(source, resolved, False, None)
        (folder / "resolved").write_bytes(resolved.pack())
        jobs.append([str(folder), weights])
    run = subprocess.run([sys.executable, "-c", LOAD_EACH, json.dumps(jobs)], capture_output=True, text=True)
    assert run.stdout.splitlines() == [f"{folder} []" for folder, _ in jobs], run.stderr


def test_a_config_keeps_its_aliases_properties_and_odd_values_on_its_way():
    odd = {"huge": 10**30, "unbounded": float("inf"), "broken": "\ud800", "id2label": {0: "a", 1: "b", 2: "c"}}
    resolved = ResolvedModel(ResolvedConfig.of(AutoConfig.for_model("gpt2", n_embd=48, **odd)), False, False)
    config = ResolvedModel.unpack(resolved.pack()).config
    assert (config.hidden_size, config.num_labels) == (48, 3)
    assert {name: getattr(config, name) for name in odd} == odd


@pytest.mark.parametrize("kind", ["default", "linear", "yarn"])
def test_ropes_frequencies_have_torchs_bits(kind):
    parameters = {"rope_type": kind, "rope_theta": 5e5} | ({} if kind == "default" else {"factor": 4.0})
    config = AutoConfig.for_model("llama", rope_parameters=parameters)
    resolved = ResolvedModel(ResolvedConfig.of(config), False, False)
    options.rope(resolved.config, 128)
    rope = options.rope(ResolvedModel.unpack(resolved.pack()).config, 128)
    plain = 1.0 / 5e5 ** (torch.arange(0, 128, 2) / 128), 1.0
    frequencies, scale = plain if kind == "default" else ROPE_INIT_FUNCTIONS[kind](config)
    assert (rope.frequencies.tobytes(), rope.scale) == (frequencies.numpy().tobytes(), scale)


def test_t5s_buckets_hold_far_beyond_the_resolved_table(tmp_path):
    source = open_source(encoder_decoders.make(tmp_path, "t5"))
    config, checkpoint = registry.resolve(source).config, Checkpoint(source)
    spec, distances = t5.t5(config, checkpoint), torch.arange(-2999, 3000)
    for side, transformer in {"encoder": spec.transformer, "decoder": spec.decoder.transformer}.items():
        limits = config.relative_attention_num_buckets, config.relative_attention_max_distance
        buckets = T5Attention._relative_position_bucket(distances, side == "encoder", *limits)
        weight = checkpoint.stored[f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"].read()
        np.testing.assert_array_equal(transformer.attentions[0].bias.table(3000), weight[buckets.numpy()].T)


def test_falcons_alibi_is_rounded_as_torch_rounds_it():
    products = torch.from_numpy(alibi_slopes(71)).bfloat16()[:, None] * torch.arange(70_000)
    np.testing.assert_array_equal(falcon._coarse_alibi(71, 64)(70_000), products.float().numpy() / 8)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_are_narrowed_as_torch_narrows_them(dtype):
    """Every upper half of a float32, with lower halves at, below and above the ties of either type."""
    lower = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lower).view(np.float32)
    with np.errstate(invalid="ignore"):
        actual, expected = convert(values, dtype), as_array(torch.from_numpy(values).to(getattr(torch, dtype)))
    is_nan = np.isnan(values)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()
    assert np.isnan(widen(actual[is_nan])).all()


@pytest.fixture
def resolutions(tmp_path, monkeypatch):
    """The models that had to be resolved, with a cache of this test's own."""
    monkeypatch.setenv("TPRANK_CACHE_DIR", str(tmp_path / "cache"))
    resolved, resolve = [], registry.resolve
    monkeypatch.setattr(registry, "resolve", lambda source, *rest: resolved.append(source) or resolve(source, *rest))
    return resolved


def theta(folder, trust_remote_code=False):
    return registry.recall_or_resolve(open_source(folder), trust_remote_code).config.rope_parameters["rope_theta"]


def test_the_cache_serves_only_the_same_config_and_libraries(tmp_path, resolutions, monkeypatch):
    folder = make_checkpoint(tmp_path / "model", "llama", rope_parameters={"rope_type": "default", "rope_theta": 7.0})
    registry.check_config(folder)
    assert (theta(folder), len(resolutions)) == (7, 1)
    assert (theta(folder, trust_remote_code=True), len(resolutions)) == (7, 2)
    with monkeypatch.context() as upgraded:
        upgraded.setattr("importlib.metadata.version", lambda name: "99")
        assert (theta(folder), len(resolutions)) == (7, 3)
    path = folder / "config.json"
    path.write_text(path.read_text().replace('"rope_theta": 7.0', '"rope_theta": 8.0'))
    assert (theta(folder), len(resolutions)) == (8, 4)


def test_a_damaged_or_unwritable_cache_is_passed_over(tmp_path, resolutions, monkeypatch):
    folder = make_checkpoint(tmp_path / "model", "llama", rope_parameters={"rope_type": "default", "rope_theta": 7.0})
    registry.check_config(folder)
    (path,) = tmp_path.glob("cache/*/*.msgpack")
    path.write_bytes(path.read_bytes().replace(struct.pack(">d", 7), struct.pack(">d", 8)))
    assert (theta(folder), len(resolutions)) == (7, 2)
    registry.check_config(folder)  # which mends the entry
    assert (theta(folder), len(resolutions)) == (7, 3)
    monkeypatch.setenv("TPRANK_CACHE_DIR", str(path / "below a file"))
    registry.check_config(folder)
    assert (theta(folder), len(resolutions)) == (7, 5)


def test_a_config_that_is_edited_during_a_start_is_not_cached_as_the_old_one(tmp_path, resolutions):
    folder = make_checkpoint(tmp_path / "model", "llama", rope_parameters={"rope_type": "default", "rope_theta": 7.0})
    resolved = registry.resolve(source := open_source(folder))
    path = folder / "config.json"
    path.write_text(path.read_text().replace('"rope_theta": 7.0', '"rope_theta": 8.0'))
    registry.remember(source, False, resolved)
    assert theta(folder) == 8


def test_a_folder_without_a_config_is_refused_before_the_cache_is_asked(tmp_path):
    with pytest.raises(StartupError, match=r"config\.json"):
        theta(tmp_path)
