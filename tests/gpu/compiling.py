"""Compiles the Triton kernels for an absent GPU, at the shapes of published models, and describes the binaries.

python -m tests.gpu.compiling 90 [MODEL ...]    prints a line of JSON for each launch; TRITON_INTERPRET must be off
"""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tprank.backends.interface import AttentionMetadata, AttentionParams, CacheLayout
from tprank.backends.triton.backend import TritonBackend
from tprank.backends.triton.linear import Matmul
from tprank.backends.triton.tiles import Tiles
from tprank.kernels import reference
from tprank.kernels.interface import Activation, Router
from tprank.kernels.triton.matmul import Epilogue, Operand
from tprank.kernels.triton.sampling import sample
from tprank.parallel.partition import HeadShare, Partition

GPUS = {80: Tiles(108, 166_912), 89: Tiles(128, 101_376), 90: Tiles(132, 232_448)}
"""An A100, an RTX 4090 and an H100."""

META = torch.device("meta")


class Shape(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    inner: int  # of the MLP, or of an expert
    experts: int = 0
    k: int = 0
    router: Router = Router()
    latent: bool = False
    epilogue: Epilogue = Epilogue(Activation.SILU)
    has_biases: bool = False  # and sinks


_SIGMOID, _GELU = Router(np.zeros(1, np.float32), sigmoid=True), Epilogue(Activation.GELU_TANH)
SHAPES = {
    "Llama 3.1 8B": Shape(4096, 32, 8, 128, 128256, 14336),
    "Llama 3.1 70B": Shape(8192, 64, 8, 128, 128256, 28672),
    "Qwen3 8B": Shape(4096, 32, 8, 128, 151936, 12288),
    "Qwen3 30B-A3B": Shape(2048, 32, 4, 128, 151936, 768, 128, 8),
    "MiniMax M2.5": Shape(3072, 48, 8, 128, 200064, 1536, 256, 8, _SIGMOID),
    "gpt-oss 20B": Shape(
        2880, 64, 8, 64, 201088, 2880, 32, 4, epilogue=Epilogue(Activation.QUICK_GELU, 7.0), has_biases=True
    ),
    "Gemma 4 26B-A4B, sliding": Shape(2816, 16, 8, 256, 262144, 2112, epilogue=_GELU),
    "Gemma 4 26B-A4B, full": Shape(2816, 16, 2, 512, 262144, 704, 128, 8, epilogue=_GELU),
    "DeepSeek V3": Shape(7168, 128, 1, 576, 129280, 2048, 256, 8, _SIGMOID._replace(groups=8, top_groups=4), True),
    "Kimi K2": Shape(7168, 64, 1, 576, 163840, 2048, 384, 8, _SIGMOID, True),
}

STEPS = ((1, 1), (1, 64), (1, 2048), (8, 5), (3, 33))
"""Ranks, and the rows of a step."""


def run_layer(backend, tiles, shape, ranks, rows):
    """Every kernel of one layer and of the head, as the last of so many ranks launches them."""
    empty, shares = backend.empty, (1.0,) * ranks
    share = HeadShare.of(shape.heads, shape.kv_heads, ranks - 1, shares)
    heads, kv_heads, dim = len(share.heads), len(share.kv_heads), shape.head_dim

    def own(outputs):
        return Partition.by_shares(outputs, shares).sizes[-1]

    def operand(*sizes):
        weights = torch.empty(sizes, dtype=backend.dtype, device=META)
        return Operand(weights, torch.empty_like(weights[..., 0]).contiguous() if shape.has_biases else None)

    x, qkv = empty(rows, shape.width), empty(rows, (heads + kv_heads * (2 - shape.latent)) * dim)
    backend.norm(np.ones(shape.width, np.float32), None, 1e-5, False)(x, x)
    Matmul(tiles, operand(qkv.shape[1], shape.width))(qkv, x)
    queries = qkv[:, : heads * dim]
    backend.norm(np.ones(dim, np.float32), None, 1e-5, False)(queries, queries)

    positions = np.arange(rows, dtype=np.int32)
    metadata = AttentionMetadata.causal(positions, np.array([0, rows]), np.zeros((1, rows), np.int32))
    view = backend.cache(CacheLayout(1, kv_heads, dim, shape.latent, min(share.group, heads)), 4).view(metadata)
    view.store(0, qkv, backend.rotation(positions, np.ones(32 if shape.latent else dim // 2, np.float32), 1.0))
    group, offset = (heads, 0) if shape.latent else (share.group, share.heads.start % share.group)
    params = AttentionParams(group, offset, 0.1, sinks=empty(1, heads) if shape.has_biases else None)
    view.attend(0, empty(rows, shape.heads * dim)[:, share.heads.start * dim :], queries, params)
    if shape.latent:
        Matmul(tiles, operand(heads, 128, 512))(empty(rows * heads, 128), empty(rows * heads, dim)[:, 64:])

    stack, lists = [shape.experts] if shape.experts else [], None
    if shape.experts:
        routing = backend.router(shape.router, shape.k)(empty(rows, shape.experts, precise=True))
        lists = routing.lists
    hidden, results = (empty(rows * (shape.k or 1), columns) for columns in (shape.inner, own(shape.width)))
    gate, up = (operand(*stack, own(shape.inner), shape.width) for _ in range(2))
    Matmul(tiles, gate, up, shape.epilogue)(hidden[:, -own(shape.inner) :], x, lists)
    Matmul(tiles, operand(*stack, own(shape.width), shape.inner))(results, hidden, lists)
    if shape.experts:
        backend.weighted_sum(x[:, -own(shape.width) :], results, routing.weights)

    logits = empty(min(rows, 256), shape.vocab_size, precise=True)
    Matmul(tiles, Operand(empty(own(shape.vocab_size), shape.width)))(logits[:, -own(shape.vocab_size) :], x[:256])
    sample(logits, torch.empty((len(logits), 6), dtype=torch.float64, device=META))


@cache
def resources(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name.lower(): int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")}


def describe(compiled):
    cubin, instruction = compiled.asm["cubin"], re.search(r"wgmma\.mma_async|mma\.sync", compiled.asm["ptx"])
    return resources(cubin) | {
        "kernel": compiled.name,
        "binary": hashlib.sha256(cubin).hexdigest()[:12],
        "shared": compiled.metadata.shared,
        "tensor_cores": instruction and instruction[0],
    }


def pretend(generation, on_launch):
    """From now on a launch only compiles."""

    class Driver:
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", generation, 32))

    def compile_only(kernel, grid):
        return lambda *arguments, **options: on_launch(
            kernel.run(*arguments, grid=grid, warmup=True, **options), options
        )

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.__getitem__ = compile_only


def main(generation, models):
    tiles, context = GPUS[generation], {}
    pretend(
        generation, lambda compiled, options: print(json.dumps(context | describe(compiled) | {"options": options}))
    )
    backend = TritonBackend(META, torch.bfloat16, "auto", reference, tiles)
    for name in models:
        for ranks, rows in STEPS:
            context.update(model=name, ranks=ranks, rows=rows)
            run_layer(backend, tiles, SHAPES[name], ranks, rows)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or SHAPES)
