"""Where one rank's time goes."""

from dataclasses import dataclass

HALF_LIFE_SECONDS = 5.0
"""Of the recent figures, in time spent on steps: they keep their values while the server is idle."""


@dataclass
class Meter:
    compute_seconds: float = 0.0
    wait_seconds: float = 0.0
    peak_gb_per_second: float = 0.0
    _steps: float = 0.0
    _sequences: float = 0.0
    _rows: float = 0.0
    _bytes: float = 0.0
    _compute: float = 0.0
    _wait: float = 0.0

    def record(self, seconds: float, waited: float, bytes_read: float, sequences: int, rows: int) -> None:
        computed = max(seconds - waited, 1e-9)
        self.compute_seconds += computed
        self.wait_seconds += waited
        self.peak_gb_per_second = max(self.peak_gb_per_second, bytes_read / computed / 1e9)
        kept = 0.5 ** (seconds / HALF_LIFE_SECONDS)
        self._steps = kept * self._steps + 1
        self._sequences = kept * self._sequences + sequences
        self._rows = kept * self._rows + rows
        self._bytes = kept * self._bytes + bytes_read
        self._compute = kept * self._compute + computed
        self._wait = kept * self._wait + waited

    def read(self) -> dict[str, float]:
        """Totals since the start, and means over the recent steps."""
        steps, seconds = self._steps or 1, (self._compute + self._wait) or 1
        return {
            "compute_seconds": self.compute_seconds,
            "wait_seconds": self.wait_seconds,
            "wait_share": self._wait / seconds,
            "gb_per_second": self._bytes / seconds / 1e9,
            "peak_gb_per_second": self.peak_gb_per_second,
            "mean_batch_size": self._sequences / steps,
            "mean_batch_tokens": self._rows / steps,
        }
