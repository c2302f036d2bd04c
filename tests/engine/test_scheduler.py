"""The engine over a fake model whose logits hash what it reads from a simulated cache, so any wrong block shows."""

import random
import zlib
from collections import Counter
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import pytest

from tests.support import local_executor
from tprank.backends.device import CPU
from tprank.batch import BLOCK_TOKENS, Capacity
from tprank.engine.engine import Engine
from tprank.engine.kv_cache import blocks_for
from tprank.engine.sampler import SamplingParams
from tprank.engine.sequence import FREED
from tprank.engine.tasks.beam_search import BeamSearchTask
from tprank.engine.tasks.generate import GenerateTask
from tprank.engine.tasks.score import ScoreTask
from tprank.errors import TprankError

VOCABULARY = 12
OUTPUTS = WeakKeyDictionary()


class FakeModel:
    def __init__(self, capacity):
        self.capacity = capacity
        self.cache = np.full((capacity.pool_blocks, BLOCK_TOKENS), -1, np.int64)
        self.states = [-1] * capacity.state_slots
        self.batches = []

    def __call__(self, batch):
        assert 0 < len(batch.tokens) <= self.capacity.max_batch_tokens
        assert len(batch.logit_rows) <= self.capacity.max_logit_rows
        self.batches.append(batch)
        for source, destination in batch.copies:
            self.cache[destination] = self.cache[source]
        seen, slots = [b""] * len(batch.logit_rows), set()
        for group, window in enumerate(self.capacity.cache_groups):
            tables = np.repeat(batch.tables_of(group), np.diff(batch.starts), axis=0)
            blocks = tables[np.arange(len(tables)), batch.positions // BLOCK_TOKENS]
            slots |= set(zip(blocks, batch.positions % BLOCK_TOKENS, strict=True))
            assert len(slots) == (group + 1) * len(blocks), "a slot written twice"
            self.cache[blocks, batch.positions % BLOCK_TOKENS] = (batch.tokens * 10_000 + batch.positions) * 10 + group
            for index, row in enumerate(batch.logit_rows):
                end = batch.positions[row] + 1
                seen[index] += self.cache[tables[row]].reshape(-1)[max(0, end - (window or end)) : end].tobytes()
        if self.states:
            states = self._recur(batch)
            seen = [read + states[row].to_bytes(4) for read, row in zip(seen, batch.logit_rows, strict=True)]
        logits = np.empty((len(seen), VOCABULARY), np.float32)
        for out, read in zip(logits, seen, strict=True):
            out[:] = np.random.default_rng(zlib.crc32(read)).normal(size=VOCABULARY)
        return logits

    def _recur(self, batch):
        """Each row's recurrent state, which hashes all tokens so far."""
        for source, destination in batch.state_copies:
            self.states[destination] = self.states[source]
        saves = batch.state_saves[batch.state_saves >= 0].tolist()
        assert len({*saves, *batch.state_slots}) == len(saves) + len(batch.starts) - 1, "a state written twice"
        after = []
        for token, position, slot, save in zip(
            batch.tokens, batch.positions, batch.state_slots, batch.state_saves, strict=True
        ):
            after.append(zlib.crc32(token.tobytes(), self.states[slot] if position else 0))
            self.states[slot] = self.states[slot if save < 0 else save] = after[-1]
        return after


def make_engine(
    blocks=1000, tokens=256, rows=128, prefix_cache=True, speculation=False, windows=(0,), states=0, **fields
):
    capacity = Capacity(
        VOCABULARY, 10_000, blocks, tokens, min(rows, tokens), cache_groups=windows, state_slots=states, **fields
    )
    capacity = replace(capacity, prefill_beside_streams=CPU.budgets.prefill_beside_streams)
    model = FakeModel(capacity)
    return Engine(local_executor(model), capacity, prefix_cache, speculation), model


def sampling(prompt, client="a", resume=(), **params):
    task = GenerateTask(client, list(prompt), SamplingParams(**params), list(resume))
    task.take_outputs()
    return task


def step(engine, meanwhile=lambda: None):
    """Each updated task's error. Its outputs are kept for `outcome`."""
    engine.submit()
    meanwhile()
    updates = engine.collect()
    for task, update in updates.items():
        OUTPUTS.setdefault(task, []).extend(update.outputs)
    return {task: update.error for task, update in updates.items()}


def finish(engine):
    for _ in range(20_000):
        if not engine.busy:
            return
        assert not any(step(engine).values())
    pytest.fail("a request never ended")


def outcome(task):
    answers = [[] for _ in range(1 if isinstance(task, ScoreTask) else task.params.n)]
    for output in OUTPUTS.get(task, ()):
        answers[output.number] += output.tokens
    return answers


def solo(make, windows=(0,), states=0):
    """With full attention in the engine's books, so that it frees nothing, whatever the model's windows."""
    engine, model = make_engine(prefix_cache=False, windows=(0,) * len(windows), states=states and 1000)
    model.capacity = replace(model.capacity, cache_groups=windows)
    engine.add(task := make())
    finish(engine)
    return outcome(task)


def random_request(rng, blocks):
    """What makes a random task that fits the cache alone. Prompts come from a few stems, so they share prefixes."""
    while True:
        stem = random.Random(rng.randrange(3)).choices(range(VOCABULARY), k=80)
        prompt = stem[: rng.choice([1, 15, 16, 17, 32, 33, 48, rng.randint(1, 80)])] + [
            rng.randrange(VOCABULARY)
        ] * rng.randrange(2)
        new, kind, client = rng.randint(1, 40), rng.choice("sssbbc"), rng.randrange(3)
        beams = rng.randint(2, 4) if kind == "b" else 1
        shared = (len(prompt) - 1) // BLOCK_TOKENS
        if shared + beams * (blocks_for(len(prompt) + new) - shared) <= blocks:
            break
    if kind == "c":
        targets = rng.choices(range(VOCABULARY), k=new)
        return lambda: ScoreTask(client, prompt, targets)
    common = {"max_tokens": new, "logprobs": 0, "stop_ids": frozenset(rng.sample(range(VOCABULARY), rng.randrange(2)))}
    if kind == "b":
        return lambda: BeamSearchTask(client, prompt, SamplingParams(num_beams=beams, n=2, **common))
    n, seed = rng.choice([1, 1, 2, 5]), rng.randrange(100)
    bias = rng.choice([{}, {0: 4}, {0: 6}])  # a favourite token makes repeats, and so guesses that are often right
    return lambda: sampling(prompt, client, n=n, seed=seed, temperature=1.0, logit_bias=bias, **common)


def check_accounts(engine):
    held = Counter()
    for task in engine.scheduler.running:
        for sequence in task.sequences:
            assert len(set(sequence.blocks)) == len(sequence.blocks)
            held.update(sequence.blocks)
    pool = engine.pool
    assert held == Counter(pool.holders)
    assert sorted([*held, *pool._free, *pool._idle]) == list(range(pool._untouched)), "a block is lost or in two places"


@pytest.mark.parametrize("seed", range(280))
def test_any_mix_of_requests_ends_with_solo_results_and_no_block_lost(seed):
    rng = random.Random(seed)
    blocks = rng.choice([3, 6, 10, 20, 200])
    sizes = rng.choice([1, 3, 16, 64]), rng.choice([1, 2, 5, 64])
    windows = rng.choice([(1,), (20,), (17, 0), (0, 16, 33)]) if 150 <= seed < 200 else (0,)
    states = rng.choice([5, 5, 6, 9, 40]) if seed >= 200 else 0
    engine, _ = make_engine(blocks, *sizes, rng.random() < 0.6, seed % 3 > 0, windows, states=states)
    unsent = [random_request(rng, blocks) for _ in range(10)]
    tasks = {}
    for _ in range(20_000):
        while unsent and (not engine.busy or rng.random() < 0.3):
            make = unsent.pop()
            engine.add(task := make())
            tasks[task] = make
        if not engine.busy:
            break
        assert not any(step(engine).values())
        if rng.random() < 0.01:
            engine.remove(victim := rng.choice(list(tasks)))
            if len(tasks) > 1:
                del tasks[victim]
            else:
                engine.add(again := tasks[victim]())
                tasks = {again: tasks[victim]}
        check_accounts(engine)
    assert not engine.busy
    assert engine.stats()["kv_tokens_used"] == engine.stats()["states_used"] == 0
    for task, make in tasks.items():
        assert outcome(task) == solo(make, windows, states)


@pytest.mark.parametrize("windows", [(128,), (128, 0)])
@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("prompt", [20, 1000])
def test_a_sliding_window_frees_what_it_has_passed(windows, beams, prompt):
    def make():
        params = SamplingParams(max_tokens=8 * 128 - prompt, num_beams=beams, logprobs=0)
        tokens = random.Random(0).choices(range(VOCABULARY), k=prompt)
        return BeamSearchTask("a", tokens, params) if beams > 1 else sampling(tokens, **vars(params))

    (engine, _), expected = make_engine(windows=windows), solo(make, windows)
    for cached in (0, (prompt - 1) // BLOCK_TOKENS * BLOCK_TOKENS):
        engine.add(task := make())
        while engine.busy:
            step(engine)
            held = {block for sequence in task.sequences for block in sequence.tables[0]} - {FREED}
            assert len(held) * BLOCK_TOKENS <= 1.3 * 128 * len(task.sequences)
        assert (task.cached_tokens, outcome(task)) == (cached, expected)


def test_requests_that_fit_only_alone_are_preempted_and_unchanged():
    makers = [lambda first=first: sampling([first] * 20, max_tokens=40, logprobs=0) for first in range(2)]
    engine, _ = make_engine(blocks=5)
    tasks = [make() for make in makers]
    for task in tasks:
        engine.add(task)
    finish(engine)
    assert engine.stats()["preemptions"] > 0
    assert [outcome(task) for task in tasks] == [solo(make) for make in makers]


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_choices_share_one_prefill(max_tokens):
    engine, _ = make_engine(prefix_cache=False)
    engine.add(sampling([3] * 100, n=8, max_tokens=max_tokens, temperature=1.0))
    finish(engine)
    assert engine.stats()["tokens_computed"] == 100 + 8 * (max_tokens - 1)


def test_beams_share_their_prompts_blocks():
    engine, model = make_engine(prefix_cache=False)
    engine.add(BeamSearchTask("a", [3] * 164, SamplingParams(max_tokens=8, num_beams=4)))
    most = 0
    while engine.busy:
        step(engine)
        most = max(most, len(engine.pool.holders))
    assert most <= 10 + 4
    assert any(len(batch.copies) for batch in model.batches)
    assert engine.stats()["tokens_computed"] == 164 + 4 * 7


@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 0), (17, 16), (64, 48), (65, 64)])
def test_a_repeat_reuses_whole_blocks_but_computes_its_last_token(length, cached):
    engine, _ = make_engine()
    for expected in (0, cached):
        engine.add(task := sampling([5] * length, max_tokens=3, logprobs=0))
        finish(engine)
        assert task.cached_tokens == expected
        assert outcome(task) == solo(lambda: sampling([5] * length, max_tokens=3, logprobs=0))


