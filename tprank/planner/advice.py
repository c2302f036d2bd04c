"""Start-up's warning that another layout would be much faster."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tprank.parallel.group import Group
from tprank.parallel.placement import Placement
from tprank.planner import costs, probe
from tprank.planner.costs import Layout
from tprank.planner.survey import cluster_of, shape_of
from tprank.settings import Settings

logger = logging.getLogger(__name__)

_MUCH_FASTER, _HARDLY_SLOWER = 1.4, 0.85
_STREAMS = 64
_AIMS = ("for one stream", f"for {_STREAMS} streams", "on a long prompt")


def faster_layout(current: Layout, replicas: int = 1) -> str | None:
    """A sentence on the layout of the same slots that gains most, if one gains much and loses little."""

    def speeds(layout: Layout) -> tuple[float, ...]:
        return layout.decode_speed(), layout.decode_speed(_STREAMS), layout.prefill_speed(costs.LONG_PROMPT)

    own, better = speeds(current), []
    for layout in costs.full_layouts(current.shape, current.cluster):
        gains = [theirs / mine for theirs, mine in zip(speeds(layout), own, strict=True)]
        if max(gains) >= _MUCH_FASTER and min(gains) >= _HARDLY_SLOWER:
            better.append((sum(gains), gains, layout))
    if not better:
        return None
    _, gains, layout = max(better, key=lambda found: found[0])
    options = " ".join(replace(layout, replicas=layout.replicas * replicas).options)
    figures = ", ".join(f"{gain:.1f} times {aim}" for gain, aim in zip(gains, _AIMS, strict=True))
    return f"on these hosts and this network, {options} should be faster: {figures}; tprank plan compares more"


def warn_of_faster_layout(group: Group, settings: Settings, folder: Path, placement: Placement) -> None:
    """All ranks call it together, before they load. A model that `plan` has no costs for gets no warning."""
    shape = None
    if group.rank == 0 and not settings.trust_remote_code:
        with suppress(Exception):  # if the config is at fault, loading will say how
            shape = shape_of(settings, folder)
    if sizes := group.exchange(shape and [shape.weights, shape.width])[0]:
        report = probe.measure(group.by_host(), settings, placement.threads, *sizes, quick=True)
        if (
            shape
            and settings.stages <= min(group.size, shape.layers)
            and len(settings.shares or group.hosts) == group.size
        ):
            current = Layout(shape, cluster_of(report), group.size, 1, settings.stages, settings.balance)
            if sentence := faster_layout(current, settings.replicas):
                logger.warning("%s", sentence)
