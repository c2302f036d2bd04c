from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import pytest

from tprank.batch import Batch, Capacity
from tprank.worker import messages

CAPACITY = Capacity(vocab_size=10, max_context=20, kv_blocks=4, max_batch_tokens=3, max_logit_rows=2)
ARRAYS = ([9, 0, 1], [18, 19, 0], [0, 2, 3], [[1, 2], [3, 0]], [[0, 2]], [1, 2])
BATCH = Batch(*(np.array(array, np.int32) for array in ARRAYS))


def test_a_batch_survives_its_broadcast():
    messages.check(BATCH, CAPACITY)
    forms = ([[3], [2]], [1, 2], [], [[7, 8, 9]], [0])  # each further field has one of them
    arrays = (*ARRAYS, *islice(cycle(forms), len(vars(BATCH)) - len(ARRAYS)))
    batch = Batch(*(np.array(array, np.int32) for array in arrays))
    assert tuple(array.tolist() for array in vars(messages.decode(messages.encode(batch))).values()) == arrays


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("tokens", [10, 0, 1]),
        ("tokens", [-1, 0, 1]),
        ("tokens", [1, 1, 1, 1]),
        ("positions", [19, 20, 0]),
        ("starts", [0, 4, 3]),
        ("block_tables", [[1, 4], [3, 0]]),
        ("block_tables", [[1], [3]]),
        ("copies", [[-1, 2]]),
        ("logit_rows", [1, 3]),
        ("logit_rows", [2, 1]),
        ("logit_rows", [0, 1, 2]),
    ],
)
def test_a_batch_beyond_the_capacity_is_refused(name, values):
    with pytest.raises(ValueError, match="a batch"):
        messages.check(replace(BATCH, **{name: np.array(values, np.int32)}), CAPACITY)
