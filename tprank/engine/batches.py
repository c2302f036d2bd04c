"""A step's spans as the flat arrays that the workers take."""

from itertools import accumulate

import numpy as np

from tprank.batch import Batch, Ints
from tprank.engine.scheduler import Span


def batch_of(spans: list[Span], copies: list[tuple[int, int]]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    for span in spans:
        sequence = span.sequence
        end = sequence.computed + span.length
        tokens += sequence.tokens[sequence.computed : end]
        tokens += span.draft
        positions += range(sequence.computed, end + len(span.draft))
        logit_rows += range(len(tokens) - span.logit_rows, len(tokens))
    return Batch(
        tokens=_ints(tokens),
        positions=_ints(positions),
        starts=_ints([0, *accumulate(span.length + len(span.draft) for span in spans)]),
        block_tables=_padded([span.sequence.blocks for span in spans]),
        copies=_ints(copies).reshape(-1, 2),
        logit_rows=_ints(logit_rows),
        **_sources(spans) if spans[0].sequence.source else {},
    )


def _sources(spans: list[Span]) -> dict[str, Ints]:
    sequences = [span.sequence for span in spans]
    return {
        "source_tables": _padded([sequence.source_blocks for sequence in sequences]),
        "source_lengths": _ints([span.task.prompt_tokens for span in spans]),
        "source_tokens": _ints([token for sequence in sequences for token in sequence.to_encode]),
        "source_starts": _ints([0, *accumulate(len(sequence.to_encode) for sequence in sequences)]),
    }


def _padded(tables: list[list[int]]) -> Ints:
    array = np.zeros((len(tables), max(map(len, tables))), np.int32)
    for row, table in zip(array, tables, strict=True):
        row[: len(table)] = table
    return array


def _ints(values: object) -> Ints:
    return np.array(values, np.int32)
