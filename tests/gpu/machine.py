"""Prints what a GPU report's results depend on."""

from importlib.metadata import version

import psutil
import torch

import tprank
from benchmarks.report import processor

if __name__ == "__main__":
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        print(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB")
    print(f"{processor()}, {len(psutil.Process().cpu_affinity())} cores")
    print(
        f"tprank {tprank.__version__}",
        *(f"{name} {version(name)}" for name in ("torch", "triton", "transformers")),
        sep=", ",
    )
