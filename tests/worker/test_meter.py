import pytest

from tprank.worker.meter import HALF_LIFE_SECONDS, Meter


def test_bandwidth_is_recent_bytes_over_recent_time_and_its_peak_leaves_out_waits():
    meter = Meter()
    meter.record(seconds=2, waited=0, bytes_read=6e9, sequences=1, rows=1)
    meter.record(seconds=HALF_LIFE_SECONDS, waited=HALF_LIFE_SECONDS - 1, bytes_read=9e9, sequences=1, rows=1)
    reading = meter.read()
    assert reading["gb_per_second"] == pytest.approx((6 / 2 + 9) / (2 / 2 + HALF_LIFE_SECONDS))
    assert reading["peak_gb_per_second"] == pytest.approx(9)
