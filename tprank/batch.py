"""One step's work: the data-only boundary between the engine on rank 0 and the worker on every rank."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 16
"""Tokens in one block of the KV cache."""

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Capacity:
    """What the workers can take. The engine builds no batch beyond it."""

    vocab_size: int
    max_context: int
    kv_blocks: int
    max_batch_tokens: int
    max_logit_rows: int


@dataclass(frozen=True)
class Batch:
    """T rows of S sequences. It is self-contained, so workers keep no request state.

    A sequence's rows have consecutive positions. Every earlier position is in the cache already, and position p lives
    in block `block_tables[sequence, p // BLOCK_TOKENS]`. Sequences may share blocks that they only read.
    """

    tokens: Ints  # [T]
    positions: Ints  # [T]
    starts: Ints  # [S + 1]: sequence i owns rows starts[i]:starts[i + 1]
    block_tables: Ints  # [S, longest table], padded with zeros
    copies: Ints  # [C, 2]: (source, destination) blocks, copied in order before the forward
    logit_rows: Ints  # [L], ascending: the rows whose logits rank 0 wants; may be empty
