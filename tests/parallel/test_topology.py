import pytest

from tprank.parallel.partition import Partition
from tprank.parallel.topology import by_speed, deal


@pytest.mark.parametrize(
    ("hosts", "stages", "ranks", "layers"),
    [
        ("ab", 2, [(0,), (1,)], [6, 6]),
        ("abab", 2, [(0, 2), (1, 3)], [6, 6]),
        ("abab", 1, [(0, 2, 1, 3)], [12]),
        ("aab", 2, [(0, 1), (2,)], [8, 4]),
        ("abc", 2, [(0, 1), (2,)], [8, 4]),
        ("aaaab", 3, [(0, 1), (2, 3), (4,)], [5, 5, 2]),
        ("a" * 12, 12, [(rank,) for rank in range(12)], [1] * 12),
    ],
)
def test_stages_have_whole_hosts_or_parts_of_one_and_layers_by_their_ranks(hosts, stages, ranks, layers):
    dealt = deal(hosts, [1.0] * len(hosts), stages, 12)
    assert [stage.ranks for stage in dealt] == ranks
    assert [len(stage.layers) for stage in dealt] == layers
    assert [layer for stage in dealt for layer in stage.layers] == list(range(12))


@pytest.mark.parametrize(
    ("speeds", "head", "layers"), [((3, 1), 0, [24, 8]), ((1, 1), 8, [14, 18]), ((1, 1), 99, [1, 31])]
)
def test_layers_follow_speed_and_make_way_for_the_head(speeds, head, layers):
    assert [len(stage.layers) for stage in deal("ab", speeds, 2, 32, head)] == layers


def test_columns_follow_shares():
    assert Partition.by_shares(1280, (0.75, 0.25)).sizes == [960, 320]
    assert Partition.by_shares(15, (2 / 3, 1 / 3), unit=1).sizes == [10, 5]


@pytest.mark.parametrize(
    ("speeds", "memory", "shares"),
    [
        ((1.05, 1, 1), (400, 400), [1 / 3] * 3),
        ((2, 1, 1), (400, 400), [0.5, 0.25, 0.25]),
        ((2, 1, 1), (40, 400), [0.2, 0.1, 0.7]),
        ((2, 1, 1), (66, 44), [0.4, 0.2, 0.4]),
    ],
    ids=["noise", "speed", "a small host", "a tight fit"],
)
def test_shares_follow_speed_within_memory(speeds, memory, shares):
    assert by_speed("aab", speeds, dict(zip("ab", memory, strict=True)), 100) == pytest.approx(shares)
