"""What rank 0 broadcasts, as one flat array of integers."""

from enum import IntEnum

import numpy as np

from tprank.batch import BLOCK_TOKENS, Batch, Capacity, Ints


class Command(IntEnum):
    """A message's first integer."""

    STEP = 0
    TICK = 1
    STOP = 2
    METERS = 3


def encode(batch: Batch) -> Ints:
    sizes = [len(batch.tokens), *batch.block_tables.shape, len(batch.copies), len(batch.logit_rows)]
    arrays = (batch.tokens, batch.positions, batch.starts, batch.block_tables, batch.copies, batch.logit_rows)
    return np.concatenate([[Command.STEP, *sizes], *(array.ravel() for array in arrays)], dtype=np.int32)


def decode(message: Ints) -> Batch:
    rows, sequences, width, copies, wanted = message[1:6].tolist()
    parts, start = [], 6
    for size in (rows, rows, sequences + 1, sequences * width, 2 * copies, wanted):
        parts.append(message[start : start + size])
        start += size
    tokens, positions, starts, tables, pairs, logit_rows = parts
    return Batch(tokens, positions, starts, tables.reshape(sequences, width), pairs.reshape(copies, 2), logit_rows)


def check(batch: Batch, capacity: Capacity) -> None:
    """Raise ValueError for a batch that would index out of bounds: NumPy would take -1 for the last entry."""
    rows, (sequences, width) = len(batch.tokens), batch.block_tables.shape
    if not 0 < rows <= capacity.max_batch_tokens or len(batch.logit_rows) > capacity.max_logit_rows:
        raise ValueError(f"a batch of {rows} rows, {len(batch.logit_rows)} with logits, doesn't fit {capacity}")
    if len(batch.positions) != rows or len(batch.starts) != sequences + 1 or batch.starts[-1] != rows:
        raise ValueError("a batch's arrays disagree about its rows or sequences")
    if batch.starts[0] != 0 or (batch.starts[1:] < batch.starts[:-1]).any():
        raise ValueError("a batch's starts must ascend from 0")
    if (batch.logit_rows[1:] <= batch.logit_rows[:-1]).any():
        raise ValueError("a batch's logit_rows must ascend")
    limits = {
        "tokens": capacity.vocab_size,
        "positions": min(capacity.max_context, width * BLOCK_TOKENS),
        "block_tables": capacity.kv_blocks,
        "copies": capacity.kv_blocks,
        "logit_rows": rows,
    }
    for name, limit in limits.items():
        array = getattr(batch, name)
        if array.size and not 0 <= array.min() <= array.max() < limit:
            raise ValueError(f"a batch's {name} must be from 0 to {limit - 1}, not {array.min()} to {array.max()}")
