"""Questions about images, and how far their answers are from transformers'."""

import numpy as np
import torch

from tests.models.oracle import chosen
from tests.models.served import generate
from tests.pictures import file_of, noise

MODELS = {
    "idefics3": {"family": "idefics3"},
    "smolvlm": {"family": "smolvlm", "language": "qwen2"},
    "llava": {"family": "llava"},
    "llava, siglip": {
        "family": "llava",
        "tower": "siglip_vision_model",
        "language": "mistral",
        "projector_hidden_act": "relu",
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    },
    "qwen3_vl": {"family": "qwen3_vl", "language": "qwen3", "tie_word_embeddings": True},
    "qwen3_vl_moe": {"family": "qwen3_vl_moe", "language": "qwen3_moe"},
    "qwen3_5": {"family": "qwen3_5", "language": "qwen3_5_text"},
    "qwen3_5_moe": {"family": "qwen3_5_moe", "language": "qwen3_5_moe_text"},
}
TURNS = [("What is this?", [noise(0)]), ("And these?", [noise(1, (20, 90)), noise(2, (9, 9))]), ("No image.", [])]


def conversation(text, images):
    return [{"role": "user", "content": [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]}]


def ask(text, images, **params):
    params = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0, "logit_bias": {"301": -100}} | params
    return generate(messages=conversation(text, images), images=[file_of(image) for image in images], **params)


@torch.no_grad()
def errors(model, processor, turns, served):
    """Of each answer's log-probabilities, from transformers' for the same tokens."""
    found = []
    for (text, images), answer in zip(turns, served.completions, strict=True):
        prompt = processor.apply_chat_template(conversation(text, images), add_generation_prompt=True)
        inputs = dict(processor(text=prompt, images=images or None, return_tensors="pt"))
        assert answer.prompt_tokens == inputs["input_ids"].shape[1]
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([answer.token_ids[:-1]])], dim=1)
        del inputs["attention_mask"]
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).int()
        found.append(chosen(model(**inputs).logits[0, -len(answer.token_ids) :], answer.token_ids) - answer.logprobs)
    return np.concatenate(found)
