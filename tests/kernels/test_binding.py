"""The binding refuses whatever would take a kernel outside its arrays."""

import threading

import numpy as np
import pytest

from tprank.batch import Draw
from tprank.errors import StartupError
from tprank.kernels import _native, dispatch
from tprank.kernels.interface import Activation, ExpertRouting, QuantisedPanels, ScaledPages

KERNELS = _native.instruction_sets()["portable"]


def floats(*shape):
    return np.zeros(shape, np.float32)


def ints(values):
    return np.array(values, np.int32)


def draw(**changes):
    return np.array([Draw(1, 1.0, 3, 0.9, 0.1, 0.5)._replace(**changes)])


def octets(*shape):
    return np.zeros(shape, np.uint8)


def halves(*shape):
    return np.zeros(shape, np.float16)


def words(*shape):
    return np.zeros(shape, np.uint32)


NIBBLES = QuantisedPanels(words(2, 2, 4, 16), halves(2, 2, 16), zeros=octets(2, 2, 16), order=ints(range(40)))
SMALL, GRIDS, BFLOAT16 = np.zeros((2, 2, 16), np.int8), np.zeros((2, 2, 16), np.int16), np.zeros((2, 1, 16), np.uint16)
ROTATED = QuantisedPanels(NIBBLES.codes, BFLOAT16, 4, grids=GRIDS, rotated=True)
WRONG_PANELS = [
    *(NIBBLES._replace(codes=words(*shape)) for shape in [(2, 1, 4, 16), (2, 2, 4, 8), (2, 2, 7, 16), (2, 2, 8, 16)]),
    NIBBLES._replace(scales=halves(2, 1, 16)),
    NIBBLES._replace(scales=octets(2, 2, 16)),
    NIBBLES._replace(zeros=octets(1, 2, 16)),
    NIBBLES._replace(span=0),
    NIBBLES._replace(span=2),
    NIBBLES._replace(order=ints(range(1, 41))),
    NIBBLES._replace(order=ints(range(39))),
    NIBBLES._replace(minima=NIBBLES.scales),
    NIBBLES._replace(zeros=None, minima=floats(2, 2, 16)),
    NIBBLES._replace(sub_scales=SMALL[:1]),
    NIBBLES._replace(sub_minima=SMALL),
    NIBBLES._replace(codes=words(2, 2, 6, 16), zeros=None, sub_scales=SMALL),
    NIBBLES._replace(grids=GRIDS),
    ROTATED._replace(grids=None),
    ROTATED._replace(grids=GRIDS[:1]),
    ROTATED._replace(span=3),
    ROTATED._replace(scales=halves(2, 1, 16)),
    ROTATED._replace(order=NIBBLES.order),
    NIBBLES[:-1],
]
PAIRS = np.zeros((2, 20, 16), np.uint16)
CACHE = [floats(2, 3, 4, 16), floats(2, 3, 16, 16)]
STATE_ROWS = [ints([0, 1]), ints([2, 2]), ints([-1, 0])]
SCANNED = [floats(2, 8), floats(2, 8), floats(2, 15), floats(2, 3), floats(2, 3), floats(3, 5)]
SPARSE = [floats(2, 17), floats(2, 32), floats(1, 3, 16, 16), ints([0, 31]), ints([0, 0]), ints([[2, 0]]), 0]
VALID = {
    "select_positions": [*SPARSE, floats(2, 2)],
    "attend_selected": [floats(2, 32), floats(2, 17), *SPARSE[1:], 1.0, floats(1, 2, 16, 16), floats(1, 2, 16, 16)],
    "matmul": [floats(2, 20), floats(2, 5), floats(2, 5, 16), floats(32), 0, False],
    "matmul_bfloat16": [floats(2, 20), floats(2, 5), np.zeros((2, 3, 16), np.uint32), True, floats(32), 0, False],
    "matmul_quantised": [floats(2, 20), floats(2, 40), NIBBLES, floats(32), 0, False],
    "matmul_float8": [floats(2, 20), floats(2, 40), PAIRS, floats(2, 2, 16), 1, True, floats(32), 0, False],
    "route": [floats(2, 3), ints([[0] * 3] * 2), floats(2, 8), floats(8), True, True, 1.0, 4, 2, floats(8)],
    "weighted_sum": [floats(2, 6), floats(6, 6), floats(2, 3), floats(2, 6)],
    "quantise": [octets(3, 64), np.zeros((3, 1), np.uint16), np.zeros((3, 2), np.int16), floats(3, 64)],
    "hadamard": [floats(2, 64), floats(2, 64), False],
    "norm": [floats(2, 6), floats(2, 6), floats(3), floats(3), 1e-5, True],
    "pack": [floats(2, 5, 16), floats(3, 5), ints([0, 31, 7])],
    "compress": [np.zeros((2, 4, 16), np.uint32), ints([[0, 0]] * 3), ints([[0, 0]])],
    "look_up": [floats(2, 40), ints([0, 33]), ROTATED, 2, 32],
    "log_softmax": [floats(9), floats(9)],
    "top_k": [ints([0, 0]), floats(2)],
    "scale_add": [floats(2, 6), floats(2, 6), 2.0, floats(2, 6)],
    "sample": [floats(1), floats(2, 1025), draw()],
    "take_rows": [floats(2, 6), floats(3, 6), ints([2, 0])],
    "gate": [floats(2, 6), floats(2, 6), floats(2, 6), 0],
    "convolve": [floats(2, 6), floats(2, 6), floats(4, 6), floats(6), 0, floats(3, 3, 6), *STATE_ROWS],
    "scan": [floats(2, 15), *SCANNED, 2, 1, floats(3, 3, 4, 5), *STATE_ROWS],
    "rotation": [floats(2, 4), ints([0, 1]), floats(2), 1.0],
    "rotate_and_store": [floats(2, 24), floats(2, 4), ints([0, 47]), *CACHE],
    "attend": [floats(2, 16), floats(2, 16), *CACHE, ints([0, 31]), ints([0, 0]), ints([[2, 0]]), 2, 0, 1.0, 0],
}
WRONG = [
    ("matmul", 0, floats(3, 20)),
    ("matmul", 0, floats(2, 33)),
    ("matmul", 0, floats(2, 40)[:, ::2]),
    ("matmul", 0, np.broadcast_to(floats(20), (2, 20))),
    ("matmul", 1, floats(2, 6)),
    ("matmul", 2, floats(2, 5, 8)),
    ("matmul", 2, floats(4, 5, 16)[::2]),
    ("matmul", 3, floats(20)),
    ("matmul", 4, len(Activation)),
    ("matmul", 5, True),
    ("matmul_bfloat16", 1, floats(2, 7)),
    ("matmul_bfloat16", 2, np.zeros((2, 3, 16), np.uint16)),
    ("matmul_bfloat16", 2, np.zeros((2, 3, 8), np.uint32)),
    ("matmul_bfloat16", 2, (np.zeros((2, 3, 16), np.uint32), ints([[0, 0]] * 3), ints([[0, 0]]))),
    ("matmul_quantised", 0, floats(2, 33)),
    ("matmul_quantised", 1, floats(2, 0)),
    ("matmul_quantised", 1, floats(2, 65)),
    ("matmul_float8", 2, PAIRS[:, 1:].copy()),
    ("matmul_float8", 3, floats(2, 1, 16)),
    ("matmul_float8", 3, halves(2, 2, 16)),
    ("matmul_float8", 4, 3),
    ("route", 1, ints([[0] * 2] * 2)),
    ("route", 2, floats(1, 8)),
    ("route", 3, floats(7)),
    ("route", 7, 3),
    ("route", 7, 8),
    ("route", 8, 0),
    ("route", 8, 1),
    ("route", 9, floats(7)),
    ("weighted_sum", 1, floats(5, 6)),
    ("weighted_sum", 1, floats(6, 5)),
    ("weighted_sum", 3, floats(1, 6)),
    ("norm", 0, floats(1, 6)),
    ("norm", 2, floats(0)),
    ("norm", 3, floats(2)),
    ("pack", 0, floats(2, 4, 16)),
    ("pack", 0, floats(2, 5, 8)),
    ("pack", 1, halves(3, 5)),
    ("pack", 2, ints([0, 32, 7])),
    ("pack", 2, ints([0, -1, 7])),
    ("pack", 2, ints([0, 1])),
    ("compress", 0, np.zeros((2, 6, 16), np.uint32)),
    ("compress", 0, np.zeros((2, 4, 8), np.uint32)),
    ("compress", 1, ints([[0, 0]] * 2)),
    ("compress", 2, ints([[0]])),
    ("look_up", 0, floats(2, 65)),
    ("look_up", 1, ints([0])),
    ("look_up", 3, -1),
    ("look_up", 4, 33),
    *((name, 2, panels) for name in ("matmul_quantised", "look_up") for panels in WRONG_PANELS),
    ("quantise", 0, octets(2, 64)),
    ("quantise", 1, np.zeros((3, 2), np.uint16)),
    ("quantise", 2, np.zeros((3, 1), np.int16)),
    ("quantise", 2, None),
    ("quantise", 3, floats(3, 65)),
    ("hadamard", 0, floats(2, 128)),
    ("hadamard", 1, floats(1, 64)),
    ("log_softmax", 0, floats(8)),
    ("top_k", 0, ints([0, 0, 0])),
    ("scale_add", 0, floats(2, 5)),
    ("scale_add", 3, floats(1, 6)),
    ("sample", 0, floats(2)),
    ("sample", 1, floats(2, 0)),
    ("sample", 2, draw()[:, :5].copy()),
    *(("sample", 2, draw(row=row)) for row in (-1, 2, np.nan)),
    *(("sample", 2, draw(temperature=temperature)) for temperature in (-1, 1e-60, np.nan)),
    ("sample", 2, draw(min_p=1.5)),
    ("sample", 2, draw(uniform=1)),
    ("take_rows", 1, floats(3, 5)),
    ("take_rows", 2, ints([3, 0])),
    ("take_rows", 2, ints([-1, 0])),
    ("gate", 2, floats(1, 6)),
    ("convolve", 2, floats(4, 5)),
    ("convolve", 3, floats(5)),
    ("convolve", 5, floats(3, 2, 6)),
    ("convolve", 7, ints([2, 3])),
    ("convolve", 7, ints([-1, 2])),
    ("convolve", 8, ints([-1, 3])),
    ("scan", 1, floats(2, 4)),
    ("scan", 5, floats(2, 2)),
    ("scan", 6, floats(2, 5)),
    ("scan", 7, 0),
    ("scan", 8, 2),
    ("scan", 9, floats(3, 3, 5, 5)),
    ("scan", 9, floats(3, 3, 4, 4)),
    ("scan", 11, ints([2, 3])),
    ("rotation", 1, ints([0])),
    ("rotation", 2, floats(1)),
    ("rotate_and_store", 0, floats(2, 12)),
    ("rotate_and_store", 1, floats(1, 4)),
    ("rotate_and_store", 2, ints([0, 48])),
    ("rotate_and_store", 2, ints([-1, 0])),
    ("rotate_and_store", 3, floats(2, 3, 0, 16)),
    ("rotate_and_store", 4, floats(2, 2, 16, 16)),
    ("rotate_and_store", 4, floats(2, 3, 16, 4)),
    ("rotate_and_store", 4, CACHE[1].astype(np.float16)),
    ("attend", 0, floats(2, 12)),
    ("attend", 4, ints([0, 32])),
    ("attend", 4, ints([-1, 0])),
    ("attend", 5, ints([0, 1])),
    ("attend", 6, ints([[3, 0]])),
    ("attend", 7, 0),
    ("attend", 7, 1),
    ("attend", 8, 1),
    ("attend", 10, -1),
    *(("select_positions", 0, floats(*shape)) for shape in [(1, 17), (2, 0), (2, 65537)]),
    ("select_positions", 1, floats(2, 24)),
    *(("select_positions", 2, floats(*shape)) for shape in [(0, 3, 16, 16), (1, 2, 16, 16), (1, 3, 16, 8)]),
    ("select_positions", 3, ints([0, 32])),
    ("select_positions", 4, ints([0, 1])),
    ("select_positions", 6, -1),
    ("select_positions", 7, floats(2, 3)),
    ("attend_selected", 0, floats(2, 16)),
    *(("attend_selected", 1, floats(2, 17) + position) for position in (-1, 32, np.nan)),
    ("attend_selected", 1, floats(2, 33)),
    ("attend_selected", 3, halves(1, 3, 16, 16)),
    ("attend_selected", 9, None),
    ("attend_selected", 9, floats(1, 2, 8, 16)),
]


