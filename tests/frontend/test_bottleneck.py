import pytest

from tprank.frontend.stats import speed_report
from tprank.worker.meter import Meter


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
            {"rank": rank, "replica": 0, "host": hosts[rank], "threads": 1, "cores": [core], "stage": 0, "share": 0.5}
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


def staged(seconds=(0.02, 0.02), pace=0.02, transit=0.001, shares=(0.5, 0.5)):
    ranks, meters = [], []
    for stage, (own, share) in enumerate(zip(seconds, shares, strict=True)):
        meter = Meter()
        meter.record(own, 0, 4e8, 8, 8)
        meter.record_trip(pace, transit)
        meters.append(meter.read(bytes_between_hosts=100))
        place = {"rank": stage, "replica": 0, "host": "ab"[stage], "threads": 1, "cores": [0]}
        ranks.append(place | {"stage": stage, "share": share})
    return speed_report({"ranks": ranks}, meters, steps=1)


@pytest.mark.parametrize(
    ("situation", "kind", "words"),
    [
        ({}, "memory bandwidth", "40.0 GB/s"),
        ({"pace": 0.041}, "pipeline bubbles", "idle 51%"),
        ({"pace": 0.04, "transit": 0.04}, "a slow link", "50% of its time between stages; use fewer --stages"),
        ({"seconds": (0.02, 0.04), "pace": 0.04}, "a slow host", "rank 1 on b takes 2.0 times"),
        ({"shares": (0.75, 0.25)}, "memory bandwidth", "40.0 GB/s"),
    ],
    ids=["full", "bubbles", "link", "host", "a slow host with a small share"],
)
def test_a_pipelines_bottleneck_is_named(situation, kind, words):
    found = staged(**situation)
    assert (found["bottleneck"], found["bytes_between_hosts"]) == (kind, 200)
    assert words in found["explanation"]
