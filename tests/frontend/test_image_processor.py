"""The image processor is the one that the served weights were trained with, and says what it leaves out."""

from types import SimpleNamespace

import pytest

from tests.models.vision import MODELS
from tests.pictures import file_of, make_vision_model, noise
from tprank.batch import TileCapacity
from tprank.frontend.images import ImageProcessor
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.frontend.tokenizer_loading import load_tokenizer

PLACEHOLDER = 301


def processor_of(folder, tokenizer_folder):
    hf_tokenizer = load_tokenizer(tokenizer_folder, False)
    tokenizer = ModelTokenizer.of(hf_tokenizer, len(hf_tokenizer), PLACEHOLDER)
    tiles = TileCapacity(32, 4, PLACEHOLDER, kept=100, a_step=1, squares=1)
    capacity = SimpleNamespace(tiles=tiles, max_context=4096, image_pixels=None)
    return ImageProcessor(folder, hf_tokenizer, tokenizer, capacity)


@pytest.mark.parametrize(("name", "crops"), [("llava", True), ("llava, siglip", False), ("idefics3", False)])
def test_a_model_that_crops_says_so(tmp_path, caplog, name, crops):
    make_vision_model(tmp_path, **MODELS[name])
    processor_of(tmp_path, tmp_path)
    assert ("sees only the central square" in caplog.text) == crops


def test_an_adapters_own_processor_is_used(tmp_path):
    def tiles(tokenizer_folder):
        prompt = processor_of(tmp_path / "base", tokenizer_folder).expand([PLACEHOLDER], [file_of(noise(0))], False)
        return len(prompt.pictures[0][1].tiles)

    processor = make_vision_model(tmp_path / "base", "idefics3")
    processor.tokenizer.save_pretrained(tmp_path / "lora")
    (tmp_path / "lora/adapter_config.json").write_text("{}")
    assert tiles(tmp_path / "lora") == tiles(tmp_path / "base") > 1
    processor.image_processor.do_image_splitting = False
    processor.save_pretrained(tmp_path / "lora")
    assert tiles(tmp_path / "lora") == 1
