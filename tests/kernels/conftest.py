import numpy as np
import pytest

from tprank.kernels import _native

SETS = _native.instruction_sets()


@pytest.fixture(params=SETS)
def kernels(request):
    yield SETS[request.param]
    _native.set_threads(1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
