"""The package as others get it: a wheel, built from the source distribution, used far from the checkout."""

import ast
import configparser
import os
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.rotation import WHOLE_PRODUCT
from tests.support import ROOT

PROGRAM = """
import sys, tprank
with tprank.serve(sys.argv[1], ranks=2, kernels="native", quiet=True) as server:
    print(tprank.__file__, server.client().generate("a", max_tokens=5).token_ids, sep="\\n")
"""


def imported_packages():
    nodes = [node for path in (ROOT / "tprank").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {module.partition(".")[0] for module in modules} - {"tprank", *sys.stdlib_module_names}


def test_every_package_that_the_source_imports_is_declared():
    """One that only a dependency brings can go, or change, with that dependency's next release."""
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    extras = [lines for name, lines in setup["options.extras_require"].items() if name != "dev"]
    lines = "\n".join([setup["options"]["install_requires"], *extras]).splitlines()
    declared = {canonicalize_name(Requirement(line).name) for line in lines if line}
    providers = packages_distributions()
    assert {
        name for name in imported_packages() if declared.isdisjoint(map(canonicalize_name, providers[name]))
    } == set()


def test_a_built_wheel_serves_on_the_native_kernels(tmp_path, tiny_model, client):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__"))
    build = [sys.executable, "-m", "build", "--outdir", tmp_path, source]
    sets = {} if WHOLE_PRODUCT else {"TPRANK_BUILD_PORTABLE_ONLY": "1"}  # the installation has compiled the others
    subprocess.run(build, env=os.environ | sets, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("tprank-*.tar.gz"))) as sdist:
        shipped = {name.rpartition("/csrc/")[2] for name in sdist.getnames()}
    assert {path.name for path in (ROOT / "tprank/kernels/csrc").iterdir()} <= shipped
    (wheel,) = tmp_path.glob("tprank-*-abi3-*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, wheel], check=True
    )

    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, tiny_model], cwd=tmp_path, env=environment, text=True
    )
    assert printed.splitlines() == [str(site / "tprank/__init__.py"), str(client.generate("a", max_tokens=5).token_ids)]