def call(name, index, value):
    return getattr(KERNELS, name)(*VALID[name][:index], value, *VALID[name][index + 1 :])


@pytest.mark.parametrize(("name", "index", "value"), WRONG)
def test_a_wrong_shape_or_index_is_refused(name, index, value):
    call(name, index, VALID[name][index])
    with pytest.raises(ValueError, match=r"must|outside|wrong|unknown|beyond|no block table|read-only"):
        call(name, index, value)


@pytest.mark.parametrize("name", VALID)
def test_a_wrong_type_or_count_is_refused(name):
    for index in range(len(VALID[name])):
        for value in ("text", np.zeros((2, 2)), np.zeros(2, np.int64)):
            with pytest.raises((TypeError, ValueError)):
                call(name, index, value)
    with pytest.raises(ValueError, match="number of arguments"):
        getattr(KERNELS, name)(*VALID[name][:-1])


@pytest.mark.parametrize(
    "change",
    [
        {"chosen": ints([0, 1, 2, 0])},
        {"chosen": ints([0, -1, 1, 0])},
        {"chosen": ints([0, 1])},
        {"columns": ints([[0, 16], [16, 21]])},
        {"columns": ints([[-1, 15], [16, 20]])},
        {"columns": ints([[0, 17], [16, 20]])},
        {"columns": ints([[0], [16]])},
    ],
)
def test_visits_that_would_leave_the_arrays_are_refused(change):
    visits, arguments = (
        ExpertRouting(ints([0, 1, 1, 0]), ints([[0, 16], [16, 20]])),
        [floats(4, 20), *VALID["matmul"][1:]],
    )
    KERNELS.matmul(*arguments, visits)
    with pytest.raises(ValueError, match=r"must|outside|wrong|unknown"):
        KERNELS.matmul(*arguments, visits._replace(**change))


