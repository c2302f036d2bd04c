"""Servers on GPUs. Unlike the rest of the suite, these need ZeroMQ and mpirun."""

import numpy as np
import pytest
import torch

import tprank
from tests.models import oracle
from tests.tiny import make_checkpoint


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("llama", 2), ("mixtral", 3)])
def test_ranks_match_transformers(tmp_path, family, ranks):
    folder = make_checkpoint(tmp_path, family)
    with tprank.serve(folder, ranks=ranks, device="cuda", kv_cache_tokens=4096) as server, server.client() as client:
        transport = "none" if ranks == 1 else "nccl" if ranks <= torch.cuda.device_count() else "mpi"
        assert (client.info()["device"], client.info()["collectives"]) == ("cuda", transport)
        actual = np.concatenate([score.logprobs for score in client.score(oracle.PROMPTS)])
    oracle.assert_near(actual, oracle.scores(oracle.load(folder)))
