"""The end of a step: from rows of logits to tokens."""

import numpy as np

from tprank.backends.interface import Buffer
from tprank.batch import Capacity, Draw, Ints
from tprank.layers.context import TOKENS, BufferRows, ParallelContext
from tprank.parallel.partition import Partition


def sampler_buffers(capacity: Capacity) -> BufferRows:
    return BufferRows({(TOKENS, capacity.max_logit_rows): 1})


class Sampler:
    """Where every rank can read the LM head's logits, each samples some rows. Elsewhere rank 0 samples them all.

    `is_gathered` says that the model's output is those logits. A row's token doesn't depend on who samples it.
    """

    def __init__(self, ctx: ParallelContext, is_gathered: bool) -> None:
        self._ctx, self._vocab_size = ctx, ctx.capacity.vocab_size
        self._tokens = ctx.gathered[TOKENS, ctx.capacity.max_logit_rows]
        self._is_shared = is_gathered and ctx.collectives.shares_memory

    def __call__(self, rows: Buffer, words: Ints) -> Buffer:
        """[1, D]: a token for each of a batch's draws, on rank 0 only. The model's `rows` begin with their logits."""
        ctx, tokens, logits = self._ctx, self._tokens[:, : len(words)], rows[:, : self._vocab_size]
        if not len(words):
            return tokens
        draws = ctx.backend.stage(lambda: words.copy().view(np.float64).reshape(-1, len(Draw._fields)))
        if self._is_shared and len(draws) > 1:
            shares = Partition.by_shares(len(draws), ctx.shares, 1)
            mine = shares.of(ctx.rank)
            ctx.backend.sample(tokens[:, mine], logits, draws[mine])
            ctx.collectives.gather_to_first(tokens, shares)
        elif ctx.rank == 0:
            ctx.backend.sample(tokens, logits, draws)
        return tokens