def test_a_block_is_found_only_behind_the_same_prefix():
    engine, _ = make_engine()
    for first in (1, 2):
        engine.add(task := sampling([first] * 16 + [7] * 33, max_tokens=1))
        finish(engine)
        assert task.cached_tokens == 0


def test_a_cancelled_prefill_caches_only_what_it_wrote():
    def make():
        return sampling([4] * 100, max_tokens=3, logprobs=0)

    engine, _ = make_engine(tokens=40)
    engine.add(cancelled := make())
    step(engine)
    engine.remove(cancelled)
    engine.add(task := make())
    finish(engine)
    assert task.cached_tokens == 32
    assert outcome(task) == solo(make)


def test_the_least_recently_used_prefix_is_evicted():
    engine, _ = make_engine(blocks=6)
    hits = []
    for first in (1, 2, 1, 3, 1, 2):
        engine.add(task := sampling([first] * 33, max_tokens=1))
        finish(engine)
        hits.append(task.cached_tokens)
    assert hits == [0, 0, 32, 0, 32, 16]


@pytest.mark.parametrize("blocks", [12, 10_000])
def test_a_long_list_does_not_starve_another_client(blocks):
    engine, _ = make_engine(blocks, rows=8)
    for _ in range(500):
        engine.add(sampling([1] * 20, "list", max_tokens=20))
    for _ in range(5):
        step(engine)
    engine.add(single := sampling([2] * 20, "single", max_tokens=5))
    while single.sequences:
        step(engine)
    assert engine.stats()["waiting"] > 480


