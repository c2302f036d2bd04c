"""A step's chunks as the flat arrays that the workers take."""

from array import array
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tprank.batch import BLOCK_TOKENS, Batch, Ints
from tprank.engine.scheduler import ScheduledChunk
from tprank.engine.sequence import BlockTable
from tprank.engine.states import StateManager

TABLE_STEP = 16
"""Block tables are padded to a multiple of this width, so that one recording of a step serves for long."""


def batch_of(chunks: list[ScheduledChunk], copies: list[tuple[int, int]]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    for chunk in chunks:
        sequence = chunk.sequence
        end = sequence.computed + chunk.length
        tokens += sequence.tokens[sequence.computed : end]
        tokens += chunk.draft
        positions += range(sequence.computed, end + len(chunk.draft))
        logit_rows += range(len(tokens) - chunk.logit_rows, len(tokens))
    batch = Batch(
        tokens=_ints(tokens),
        positions=_ints(positions),
        starts=_ints([0, *accumulate(chunk.length + len(chunk.draft) for chunk in chunks)]),
        block_tables=_padded(
            [table for group in zip(*(chunk.sequence.tables for chunk in chunks), strict=True) for table in group]
        ),
        copies=_ints(copies).reshape(-1, 2),
        logit_rows=_ints(logit_rows),
        token_types=_ints([kind for chunk in chunks for kind in chunk.sequence.types]),
    )
    if any(adapters := [chunk.sequence.adapter for chunk in chunks]):
        batch = replace(batch, adapters=np.repeat(_ints(adapters), np.diff(batch.starts)))
    return _with_sources(batch, chunks) if chunks[0].sequence.source else batch


def with_states(batch: Batch, chunks: list[ScheduledChunk], states: StateManager) -> Batch:
    slots, saves = states.plan([(chunk.sequence, chunk.length, len(chunk.draft)) for chunk in chunks])
    copies = _ints(states.pool.take_copies()).reshape(-1, 2)
    return replace(batch, state_slots=_ints(slots), state_saves=_ints(saves), state_copies=copies)


def _with_sources(batch: Batch, chunks: list[ScheduledChunk]) -> Batch:
    tables = _padded([array("i", chunk.sequence.source_blocks) for chunk in chunks])
    inputs = []
    for chunk, table in zip(chunks, tables, strict=True):
        if (source := chunk.sequence.source) and chunk.sequence.to_encode:
            blocks, offsets = np.divmod(np.arange(source.cost, dtype=np.int32), BLOCK_TOKENS)
            inputs.append((source.values(), table[blocks] * BLOCK_TOKENS + offsets))
    lengths = _ints([source.cost for chunk in chunks if (source := chunk.sequence.source)])
    return replace(batch, source_tables=tables, source_lengths=lengths).with_encoder_inputs(inputs)


def _padded(tables: list[BlockTable]) -> Ints:
    width = -(-max(map(len, tables), default=0) // TABLE_STEP) * TABLE_STEP
    joined = b"".join([table.tobytes().ljust(4 * width, b"\0") for table in tables])
    return np.maximum(np.frombuffer(joined, np.int32), 0).reshape(len(tables), width)  # nobody reads a freed entry


def _ints(values: object) -> Ints:
    return np.array(values, np.int32)
