"""When a model gets the Triton kernels, and what start-up says when it doesn't."""

from types import SimpleNamespace

import pytest

from tests.gpu.alone import MODELS
from tests.tiny import CONFIGS, make_checkpoint
from tprank.backends.device import take_device
from tprank.backends.triton import self_check
from tprank.backends.triton.cases import AttentionCase
from tprank.backends.triton.tiles import Tiles
from tprank.errors import StartupError
from tprank.models.registry import declare
from tprank.models.runtime.model_runner import capacity_of
from tprank.settings import Settings
from tprank.worker.triton_choice import choose_triton, uncovered

CHECKED = self_check.Checked(Tiles(1, 0), "ours")


@pytest.mark.parametrize(
    ("name", "weights", "lack"),
    [
        ("mixtral", "float16", None),
        ("llama", "int4", "they cover only float weights, and these are int4"),
        ("lfm2", "auto", "they don't cover recurrent layers"),
        ("llava", "auto", "they don't cover vision-language models"),
        ("bert", "auto", "they cover only decoders, and this model is an encoder"),
        ("phi", "auto", "they cover only the native families"),
    ],
)
def test_what_they_cover(tmp_path, name, weights, lack):
    MODELS.get(name, lambda folder: make_checkpoint(folder, name, **CONFIGS["llama"]))(tmp_path)
    blueprint = declare(tmp_path)[2]
    assert uncovered(blueprint, capacity_of(blueprint, blueprint.max_context, 64), weights) == lack


@pytest.fixture
def choose(device, tiny_model, monkeypatch):
    def choose(kernels, outcome, other_rank, **options):
        def check(*_):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        monkeypatch.setattr(self_check, "check", check)
        group = SimpleNamespace(rank=0, exchange=lambda mine: [mine, other_rank])
        settings = Settings(model="model", kernels=kernels)
        return choose_triton(
            group,
            settings,
            take_device(device.type, 0),
            declare(tiny_model)[2],
            None,
            "bfloat16",
            "bfloat16",
            **options,
        )

    return choose


def test_auto_takes_kernels_that_pass_on_every_rank(choose, caplog):
    assert (choose("auto", CHECKED, [None, "ours"]), caplog.messages) == (CHECKED, [])


def test_start_up_says_so_if_all_matmuls_must_take_one_tile(choose, caplog):
    checked = CHECKED._replace(tiles=Tiles(1, 0, single=True))
    assert choose("auto", checked, [None, "ours"]) == checked
    assert caplog.messages == [
        "the matmul's tiles round differently on this GPU, so all take one tile, which is slower"
    ]


@pytest.mark.parametrize(
    ("outcome", "other_rank", "cause"),
    [
        (self_check.KernelFault("the norm differs"), [None, "ours"], "on rank 0, the norm differs"),
        (
            RuntimeError("no C compiler\nat all"),
            [None, "ours"],
            "on rank 0, Triton fails (RuntimeError: no C compiler)",
        ),
        (CHECKED, ["the norm differs", None], "on rank 1, the norm differs"),
        (CHECKED, [None, "theirs"], "the ranks' GPUs or versions of Triton round differently"),
    ],
)
def test_otherwise_auto_takes_torch_and_says_why_and_triton_refuses(choose, caplog, outcome, other_rank, cause):
    assert choose("auto", outcome, other_rank) is None
    (warning,) = caplog.messages
    assert f"since {cause}. That is slower, and not deterministic" in warning
    with pytest.raises(StartupError) as refusal:
        choose("triton", outcome, other_rank)
    assert str(refusal.value) == f"the Triton kernels can't run this model: {cause}; use --kernels torch"


def test_a_fault_that_ruins_the_gpus_context_ends_start_up_since_torch_would_fail_too(choose, device, monkeypatch):
    monkeypatch.setattr(type(take_device(device.type, 0)), "is_usable", lambda _: False)
    with pytest.raises(StartupError, match=r"illegal memory access\), and has left .*; use --kernels torch$"):
        choose("auto", RuntimeError("illegal memory access"), [None, "ours"])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gemma2", {"softcap": 3.0}),
        ("bloom", {"bias": True, "relative": True}),
        ("gpt_oss", {"sinks": True}),
        ("deepseek_v3", {"latent": True}),
    ],
)
def test_the_self_check_runs_the_models_own_kind_of_attention(tmp_path, family, options):
    (kind,) = kinds = declare(make_checkpoint(tmp_path, family))[2].attentions
    cases = dict(self_check._cases(self_check.Needs(None, "bfloat16", kinds, False, 9)))
    expected = AttentionCase(14, 505, kind.dim, kv_dtype="bfloat16", **options)
    assert cases[f"attention with heads of {kind.dim}"] == expected


def test_a_draft_model_may_always_take_torch_since_it_changes_no_answer(choose, caplog):
    assert choose("triton", CHECKED, ["the norm differs", None], is_draft=True) is None
    assert caplog.messages == [
        "the draft model runs on torch and not on the Triton kernels, since on rank 1, the norm differs"
    ]


def test_triton_without_a_gpu_needs_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(StartupError, match="triton needs --device cuda, or TRITON_INTERPRET=1"):
        Settings.from_options("model", kernels="triton")
