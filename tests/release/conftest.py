"""A server for each kind of model, each started in another of the released ways."""

import shutil
import sys

import pytest

import tprank

from . import checkpoints
from .harness import LAUNCH, PATIENCE, STORED, environment, running


@pytest.fixture(scope="package", autouse=True)
def folder(tmp_path_factory):
    """Holds the models, the state directory and the hub's cache."""
    folder = tmp_path_factory.mktemp("release")
    checkpoints.write_decoder(folder / "hub")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TPRANK_CONNECT", "TPRANK_API_KEY"):
            patch.delenv(name, raising=False)
        for name, value in environment(folder).items():
            patch.setenv(name, value)
        yield folder


@pytest.fixture(scope="package")
def decoder(folder):
    """The endpoint file of the deployment `pinned`, the only one in the state directory. It has 0.1.0's stored keys."""
    keys = shutil.copyfile(STORED / "0.1.0/keys.json", folder / "keys.json")
    keys.chmod(0o600)
    flags = ["-n", 2, "--threads", 1, "--name", "pinned", "--key-file", keys, "--max-requests", 64]
    flags += ["--max-batch-tokens", 128, "--kv-cache-tokens", 8192, "--http", "127.0.0.1:0"]
    with running(LAUNCH / "serve.sh", checkpoints.DECODER, *flags, "--served-model-name", "served") as process:
        with tprank.Client("pinned") as client:
            client.wait_ready(timeout=PATIENCE)
        yield folder / "state/pinned.json"
    assert process.returncode == 0


@pytest.fixture(scope="package")
def encoder(folder):
    """A private `tprank.Server`, whose gateway has the key `chosen`."""
    model = checkpoints.write_encoder(folder / "encoder")
    options = {"tensor_parallel_size": 1, "max_context": 64, "no_auth": True, "quiet": True}
    with tprank.serve(model=model, http="127.0.0.1:0", api_key="chosen", **options) as server:
        yield server


@pytest.fixture(scope="package")
def vision_model(folder):
    """The endpoint file of a server under a bare mpirun, on the portable kernels."""
    model, endpoint_file = checkpoints.write_vision_model(folder / "vision"), folder / "vision.json"
    command = [sys.executable, "-m", "tprank", "serve", model, "--launcher=external", "--endpoint-file", endpoint_file]
    with (
        running("mpirun", "-n", 1, *command, TPRANK_INSTRUCTION_SET="portable") as process,
        tprank.Client(endpoint_file) as client,
    ):
        client.wait_ready(PATIENCE)
        yield endpoint_file
        client.shutdown()
        assert process.wait(PATIENCE) == 0