def test_an_int8_cache_needs_a_scale_for_every_slot_and_keys_of_its_own():
    keys, values = (ScaledPages(half.astype(np.int8), floats(2, 3, 16)) for half in CACHE)
    KERNELS.rotate_and_store(*VALID["rotate_and_store"][:3], keys, values)
    scales = [floats(2, 2, 16), floats(1, 3, 16), floats(2, 3, 8), floats(2, 3, 32)[..., ::2], halves(2, 3, 16)]
    wrong = [(keys, values._replace(scales=each)) for each in scales]
    for cache in [*wrong, (keys.codes, values.codes), (CACHE[0], values), (None, values)]:
        with pytest.raises(ValueError, match="must"):
            KERNELS.rotate_and_store(floats(2, 48), None, ints([0, 47]), *cache)


def test_the_barrier_lets_other_threads_run_and_survives_its_counters_wrapping():
    counters = np.full((2, 32), 2**32 - 3, np.uint32)
    arrivals = []

    def rank(index):
        for round_ in range(6):
            arrivals.append(round_)
            _native.barrier(counters, index)

    other = threading.Thread(target=rank, args=[1])
    other.start()
    rank(0)
    other.join()
    assert arrivals == [round_ for round_ in range(6) for _ in range(2)]


def test_the_environment_picks_an_instruction_set(monkeypatch):
    monkeypatch.setenv("TPRANK_INSTRUCTION_SET", "portable")
    assert dispatch.candidates("auto") == ["native-portable"]
    monkeypatch.setenv("TPRANK_INSTRUCTION_SET", "mmx")
    with pytest.raises(StartupError, match=r"'mmx'.*portable"):
        dispatch.candidates("auto")
