"""A replica's ranks dealt to pipeline stages, and each one's share of the model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

from tprank.parallel.partition import Partition, apportion

NOISE = 1.15
"""Ranks whose measured speeds differ by less than this factor count as alike."""

WEIGHTS_SHARE = 0.75
"""Of a host's memory, what balancing may fill with weights. The rest is for the KV cache."""


@dataclass(frozen=True)
class Stage:
    """Ranks that run some consecutive layers in lockstep. The first stage has the embeddings and the LM head too."""

    ranks: tuple[int, ...]  # host by host
    shares: tuple[float, ...]  # of each of those layers; they sum to 1
    layers: range


def deal(
    hosts: Sequence[str], speeds: Sequence[float], stages: int, layers: int, head: float = 0.0, joined: int = 1
) -> list[Stage]:
    """The stages of ranks on these hosts, with shares in proportion to their speeds.

    `head` is the LM head's size in layers. It counts half, because a prompt's rows skip it and a stream's don't.
    The last `joined` layers stay together.
    """
    members = _deal_ranks(hosts, stages)
    totals = [sum(speeds[rank] for rank in ranks) for ranks in members]
    extra = [head / 2, *[0.0] * (stages - 1)]
    counts = [*[1] * (stages - 1), joined]
    for _ in range(layers - sum(counts)):
        counts[min(reversed(range(stages)), key=lambda at: (extra[at] + counts[at] + 1) / totals[at])] += 1
    return [
        Stage(tuple(ranks), tuple(speeds[rank] / total for rank in ranks), range(*bounds))
        for ranks, total, bounds in zip(members, totals, pairwise(accumulate(counts, initial=0)), strict=True)
    ]


def _deal_ranks(hosts: Sequence[str], stages: int) -> list[list[int]]:
    """A stage has whole hosts or a part of one, so that as few gathers as can be cross the network."""
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    groups = list(by_host.values())
    if stages <= len(groups):
        return [list(chain(*groups[a:b])) for a, b in pairwise(Partition.even(len(groups), stages, unit=1).bounds)]
    further = apportion(stages - len(groups), [len(ranks) - 1 for ranks in groups])
    return [
        ranks[a:b]
        for ranks, count in zip(groups, further, strict=True)
        for a, b in pairwise(Partition.even(len(ranks), 1 + count, unit=1).bounds)
    ]


def by_speed(
    hosts: Sequence[str], speeds: Sequence[float], memory: Mapping[str, float], weight_bytes: float
) -> list[float]:
    """Shares of the weights by speed, but for ranks whose host couldn't hold those: the others take what is over."""
    if max(speeds) < NOISE * min(speeds):
        speeds = [1.0] * len(speeds)
    room = {host: WEIGHTS_SHARE * max(1, memory[host]) / weight_bytes for host in hosts}
    squeeze = min(1.0, sum(room.values()))  # a tight fit is shared by memory alone
    speed: defaultdict[str, float] = defaultdict(float)
    for host, own in zip(hosts, speeds, strict=True):
        speed[host] += own
    shares, left = {}, 1.0
    for host in sorted(room, key=lambda host: room[host] / speed[host]):
        rest = sum(speed[other] for other in room if other not in shares)
        shares[host] = min(room[host] / squeeze, left * speed[host] / rest)
        left -= shares[host]
    return [shares[host] * own / speed[host] for host, own in zip(hosts, speeds, strict=True)]
