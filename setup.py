"""Builds the native kernels. The package's metadata is in setup.cfg."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("tprank/kernels/csrc")

# A compiler that fuses a * b + c where it likes would give a loop's tail other bits than its body.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-fast-math", "-fvisibility=hidden", "-Wall", "-pthread"]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw"]
X86_SETS = {
    "avx2": AVX2,
    "avxvnni": [*AVX2, "-mavxvnni"],
    "avx512": AVX512,
    "avx512vnni": [*AVX512, "-mavx512vnni"],
    "avx512bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
}
ARM_SETS = {"neon": [], "neondot": ["-march=armv8.2-a+dotprod"], "neoni8mm": ["-march=armv8.2-a+dotprod+i8mm"]}
VECTOR_SETS = {"x86_64": X86_SETS, "aarch64": ARM_SETS, "arm64": ARM_SETS}
RECENT_SETS = {"avxvnni", "avx512bf16", "neoni8mm"}


class BuildKernels(build_ext):
    """Compiles set.c once for each instruction set of this architecture; the module picks one at run time.

    TPRANK_BUILD_PORTABLE_ONLY=1 leaves out the vector sets, which take most of the time to compile.
    """

    def build_extension(self, extension):
        sets = {"portable": []}
        if os.environ.get("TPRANK_BUILD_PORTABLE_ONLY") != "1":
            sets |= VECTOR_SETS.get(platform.machine(), {})
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            extension.extra_objects = list(chain.from_iterable(pool.map(self.compile_set, sets, sets.values())))
        super().build_extension(extension)

    def compile_set(self, name, flags):
        folder, macros = str(Path(self.build_temp, name)), [(f"SET_{name.upper()}", "1")]
        try:
            return self.compiler.compile([str(SOURCES / "set.c")], folder, macros, extra_postargs=FLAGS + flags)
        except CompileError:
            if name not in RECENT_SETS:
                raise
            self.warn(f"this compiler is too old for the {name} kernels")
            return []


setup(
    ext_modules=[
        Extension(
            "tprank.kernels._native",
            sources=[str(SOURCES / name) for name in ("module.c", "pool.c")],
            depends=sorted(str(path) for path in SOURCES.iterdir()),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # without a compiler the package still installs, and runs on the torch kernels
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
