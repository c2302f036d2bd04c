"""The sampler for logits that stay on a GPU. Tokens are drawn there, and only the rows that need more come to the host.

Where a token is drawn follows from its own request and position, never from its batch, since the two round differently.
"""

import numpy as np

from tprank.batch import DeviceLogits, Draw, Outputs
from tprank.engine.logits import LogitKernels, bounded, log_softmax, not_finite
from tprank.engine.sampler import (
    Allowed,
    Results,
    RowNeed,
    RowResult,
    Sample,
    Token,
    describe,
    next_token,
    noise,
    reduce_rows,
    verified_tokens,
)
from tprank.errors import TprankError


def reduce_outputs(logits: Outputs, needs: list[RowNeed], kernels: LogitKernels, vocab_size: int | None) -> Results:
    """What `reduce_rows` gives, wherever the rows are."""
    if isinstance(logits, np.ndarray):
        return reduce_rows(logits, needs, kernels, vocab_size)
    vocab_size = vocab_size or logits.shape[1]
    draws = [_draws(rows.start, what, vocab_size) if isinstance(what, Sample) else [] for rows, what in needs]
    tokens = iter(logits.draw([draw for own in draws for draw in own], vocab_size) if any(draws) else ())
    results: Results = []
    for (rows, what), own in zip(needs, draws, strict=True):
        drawn = {draw.row: next(tokens) for draw in own}
        if not isinstance(what, Sample):
            results += reduce_rows(logits[rows], [RowNeed(slice(None), what)], kernels, vocab_size)
            continue
        try:
            results.append(RowResult(_sample(logits, rows.start, what, drawn, kernels, vocab_size)))
        except TprankError as error:
            results.append(error)
    return results


def _draws(first_row: int, need: Sample, vocab_size: int) -> list[Draw]:
    """A draw for each of the need's rows whose logits are sampled as they are."""
    params, length = need.params, len(need.tokens) - need.prompt_length
    temperature, top_k = bounded(params.temperature) if params.temperature else 0.0, min(params.top_k, vocab_size)
    return [
        Draw(
            *(first_row + index, temperature, top_k, params.top_p, params.min_p),
            noise(params.seed, need.choice, length + index) if temperature else 0.0,
        )
        for index, mask in enumerate(need.masks)
        if mask is None and not params.adjusts_logits(length + index)
    ]


def _sample(
    logits: DeviceLogits, first_row: int, need: Sample, drawn: dict[int, int], kernels: LogitKernels, vocab_size: int
) -> list[Token]:
    params = need.params

    def token_at(index: int, history: list[int], mask: Allowed | None) -> Token:
        row = first_row + index
        token = drawn.get(row)
        if token == -1:
            raise not_finite()
        if token is not None and params.logprobs is None:
            return Token(token)
        (values,) = logits[row : row + 1, :vocab_size]
        if token is None:
            return next_token(values, history, need.prompt_length, need.choice, params, mask, kernels)
        return describe(token, log_softmax(values, kernels), params.logprobs or 0, kernels)

    return verified_tokens(need, token_at)
