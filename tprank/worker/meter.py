"""Where one rank's time goes."""

from collections import defaultdict

Meters = list[dict[str, float]]
"""What `Meter.read` gives on each of some ranks."""

HALF_LIFE_SECONDS = 5.0
"""The half-life of a meter's recent figures. Only time in steps counts, so they hold while the server is idle."""


class _Recent(defaultdict[str, float]):
    """Sums over the recent steps."""

    def __init__(self) -> None:
        super().__init__(float)

    def add(self, seconds: float, **amounts: float) -> None:
        kept = 0.5 ** (seconds / HALF_LIFE_SECONDS)
        for name in self:
            self[name] *= kept
        for name, amount in amounts.items():
            self[name] += amount

    def ratio(self, name: str, over: str) -> float:
        return self[name] / (self[over] or 1)


class Meter:
    def __init__(self) -> None:
        self._compute_seconds = self._wait_seconds = self._peak = 0.0
        self._work, self._trips = _Recent(), _Recent()

    def record(
        self, seconds: float, waited: float, bytes_read: float, sequences: int, rows: int, tiles: int = 0
    ) -> None:
        """This rank's layers of one step, and the vision tower's if it has `tiles`."""
        computed = self._spend(seconds, waited)
        self._peak = max(self._peak, bytes_read / computed)
        sizes = {"bytes": bytes_read, "sequences": sequences, "rows": rows, "with tiles": seconds if tiles else 0.0}
        self._work.add(seconds, steps=1, time=seconds, waited=waited, layers=computed, **sizes)

    def record_head(self, seconds: float, waited: float) -> None:
        """The LM head of a step that has been round a pipeline."""
        self._spend(seconds, waited)
        self._work.add(seconds, time=seconds, waited=waited)

    def record_trip(self, pace: float, transit: float) -> None:
        """On a pipeline's rank 0: the seconds that a step added to the time in use, and its seconds between stages."""
        self._trips.add(pace, steps=1, pace=pace, transit=transit)

    def _spend(self, seconds: float, waited: float) -> float:
        computed = max(seconds - waited, 1e-9)
        self._compute_seconds += computed
        self._wait_seconds += waited
        return computed

    def read(self, bytes_between_hosts: int = 0, replay_seconds: float = 0.0) -> dict[str, float]:
        """Totals since the start, and means over the recent steps."""
        work, trips = self._work, self._trips
        return {
            "compute_seconds": self._compute_seconds,
            "wait_seconds": self._wait_seconds,
            "replay_seconds": replay_seconds,
            "bytes_between_hosts": bytes_between_hosts,
            "wait_share": work.ratio("waited", "time"),
            "gb_per_second": work.ratio("bytes", "time") / 1e9,
            "peak_gb_per_second": self._peak / 1e9,
            "mean_batch_size": work.ratio("sequences", "steps"),
            "mean_batch_tokens": work.ratio("rows", "steps"),
            "step_seconds": work.ratio("time", "steps"),
            "layer_seconds": work.ratio("layers", "steps"),
            "tile_share": work.ratio("with tiles", "time"),
            "pace_seconds": trips.ratio("pace", "steps"),
            "transit_seconds": trips.ratio("transit", "steps"),
        }
