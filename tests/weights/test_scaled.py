"""From FP8, MXFP4 and compressed-tensors checkpoints to what is held."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.scaled import Compressed, Fp8, Mxfp4, kimis
from tests.weights.test_quantised import KERNELS, PICKED, pieces, random_weight
from tprank.backends.native.backend import NativeBackend
from tprank.backends.torch.backend import TorchBackend
from tprank.errors import StartupError
from tprank.verify import audit
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.formats.registry import format_of
from tprank.weights.matrix import Matrix
from tprank.weights.schemes import read_scheme
from tprank.weights.source import open_source

SHAPE = 50, 192
FLOATS = {"type": "float", "num_bits": 8}
WRITERS = {
    "fp8, blocks": (Fp8((16, 128)), "fp8"),
    "fp8, blocks with exponents": (Fp8((24, 32), exponents=True), "fp8"),
    "fp8, channels": (Fp8((1, 0), "scale"), "fp8"),
    "fp8, tensors": (Fp8((0, 0), "scale"), "fp8"),
    "packed int4": (kimis(), "compressed-int4"),
    "packed int4, zero points": (
        Compressed("pack-quantized", torch.float16, num_bits=4, group_size=64, symmetric=False),
        "compressed-int4",
    ),
    "packed int4, channels": (
        Compressed("pack-quantized", torch.float32, num_bits=4, strategy="channel", symmetric=False),
        "compressed-int4",
    ),
    "packed int8": (Compressed("pack-quantized", group_size=96), "compressed-int8"),
    "int4 in bytes": (Compressed("int-quantized", num_bits=4, group_size=32, symmetric=False), "compressed-int4"),
    "int8, channels": (Compressed("int-quantized", strategy="channel"), "compressed-int8"),
    "int8, tensors": (Compressed("int-quantized", torch.float32, strategy="tensor"), "compressed-int8"),
    "compressed fp8, channels": (Compressed("float-quantized", strategy="channel", **FLOATS), "fp8"),
    "compressed fp8, tensors": (Compressed("naive-quantized", strategy="tensor", **FLOATS), "fp8"),
    "compressed fp8, blocks": (
        Compressed("float-quantized", strategy="block", block_structure=[32, 128], **FLOATS),
        "fp8",
    ),
    "compressed mxfp4": (
        Compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32, scale_dtype=torch.uint8),
        "mxfp4",
    ),
}


def checkpoint(folder, tensors, config):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return Checkpoint(open_source(folder), read_scheme({"quantization_config": config}))


def held_by_both_backends(matrices, wanted):
    """The weights, as a matmul of the identity gives them."""
    outputs, inputs = sum(matrix.outputs for matrix in matrices), matrices[0].inputs
    for backend in (
        NativeBackend(audit.unrounded(KERNELS), wanted),
        TorchBackend(torch.device("cpu"), torch.float32, wanted, KERNELS),
    ):
        backend.linear(matrices)(
            out := backend.empty(inputs, outputs), backend.upload(np.eye(inputs, dtype=np.float32))
        )
        yield backend.download(out).T


@pytest.mark.parametrize("name", WRITERS)
def test_weights_are_held_exactly_and_as_small_as_they_are_stored(tmp_path, name):
    writer, form = WRITERS[name]
    tensors, expected = writer.tensors(
        "layer.weight", random_weight(*SHAPE) * 1e-6 if "zero" not in name else random_weight(*SHAPE)
    )
    matrix = Matrix.find(found := checkpoint(tmp_path, tensors, writer.config()), "layer", *SHAPE)
    assert (format_of(matrix, "auto").name, found.unused()) == (form, [])
    assert format_of(matrix, "auto").nbytes(*SHAPE) <= expected.numel() * (0.6 if form.endswith("4") else 1.13)
    assert expected.std() > 1e-7
    for wanted in ("auto", "float32"):
        for held in held_by_both_backends(pieces(matrix), wanted):
            np.testing.assert_array_equal(held, expected[PICKED])


def test_gpt_oss_experts_are_held_exactly(tmp_path):
    tensors, expected = Mxfp4().tensors("experts", random_weight(3 * 96, 50).view(3, 96, 50))
    experts = Matrix.find_stack(checkpoint(tmp_path, tensors, Mxfp4().config()), "experts", 3, 50, 96, transposed=True)
    for held in held_by_both_backends([experts[2][1::2], experts[0][4:9]], "auto"):
        np.testing.assert_array_equal(held, torch.cat([expected[2].T[1::2], expected[0].T[4:9]]))


def test_stacked_fp8_experts_are_held_exactly(tmp_path):
    writer = Fp8((16, 64))
    (first, _), (second, expected) = (writer.tensors("experts", random_weight(*SHAPE) * size) for size in (1, 3))
    tensors = {name: torch.stack([first[name], second[name]]) for name in first}
    experts = Matrix.find_stack(checkpoint(tmp_path, tensors, writer.config()), "experts", 2, *SHAPE)
    for held in held_by_both_backends(experts[1:], "auto"):
        np.testing.assert_array_equal(held, expected)


def test_older_files_may_have_their_inputs_in_activation_order(tmp_path):
    tensors, expected = kimis().tensors("layer.weight", random_weight(*SHAPE))
    groups, scales = torch.arange(192) % 6, tensors["layer.weight_scale"].float()
    expected = (expected / scales.repeat_interleave(32, 1)).round() * scales[:, groups]
    found = checkpoint(tmp_path, tensors | {"layer.weight_g_idx": groups.int()}, kimis().config())
    for held in held_by_both_backends([Matrix.find(found, "layer", *SHAPE)], "auto"):
        np.testing.assert_array_equal(held, expected)


@pytest.mark.parametrize(
    ("name", "forms"),
    [
        ("fp8, blocks", ["int8", "int4"]),
        ("packed int8", ["compressed-int8", "int4"]),
        ("packed int4", ["int8", "compressed-int4"]),
        ("compressed mxfp4", ["int8", "mxfp4"]),
    ],
)
def test_codes_are_converted_only_to_another_kind(tmp_path, name, forms):
    writer = WRITERS[name][0]
    tensors, _ = writer.tensors("layer.weight", random_weight(*SHAPE))
    matrix = Matrix.find(checkpoint(tmp_path, tensors, writer.config()), "layer", *SHAPE)
    assert [format_of(matrix, wanted).name for wanted in ("int8", "int4", "bfloat16")] == [*forms, "bfloat16"]


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("fp8, blocks", "weight_scale_inv", None, "stored as F8_E4M3"),
        ("fp8, blocks", "weight_scale_inv", lambda scales: scales.T, "fit none of the ways"),
        ("fp8, blocks", "weight_scale_inv", lambda scales: scales / 0, "scale_inv has values that are not finite"),
        ("fp8, blocks", "weight", lambda codes: codes.bfloat16(), "fit none of the ways"),
        ("fp8, blocks", "weight", lambda codes: codes.to(torch.float8_e5m2), "stored as F8_E5M2"),
        (
            "fp8, blocks",
            "weight",
            lambda codes: (codes.float() * torch.nan).to(codes.dtype),
            "weight has values that are not finite",
        ),
        ("compressed mxfp4", "weight_scale", lambda scales: scales | 255, "scale has values that are not finite"),
        ("packed int4, zero points", "weight_zero_point", None, "fit none of the ways"),
        ("packed int4", "weight_scale", None, r"lacks the tensor layer\.weight_scale"),
        (
            "packed int4",
            "weight_zero_point",
            lambda _: torch.ones(50, 6, dtype=torch.int8),
            "calls the weights symmetric",
        ),
        ("int4 in bytes", "weight", lambda codes: codes * 2, "beyond the 4 bits"),
    ],
)
def test_tensors_that_contradict_their_config_are_refused(tmp_path, name, part, change, cause):
    writer = WRITERS[name][0]
    tensors, _ = writer.tensors("layer.weight", random_weight(*SHAPE))
    tensor = tensors.pop(f"layer.{part}", None)
    tensors |= {f"layer.{part}": change(tensor)} if change else {}
    with pytest.raises(StartupError, match=cause):
        NativeBackend(KERNELS, "auto").linear(
            [Matrix.find(checkpoint(tmp_path, tensors, writer.config()), "layer", *SHAPE)]
        )


def compressed(weights=None, **fields):
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 32} | (weights or {})}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | fields


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"quantised \(modelopt, NVFP4\)"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype = 'fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 48]}, "a multiple of 32 inputs"),
        (compressed(format="nvfp4-pack-quantized"), "format = 'nvfp4-pack-quantized'"),
        (compressed(format="marlin-24"), "format = 'marlin-24'"),
        (compressed({"type": "float", "strategy": "tensor_group"}, format="mixed-precision"), "NVFP4"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "rotate"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(quantization_status="calibration"), "saved compressed"),
        (compressed(config_groups=[]), "must be an object"),
        (compressed(ignore=["re:*lm_head"]), "no regular expression"),
        (compressed({"num_bits": 3}), "num_bits = 3"),
        (compressed({"group_size": 16}), "group_size = 16"),
        (compressed({"num_bits": 8, "symmetric": False}), "zero points only of 4-bit"),
    ],
)
def test_what_is_not_read_is_refused_by_name(config, cause):
    with pytest.raises(StartupError, match=cause):
        read_scheme({"quantization_config": config})
