"""Vision-language models against transformers and its processors, tiny and real."""

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.models.oracle import TORCH_PATHS, WITHOUT_ROUNDING, assert_near, load
from tests.models.vision import MODELS, TURNS, ask, errors
from tests.pictures import drawing, file_of, make_vision_model, noise, smolvlm
from tprank.models.reference import reference_model


@pytest.mark.parametrize("name", MODELS)
def test_answers_match_on_any_ranks_and_kernels(ranks, tmp_path, name):
    processor, requests = make_vision_model(tmp_path, **MODELS[name]), [ask(*turn) for turn in TURNS]
    model = load(tmp_path, AutoModelForImageTextToText)
    native = ranks.alike(tmp_path, requests, max_batch_tokens=13)  # chunks end inside an image
    assert native.completions == ranks.on(2, tmp_path, *([request] for request in requests)).completions
    assert native.completions == ranks.on(3, tmp_path, requests, max_batch_tokens=50, stages=2).completions
    others = [*ranks.each(tmp_path, requests, **TORCH_PATHS[0]), ranks.on(3, tmp_path, requests, **TORCH_PATHS[1])]
    for served in [native, *others]:
        assert_near(errors(model, processor, TURNS, served), 0)


@pytest.mark.parametrize("name", ["idefics3", "llava"])
def test_a_four_bit_language_model(ranks, tmp_path, name):
    processor, requests = make_vision_model(tmp_path, **MODELS[name]), [ask(*turn) for turn in TURNS]
    model = reference_model(tmp_path, "int4")
    for kernels in WITHOUT_ROUNDING:
        assert_near(errors(model, processor, TURNS, ranks.on(2, tmp_path, requests, weights="int4", **kernels)), 0)


def test_a_repeated_image_is_encoded_once_and_another_never_takes_its_cache(ranks, tmp_path):
    processor = make_vision_model(tmp_path, "llava")
    turns = [*((f"Question {number}", [noise(0)]) for number in range(10)), ("Question 0", [noise(1)])]
    served = ranks.on(2, tmp_path, [ask(*turn) for turn in turns[:5]], [ask(*turn) for turn in turns[5:]])
    assert served.stats["tiles_encoded"] == 2
    assert [answer.cached_tokens > 0 for answer in served.completions[5:]] == [True] * 5 + [False]
    assert_near(errors(load(tmp_path, AutoModelForImageTextToText), processor, turns, served), 0)


def test_beams_and_preemption_keep_their_images(ranks, tmp_path):
    make_vision_model(tmp_path, "llava")
    requests = [ask("Go on.", [noise(seed)], max_tokens=30, num_beams=1 + seed % 2) for seed in range(5)]
    tight, roomy = (ranks.on(2, tmp_path, requests, kv_cache_tokens=tokens) for tokens in (160, 4096))
    assert tight.stats["preemptions"] > 0
    assert [answer.choices for answer in tight.completions] == [answer.choices for answer in roomy.completions]


def test_bad_images_are_refused_by_name(ranks, tmp_path):
    make_vision_model(tmp_path, "llava")
    good = ask("a", [noise(0)])
    link = [{"role": "user", "content": [{"type": "image", "url": str(tmp_path / "config.json")}]}]
    faults = {
        "not an image file": good | {"images": [b"%PDF"]},
        "damaged or cut short": good | {"images": [file_of(noise(0))[:200]]},
        "1 image parts": good | {"images": good["images"] * 2},
        "opens no path or URL": good | {"messages": link},
        "send fewer": ask("a", [noise(0)] * 40),
    }
    for words, error in zip(faults, ranks.on(1, tmp_path, list(faults.values())).errors, strict=True):
        assert words in error


def test_smolvlm_sees_a_drawn_picture(ranks, tmp_path):
    """Its processor's own size makes 13 tiles of this picture, and minutes of this test; the tiny models have grids."""
    smolvlm(tmp_path, longest_edge=512)
    turns = [("What colour is the circle?", [drawing("red")])]
    question = ask(*turns[0], logit_bias={}, ignore_eos=False)
    served = ranks.alike(tmp_path, [question], activations="float32", kv_dtype="float32")
    assert "red" in served.completions[0].text.lower()
    assert_near(
        errors(load(tmp_path, AutoModelForImageTextToText), AutoProcessor.from_pretrained(tmp_path), turns, served), 0
    )
