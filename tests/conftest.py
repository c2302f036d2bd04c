"""Fixtures for the whole suite. A server takes seconds to start, so tests that leave it unharmed share one."""

import gc
import os

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported, which transformers does.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

import tprank
from tests.models.encoders import make_encoder
from tests.pictures import make_vision_model
from tests.support import ANY_PORT, SMOLLM, WHISPER
from tests.tiny import make_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Keep the garbage collector from walking through torch and transformers again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))
    os.environ["TPRANK_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))
    os.environ["TPRANK_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("TPRANK_CONNECT", None)


@pytest.fixture
def state_dir(tmp_path, monkeypatch):
    """A state directory in which no other test's server is."""
    monkeypatch.setenv("TPRANK_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny-llama"), "llama", max_position_embeddings=8192)


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with tprank.serve(tiny_model, ranks=2, kv_cache_tokens=65536, http=ANY_PORT, quiet=True) as server:
        yield server


@pytest.fixture
def client(tiny_server):
    with tiny_server.client() as client:
        yield client


@pytest.fixture(scope="session")
def smollm_server():
    """A real model, in float32."""
    with tprank.serve(SMOLLM, ranks=2, weights="float32", http=ANY_PORT, quiet=True) as server:
        yield server


@pytest.fixture(scope="session")
def smollm(smollm_server):
    with smollm_server.client() as client:
        yield client


@pytest.fixture(scope="session")
def encoder_server(tmp_path_factory):
    with tprank.serve(make_encoder(tmp_path_factory.mktemp("bert")), ranks=2, http=ANY_PORT, quiet=True) as server:
        yield server


@pytest.fixture(scope="session")
def vision_server(tmp_path_factory):
    make_vision_model(folder := tmp_path_factory.mktemp("llava"), "llava")
    with tprank.serve(folder, ranks=2, kv_cache_tokens=16384, http=ANY_PORT, quiet=True) as server:
        yield server


@pytest.fixture(scope="session")
def whisper_server():
    with tprank.serve(WHISPER, ranks=2, kv_cache_tokens=32768, http=ANY_PORT, quiet=True) as server:
        yield server
