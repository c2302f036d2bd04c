"""A step that is replayed from its recording has the bits of one that is computed call by call."""

import pytest

from tests.gpu.alone import MODELS
from tests.models.encoders import FAMILIES as ENCODERS
from tests.models.served import answer, generate
from tests.models.test_decoders import VARIANTS
from tests.published import Packer
from tests.support import local_executor
from tests.tiny import make_checkpoint
from tprank.backends.native.backend import NativeBackend
from tprank.backends.native.recorder import Recorder
from tprank.kernels import dispatch
from tprank.models.registry import declare
from tprank.models.runtime.model_runner import ModelRunner

LONG = {"max_tokens": 40, "min_tokens": 40, "logprobs": 1}
ROUNDS = [
    [generate([5, 200] * 9, **LONG), generate([7] * 3, n=2, temperature=1, **LONG)],
    [generate([9] * 30, num_beams=3, **LONG)],  # as many rows, in other blocks
    # Mixed steps of the same shapes, in which other rows need logits.
    [generate([11, 12] * 5, max_tokens=3, top_p=0.9, temperature=1), generate([13] * 4, max_tokens=3, logprobs=1)],
    [generate([21] * 3, max_tokens=3, top_k=5, temperature=2), generate([22, 23, 24] * 3 + [4, 5], max_tokens=3)],
]


def replays(folder, weights="auto"):
    """How many steps were replayed, once it is shown that they changed nothing."""
    replies = []
    for recorder in (None, Recorder(lambda waited: None)):
        backend = NativeBackend(dispatch.rounder(), weights)
        backend.recorder = recorder
        runner = ModelRunner.alone(declare(folder)[2], backend, weights, 64, kv_dtype="float16")
        replies.append(answer(local_executor(runner.step), runner.capacity, folder, {}, ROUNDS)["replies"])
    assert [reply["type"] for reply in replies[0]] == ["result"] * 7
    assert replies[0] == replies[1]
    return recorder.replays


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ENCODERS])
def test_every_family_is_replayed(tmp_path, name):
    MODELS[name](tmp_path)
    assert replays(tmp_path) > 40


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_a_variant_keeps_its_bits(tmp_path, family, config):
    assert replays(make_checkpoint(tmp_path, family, **config)) > 40


@pytest.mark.parametrize("method", ["awq", "gptq", "int8", "int4"])
def test_integer_weights_keep_their_bits(tmp_path, method):
    folder = make_checkpoint(tmp_path, "llama")
    if is_published := not method.startswith("int"):
        Packer(method)(folder)
    assert replays(folder, "auto" if is_published else method) > 40
