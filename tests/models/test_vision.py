"""Vision-language models against transformers and its processors, tiny and real."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import SizeDict

from tests.models.oracle import TORCH_PATHS, WITHOUT_ROUNDING, assert_near, load
from tests.models.vision import MODELS, TURNS, ask, errors
from tests.pictures import drawing, file_of, make_vision_model, noise, smolvlm
from tprank.batch import TileCapacity
from tprank.engine.batches import batch_of
from tprank.engine.encoder_cache import EncoderCache
from tprank.engine.scheduler import ScheduledChunk
from tprank.engine.sequence import Sequence, Tile
from tprank.errors import StartupError
from tprank.verify.reference import reference_model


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


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen3_vl_moe"])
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


@pytest.mark.parametrize("name", ["llava", "qwen3_5"])
def test_beams_and_preemption_keep_their_images(ranks, tmp_path, name):
    make_vision_model(tmp_path, **MODELS[name])
    requests = [ask("Go on.", [noise(seed)], max_tokens=30, num_beams=1 + seed % 2) for seed in range(5)]
    tight, roomy = (ranks.on(2, tmp_path, requests, kv_cache_tokens=tokens) for tokens in (160, 4096))
    assert tight.stats["preemptions"] > 0
    assert [answer.choices for answer in tight.completions] == [answer.choices for answer in roomy.completions]


def test_deepstack_crosses_stages_and_a_prefix_hit_keeps_the_positions(ranks, tmp_path):
    make_vision_model(tmp_path, **MODELS["qwen3_vl"])
    requests = [ask(*turn) for turn in TURNS]
    cold, warm = (
        ranks.on(1, tmp_path, requests),
        ranks.on(4, tmp_path, requests, requests, stages=3, max_batch_tokens=9),
    )
    assert [answer.choices for answer in warm.completions] == [answer.choices for answer in cold.completions] * 2
    assert warm.completions[3].cached_tokens > 16


def test_experts_stacked_by_input_as_qwen_publishes_them_give_the_same_bits(ranks, tmp_path):
    make_vision_model(tmp_path, **MODELS["qwen3_vl_moe"])
    requests, path = [ask(*TURNS[0])], tmp_path / "model.safetensors"
    expected, stored = ranks.on(2, tmp_path, requests).replies, load_file(path)
    turned = {name: tensor.mT.contiguous() for name, tensor in stored.items() if ".experts." in name}
    assert len(turned) == 6
    save_file(stored | turned, path)
    assert ranks.on(2, tmp_path, requests).replies == expected


@pytest.mark.parametrize(
    ("name", "size"),
    [("qwen3_vl", {"shortest_edge": 256, "longest_edge": 1088}), ("idefics3", {"longest_edge": 32})],
)
def test_a_bound_on_pixels_gives_what_the_processor_would_with_that_size(ranks, tmp_path, name, size):
    processor, requests = make_vision_model(tmp_path, **MODELS[name]), [ask(*turn) for turn in TURNS]
    free, bound = (ranks.on(2, tmp_path, requests, max_image_pixels=pixels) for pixels in (None, 1100))
    assert bound.completions[0].prompt_tokens < free.completions[0].prompt_tokens
    (processor.images if name == "qwen3_vl" else processor.image_processor).size = SizeDict(**size)
    assert_near(errors(load(tmp_path, AutoModelForImageTextToText), processor, TURNS, bound), 0)
    with pytest.raises(StartupError, match="is 63, but this model needs"):
        ranks.on(1, tmp_path, requests, max_image_pixels=63)


def test_tiles_of_any_size_evict_each_other_and_never_share_a_slot():
    cache = EncoderCache(TileCapacity(8, 1, 0, kept=10, a_step=10, squares=10), vocab_size=100)
    tiles = [
        Tile(bytes([size]), np.zeros((3, 8, 8 * size), np.uint8), np.zeros((3, 256), np.float32), size, size)
        for size in range(1, 9)
    ]
    held = {}
    for pair in np.random.default_rng(0).choice(tiles, (200, 2)):
        used = [tile for tile in dict.fromkeys(pair) if cache.use(tile) or cache.add(tile)]
        assert len(used) == (len(set(pair)) if sum(tile.cost for tile in set(pair)) <= 10 else 1)
        sequences = [Sequence([0] * tile.tokens, 0, tiles=((0, tile),)) for tile in used]
        batch = cache.fill(
            batch_of([ScheduledChunk(None, each, len(each.tokens)) for each in sequences], []), sequences
        )
        features = [
            (width, index) for *_, width in batch.encoder_shapes.reshape(-1, 3).tolist() for index in range(width // 8)
        ]
        held |= zip(batch.encoder_slots.tolist(), features, strict=True)
        expected = [(8 * tile.tokens, index) for tile in used for index in range(tile.tokens)]
        assert [held[token - 100] for token in batch.tokens.tolist()] == expected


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
