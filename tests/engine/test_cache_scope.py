"""Nothing that one scope has cached spares another any work."""

import numpy as np
import pytest

from tests.engine.test_scheduler import VOCABULARY, finish, make_engine, outcome, sampling
from tests.support import local_executor
from tprank.batch import Capacity, TileCapacity
from tprank.engine.engine import Engine
from tprank.engine.sampler import SamplingParams
from tprank.engine.sequence import Source, Tile
from tprank.engine.tasks.beam_search import BeamSearchTask

SCOPES = (b"ann", b"bob", b"ann", b"bob")


def served(engine, task, scope):
    task.set_scope(scope)
    engine.add(task)
    finish(engine)
    return task


def blank_engine(**limits):
    capacity = Capacity(VOCABULARY, 1000, 100, 256, 128, **limits)
    executor = local_executor(lambda batch: np.zeros((len(batch.logit_rows), VOCABULARY), np.float32))
    return Engine(executor, capacity, prefix_cache=True, speculation=False)


@pytest.mark.parametrize("model", [{}, {"windows": (17, 0)}, {"states": 20}], ids=["attention", "window", "recurrent"])
def test_a_prompt_is_found_only_in_its_own_scope(model):
    engine, _ = make_engine(**model)
    tasks = [served(engine, sampling([3] * 50, max_tokens=4), scope) for scope in SCOPES]
    assert [task.cached_tokens for task in tasks] == [0, 0, 48, 48]
    assert [outcome(task) for task in tasks] == [outcome(tasks[0])] * 4


def test_what_beams_write_stays_in_their_scope():
    engine, _ = make_engine()
    search = served(engine, BeamSearchTask("a", [3] * 5, SamplingParams(max_tokens=40, num_beams=2)), b"ann")
    text = [3] * 5 + [token.id for token in outcome(search)[0]]
    found = [served(engine, sampling(text, max_tokens=1), scope).cached_tokens for scope in (b"", b"bob", b"ann")]
    assert found == [0, 0, 32]


def test_a_source_is_found_only_in_its_own_scope():
    engine = blank_engine(max_source_tokens=256)
    tasks = [served(engine, sampling([0], max_tokens=2).given(source=Source((3,) * 20)), scope) for scope in SCOPES]
    assert [task.cached_tokens for task in tasks] == [0, 0, 20, 20]


def test_an_image_is_encoded_once_for_each_scope():
    engine, encoded = blank_engine(tiles=TileCapacity(8, 2, 0, kept=4, a_step=1)), []
    tile = Tile(b"photo", np.zeros((3, 8, 8), np.uint8), np.zeros((3, 256), np.float32), 2)
    for scope in SCOPES:
        served(engine, sampling([0, 0, 1], max_tokens=1).given(tiles=((0, tile),)), scope)
        encoded.append(engine.stats()["tiles_encoded"])
    assert encoded == [1, 2, 2, 2]
