"""GPTQ's first format stores zero points less one, and its writers disagree on how a 0 is stored."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.published import Packer
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix
from tprank.weights.schemes import read_scheme
from tprank.weights.source import open_source

ZEROS = [8, 0, 7, 9, 15, 0, 0, 0]
WHOLE_WORD, EACH_NIBBLE, AS_THEY_ARE = 0xEEFE85F7, 0xFFFE86F7, 0x000F9708


def weight(folder, tensors, fields, outputs, inputs):
    save_file(tensors, folder / "model.safetensors")
    checkpoint = Checkpoint(open_source(folder), read_scheme({"quantization_config": fields}))
    return Matrix.find(checkpoint, "layer", outputs, inputs).weight


def zero_points(folder, word, fields):
    tensors = {
        "layer.qweight": torch.zeros(4, 8, dtype=torch.int32),
        "layer.qzeros": torch.tensor([[word]]).int(),
        "layer.scales": torch.ones(1, 8).half(),
    }
    return (-weight(folder, tensors, {"quant_method": "gptq", **fields}, 8, 32).read(range(8))[:, 0]).tolist()


@pytest.mark.parametrize(
    ("word", "fields"),
    [
        (WHOLE_WORD, {"meta": {"quantizer": ["gptqmodel:7.3.4"]}}),
        (WHOLE_WORD, {"meta": {"quantizer": "gptqmodel:0.9.11"}}),
        (WHOLE_WORD, {"meta": {"quantizer": ["optimum:2.3.0", "GPTQModel:5.8.0"]}}),
        (WHOLE_WORD, {"meta": {"quantizer": "auto-round:0.2", "packer": "gptqmodel:0.9.0"}}),
        (EACH_NIBBLE, {"meta": {"quantizer": ["optimum:1.24.0", "auto_gptq:0.7.1"]}}),
        (EACH_NIBBLE, {"meta": None}),
        (EACH_NIBBLE, {}),
        (AS_THEY_ARE, {"meta": {"quantizer": ["gptqmodel:7.3.4"]}, "checkpoint_format": "gptq_v2"}),
    ],
)
def test_zero_points_are_read_as_their_writer_meant_them(tmp_path, word, fields):
    assert zero_points(tmp_path, word, {"sym": False, **fields}) == ZEROS


@pytest.mark.parametrize(
    ("word", "fields", "zeros"),
    [
        (0x77777777, {"sym": True}, [8] * 8),
        (0x88888888, {"sym": True}, [8] * 8),
        (0x88888888, {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}, [8] * 8),
        (0x77777777, {"sym": True, "checkpoint_format": "gptq_v2"}, [8] * 8),
        (0x88888888, {"sym": False}, [9] * 8),
        (EACH_NIBBLE, {"sym": True}, ZEROS),
    ],
)
def test_a_symmetric_zero_point_is_8_whichever_way_it_is_stored(tmp_path, word, fields, zeros):
    assert zero_points(tmp_path, word, fields) == zeros


def test_a_slice_of_outputs_gets_the_borrow_from_outside_it(tmp_path):
    packer, values = Packer("gptq", gptqmodel=True), torch.randn(24, 64, generator=torch.Generator().manual_seed(0))
    values[[7, 10, 11]] = values[[7, 10, 11]].abs()  # zero points of 0, one at the end of a word
    tensors, expected = packer.module("layer", values)
    found = weight(tmp_path, tensors, packer.config(), 24, 64)
    for outputs in (range(24), range(8, 11), range(12, 20)):
        np.testing.assert_array_equal(found.read(outputs), expected[outputs.start : outputs.stop])
