"""The torch backend on one rank, against transformers."""

import numpy as np
import pytest
import torch

from tests.gpu.alone import MODELS, load
from tests.gpu.narrow import layer_errors
from tests.models import oracle
from tests.models.served import Served, answer, generate
from tests.published import Packer
from tests.support import local_executor
from tests.tiny import CONFIGS, make_checkpoint
from tprank.backends.torch import gpus, kv_cache
from tprank.backends.torch import linear as torch_linear
from tprank.backends.torch.backend import TorchBackend
from tprank.errors import StartupError
from tprank.verify.reference import reference_model
from tprank.worker.warm_up import first_tokens

NARROW = {torch.float16: 0.025, torch.bfloat16: 0.125}
"""How far any value of a layer's result may be from float32's. The worst of these models comes to half of it."""


def served(folder, requests, device, weights="auto"):
    runner = load(folder, device, torch.float32, weights)
    return Served(**answer(local_executor(runner.run), runner.capacity, folder, {}, [requests]))


@pytest.mark.parametrize("name", MODELS)
def test_every_native_family_matches_transformers(device, tmp_path, name):
    requests, errors = MODELS[name](tmp_path)
    oracle.assert_near(errors(served(tmp_path, requests, device)), 0)
    for dtype, error in layer_errors(tmp_path, requests, device, NARROW).items():
        assert error < NARROW[dtype], dtype


def test_one_wrong_value_in_a_16_bit_layer_is_found(device, tmp_path, monkeypatch):
    sound = torch_linear.TorchLinear.__call__

    def planted(linear, out, x):
        sound(linear, out, x)
        if out.dtype == torch.bfloat16:
            out[-1, -1] = 0

    monkeypatch.setattr(torch_linear.TorchLinear, "__call__", planted)
    errors = layer_errors(make_checkpoint(tmp_path, "llama"), oracle.SCORES, device, NARROW)
    assert [dtype for dtype, error in errors.items() if error > NARROW[dtype]] == [torch.bfloat16]


def test_a_router_of_a_16_bit_model_computes_in_float32(device, tmp_path, monkeypatch):
    seen, route = [], TorchBackend.router
    monkeypatch.setattr(
        TorchBackend, "router", lambda *given: lambda logits: seen.append(logits) or route(*given)(logits)
    )
    runner = load(make_checkpoint(tmp_path, "mixtral", dtype=torch.bfloat16), device, torch.bfloat16)
    runner.run(first_tokens(runner.capacity, 0))
    assert seen
    assert all(logits.dtype == torch.float32 and (logits != logits.bfloat16()).any() for logits in seen)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_a_recurrent_state_is_right_over_several_chunks_and_after_a_prefix_hit(device, tmp_path, family):
    model = oracle.load(make_checkpoint(tmp_path, family))
    prompt, runner = (oracle.PROMPTS[0] * 3)[:170], load(tmp_path, device, torch.float32, rows=256)
    rounds = [[generate(prompt, max_tokens=4, logprobs=0, ignore_eos=True), generate(prompt[::-9], max_tokens=9)]] * 2
    result = Served(**answer(local_executor(runner.run), runner.capacity, tmp_path, {}, rounds))
    assert [completion.cached_tokens > 100 for completion in result.completions[::2]] == [False, True]
    for completion in result.completions[::2]:
        with torch.no_grad():
            logits = model(torch.tensor([prompt + completion.token_ids])).logits[0, len(prompt) - 1 : -1]
        oracle.assert_near(np.array(completion.logprobs), oracle.chosen(logits, completion.token_ids))


@pytest.mark.parametrize("name", ["gemma2", "t5", "bert"])
def test_attention_is_cut_into_calls_of_bounded_size(device, tmp_path, monkeypatch, name):
    monkeypatch.setattr(kv_cache, "MOST_SCORES", 300)
    monkeypatch.setattr(kv_cache, "MOST_KEYS", 150)
    sizes, mask = [], kv_cache.Bundle.mask
    monkeypatch.setattr(
        kv_cache.Bundle,
        "mask",
        lambda one, *rest: sizes.append((len(one.slots), one.reach.shape[1])) or mask(one, *rest),
    )
    requests, errors = MODELS[name](tmp_path)
    oracle.assert_near(errors(served(tmp_path, requests, device)), 0)
    assert max(keys for keys, _ in sizes) <= 150
    assert max(keys * rows for keys, rows in sizes) <= 4 * 300  # padding to a bundle's longest


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("weights", ["int8", "int4", "awq", "gptq"])
def test_packed_weights_match_their_dequantised_values(device, tmp_path, family, weights):
    folder = make_checkpoint(tmp_path / "model", family)
    if weights in ("awq", "gptq"):
        Packer(weights, order="shared" if weights == "gptq" else None, unconverted=(".gate",))(folder)
        weights = "auto"
    actual = served(folder, oracle.SCORES, device, weights=weights).logprobs
    oracle.assert_near(actual, oracle.scores(reference_model(folder, weights)))


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_beams_give_transformers_tokens_natively_and_on_the_adapter(device, tmp_path, family):
    folder, prompt = make_checkpoint(tmp_path, family, **CONFIGS["llama"]), oracle.PROMPTS[1]
    options = {"input_ids": torch.tensor([prompt]), "max_new_tokens": 20, "num_beams": 3}
    (completion,) = served(folder, [generate(prompt, max_tokens=20, num_beams=3)], device).completions
    assert [completion.token_ids] == oracle.generated(oracle.load(folder), len(prompt), **options)


@pytest.mark.gpu
def test_running_out_of_memory_is_one_line(tmp_path):
    gpu = gpus.take_gpu(0)
    with pytest.raises(StartupError, match="ran out of memory at load"), gpu.loading():
        load(make_checkpoint(tmp_path, "llama"), torch.device(gpu.name), torch.float32, blocks=2**26)
