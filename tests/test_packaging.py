"""The package as others get it: a wheel, built from the source distribution, used far from the checkout."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT

PROGRAM = """
import sys, tprank
with tprank.serve(sys.argv[1], ranks=2, kernels="native", quiet=True) as server:
    print(tprank.__file__, server.client().generate("a", max_tokens=5).token_ids, sep="\\n")
"""


def test_a_built_wheel_serves_on_the_native_kernels(tmp_path, tiny_model, client):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__"))
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("tprank-*-abi3-*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, wheel], check=True
    )

    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, tiny_model], cwd=tmp_path, env=environment, text=True
    )
    assert printed.splitlines() == [str(site / "tprank/__init__.py"), str(client.generate("a", max_tokens=5).token_ids)]
