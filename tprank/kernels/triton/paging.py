"""A step's rows in the paged KV cache, as one array of integers that the kernels read.

The array goes to the device in one copy, and nothing else about a step's sequences is a kernel's argument. A CUDA graph
can therefore replay any step that has no more rows than it was recorded with.

    header   the number of rows, the number of work items, and where those begin
    rows     each one's position, reach, slot, and where its block table begins
    items    attention's work: each one's first row, first query, end of queries, and split
    tables   the sequences' block tables
"""

import numpy as np
import triton.language as tl

from tprank.batch import BLOCK_TOKENS, Indices, Ints
from tprank.kernels.triton.common import blocks

PAGE = tl.constexpr(BLOCK_TOKENS)

SEGMENT, SPLITS = tl.constexpr(512), tl.constexpr(16)
"""Key position p belongs to split p // SEGMENT % SPLITS. Each split is summed apart, so a long context fills a GPU."""

RECORD = tl.constexpr(4)
"""The integers in the header, in a row and in a work item."""

ROW_COUNT, ITEM_COUNT, FIRST_ITEM = (tl.constexpr(field) for field in range(3))
POSITION, REACH, SLOT, TABLE = (tl.constexpr(field) for field in range(4))
FIRST_ROW, FIRST_QUERY, END_QUERY, SPLIT = (tl.constexpr(field) for field in range(4))


def pack(items: Ints, positions: Ints, reach: Ints, sequences: Ints, slots: Ints, tables: Ints) -> Ints:
    first_item = RECORD.value * (1 + len(positions))
    table_starts = first_item + items.size + sequences * tables.shape[1]
    rows = np.array([positions, reach, slots, table_starts]).T
    header = [len(positions), len(items), first_item, 0]
    return np.concatenate([header, rows.ravel(), items.ravel(), tables.ravel()], dtype=np.int32)


def most_without_tables(rows: int, readers: int, tile_queries: int) -> int:
    """The most integers that `pack` makes of so many rows, besides their block tables."""
    items_a_row = SPLITS.value * blocks(readers, tile_queries)
    return int(RECORD.value * (1 + rows * (1 + items_a_row)))


def work_items(reach: Ints, sequences: Ints, window: int, readers: int, tile_queries: int) -> Ints:
    """An item for each tile of a sequence's queries, and for each split of the keys that they see.

    Query q of a sequence is reader q % readers of one KV head, in the sequence's row q // readers.
    """
    rows = np.bincount(sequences)
    queries = rows * readers
    owners, places = _numbered(-(-queries // tile_queries))
    first_rows, starts = (rows.cumsum() - rows)[owners], places * tile_queries
    ends = np.minimum(starts + tile_queries, queries[owners])

    oldest = np.maximum(0, reach[first_rows + starts // readers] + 1 - window) if window else np.zeros_like(starts)
    first_segments = oldest // SEGMENT.value
    last_segments = reach[first_rows + (ends - 1) // readers] // SEGMENT.value
    tiles, places = _numbered(np.minimum(last_segments + 1 - first_segments, SPLITS.value))
    splits = (first_segments[tiles] + places) % SPLITS.value
    return np.array([first_rows[tiles], starts[tiles], ends[tiles], splits], np.int32).T


def _numbered(counts: Indices) -> tuple[Ints, Ints]:
    """For groups of so many members: each member's group, and its place there."""
    groups = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return groups, np.arange(len(groups), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[groups]
