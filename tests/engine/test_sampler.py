"""The sampler against transformers' logits processors."""

import itertools

import numpy as np
import pytest
import torch
import transformers as hf

from tprank.batch import Draw
from tprank.engine.sampler import HostOutputs, Logprobs, Reducer, RowNeed, Sample, SamplingParams, noise, penalise
from tprank.errors import InvalidRequest, TprankError
from tprank.kernels import dispatch

REDUCER = Reducer(dispatch.rounder())


def reduced(scores, what):
    (result,) = REDUCER.reduce(HostOutputs(scores[None], REDUCER.kernels), [RowNeed(slice(0, 1), what)])
    if isinstance(result, TprankError):
        raise result
    return result.tokens[0]


def next_token(scores, tokens, prompt_length, choice, params):
    return reduced(scores, Sample(params, tokens, prompt_length, len(tokens) - prompt_length, choice, (), [None]))


def logits(spread, size=50_000, seed=0):
    return (np.random.default_rng(seed).normal(size=size) * spread).astype(np.float32)


def reference_distribution(scores, temperature, top_k, top_p, min_p):
    processors = [hf.TemperatureLogitsWarper(temperature)]
    processors += [hf.TopKLogitsWarper(top_k)] if top_k else []
    processors += [hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)]
    return hf.LogitsProcessorList(processors)(None, torch.tensor(scores).double()[None])[0].softmax(-1).numpy()


@pytest.mark.parametrize("spread", [0.3, 3, 8])
@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.7])
def test_the_distribution_is_that_of_transformers(spread, temperature):
    """Each token is drawn by the random numbers of its own stretch of transformers' cumulative distribution.

    Float32 moves the nucleus's edge by about 1e-7 of the mass, and ties scores that differ by as little. With this seed
    no token that matters lies so near the edge, or so near the last one inside it.
    """
    scores, tokens = logits(spread, seed=23), np.empty(64, np.float32)
    uniforms = np.array([0, *np.random.default_rng(0).random(62), 1 - 2**-53])
    for top_k, top_p, min_p in itertools.product([0, 1, 40], [1.0, 0.999, 0.9, 0.3], [0.0, 0.05]):
        draws = np.array([Draw(0, temperature, top_k, top_p, min_p, uniform) for uniform in uniforms])
        REDUCER.kernels.sample(tokens, scores[None], draws)
        for edge in [top_p - 5e-7, top_p + 5e-7] if top_p < 1 else [top_p]:
            expected, ids = reference_distribution(scores, temperature, top_k, edge, min_p), tokens.astype(int)
            ends = expected.cumsum()[ids]
            assert expected[ids].all(), (top_k, edge, min_p)
            assert np.maximum(uniforms - ends, ends - expected[ids] - uniforms).max() < 5e-6, (top_k, edge, min_p)


@pytest.mark.parametrize("vary", ["seed", "choice", "position"])
def test_draws_follow_the_distribution(vary):
    scores, draws = logits(1.5, size=30), 6000
    expected = reference_distribution(scores, 0.8, 20, 0.95, 0.0) * draws
    counts = np.zeros(30)
    for draw in range(draws):
        seed, choice, position = (draw if vary == name else 0 for name in ("seed", "choice", "position"))
        params = SamplingParams(1, temperature=0.8, top_k=20, top_p=0.95, seed=seed)
        counts[next_token(scores, range(position), 0, choice, params).id] += 1
    kept = expected > 0
    assert not counts[~kept].any()
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < 45  # chi-squared, at most 19 degrees: p < 0.001


def test_noise_is_fixed_for_good():
    """A change here would change every seeded answer, and break a stream resumed across an upgrade."""
    assert [noise(0, 0, 0), noise(-1, 2, 3)] == [0.156742553465558, 0.3291642934676716]


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-45},
        {"temperature": 5e-324},
        {"temperature": 1, "top_p": 1e-9},
        {"temperature": 1, "min_p": 1.0},
    ],
)
def test_extreme_parameters_give_the_likeliest_token(extreme):
    scores = logits(3)
    assert {next_token(scores, [0], 1, 0, SamplingParams(1, seed=seed, **extreme)).id for seed in range(20)} == {
        scores.argmax()
    }


def test_a_huge_temperature_still_respects_bans():
    params = {"temperature": 1e300, "min_tokens": 1, "stop_ids": frozenset({0, 1})}
    assert {next_token(logits(3, 4), [0], 1, 0, SamplingParams(1, seed=s, **params)).id for s in range(50)} == {2, 3}


@pytest.mark.parametrize("size", [1, 2, 3, 5, 70])
def test_penalties_are_those_of_transformers(size):
    for seed in range(20):
        scores = logits(2, 8, seed)
        tokens = np.random.default_rng(seed).integers(0, 4, size=3 * seed + 1).tolist()
        processors = [
            hf.SequenceBiasLogitsProcessor([[[2], 1.5]]),
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.NoRepeatNGramLogitsProcessor(size),
            hf.MinNewTokensLengthLogitsProcessor(1, 10, [7]),
        ]
        expected = hf.LogitsProcessorList(processors)(torch.tensor([tokens]), torch.tensor(scores)[None])[0]
        params = SamplingParams(
            99, 10, logit_bias={2: 1.5}, repetition_penalty=1.3, no_repeat_ngram_size=size, stop_ids=frozenset({7})
        )
        assert penalise(scores, tokens, 1, params).tolist() == expected.tolist()


def test_presence_and_frequency_count_only_the_output():
    params = SamplingParams(9, presence_penalty=1.0, frequency_penalty=0.25)
    assert penalise(np.zeros(4, np.float32), [0, 0, 1, 2, 2], 2, params).tolist() == [0, -1.25, -1.5, 0]


def test_banning_every_token_is_an_error():
    with pytest.raises(InvalidRequest, match="bans every token"):
        next_token(logits(1, 3), [0, 1, 2], 1, 0, SamplingParams(9, no_repeat_ngram_size=1))


def test_ties_go_to_the_lowest_id():
    scores = np.array([1, 3, 2, 3, 2], np.float32)
    assert [token for token, _ in reduced(scores, Logprobs([0], 3)).alternatives] == [1, 3, 2]
    assert next_token(scores, [0], 1, 0, SamplingParams(1)).id == 1
