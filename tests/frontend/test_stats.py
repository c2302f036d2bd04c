import pytest

from tprank.frontend.stats import speed_report
from tprank.worker.worker import Meter


def report(waits=(0.002, 0.002), seconds=0.02, sequences=1, rows=1, cores=(0, 1), hosts="aa"):
    """Two ranks of 400 MB whose single-row step takes 18 ms, after many steps of the given kind."""
    ranks, meters = [], []
    for rank, (waited, core) in enumerate(zip(waits, cores, strict=True)):
        meter = Meter()
        meter.record(0.018, 0, 4e8, 1, 1)
        for _ in range(1000):
            meter.record(seconds, waited, 4e8, sequences, rows)
        meters.append(meter.read())
        ranks.append(
            {"rank": rank, "replica": 0, "host": hosts[rank], "threads": 1, "cores": [core], "weight_bytes": 4e8}
        )
    return speed_report({"ranks": ranks}, meters, steps=1000)


@pytest.mark.parametrize(
    ("situation", "kind", "words"),
    [
        ({}, "one request at a time", "40.0 GB/s"),
        ({"rows": 6, "seconds": 0.03}, "one request at a time", "single stream"),
        ({"sequences": 4, "rows": 4, "seconds": 0.024}, "memory bandwidth", "33.3 GB/s"),
        ({"sequences": 32, "rows": 32, "seconds": 0.15}, "too few cores", "arithmetic"),
        ({"rows": 256, "seconds": 1.0}, "too few cores", "256 tokens a step"),
        ({"cores": (0, 0)}, "too few cores", "2 threads share 1 on a"),
        ({"seconds": 0.04, "waits": (0.021, 0.002)}, "a slow rank", "rank 1 on a takes 2.0 times"),
        ({"seconds": 0.04, "waits": (0.02, 0.021), "hosts": "ab"}, "a slow link", "50%"),
        ({"seconds": 0.04, "waits": (0.02, 0.021)}, "too few cores", "share their cores"),
    ],
)
def test_the_bottleneck_is_named(situation, kind, words):
    found = report(**situation)
    assert found["bottleneck"] == kind
    assert words in found["explanation"]
