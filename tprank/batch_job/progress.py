"""What a run shows on stderr: a bar on a terminal and occasional lines in a log, the first errors, and a summary."""

import contextlib
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from tprank.batch_job.rows import Answer, Row, RowOutcome
from tprank.terminal import counted, one_line, say

if TYPE_CHECKING:
    from rich.progress import Progress

_SHOWN_ERRORS = 5
_BAR_SECONDS = 0.2
_LOG_SECONDS = (5.0, 60.0)  # the first interval, which doubles up to the second


class JobProgress:
    """Counts a job's rows, earlier runs' included, and shows how this run goes."""

    def __init__(self, total: int, answered: int, failed: int, cut_short: int, repeated_ids: int) -> None:
        self.total, self.answered, self.failed = total, answered, failed
        self._cut_short, self._repeated_ids = cut_short, repeated_ids
        self._rows = self._errors = self._prompt_tokens = self._new_tokens = 0  # of this run
        self._heard = 0.0  # seconds of audio
        self._bar: Progress | None = None
        self._interval = _LOG_SECONDS[0]

    @property
    def done(self) -> int:
        return self.answered + self.failed

    @property
    def left(self) -> int:
        return self.total - self.done

    def summary(self, output: Path) -> str:
        text = f"{self.answered:,} of {counted(self.total, 'row')} answered in {output}"
        if self.failed:
            text += f"; {self.failed:,} failed (their lines have an error; --retry-errors redoes them)"
        if self._cut_short:
            text += f"; {self._cut_short:,} cut short by --max-tokens or the context's end"
        if self._repeated_ids:
            text += f"; {self._repeated_ids:,} with an id that an earlier row has"
        return text + (f"; {self.left:,} left, which the same command will answer" if self.left else "")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._started = self._shown = time.monotonic()
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = BarColumn(20), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
            self._task = self._bar.add_task(self._state(), total=self.total, completed=self.done)
            self._interval = _BAR_SECONDS
        try:
            with self._bar or contextlib.nullcontext():
                yield
        finally:
            seconds = time.monotonic() - self._started
            say(f"tprank: this run did {counted(self._rows, 'row')} in {_duration(seconds)}: {self._work(seconds)}")

    def heard(self, seconds: float) -> None:
        self._heard += seconds

    def count(self, row: Row, outcome: RowOutcome) -> None:
        self._rows += 1
        if isinstance(outcome, Answer):
            self.answered += 1
            self._prompt_tokens += outcome.prompt_tokens
            self._new_tokens += outcome.new_tokens
            self._cut_short += outcome.is_cut_short
            return
        self.failed += 1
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
            self._bar.update(self._task, completed=self.done, description=self._state(), refresh=True)
        else:
            say(f"tprank: {self._state()}")
            self._interval = min(2 * self._interval, _LOG_SECONDS[1])

    def _work(self, seconds: float) -> str:
        if self._heard:
            return f"{_duration(self._heard)} of audio ({self._heard / seconds:,.1f} times real time)"
        tokens = f"{self._prompt_tokens:,} prompt tokens"
        tokens += f", {self._new_tokens:,} new tokens" if self._new_tokens else ""
        return f"{tokens} ({self._speed(seconds):,.0f} a second)"

    def _speed(self, seconds: float) -> float:
        """New tokens a second, or prompt tokens in a job that generates none."""
        return (self._new_tokens or self._prompt_tokens) / seconds

    def _state(self) -> str:
        seconds = time.monotonic() - self._started
        parts = [f"{self.done:,}/{self.total:,} rows"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self._heard:  # recordings differ too much in length to tell the time that is left
            parts.append(self._work(seconds))
        elif answered := self._rows - self._errors:
            parts += [
                f"{self._speed(seconds):,.0f} tokens/s",
                f"{_duration(self.left * seconds / answered)} left",
            ]
        return ", ".join(parts)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
