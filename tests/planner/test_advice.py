"""Start-up's warning of a faster layout. The probe's figures are given, since real ones vary with the load."""

from types import SimpleNamespace

from tprank.planner import advice, costs
from tprank.settings import Settings


def test_stages_of_a_small_model_on_a_slow_link_get_a_warning(tiny_model, monkeypatch, caplog):
    hosts = ["a", "b"]
    speeds = {"seconds_a_weight": [1e-10 * rows for rows in costs.PROBE_ROWS], "seconds_a_float_product": 1e-10}
    slots = [{"host": host, "cores": 1, "host_memory": 2**33} | speeds for host in hosts]
    monkeypatch.setattr(advice.probe, "measure", lambda *_, **__: {"slots": slots, "link": (1e-4, 5e6, 2)})
    group = SimpleNamespace(rank=0, size=2, hosts=hosts, exchange=lambda own: [own, None], by_host=lambda: None)
    settings = Settings(model=str(tiny_model), ranks=2, stages=2)
    advice.warn_of_faster_layout(group, settings, tiny_model, SimpleNamespace(threads=1))
    assert "-n 1 --replicas 2 should be faster" in caplog.text
