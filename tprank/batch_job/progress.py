"""What a run shows on stderr: a bar on a terminal and occasional lines in a log, the first errors, and a summary."""

import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tprank.batch_job.rows import Row
from tprank.client.results import Completion
from tprank.errors import TprankError
from tprank.terminal import one_line, say

_SHOWN_ERRORS = 5
_BAR_SECONDS = 0.2
_LOG_SECONDS = (5.0, 60.0)  # the first interval, which doubles up to the second


@dataclass
class Tally:
    """Of the job's rows, earlier runs' included."""

    total: int
    answered: int
    failed: int

    @property
    def done(self) -> int:
        return self.answered + self.failed

    @property
    def left(self) -> int:
        return self.total - self.done

    def summary(self, output: Path) -> str:
        text = f"{self.answered:,} of {self.total:,} rows answered in {output}"
        if self.failed:
            text += f"; {self.failed:,} failed (their lines have an error; --retry-errors redoes them)"
        return text + (f"; {self.left:,} left, which the same command will answer" if self.left else "")


class Meter:
    """Counts one run's rows into the tally."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._rows = self._errors = self._prompt_tokens = self._new_tokens = 0
        self._started = self._shown = time.monotonic()
        self._bar: Progress | None = None
        self._interval = _LOG_SECONDS[0]
        if sys.stderr.isatty():
            columns = BarColumn(20), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
            self._task = self._bar.add_task(self._state(), total=tally.total, completed=tally.done)
            self._interval = _BAR_SECONDS

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        seconds = time.monotonic() - self._started
        say(
            f"tprank: this run did {self._rows:,} rows in {_duration(seconds)}: {self._prompt_tokens:,} prompt tokens, "
            f"{self._new_tokens:,} new tokens ({self._new_tokens / seconds:,.0f} a second)"
        )

    def count(self, row: Row, outcome: Completion | TprankError) -> None:
        self._rows += 1
        if isinstance(outcome, Completion):
            self._tally.answered += 1
            self._prompt_tokens += outcome.prompt_tokens
            self._new_tokens += outcome.completion_tokens
            return
        self._tally.failed += 1
        self._errors += 1
        if self._errors <= _SHOWN_ERRORS:
            say(f"tprank: line {row.line}: {one_line(str(outcome))}")
        elif self._errors == _SHOWN_ERRORS + 1:
            say("tprank: more rows failed; their errors are in the output")

    def tick(self) -> None:
        if (now := time.monotonic()) - self._shown < self._interval:
            return
        self._shown = now
        if self._bar:
            self._bar.update(self._task, completed=self._tally.done, description=self._state(), refresh=True)
        else:
            say(f"tprank: {self._state()}")
            self._interval = min(2 * self._interval, _LOG_SECONDS[1])

    def _state(self) -> str:
        tally, seconds = self._tally, time.monotonic() - self._started
        parts = [f"{tally.done:,}/{tally.total:,} rows"]
        if tally.failed:
            parts.append(f"{tally.failed:,} failed")
        if answered := self._rows - self._errors:
            parts += [
                f"{self._new_tokens / seconds:,.0f} tokens/s",
                f"{_duration(tally.left * seconds / answered)} left",
            ]
        return ", ".join(parts)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
