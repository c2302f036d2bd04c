"""From a file that the safetensors library wrote to the kernels' panels."""

import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

from tprank.errors import StartupError
from tprank.kernels import dispatch, reference
from tprank.kernels.interface import Activation
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.formats import floats
from tprank.weights.formats.interface import arrange
from tprank.weights.formats.registry import FORMATS, format_of
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena
from tprank.weights.source import open_source


def held(panels, outputs, inputs):
    """The weights of the first outputs."""
    weights = np.empty((outputs, inputs), np.float32)
    reference.look_up(weights, np.arange(outputs, dtype=np.int32), panels.table(), 0, outputs)
    return weights


def stored(folder, weight, *, name="layer", transposed=False):
    save_file({f"{name}.weight": weight.T.contiguous() if transposed else weight}, folder / "model.safetensors")
    return Matrix.find(Checkpoint(open_source(folder)), name, *weight.shape, transposed=transposed)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("wanted", ["auto", "float32", "float16", "bfloat16"])
def test_picked_outputs_are_packed_in_order_and_padded_with_zeros(tmp_path, source, wanted, transposed):
    weight = torch.randn(50, 7, generator=torch.Generator().manual_seed(0)).to(source)
    matrix = stored(tmp_path, weight, transposed=transposed)
    parts, arena = [matrix[30:45], matrix[np.array([1, 2, 9])], matrix[5:5]], Arena()
    panels = format_of(matrix, wanted).pack(arrange(parts), arena, reference)
    expected = weight[[*range(30, 45), 1, 2, 9]].to(source if wanted == "auto" else getattr(torch, wanted))
    assert arena.used == 32 * (8 if expected.dtype == torch.bfloat16 else 7) * expected.itemsize  # in whole pairs
    np.testing.assert_array_equal(held(panels, 32, 7), torch.cat([expected.float(), torch.zeros(14, 7)]))


def test_float32_that_has_only_float16_values_is_held_in_16_bits_with_the_same_sums(tmp_path):
    weight = torch.randn(33, 600, generator=torch.Generator().manual_seed(0)).half().float()
    x, kernels, sums = weight[:7].numpy() * np.float32(0.3), dispatch.rounder(), []
    for last, size in [(0.5, 2), (0.1, 4), (1e5, 4)]:
        weight[-1, -1] = last
        panels = FORMATS["float32"].pack(arrange([stored(tmp_path, weight)]), arena := Arena(), kernels)
        assert arena.used == 48 * 600 * size
        matmul, weights = panels.kernel(kernels, rounds=False)
        matmul(out := np.empty((7, 33), np.float32), x, *weights, Activation.IDENTITY, False)
        sums.append(out[:, :-1].tobytes())
    assert len(set(sums)) == 1


def test_weights_too_large_for_float16_are_refused(tmp_path):
    with pytest.raises(StartupError, match=r"layer\.weight has values too large for float16"):
        FORMATS["float16"].pack(arrange([stored(tmp_path, torch.full((2, 2), 1e5))]), Arena(), reference)


@pytest.mark.parametrize("transposed", [False, True])
def test_loading_takes_little_memory_beside_the_slice(tmp_path, transposed):
    matrix, arena = stored(tmp_path, torch.full((16384, 1024), 0.1), transposed=transposed), Arena()
    tracemalloc.start()
    FORMATS["float32"].pack(arrange([matrix[:8192]]), arena, reference)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert arena.used == 32 << 20
    assert peak < 6 << 20


def test_12_bits_are_filled_a_slab_at_a_time_from_any_matrices(tmp_path, monkeypatch):
    monkeypatch.setattr(floats, "_SLAB_BYTES", 3 * 16 * 64 * 2)
    weight = torch.randn(320, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    matrix, arena = stored(tmp_path, weight), Arena()
    panels = FORMATS["bfloat16"].pack(arrange([matrix[:160], matrix[160:]], gated=True), arena, reference)
    assert arena.used < 0.76 * weight.nbytes
    np.testing.assert_array_equal(
        held(panels, 320, 64), weight.view(2, 10, -1).transpose(0, 1).reshape(320, 64).float()
    )


def test_a_freed_array_goes_back_to_the_system_and_is_zero_again():
    arena, before = Arena(), psutil.Process().memory_info().rss
    (kept := arena.allocate((5,), np.dtype(np.uint8))).fill(1)
    (freed := arena.allocate((200 << 20,), np.dtype(np.uint8))).fill(1)
    arena.free(freed)
    assert psutil.Process().memory_info().rss - before < 10 << 20
    assert (kept.min(), freed.max(), arena.used) == (1, 0, len(kept))
