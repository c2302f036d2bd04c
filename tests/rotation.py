"""Cross products of test cases, thinned by rotation. `tests/run.sh --all` runs them whole.

The rotation is deterministic, and every value of every axis appears in it.
"""

import os
from itertools import product

WHOLE_PRODUCT = os.environ.get("TPRANK_TEST_ALL") == "1"


def in_turn(cases, *axes):
    """Tuples of a case and a value of each axis. Each case takes the next value of each axis."""
    cases, axes = list(cases), [list(axis) for axis in axes]
    assert all(len(axis) <= len(cases) for axis in axes), "too few cases to give every value a turn"
    if WHOLE_PRODUCT:
        return list(product(cases, *axes))
    return [(case, *(axis[index % len(axis)] for axis in axes)) for index, case in enumerate(cases)]


def turns(cases, values):
    """For each case, the list of the values that fall to it."""
    pairs = in_turn(cases, values)
    return {case: [value for other, value in pairs if other == case] for case in cases}


def every(stride, values, turn):
    """One in each `stride` of the values. Callers with successive `turn`s take all of them between them."""
    return values if WHOLE_PRODUCT else values[turn % stride :: stride]
