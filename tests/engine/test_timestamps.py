"""Whisper's timestamp rules and segments, against transformers' own."""

import numpy as np
import torch
from transformers import GenerationConfig, WhisperForConditionalGeneration, WhisperTimeStampLogitsProcessor

from tprank.engine.timestamps import TimestampRules

END, ZERO, POSITIONS = 6, 10, 30
RULES = TimestampRules(END, ZERO, latest_start=5)


def walks(count):
    """Each step of some answers to random scores: the answer so far, the scores, and what the rules leave of them."""
    random = np.random.default_rng(0)
    for _ in range(count):
        answer = []
        while END not in answer and len(answer) < 12:
            scores = random.normal(0, 1, ZERO + POSITIONS + 1).astype(np.float32)
            scores[ZERO:] -= random.uniform(0, 4)
            RULES.apply(left := scores.copy(), answer)
            yield answer, scores, left
            answer = [*answer, int(left.argmax())]


def test_the_rules_ban_what_transformers_bans():
    config = GenerationConfig(eos_token_id=END, no_timestamps_token_id=ZERO - 1, max_initial_timestamp_index=5)
    theirs = WhisperTimeStampLogitsProcessor(config, begin_index=1)
    for answer, scores, left in walks(100):
        assert left.tolist() == theirs(torch.tensor([[END + 1, *answer]]), torch.tensor(scores[None]))[0].tolist()


def test_an_answer_has_the_segments_and_the_next_start_that_transformers_finds():
    three = [ZERO + 1, 0, ZERO + 4, ZERO + 4, 1, 2, ZERO + 9, ZERO + 11, 3, ZERO + 20]
    answers = [three, [*three, ZERO + 20], *(answer for answer, _, _ in walks(100) if answer)]
    for answer in answers:
        segments, frame = WhisperForConditionalGeneration._retrieve_segment(
            *(torch.tensor(answer), [None], [0], ZERO, [2 * POSITIONS], 1, 0.5, 2, 0, 0, False, torch.zeros(1, 1))
        )
        spans, position = RULES.spans(answer, POSITIONS)
        assert [span[:2] for span in spans] == [(segment["start"], segment["end"]) for segment in segments]
        assert all(a.tokens == b["tokens"].tolist()[: len(a.tokens)] for a, b in zip(spans, segments, strict=True))
        assert 2 * position == frame
    assert {len(RULES.spans(answer, POSITIONS)[0]) for answer in answers} >= {1, 2, 3}
