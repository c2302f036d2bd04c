"""What a stage's first rank broadcasts, and passes to the next stage, as one flat array of integers."""

from dataclasses import fields
from enum import IntEnum

import msgpack
import numpy as np

from tprank.batch import BLOCK_TOKENS, Batch, Capacity, Ints, nothing


class Command(IntEnum):
    """A message's first integer."""

    STEP = 0
    TICK = 1
    STOP = 2
    METERS = 3
    DRAFT = 4  # a step of the draft model
    HEAD = 5  # the LM head, on the rows that a pipeline's last stage sent back
    PULSE = 6  # another stage is still at work


_FIELDS = len(fields(Batch))
_FLAT = -1

_FEW = 256
"""Up to so many values, Python is quicker than NumPy, whose code a step has flushed from the caches."""


def bare(command: Command) -> Ints:
    return np.array([command], np.int32)


def with_meters(meters: list[dict[str, float]]) -> Ints:
    data = msgpack.packb(meters)
    words = np.frombuffer(data + bytes(-len(data) % 4), np.int32)
    return np.concatenate([[Command.METERS, len(data)], words], dtype=np.int32)


def meters_of(message: Ints) -> list[dict[str, float]]:
    meters: list[dict[str, float]] = msgpack.unpackb(message[2:].tobytes()[: message[1]])
    return meters


def encode(batch: Batch, command: Command = Command.STEP) -> Ints:
    """The command, each field's rows and columns, then their values."""
    arrays = batch.arrays
    header = [command, *(size for array in arrays for size in (*array.shape, _FLAT)[:2])]
    return np.concatenate(
        [np.array(header, np.int32), *(array.ravel() for array in arrays if array.size)], dtype=np.int32
    )


def decode(message: Ints) -> Batch:
    start = 1 + 2 * _FIELDS
    sizes, arrays = message[1:start].tolist(), []
    for rows, columns in zip(sizes[::2], sizes[1::2], strict=True):
        if columns != _FLAT:
            arrays.append(message[start : start + rows * columns].reshape(rows, columns))
        else:
            arrays.append(message[start : start + rows] if rows else nothing())
        start += rows * abs(columns)
    return Batch(*arrays)


def check(batch: Batch, capacity: Capacity) -> None:
    """Raise ValueError for a batch that would index out of bounds: NumPy would take -1 for the last entry."""
    rows, (tables, width) = len(batch.tokens), batch.block_tables.shape
    if not 0 < rows <= capacity.max_batch_tokens or len(batch.logit_rows) > capacity.max_logit_rows:
        raise ValueError(f"a batch of {rows} rows, {len(batch.logit_rows)} with logits, doesn't fit {capacity}")
    starts, logit_rows = batch.starts.tolist(), batch.logit_rows.tolist()
    if not len(batch.positions) == starts[-1] == rows or tables != len(capacity.cache_groups) * batch.sequences:
        raise ValueError("a batch's arrays disagree about its rows or sequences")
    if starts[0] != 0 or starts != sorted(starts):
        raise ValueError("a batch's starts must ascend from 0")
    if logit_rows != sorted(set(logit_rows)):
        raise ValueError("a batch's logit_rows must ascend")
    limits = {
        "tokens": capacity.vocab_size,
        "positions": min(capacity.max_context, width * BLOCK_TOKENS),
        "block_tables": capacity.pool_blocks,
        "copies": capacity.pool_blocks,
        "logit_rows": rows,
        "adapters": capacity.adapters + 1,
    }
    if not capacity.cache_groups:  # an encoder
        limits["positions"] = capacity.max_context
    if tiles := capacity.tiles:
        limits |= {
            "tokens": capacity.vocab_size + tiles.kept * tiles.tokens,
            "encoder_slots": tiles.kept * tiles.tokens,
        }
    if capacity.max_source_tokens:
        _check_sources(batch, capacity)
        limits |= {"encoder_slots": capacity.kv_blocks * BLOCK_TOKENS, "source_tables": capacity.kv_blocks}
        if not capacity.audio:
            limits["encoder_values"] = capacity.vocab_size
    if len(batch.encoder_shapes):
        _check_encoder_inputs(batch, capacity)
    if slots := capacity.state_slots:
        if not len(batch.state_slots) == len(batch.state_saves) == rows:
            raise ValueError("each row of a recurrent model needs a state")
        limits |= {"state_slots": slots, "state_copies": slots}
    for name, limit in limits.items():
        if (array := getattr(batch, name)).size:
            low, high = _extremes(array)
            if low < 0 or high >= limit:
                raise ValueError(f"a batch's {name} must be from 0 to {limit - 1}, not {low} to {high}")


def _extremes(array: Ints) -> tuple[int, int]:
    if array.size > _FEW:
        return int(array.min()), int(array.max())
    values = array.ravel().tolist()
    return min(values), max(values)


def _check_encoder_inputs(batch: Batch, capacity: Capacity) -> None:
    """A source costs its tokens, or its audio's positions, which each give a row. A tile costs its squares."""
    values, tiles = int(batch.encoder_shapes.prod(1).sum()), capacity.tiles
    cost = values // (3 * tiles.side**2) if tiles else values
    if audio := capacity.audio:
        cost = values // (audio.frames * audio.mels) * audio.positions
    rows = cost * tiles.tokens if tiles else cost
    if cost > capacity.encoder_budget or (len(batch.encoder_values), len(batch.encoder_slots)) != (values, rows):
        raise ValueError(f"a batch's encoder inputs don't fit {capacity}")


def _check_sources(batch: Batch, capacity: Capacity) -> None:
    lengths, longest = batch.source_lengths, capacity.audio.positions if capacity.audio else capacity.max_context
    if not len(lengths) == len(batch.source_tables) == batch.sequences:
        raise ValueError("each of an encoder-decoder's sequences needs a source")
    if not 0 < lengths.min() <= lengths.max() <= min(longest, batch.source_tables.shape[1] * BLOCK_TOKENS):
        raise ValueError("a source must fit its block table and the context")