@pytest.mark.parametrize(("is_streamed", "most"), [(True, 1 + CPU.budgets.prefill_beside_streams), (False, 256)])
def test_a_long_prompt_neither_stalls_a_stream_nor_holds_up_a_short_prompt(is_streamed, most):
    engine, model = make_engine()
    engine.add(stream := sampling([1], "stream", max_tokens=1000))
    stream.is_streamed = is_streamed
    step(engine)
    engine.add(long := sampling([2] * 2000, "long", max_tokens=1))
    step(engine)
    engine.add(short := sampling([3] * 20, "short", max_tokens=1))
    step(engine)
    assert not short.sequences
    while long.sequences:
        step(engine)
    assert len(outcome(stream)[0]) == len(model.batches)
    assert max(len(batch.tokens) for batch in model.batches) == most


def test_resumed_choices_go_on_as_if_never_broken():
    params = {"n": 3, "max_tokens": 30, "temperature": 1.0, "seed": 9, "logprobs": 0, "frequency_penalty": 0.5}
    whole = solo(lambda: sampling([1] * 40, **params))
    cuts = [7, 0, 30]
    resume = [[token.id for token in choice[:cut]] for choice, cut in zip(whole, cuts, strict=True)]
    rest = solo(lambda: sampling([1] * 40, resume=resume, **params))
    assert rest == [choice[cut:] for choice, cut in zip(whole, cuts, strict=True)]


