"""A batch job: an input, flags and an output that agree, and a run that answers the rows which are left."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from tprank.batch_job.feeder import Feeder, Pacing, PinnedClient, StopSignals
from tprank.batch_job.output import Identity, Manifest, Outcome, Output, digest, format_line, read_manifest, stamped
from tprank.batch_job.progress import JobProgress
from tprank.batch_job.requests import RequestBuilder
from tprank.batch_job.rows import Row
from tprank.batch_job.source import Source
from tprank.errors import TprankError
from tprank.protocol.wire import Body
from tprank.terminal import say

_WEIGHTS = ("fingerprint", "weights", "kv_dtype", "defaults")
_CIRCUMSTANCES = ("kernels", "activations", "max_context", "path")
"""What may change with only a warning: a requeued job may land on other hardware, or a retry need a longer context."""
_ONCE_ADAPTED = ("granite", "olmo2", "smollm3")
"""The families that took the adapter in the releases whose manifests have no `path`, and are native now."""


@dataclass(frozen=True)
class Shard:
    """Every `count`th row, starting with row `index` + 1."""

    index: int = 0
    count: int = 1

    def __contains__(self, number: int) -> bool:
        return (number - 1) % self.count == self.index

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def size(self, rows: int) -> int:
        return len(range(self.index, rows, self.count))


class RowSet:
    """Row numbers up to `rows`, at a bit each."""

    def __init__(self, rows: int) -> None:
        self._bits = bytearray(rows // 8 + 1)
        self._count = 0

    def add(self, number: int) -> None:
        self._count += number not in self
        self._bits[number // 8] |= 1 << number % 8

    def __contains__(self, number: int) -> bool:
        return number // 8 < len(self._bits) and bool(self._bits[number // 8] >> number % 8 & 1)

    def __len__(self) -> int:
        return self._count


class History:
    """What earlier runs have left in the output."""

    def __init__(self, output: Output, rows: int, shard: Shard, begun: bool) -> None:
        self.answered, self.failed = RowSet(rows), RowSet(rows)
        self.identity: Identity | None = None
        self._answered_sum = 0  # of the rows' digests: a sum can be compared in any order, with no list of them
        self._overshoots = False
        for number, line in output.read(begun):
            self.identity = self.identity or line.identity
            where = f"{output.path}, line {number}"
            if line.identity != self.identity:
                raise TprankError(f"{where}: this is another job's line than those above; give each job its own file")
            if line.row not in shard:
                raise TprankError(f"{where}: row {line.row} isn't in shard {shard}; give each shard its own output")
            if line.row in self:
                raise TprankError(f"{where}: row {line.row} is answered a second time; delete one of its lines")
            if line.row > rows:
                self._overshoots |= not line.failed
            elif line.failed:
                self.failed.add(line.row)
            else:
                self.answered.add(line.row)
                self._answered_sum += int(line.row_digest, 16)

    def __contains__(self, number: int) -> bool:
        return number in self.answered or number in self.failed

    def answers_fit(self, source: Source) -> bool:
        """Whether every row that has an answer is, in this input, as it was when it got it."""
        found = sum(int(digest(row.canonical()), 16) for row in source if row.number in self.answered)
        return found == self._answered_sum and not self._overshoots


class BatchJob:
    """A job, checked as far as needs no server. Nothing is written before `run` has checked the rest."""

    def __init__(
        self, source: Source, output: Output, builder: RequestBuilder, shard: Shard, retry_errors: bool
    ) -> None:
        self._source, self._output, self._builder, self._shard = source, output, builder, shard
        self._retry_errors = retry_errors
        self._input = digest(source.digest)
        self._manifest = read_manifest(output.path)
        self._history = history = History(output, source.rows, shard, begun=self._manifest is not None)
        failed = 0 if retry_errors else len(history.failed)
        self.progress = JobProgress(shard.size(source.rows), len(history.answered), failed)
        if history.identity:
            self._check_input(history.identity)
            self._check("parameters", history.identity.parameters, builder.describe())

    @property
    def finished(self) -> bool:
        earlier = self._history.identity
        return not self.progress.left and (earlier is None or earlier.input == self._input)

    def came_from(self, fingerprint: str, launch: dict[str, Any] | None) -> bool:
        """Whether the output's lines are known to be those of a private server with this model and these options."""
        earlier, manifest = self._history.identity, self._manifest
        if earlier is None or manifest is None or digest(manifest.weights) != earlier.weights:
            return False
        return (manifest.weights.get("fingerprint"), manifest.launch) == (fingerprint, launch)

    def run(self, server: PinnedClient, info: Body, stop: StopSignals, launch: dict[str, Any] | None) -> None:
        """Answer the rows that are left, until `stop` is asked. Raises ServerLost."""
        weights = {name: info[name] for name in _WEIGHTS}
        if earlier := self._history.identity:
            self._check("weights", earlier.weights, weights)
        if self.finished:
            return
        identity = Identity(self._input, digest(self._builder.describe()), digest(weights))
        manifest = self._new_manifest(weights, info, launch)
        save_manifest = partial(self._output.write_manifest, manifest)
        save_manifest()
        self._tidy(identity)
        if self.progress.done:
            say(f"tprank: resuming: {self.progress.done:,} rows are done, and {self.progress.left:,} are left")
        stop.defer()

        def deliver(row: Row, outcome: Outcome) -> None:
            self._output.append(format_line(row, outcome, identity, info["model"]))
            self.progress.count(row, outcome)

        build = partial(self._builder.build, has_template=info["chat_template"])
        feeder = Feeder(server, Pacing(manifest.losses), stop, build, deliver, on_loss=save_manifest)
        with self.progress.running():
            try:
                feeder.run((row for row in self._source if self._lacks(row.number)), self.progress.tick)
            finally:
                self._output.sync()
        save_manifest()

    def _lacks(self, number: int) -> bool:
        return number in self._shard and number not in (self._history.answered if self._retry_errors else self._history)

    def _check_input(self, earlier: Identity) -> None:
        if earlier.input == self._input:
            return
        problem = f"other input than {self._source.path}"
        if not self._history.answers_fit(self._source):
            self._refuse(problem, "give the input that the job was started with")
        if not self._retry_errors:
            self._refuse(f"{problem}, though no answered row has changed", "pass --retry-errors to accept the new one")

    def _check(self, part: str, stored: str, current: dict[str, Any]) -> None:
        if digest(current) != stored:
            old = getattr(self._manifest, part, None)
            detail = f" ({_changes(old, current)})" if old is not None and digest(old) == stored else ""
            self._refuse(f"other {part}{detail}", f"use the same {part} to resume it")

    def _refuse(self, problem: str, fix: str) -> NoReturn:
        raise TprankError(f"{self._output.path} is the output of {problem}; {fix}, or choose another output")

    def _new_manifest(self, weights: dict[str, Any], info: Body, launch: dict[str, Any] | None) -> Manifest:
        new = Manifest(
            tprank_batch=1,
            input=self._source.digest,
            parameters=self._builder.describe(),
            weights=weights,
            server={name: info.get(name) for name in ("model", "revision", "version", *_CIRCUMSTANCES)},
            launch=launch,
        )
        old = self._manifest
        if old and (old.input, digest(old.parameters), old.weights) == (new.input, digest(new.parameters), weights):
            new.losses = {number: count for number, count in old.losses.items() if self._lacks(number)}
            unrecorded = {"path": "adapter" if info.get("family") in _ONCE_ADAPTED else info.get("path")}
            unrecorded["activations"] = "float32" if info.get("activations") == "bfloat16" else info.get("activations")
            servers = unrecorded | old.server, new.server
            before, now = ({name: server.get(name) for name in _CIRCUMSTANCES} for server in servers)
            if before != now and self.progress.done:
                say(f"tprank: warning: {_changes(before, now)}, so answers may differ from an undisturbed run's")
                if {before["activations"], now["activations"]} == {"float32", "bfloat16"}:
                    say(f"tprank: a server with --activations {before['activations']} would round as before")
        return new

    def _tidy(self, identity: Identity) -> None:
        """Leave only whole lines, of rows that stay done."""
        history = self._history
        if self._retry_errors and (len(history.failed) or history.identity not in (None, identity)):
            answers = (line for _, line in self._output.read(begun=True) if not line.failed)
            self._output.rewrite(stamped(line.record, identity, line.row_digest) for line in answers)
        else:
            self._output.drop_torn_line()


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        return "unset" if value is None else repr(value)[:80]

    names = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} was {show(old.get(name))} and is now {show(new.get(name))}" for name in names)
