"""A second step in flight on one stage. test_pipeline.py also runs its random mixes of requests so."""

import numpy as np
import pytest

from tests.engine.test_pipeline import pipeline, turn
from tests.engine.test_scheduler import VOCABULARY, outcome, sampling, solo
from tests.support import local_executor
from tprank.engine.sampler import SamplingParams
from tprank.engine.tasks.generate import GenerateTask


class Alternating:
    """A grammar of even and odd tokens in turn."""

    def __init__(self, parity=0):
        self.parity = parity

    def allowed(self):
        return np.arange(VOCABULARY) % 2 == self.parity

    def push(self, token):
        self.parity = 1 - token % 2
        return False

    def fork(self):
        return Alternating(self.parity)


def stream(prompt=(1, 2, 3), client="a", **params):
    return lambda: sampling(prompt, client, **{"max_tokens": 40, "temperature": 1.0} | params)


def run(engine):
    """For each step, whether another was in flight when it was collected."""
    overlapped = []
    while engine.busy:
        collects = bool(engine._in_flight)
        assert not turn(engine)
        overlapped += [bool(engine._in_flight)] * collects
    return overlapped


@pytest.mark.parametrize("params", [{}, {"repetition_penalty": 1.5, "logprobs": 2}, {"no_repeat_ngram_size": 3}])
def test_a_stream_always_has_its_next_step_in_flight_and_none_beyond_its_last(params):
    engine, model = pipeline(1)
    engine.add(task := stream(**params)())
    assert run(engine) == [True] * 39 + [False]
    assert (len(model.batches), outcome(task)) == (40, solo(stream(**params)))


def test_the_step_after_a_stop_token_is_dropped_and_leaves_nothing_in_the_prefix_cache():
    (whole,) = solo(stream([1] * 15))
    engine, model = pipeline(1)
    engine.add(task := stream([1] * 15, stop_ids=frozenset({whole[0].id}))())
    run(engine)
    assert (len(model.batches), outcome(task), engine.stats()["kv_tokens_cached"]) == (2, [whole[:1]], 0)


def test_a_block_that_ends_with_a_placeholder_is_cached_under_its_real_token():
    engine, _ = pipeline(1)
    engine.add(task := stream()())
    run(engine)
    again = stream([1, 2, 3, *(token.id for token in outcome(task)[0])])
    engine.add(task := again())
    run(engine)
    assert (task.cached_tokens, outcome(task)) == (32, solo(again))


@pytest.mark.parametrize("end", ["finish_choice", "remove"])
def test_a_stop_string_or_a_cancel_ends_a_sequence_that_is_in_flight_and_no_other(end):
    engine, _ = pipeline(1)
    for task in (tasks := [stream(seed=1)(), stream(client="b", seed=2)()]):
        engine.add(task)
    while len(outcome(tasks[0])[0]) < 5:
        turn(engine)
    assert [chunk.task for chunk, _ in engine._in_flight[0].chunks] == tasks
    engine.remove(tasks[0]) if end == "remove" else engine.finish_choice(tasks[0], 0)
    run(engine)
    assert [outcome(task) for task in tasks] == [[solo(stream(seed=1))[0][:5]], solo(stream(seed=2))]
    assert engine.stats()["kv_tokens_used"] == 0


def test_a_grammar_joins_steps_in_flight_and_is_in_every_step_until_it_ends():
    def guided():
        return GenerateTask("b", [4, 5], SamplingParams(10, temperature=1.0), guide=Alternating())

    engine, model = pipeline(1)
    engine.add(free := stream()())
    turn(engine), turn(engine)
    engine.add(task := guided())
    overlapped = run(engine)
    assert [batch.sequences for batch in model.batches] == [1] * 2 + [2] * 10 + [1] * 28
    assert all(overlapped[-28:-1])
    assert [token.id % 2 for token in outcome(task)[0]] == [0, 1] * 5
    assert (outcome(task), outcome(free)) == (solo(guided), solo(stream()))


def test_a_sequence_is_preempted_while_it_awaits_its_token():
    engine, _ = pipeline(1, 4)
    makers = [stream([client] * 10, client, seed=client) for client in range(3)]
    for task in (tasks := [make() for make in makers]):
        engine.add(task)
    assert sum(run(engine)) > 40
    assert engine.stats()["preemptions"] > 0
    assert [outcome(task) for task in tasks] == [solo(make) for make in makers]


@pytest.mark.parametrize("first_prompt", [10, 18, 20])
def test_a_choice_that_is_preempted_before_its_first_token_is_known_gets_that_token_once(first_prompt):
    engine, _ = pipeline(1, 5, 3)
    makers = [stream([1] * first_prompt, max_tokens=12), stream([2] * 10, "b", max_tokens=20)]
    makers.append(stream([3] * 16, "c", n=3, max_tokens=20))
    for task in (tasks := [make() for make in makers]):
        engine.add(task)
    run(engine)
    assert [outcome(task) for task in tasks] == [solo(make) for make in makers]


def test_a_sequence_whose_logits_are_not_finite_fails_alone():
    engine, model = pipeline(1)

    def poisoned(batch):
        logits = model(batch)
        logits[batch.positions[batch.logit_rows] == 50] = np.nan
        return logits

    engine._executor = local_executor(poisoned)
    engine._executor.is_done = lambda: False
    engine.add(doomed := stream([1] * 48, "b")())
    engine.add(task := stream()())
    errors = []
    while engine.busy:
        errors += turn(engine)
    assert ["not finite" in str(error) for error in errors] == [True]
    assert (len(outcome(doomed)[0]), outcome(task)) == (3, solo(stream()))


def test_speculation_takes_over_where_the_text_repeats():
    repeating = stream(max_tokens=60, logit_bias={0: 100})
    engine, model = pipeline(1, speculation=True)
    engine.add(task := repeating())
    run(engine)
    assert len(model.batches) < 25
    assert outcome(task) == solo(repeating)