@pytest.mark.parametrize("seed", range(60))
def test_tasks_may_come_and_go_between_submit_and_collect(seed):
    rng = random.Random(seed)
    blocks = rng.choice([6, 20, 200])
    engine, _ = make_engine(blocks, rng.choice([3, 16, 64]), rng.choice([2, 64]), speculation=True)
    makers = [random_request(rng, blocks) for _ in range(12)]
    engine.add(first := makers[0]())
    tasks, cut_short = [first], set()

    def meanwhile():
        if len(tasks) < len(makers):
            tasks.append(makers[len(tasks)]())
            engine.add(tasks[-1])
        if (roll := rng.random()) < 0.05:
            victim = rng.choice(engine.running)
            numbers = [0] if isinstance(victim, GenerateTask) and roll < 0.03 else range(5)
            cut_short.update((victim, number) for number in numbers)
            engine.finish_choice(victim, 0) if len(numbers) == 1 else engine.remove(victim)

    while engine.busy:
        assert not any(step(engine, meanwhile).values())
        check_accounts(engine)
    assert engine.stats()["kv_tokens_used"] == 0
    for task, make in zip(tasks, makers, strict=False):
        for number, (got, whole) in enumerate(zip(outcome(task), solo(make), strict=True)):
            assert got == (whole[: len(got)] if (task, number) in cut_short else whole)


def test_logits_that_are_not_numbers_fail_only_their_own_request():
    engine, model = make_engine()

    def poisoned(batch):
        logits = model(batch)
        logits[batch.tokens[batch.logit_rows] == 11] = np.nan
        return logits

    engine._executor = local_executor(poisoned)
    engine.add(bad := sampling([11], max_tokens=3))
    engine.add(good := sampling([2], max_tokens=1))
    outcomes = step(engine)
    assert isinstance(outcomes[bad], TprankError)
    assert outcomes[good] is None
    assert engine.stats()["kv_tokens_used"] == 0


def repetitive(client="a", bias=6.5):
    return sampling([0, 1] * 10, client, max_tokens=200, temperature=1.0, logprobs=0, logit_bias={0: bias})


def test_guesses_save_steps_and_change_nothing():
    engine, _ = make_engine(speculation=True)
    engine.add(task := repetitive())
    finish(engine)
    stats = engine.stats()
    assert outcome(task) == solo(repetitive)
    assert stats["steps"] + stats["tokens_accepted"] == 200
    assert stats["tokens_drafted"] > stats["tokens_accepted"] > 100


def test_guessing_backs_off_where_it_fails_and_under_load():
    for tasks in ([repetitive(bias=0.0)], [repetitive(client) for client in range(16)]):
        engine, _ = make_engine(speculation=True)
        for task in tasks:
            engine.add(task)
        finish(engine)
        assert engine.stats()["tokens_drafted"] < 20


def test_a_long_score_gets_logit_rows_beside_a_list_of_short_ones():
    engine, model = make_engine()
    engine.add(long := ScoreTask("long", [1], [2] * 200))
    for _ in range(3000):
        engine.add(ScoreTask("list", [1], [3] * 8))
    while long.sequences:
        step(engine)
    assert len(model.batches) <= 5


def test_a_newcomer_gets_into_a_cache_that_a_list_has_overfilled():
    engine, model = make_engine(blocks=128)
    for _ in range(128):
        engine.add(sampling([1] * 10, "list", max_tokens=120))
    while not engine.stats()["preemptions"]:
        step(engine)
    before = len(model.batches)
    engine.add(single := sampling([2] * 40, "single", max_tokens=2))
    while single.sequences:
        step(engine)
    assert len(model.batches) - before <= 4
    assert single.cached_tokens == 0
