"""A draft model in the engine. One that equals the target guesses right exactly when its cache is kept rightly."""

import random
from dataclasses import replace

import pytest

from tests.engine.test_scheduler import (
    VOCABULARY,
    FakeModel,
    check_accounts,
    finish,
    outcome,
    random_request,
    sampling,
    solo,
    step,
)
from tests.support import local_executor
from tprank.batch import Capacity
from tprank.engine.engine import Engine
from tprank.engine.sampler import HostOutputs, Reducer
from tprank.engine.speculation.costs import StepCosts
from tprank.engine.speculation.draft_model import DraftModel
from tprank.engine.tasks.generate import GenerateTask
from tprank.kernels import dispatch


@pytest.fixture(autouse=True)
def _no_ngrams(monkeypatch):
    monkeypatch.setattr(GenerateTask, "draft", lambda *_: [])


def make_engine(blocks=1000, tokens=256, windows=(0,), alter=lambda logits: logits, note=lambda batch: None, **limits):
    capacity = Capacity(VOCABULARY, 10_000, blocks, tokens, tokens, cache_groups=windows)
    draft = FakeModel(replace(capacity, kv_blocks=capacity.pool_blocks, max_logit_rows=8, **limits))
    reducer = Reducer(dispatch.rounder())

    def run(batch, needs):
        note(batch)
        return reducer.reduce(HostOutputs(alter(draft(batch)), reducer.kernels), needs)

    model = DraftModel(run, draft.capacity, StepCosts(0.05))
    model.costs.row = 2 / 7  # as on a processor whose steps are bound by arithmetic
    return Engine(local_executor(FakeModel(capacity)), capacity, True, True, model), draft


def story(client="a", prompt=(1,) * 20, **params):
    return sampling(prompt, client, **{"max_tokens": 300, "temperature": 0.8, "logprobs": 0} | params)


def test_the_cache_of_a_draft_model_with_windows_grows_from_one_end():
    tables = []
    engine, draft = make_engine(windows=(17, 0), note=lambda batch: tables.append(batch.block_tables))
    engine.add(story(max_tokens=10))
    finish(engine)
    assert 0 < max(table.max() for table in tables) < 20 < draft.capacity.kv_blocks


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_requests_keeps_its_results_and_a_true_copy_is_never_wrong(seed):
    rng = random.Random(seed)
    blocks, windows = rng.choice([6, 10, 200]), rng.choice([(0,), (0,), (17, 0)])
    engine, _ = make_engine(blocks, rng.choice([3, 16, 64]), windows)
    tasks = {}
    for make in [random_request(rng, blocks) for _ in range(8)]:
        engine.add(task := make())
        tasks[task] = make
        while engine.busy and rng.random() < 0.95:
            assert not any(step(engine).values())
            check_accounts(engine)
    finish(engine)
    assert all(outcome(task) == solo(make, windows) for task, make in tasks.items())
    stats = engine.stats()
    stoppable = sum(task.params.n for task in tasks if isinstance(task, GenerateTask) and task.params.stop_ids)
    assert 0 <= stats["tokens_drafted"] - stats["tokens_accepted"] <= stoppable  # no row follows a stop token
    assert stats["kv_tokens_used"] == 0


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_right_guesses_grow_longer(temperature):
    engine, _ = make_engine()
    engine.add(task := story(temperature=temperature))
    finish(engine)
    assert outcome(task) == solo(lambda: story(temperature=temperature))
    assert engine.stats()["steps"] < 100


@pytest.mark.parametrize("alter", [lambda logits: -9 * logits, lambda logits: logits * float("nan")])
def test_a_useless_draft_model_changes_nothing_and_is_seldom_asked(alter):
    engine, draft = make_engine(alter=alter)
    engine.add(task := story())
    finish(engine)
    assert outcome(task) == solo(story)
    assert len(draft.batches) < 100


def test_under_load_the_draft_model_does_not_run():
    engine, draft = make_engine()
    for client in range(16):
        engine.add(story(client, [1] * 10, max_tokens=30))
    finish(engine)
    assert not draft.batches


def test_a_prompt_that_the_draft_model_has_read_is_not_read_again():
    engine, draft = make_engine(tokens=64)
    for most in (400, 40):
        engine.add(story(prompt=[2] * 320, max_tokens=20))
        finish(engine)
        assert most - 80 < sum(len(batch.tokens) for batch in draft.batches) <= most
        draft.batches.clear()


def test_what_the_draft_model_has_read_for_one_scope_is_read_again_for_another():
    engine, draft = make_engine(blocks=1)  # so that every request gets the same block
    starts = []
    for scope in (b"ann", b"ann", b"bob"):
        task = story(prompt=[2] * 10, max_tokens=5)
        task.set_scope(scope)
        engine.add(task)
        finish(engine)
        starts.append(draft.batches[0].positions[0])
        draft.batches.clear()
    assert starts == [0, 10, 0]


def test_guessing_ends_with_the_draft_models_context():
    engine, draft = make_engine(max_context=50)
    engine.add(task := story())
    finish(engine)
    assert outcome(task) == solo(story)
    assert max(batch.positions.max() for batch in draft.batches) in range(44, 50)


@pytest.mark.parametrize(("row", "draft"), [(0.03, 0.4), (0.3, 0.1)])
def test_costs_follow_the_timed_steps_and_not_the_estimate_or_an_interruption(row, draft):
    costs = StepCosts(0.25)
    for nth in range(300):
        rows = 1 + nth * 7 % 5
        costs.note_target(rows, 0.05 * (1 + row * (rows - 1)) + 30 * (nth == 150))
        costs.note_draft(0.05 * draft)
    assert (costs.row, costs.draft) == pytest.approx((row, draft), abs=0.02)


def test_a_draft_model_that_was_slow_for_a_while_is_tried_again():
    costs = StepCosts(0.1)
    costs.note_target(1, 0.05)
    for _ in range(50):
        costs.note_draft(1)
    assert costs.draft > 1
    for _ in range(1000):
        costs.note_target(1, 0.05)
    assert costs.draft < 0.3
