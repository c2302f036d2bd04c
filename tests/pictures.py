"""Images for tests, drawn here, and tiny vision-language models to show them to."""

import io
import os
import shutil
from operator import add
from typing import NamedTuple

import numpy as np
import transformers
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.tiny import CONFIGS, edit_json, make_tokenizer, randomised
from tprank.weights.hub import fetch

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}assistant: "
)
_TOWER = {"hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 3}
_SIDE = 32


def noise(seed, size=(50, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def drawing(colour="red", size=(400, 300)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return image


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def make_vision_model(folder, family, tower="clip_vision_model", language="llama", **fields):
    """Returns the processor that it saved beside the model."""
    tokenizer = make_tokenizer(301)
    marks = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>", *marks], "pad_token": "</s>"})
    text = {"model_type": language, **CONFIGS[language], "vocab_size": len(tokenizer), "eos_token_id": 1}
    if family.startswith("qwen"):
        return _make_qwen(folder, family, tokenizer, text, fields)
    vision = {**_TOWER, "image_size": _SIDE, "patch_size": 8}
    if family == "llava":
        vision["model_type"], square = tower, {"height": _SIDE, "width": _SIDE}
        if tower == "clip_vision_model":
            images = transformers.CLIPImageProcessorPil(size={"shortest_edge": _SIDE}, crop_size=square)
        else:
            images = transformers.SiglipImageProcessorPil(size=square)
        processor = transformers.LlavaProcessor(
            *(images, tokenizer, 8, fields.get("vision_feature_select_strategy", "default"), TEMPLATE),
            num_additional_image_tokens=int(tower == "clip_vision_model"),
        )
    else:
        fields = {"scale_factor": 2, "pad_token_id": 1, **fields}
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 3 * _SIDE}, max_image_size={"longest_edge": _SIDE}
        )
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, image_token_id=301, **fields)
    randomised(AutoModelForImageTextToText.from_config(config), 100).save_pretrained(folder)
    processor.save_pretrained(folder)
    return processor


class QwenProcessor(NamedTuple):
    """transformers' own needs torchvision, for videos."""

    images: transformers.Qwen2VLImageProcessorPil
    tokenizer: transformers.PreTrainedTokenizerBase

    def apply_chat_template(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def __call__(self, text, images, **options):
        inputs = dict(self.images(images, **options)) if images else {}
        first, *others = text.split("<image>")
        runs = ("<image>" * (int(grid.prod()) // 4) for grid in inputs.get("image_grid_thw", ()))
        return inputs | dict(self.tokenizer(first + "".join(map(add, runs, others)), **options))


def _make_qwen(folder, family, tokenizer, text, fields):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}
    text |= {"model_type": f"{family}_text", "num_hidden_layers": 3, "rope_parameters": rope}
    rope["partial_rotary_factor"] = 0.5 if family.startswith("qwen3_5") else 1.0
    vision = {"hidden_size": 36, "intermediate_size": 50, "depth": 3, "num_heads": 3, "patch_size": 4}
    vision |= {
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [0, 2],
    }
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, image_token_id=301, **fields)
    randomised(AutoModelForImageTextToText.from_config(config), 100).save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 256, "longest_edge": 4096}, patch_size=4)
    tokenizer.chat_template = TEMPLATE.replace("'<image>'", "'[<image>]'")
    for part in (processor := QwenProcessor(images, tokenizer)):
        part.save_pretrained(folder)
    return processor


def smolvlm(folder, longest_edge):
    """SmolVLM-256M-Instruct, with a processor that scales every image to this size, where its own takes 2,048."""
    for path in fetch("HuggingFaceTB/SmolVLM-256M-Instruct").iterdir():
        (shutil.copyfile if path.suffix == ".json" else os.symlink)(path, folder / path.name)
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": longest_edge})
    return folder
