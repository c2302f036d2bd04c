"""Whisper's timestamp tokens: which may come next, and the segments that they mark."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tprank.batch import Floats


class Span(NamedTuple):
    """A segment of a window. Its times count the encoder's positions."""

    start: int
    end: int
    tokens: list[int]


@dataclass(frozen=True)
class TimestampRules:
    """The vocabulary holds text up to `end_id`, then special tokens, and from `zero_id` a timestamp for each position.

    An answer is a row of segments, each of them a timestamp, some text, and a later timestamp.
    """

    end_id: int
    zero_id: int
    latest_start: int | None  # of the first segment

    def apply(self, scores: Floats, answer: list[int]) -> None:
        """Ban the tokens that can't follow the answer so far, as transformers does."""
        zero = self.zero_id
        others, times = scores[:zero], scores[zero:]
        others[-1] = -np.inf  # <|notimestamps|>
        if not answer:
            others[:] = -np.inf
            if self.latest_start is not None:
                times[self.latest_start + 1 :] = -np.inf
            return
        last = max(answer) - zero  # the first token is a timestamp, and they never fall
        if answer[-1] < zero:
            times[: last + 1] = -np.inf
        elif len(answer) == 1 or answer[-2] >= zero:  # a segment has just begun
            times[:] = -np.inf
        else:  # one has just ended
            others[: self.end_id] = times[:last] = -np.inf
        if _outweigh(times, float(others.max())):
            others[:] = -np.inf

    def spans(self, answer: list[int], positions: int) -> tuple[list[Span], int]:
        """The whole segments of an answer without its end token, and the position at which the next window starts.

        Text after the last whole segment was cut off by the window's end, and is left to the next.
        """
        zero = self.zero_id
        cuts = [index for index in range(1, len(answer)) if min(answer[index - 1], answer[index]) >= zero]
        if not cuts:
            last = max(answer) - zero
            return [Span(0, last if last > 0 else positions, answer)], positions
        is_finished = answer[-2] < zero <= answer[-1]
        bounds = [0, *cuts, len(answer)] if is_finished else [0, *cuts]
        spans = [
            Span(answer[start] - zero, answer[stop - 1] - zero, answer[start:stop]) for start, stop in pairwise(bounds)
        ]
        return spans, positions if is_finished else spans[-1].end


def _outweigh(scores: Floats, rival: float) -> bool:
    """Whether these tokens together are likelier than one with the rival's score."""
    peak = float(scores.max())
    if peak > rival or peak + math.log(len(scores)) <= rival or peak == -math.inf:
        return peak > rival
    return bool(np.exp(scores.astype(np.float64) - rival).sum() > 1)
