"""Small random Whisper models on real ranks, a window at a time, against transformers."""

import json
from functools import partial

import numpy as np
import peft
import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

from tests.models.race_check import RecordedRanks
from tests.models.served import answer
from tests.rotation import WHOLE_PRODUCT, every
from tests.support import WHISPER, local_executor
from tprank.errors import StartupError
from tprank.models.registry import declare

FRAMES, MELS = 100, 128
WINDOWS = np.random.default_rng(0).normal(0, 1, (3, FRAMES, MELS)).astype(np.float32)


def make_whisper(folder, **generation):
    """With large-v3's 128 mels, turbo's short decoder, and a window of one second."""
    config = GenerationConfig.from_pretrained(WHISPER, max_length=20, max_initial_timestamp_index=10)
    for name, value in generation.items():
        setattr(config, name, value) if value is not None else delattr(config, name)
    sizes = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
    sizes |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "num_mel_bins": MELS, "init_std": 0.2}
    sizes |= {"max_source_positions": FRAMES // 2, "max_target_positions": 32}
    torch.manual_seed(0)
    vocab_size = config.no_timestamps_token_id + 2 + FRAMES // 2
    model = WhisperForConditionalGeneration(WhisperConfig(vocab_size=vocab_size, **sizes)).eval()
    for name, parameter in model.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * ("bias" in name or "norm" in name)
    model.generation_config = config
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(WHISPER).save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return folder, make_whisper(folder)


def window(features, **params):
    return {"op": "transcribe", "features": features.tobytes(), **params}


@torch.no_grad()
def assert_as_transformers(reply, model, features, **options):
    inputs = torch.tensor(features.T[None])
    output = model.generate(inputs, return_timestamps=True, force_unique_generate_call=True, **options)[0].tolist()
    expected = output[next(place for place, token in enumerate(output) if token > 50363) :]
    tokens = [token for segment in reply["segments"] for token in segment["tokens"]]
    assert (tokens, reply["completion_tokens"]) == (expected[: len(tokens)], len(expected))
    logprobs = model(inputs, decoder_input_ids=torch.tensor([[50258]])).logits[0, 0].log_softmax(-1)
    assert np.log(reply["no_speech_prob"]) == pytest.approx(logprobs[50362].item(), abs=1e-3)


def test_windows_in_one_batch_have_transformers_tokens_and_their_solo_bits_on_any_ranks(ranks, whisper):
    folder, model = whisper
    prompt_ids = AutoTokenizer.from_pretrained(folder).get_prompt_ids("Ann Lee", return_tensors="pt")
    cases = [
        ({}, {}),
        ({"language": "de", "translate": True}, {"language": "de", "task": "translate"}),
        ({"prompt": "Ann Lee", "num_beams": 3}, {"prompt_ids": prompt_ids, "num_beams": 3}),
    ]
    requests = [window(features, **ours) for features, (ours, _) in zip(WINDOWS, cases, strict=True)]
    requests.append(window(WINDOWS[0], temperature=1.0, seed=5))
    served = ranks.alike(folder, requests, *([request] for request in requests))
    assert served.replies[:4] == served.replies[4:]
    assert served.replies[0]["segments"] != served.replies[3]["segments"]
    assert served.stats["kv_tokens_used"] == served.stats["kv_tokens_cached"] == 0
    for reply, features, (_, theirs) in zip(served.replies, WINDOWS, cases, strict=False):
        assert_as_transformers(reply, model, features, **theirs)

    tight = ranks.on(1, folder, requests, kv_cache_tokens=176, async_scheduling="on", speculation=False)
    assert tight.replies == served.replies[:4]
    assert tight.stats["preemptions"]


@pytest.mark.parametrize(
    "options",
    every(
        6,
        [{"weights": name} for name in ("int8", "int4", "float16", "bfloat16")]
        + [{"kv_dtype": "int8"}, {"kernels": "torch"}],
        0,
    ),
    ids=str,
)
def test_every_format_is_near_float32_and_has_the_same_bits_on_any_ranks(ranks, whisper, options):
    folder, model = whisper
    serve = partial(ranks.on, 2) if "kernels" in options else ranks.alike
    replies = serve(folder, list(map(window, WINDOWS)), **options).replies
    logits = model(torch.tensor(WINDOWS).mT, decoder_input_ids=torch.full((3, 1), 50258)).logits[:, 0]
    expected = logits.log_softmax(-1)[:, 50362].tolist()
    tolerance = 1 if options.get("weights") == "int4" else 0.15
    assert [np.log(reply["no_speech_prob"]) for reply in replies] == pytest.approx(expected, abs=tolerance)


def recorded(folder, requests):
    ranks = RecordedRanks(declare(folder)[2], 3, False)
    return ranks, answer(local_executor(ranks.run), ranks.capacity, folder, {}, [requests])["replies"]


def test_it_has_no_race_and_refuses_bad_windows_by_their_field(whisper):
    bad = {
        "features: this model takes 100 frames of 128 float32": window(WINDOWS[0, 1:]),
        "features: each value should be from": window(WINDOWS[0] * np.float32("nan")),
        "language: this model has no language 'german'; give one of the codes af,": window(
            WINDOWS[0], language="german"
        ),
        "prompt: the text has 16 tokens, and this model takes 15": window(WINDOWS[0], prompt="one " * 16),
        "prompt: a prompt can't hold the special token <|en|>": window(WINDOWS[0], prompt="a <|en|>"),
        "num_beams: a beam search doesn't sample": window(WINDOWS[0], num_beams=2, temperature=1.0),
        "op: this is a speech model": {"op": "generate", "prompt": "a"},
    }
    ranks, replies = recorded(whisper[0], [*bad.values(), window(WINDOWS[0]), window(WINDOWS[1])])
    ranks.check()
    assert [reply["type"] for reply in replies[-2:]] == ["result"] * 2
    assert [
        f"{reply['field']}: {reply['message']}"[: len(start)] for start, reply in zip(bad, replies, strict=False)
    ] == [*bad]


def test_an_english_only_model_names_no_language_or_task(ranks, tmp_path):
    model = make_whisper(tmp_path, is_multilingual=False, lang_to_id=None, task_to_id=None, forced_decoder_ids=None)
    requests = [window(WINDOWS[0], **params) for params in ({}, {"language": "de"}, {"translate": True})]
    served = ranks.on(1, tmp_path, requests)
    assert_as_transformers(served.replies[0], model, WINDOWS[0])
    assert served.replies[0]["language"] == "en"
    assert all("knows only English" in error for error in served.errors[1:])


if WHOLE_PRODUCT:

    @pytest.mark.parametrize(
        "own", [{"language": "german"}, {"language": "<|de|>"}, {"forced_decoder_ids": [[1, 50261]]}]
    )
    def test_a_fine_tuned_models_own_language_is_the_default(ranks, tmp_path, own):
        make_whisper(tmp_path, **own)
        replies = ranks.on(1, tmp_path, [window(WINDOWS[0]), window(WINDOWS[0], language="fr")]).replies
        assert [reply["language"] for reply in replies] == ["de", "fr"]

    def test_an_adapter_changes_only_its_own_windows(ranks, whisper, tmp_path):
        folder, model = whisper
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "fc1"], init_lora_weights=False)
        tuned = peft.get_peft_model(WhisperForConditionalGeneration.from_pretrained(folder), config)
        tuned.save_pretrained(tmp_path)
        requests = [window(WINDOWS[0], lora="tuned"), window(WINDOWS[0])]
        replies = ranks.alike(folder, requests, lora=[f"tuned={tmp_path}"]).replies
        assert replies[0] != replies[1]
        assert_as_transformers(replies[0], tuned.merge_and_unload(), WINDOWS[0])
        assert_as_transformers(replies[1], model, WINDOWS[0])

    def test_other_features_are_refused_at_start_up(tmp_path):
        make_whisper(tmp_path)
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({"hop_length": 320}))
        with pytest.raises(StartupError, match="sets hop_length to 320"):
            recorded(tmp_path, [])
