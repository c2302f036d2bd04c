"""A step's chunks as the flat arrays that the workers take."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from tprank.batch import Batch, Ints
from tprank.engine.scheduler import ScheduledChunk
from tprank.engine.sequence import FREED
from tprank.engine.states import StateManager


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
    return Batch(
        tokens=_ints(tokens),
        positions=_ints(positions),
        starts=_ints([0, *accumulate(chunk.length + len(chunk.draft) for chunk in chunks)]),
        block_tables=_padded(
            [table for group in zip(*(chunk.sequence.tables for chunk in chunks), strict=True) for table in group]
        ),
        copies=_ints(copies).reshape(-1, 2),
        logit_rows=_ints(logit_rows),
        token_types=_ints([kind for chunk in chunks for kind in chunk.sequence.types]),
        **_sources(chunks) if chunks[0].sequence.source else {},
    )


def with_states(batch: Batch, chunks: list[ScheduledChunk], states: StateManager) -> Batch:
    slots, saves = states.plan([(chunk.sequence, chunk.length, len(chunk.draft)) for chunk in chunks])
    copies = _ints(states.pool.take_copies()).reshape(-1, 2)
    return replace(batch, state_slots=_ints(slots), state_saves=_ints(saves), state_copies=copies)


def _sources(chunks: list[ScheduledChunk]) -> dict[str, Ints]:
    sequences = [chunk.sequence for chunk in chunks]
    return {
        "source_tables": _padded([sequence.source_blocks for sequence in sequences]),
        "source_lengths": _ints([chunk.task.prompt_tokens for chunk in chunks]),
        "source_tokens": _ints([token for sequence in sequences for token in sequence.to_encode]),
        "source_starts": _ints([0, *accumulate(len(sequence.to_encode) for sequence in sequences)]),
    }


def _padded(tables: list[list[int]]) -> Ints:
    width = max(map(len, tables), default=0)
    array = _ints([table + [0] * (width - len(table)) for table in tables]).reshape(len(tables), width)
    # Nobody reads the entries of freed blocks.
    return array.clip(0, out=array) if any(FREED in table for table in tables) else array


def _ints(values: object) -> Ints:
    return np.array(values, np.int32)
