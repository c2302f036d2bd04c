"""The Triton kernels' binaries for an A100 and an H100, at the shapes of published models. Compiling needs no GPU."""

import inspect
import json
import os
import re
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.gpu.compiling import GPUS, SHAPES
from tests.rotation import in_turn
from tprank.kernels.triton import attention, matmul, norm, rope, routing, sampling

GENERATIONS = (80, 90)


@pytest.fixture(scope="module", params=GENERATIONS, ids="sm_{}".format)
def generation(request):
    return request.param


@pytest.fixture(scope="module")
def models(generation):
    """Taking the shapes in turn gives each generation a dense model, a mixture and a latent cache."""
    return {"Llama 3.1 8B", *(name for name, its_own in in_turn(SHAPES, GENERATIONS) if its_own == generation)}


@pytest.fixture(scope="module")
def launches(generation, models):
    command = [sys.executable, "-m", "tests.gpu.compiling", str(generation), *sorted(models)]
    lines = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True).splitlines()
    return [json.loads(line) for line in lines]


def test_every_kernel_is_compiled(launches):
    sources = "".join(inspect.getsource(module) for module in (attention, matmul, norm, rope, routing, sampling))
    assert {launch["kernel"] for launch in launches} == set(re.findall(r"launch\(\s*(_\w+)", sources))


def test_no_kernel_spills_or_outgrows_the_shared_memory(launches, generation):
    """The sine of a huge angle keeps a small array on the stack, which is no spill."""
    assert [launch for launch in launches if launch["stack"] > (32 if launch["kernel"] == "_rotation" else 0)] == []
    assert max(launch["shared"] for launch in launches) <= GPUS[generation].shared_bytes


def test_matmuls_and_attention_use_the_tensor_cores(launches, generation):
    products = [launch for launch in launches if launch["kernel"] in ("_matmul", "_attend")]
    assert all(launch["tensor_cores"] for launch in products)
    of_prompts = [launch for launch in products if launch["model"] == "Llama 3.1 8B" and launch["rows"] == 2048]
    assert {launch["tensor_cores"] for launch in of_prompts} == {"wgmma.mma_async" if generation == 90 else "mma.sync"}


@pytest.mark.parametrize("kernel", ["_attend", "_merge", "_norm", "_route"])
def test_a_kernel_whose_sums_follow_its_layout_is_one_binary_for_all_batches_and_ranks(launches, models, kernel):
    binaries = defaultdict(lambda: defaultdict(list))
    for launch in launches:
        if launch["kernel"] == kernel:
            binaries[launch["model"]][launch["ranks"], launch["rows"]].append(launch["binary"])
    assert set(binaries) == {name for name in models if SHAPES[name].experts or kernel != "_route"}
    for model, by_step in binaries.items():
        assert len(set(map(tuple, by_step.values()))) == 1, model
