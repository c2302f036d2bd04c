"""Checkpoints as they are published, or as fine-tuning leaves them, where `save_pretrained` writes something else."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.models import vision
from tests.models.oracle import SCORES, assert_near, load, scores
from tests.pictures import make_vision_model
from tests.rotation import WHOLE_PRODUCT
from tests.scaled import Fp8
from tests.tiny import FAMILIES, edit_json, make_checkpoint
from tprank.models.omissions import omissions
from tprank.models.registry import declare
from tprank.verify.reference import reference_model


def rewrite(folder, change):
    """`change` gives the tensors that take one's place."""
    tensors = {new: values for old in load_file(folder / "model.safetensors").items() for new, values in change(*old)}
    save_file({name: values.contiguous() for name, values in tensors.items()}, folder / "model.safetensors")


def held(folder):
    """All the values of a model's matrices, in the order of their use."""
    _, checkpoint, blueprint = declare(folder)
    assert list(omissions(checkpoint, blueprint, False)) == []
    return [b"".join(values.tobytes() for _, values in matrix.chunks()) for matrix in blueprint.matrices]


RENAMED = ("mixtral", "gpt_neox", "granitemoe", "minimax_m2", "nemotron_h", "qwen3_5_moe_text")


@pytest.mark.parametrize("family", FAMILIES if WHOLE_PRODUCT else RENAMED)
def test_a_model_may_be_saved_under_the_names_that_it_has_in_memory(tmp_path, family):
    expected = held(make_checkpoint(tmp_path, family))
    load(tmp_path).save_pretrained(tmp_path, save_original_format=False)
    assert held(tmp_path) == expected


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_that_was_loaded_as_text_and_saved_again(ranks, tmp_path, name):
    make_vision_model(tmp_path / "published", **vision.MODELS[name])
    model = load(tmp_path / "published")
    model.save_pretrained(tuned := shutil.copytree(tmp_path / "published", tmp_path / "tuned"))
    assert "model.language_model.norm.weight" in load_file(tuned / "model.safetensors")
    assert_near(ranks.on(2, tuned, SCORES).logprobs, scores(model))


@pytest.mark.parametrize(("name", "keeps_tower"), [("qwen3_5", True), ("qwen3_vl_moe", True), ("qwen3_5_moe", False)])
def test_qwen_without_its_image_processor_or_its_tower_takes_text(ranks, tmp_path, name, keeps_tower):
    make_vision_model(tmp_path, **vision.MODELS[name])
    whole = ranks.on(2, tmp_path, SCORES)
    if keeps_tower:
        (tmp_path / "preprocessor_config.json").unlink()
    else:
        rewrite(tmp_path, lambda name, values: [] if ".visual." in name else [(name, values)])
    served, seeing = (ranks.on(2, tmp_path, requests) for requests in (SCORES, [vision.ask(*vision.TURNS[0])]))
    assert (served.replies, served.info["images"]) == (whole.replies, None)
    assert "takes only text" in seeing.errors[0]
    assert ["takes text alone" in warning for warning in omissions(*declare(tmp_path)[1:], False)] == [
        True
    ] * keeps_tower


def quantise_stacks(folder, writer, transposed):
    """FP8 experts in stacks, beside the same values as floats in the folder that it returns."""
    plain = shutil.copytree(folder, folder / "plain")

    def quantised(name, stack, meant):
        if not re.search(r"experts\.\w+_proj$|moe\.\w+put_linear", name):
            return [(name, stack)]
        experts = [writer.tensors(name, expert) for expert in stack]
        parts = [{name: values} if meant else tensors for tensors, values in experts]
        stacks = {key: torch.stack([part[key] for part in parts]) for key in parts[0]}
        return [(key, values.mT if transposed else values) for key, values in stacks.items()]

    rewrite(plain, lambda *tensor: quantised(*tensor, meant=True))
    rewrite(folder, lambda *tensor: quantised(*tensor, meant=False))
    edit_json(folder / "config.json", quantization_config=writer.config())
    return plain


def test_qwen3_vls_fp8_experts_are_stacked_by_input(ranks, tmp_path):
    make_vision_model(tmp_path, **vision.MODELS["qwen3_vl_moe"])
    load(tmp_path, AutoModelForImageTextToText).save_pretrained(tmp_path, save_original_format=False)
    plain = quantise_stacks(tmp_path, Fp8((16, 32)), transposed=True)
    assert load_file(tmp_path / "model.safetensors")[
        "model.language_model.layers.0.mlp.experts.gate_up_proj"
    ].shape == (6, 40, 72)
    expected = scores(load(plain, AutoModelForImageTextToText))
    assert_near(ranks.alike(tmp_path, SCORES, activations="float32", kv_dtype="float32").logprobs, expected, 1e-4)
    assert_near(scores(reference_model(tmp_path, "auto")), expected, 1e-4)


def test_granites_fp8_experts_have_a_scale_for_each_output(ranks, tmp_path):
    plain = quantise_stacks(make_checkpoint(tmp_path, "granitemoe"), Fp8((1, 0), scale="scale"), transposed=False)
    expected = scores(load(plain, AutoModelForCausalLM))
    assert_near(ranks.on(3, tmp_path, SCORES, activations="float32", kv_dtype="float32").logprobs, expected, 1e-4)
    assert_near(scores(reference_model(tmp_path, "auto")), expected, 1e-4)
