"""The engine with several steps in flight, over test_scheduler.py's fake model."""

import random

import pytest

from tests.engine.test_scheduler import OUTPUTS, check_accounts, make_engine, outcome, random_request, sampling, solo
from tprank.engine.sampler import SamplingParams
from tprank.engine.sequence import Limit
from tprank.engine.tasks.beam_search import BeamSearchTask
from tprank.engine.tasks.generate import GenerateTask
from tprank.errors import InvalidRequest


def pipeline(stages, *sizes, is_done=lambda: False, **options):
    """One stage has two steps in flight by asynchronous scheduling."""
    engine, model = make_engine(*sizes, stages=stages, async_scheduling=stages == 1, **options)
    engine._executor.is_done = is_done
    return engine, model


def turn(engine):
    updates = engine.step()
    for task, update in updates.items():
        OUTPUTS.setdefault(task, []).extend(update.outputs)
    return [update.error for update in updates.values() if update.error]


@pytest.mark.parametrize("seed", range(200))
def test_any_mix_of_requests_ends_with_solo_results_whatever_is_in_flight(seed):
    rng = random.Random(seed)
    blocks, windows = rng.choice([3, 6, 10, 20, 200]), rng.choice([(0,), (0,), (20,), (17, 0)])
    sizes = blocks, rng.choice([1, 3, 16, 64]), rng.choice([1, 2, 5, 64]), rng.random() < 0.6
    options = {"speculation": seed % 3 > 0, "windows": windows, "is_done": lambda: rng.random() < 0.2}
    states = rng.choice([5, 6, 40]) if windows == (0,) and seed % 2 else 0
    engine, _ = pipeline(rng.choice([2, 3, 7]) if seed < 100 else 1, *sizes, **options, states=states)
    unsent, tasks, cut_short = [random_request(rng, blocks) for _ in range(8)], {}, set()
    for _ in range(50_000):
        while unsent and (not engine.busy or rng.random() < 0.2):
            make = unsent.pop()
            engine.add(task := make())
            tasks[task] = make
        if not engine.busy:
            break
        assert not turn(engine)
        if (roll := rng.random()) < 0.006 and engine.running:
            victim = rng.choice(engine.running)
            numbers = [0] if isinstance(victim, GenerateTask) and roll < 0.004 else range(5)
            cut_short.update((victim, number) for number in numbers)
            engine.finish_choice(victim, 0) if len(numbers) == 1 else engine.remove(victim)
        check_accounts(engine)
    assert not engine.busy
    assert engine.stats()["kv_tokens_used"] == engine.stats()["states_used"] == 0
    for task, make in tasks.items():
        for number, (got, whole) in enumerate(zip(outcome(task), solo(make, windows, states), strict=True)):
            assert got == (whole[: len(got)] if (task, number) in cut_short else whole)


def test_choices_go_on_when_the_one_that_computes_their_logits_is_finished_in_flight():
    def make():
        return sampling([3] * 20, n=3, max_tokens=4, temperature=1.0)

    engine, _ = pipeline(2)
    engine.add(task := make())
    turn(engine)
    engine.finish_choice(task, 0)
    while engine.busy:
        turn(engine)
    assert outcome(task) == [[], *solo(make)[1:]]


@pytest.mark.parametrize("stages", [2, 4])
def test_one_long_prompt_fills_every_stage(stages):
    engine, model = pipeline(stages)
    engine.add(task := sampling([1] * 1024, max_tokens=1))
    in_flight = []
    while engine.busy:
        turn(engine)
        in_flight.append(len(engine._in_flight))
    assert [len(batch.tokens) for batch in model.batches] == [64] * 16
    assert min(in_flight[stages:-stages]) == stages
    assert outcome(task) == solo(lambda: sampling([1] * 1024, max_tokens=1))


@pytest.mark.parametrize(("stages", "streams"), [(2, 64), (3, 12), (4, 4)])
def test_streams_that_arrive_one_by_one_settle_into_an_even_step_for_each_stage(stages, streams):
    engine, model = pipeline(stages, 10_000)
    for client in range(streams):
        engine.add(sampling([1, 2], client, max_tokens=1000))
        turn(engine)
    for _ in range(100):
        turn(engine)
    assert {batch.sequences for batch in model.batches[-10:]} == {streams // stages}


def test_beams_share_their_steps():
    engine, model = pipeline(2)
    engine.add(BeamSearchTask("a", [3] * 10, SamplingParams(max_tokens=8, num_beams=4)))
    while engine.busy:
        turn(engine)
    assert [batch.sequences for batch in model.batches] == [1, *[4] * 7]


def test_a_task_that_outgrows_the_cache_fails_alone():
    engine, _ = make_engine(blocks=2)
    engine.add(large := sampling([1] * 20, max_tokens=100))
    large.limit = Limit(32, error := InvalidRequest("outgrown"))
    engine.add(small := sampling([2] * 3, "b", max_tokens=5))
    errors = []
    while engine.busy:
        errors += turn(engine)
    assert (errors, len(outcome(large)[0]), len(outcome(small)[0])) == ([error], 12, 5)
