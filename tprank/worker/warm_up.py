"""The steps that the ranks run before they serve."""

from dataclasses import replace

import numpy as np

from tprank.batch import Batch, Capacity
from tprank.models.runtime.model_runner import ModelRunner


def first_tokens(capacity: Capacity, width: int, rows: int = 1, logit_rows: int = 1) -> Batch:
    """So many sequences that all begin with token 0, in the same blocks. `width` is that of a later stage's input."""
    zeros, starts = np.zeros(rows, np.int32), np.arange(rows + 1, dtype=np.int32)
    tables = np.arange(len(capacity.cache_groups), dtype=np.int32).repeat(rows)[:, None]
    batch = Batch(zeros, zeros, starts, tables, np.zeros((0, 2), np.int32), starts[rows - logit_rows : rows])
    if capacity.max_source_tokens:
        batch = replace(batch, source_tables=zeros[:, None], source_lengths=zeros + 1)
    if capacity.max_source_tokens and not capacity.audio:  # a whole window would take long
        batch = batch.with_encoder_inputs([(zeros[None, None, :1], zeros[:1])])
    hidden = np.tile(np.sin(np.arange(width, dtype=np.float32)).view(np.int32), (rows, 1))
    return replace(batch, hidden=hidden, state_slots=zeros, state_saves=zeros - 1)


def compile_and_record(runner: ModelRunner, width: int, buckets: tuple[int, ...]) -> bool:
    """Run a step of each size twice, so that no request waits for a compiler, and say if all gave the same bits.

    The first run of a size computes it and records it, and the second replays it. The largest sizes go first, and the
    others reuse their memory.
    """
    capacity, results = runner.capacity, set()
    most = capacity.max_batch_tokens
    unrecorded = [factor * 2**power for power in range(most.bit_length()) for factor in (2, 3)]  # they take other tiles
    sizes = {min(rows, most) for rows in (*buckets, *(rows for rows in unrecorded if rows > max(buckets)))}
    for rows in sorted(sizes, reverse=True):
        decoded = min(rows, capacity.max_logit_rows)
        for batch in (first_tokens(capacity, width, rows), first_tokens(capacity, width, decoded, decoded)):
            results |= {runner.run(batch)[-1:].tobytes() for _ in range(2)}
    return len(results) == 1
