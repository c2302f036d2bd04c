"""A job: an input, a recipe and an output that agree, and a run that answers the rows which are left."""

from collections.abc import Iterator
from typing import Any, NoReturn

from tprank.batch_job import lines
from tprank.batch_job.feeder import Feeder, Outcome
from tprank.batch_job.history import History
from tprank.batch_job.lines import Identity, digest
from tprank.batch_job.manifest import Manifest, changes
from tprank.batch_job.output import Output
from tprank.batch_job.pacing import Pacing
from tprank.batch_job.progress import Meter, Tally
from tprank.batch_job.recipe import Recipe
from tprank.batch_job.rows import Row, Shard
from tprank.batch_job.server import Server
from tprank.batch_job.signals import DRAIN_SECONDS, Stop
from tprank.batch_job.source import Source
from tprank.errors import TprankError
from tprank.protocol.wire import Body
from tprank.terminal import say

_WEIGHTS = ("fingerprint", "weights", "kv_dtype", "defaults")
_CIRCUMSTANCES = ("kernels", "max_context")
"""A requeued job may land on other hardware, and a retry may need a longer context: these only get a warning."""


class BatchJob:
    """Making one checks all that needs no server. Nothing is written before `run` has checked the rest."""

    def __init__(self, source: Source, output: Output, recipe: Recipe, shard: Shard, retry_errors: bool) -> None:
        self._source, self._output, self._recipe, self._shard = source, output, recipe, shard
        self._retry_errors = retry_errors
        self._input = digest(source.digest)
        self._manifest = Manifest.read(output.path)
        self._history = history = History.read(output, source.rows, shard, begun=self._manifest is not None)
        self.tally = Tally(shard.size(source.rows), len(history.answered), 0 if retry_errors else len(history.failed))
        if history.identity:
            self._check_input(history.identity)
            self._check("parameters", history.identity.parameters, recipe.describe())

    @property
    def finished(self) -> bool:
        earlier = self._history.identity
        return not self.tally.left and (earlier is None or earlier.input == self._input)

    def came_from(self, fingerprint: str, launch: dict[str, Any] | None) -> bool:
        """Whether the output's lines are known to be those of a private server with this model and these options."""
        earlier, manifest = self._history.identity, self._manifest
        if earlier is None or manifest is None or digest(manifest.weights) != earlier.weights:
            return False
        return (manifest.weights.get("fingerprint"), manifest.launch) == (fingerprint, launch)

    def run(self, server: Server, info: Body, stop: Stop, launch: dict[str, Any] | None) -> None:
        """Answer the rows that are left, until `stop` is asked. Raises ServerLost."""
        weights = {name: info[name] for name in _WEIGHTS}
        if earlier := self._history.identity:
            self._check("weights", earlier.weights, weights)
        if self.finished:
            return
        identity = Identity(self._input, digest(self._recipe.describe()), digest(weights))
        manifest = self._new_manifest(weights, info, launch)
        manifest.write(self._output.path)
        self._tidy(identity)
        if self.tally.done:
            say(f"tprank: resuming: {self.tally.done:,} rows are done, and {self.tally.left:,} are left")
        stop.defer()
        meter, announced = Meter(self.tally), False

        def deliver(row: Row, outcome: Outcome) -> None:
            self._output.append(lines.compose(row, outcome, identity, info["model"]))
            meter.count(row, outcome)

        def tick() -> None:
            nonlocal announced
            if stop.asked and not announced:
                announced = True
                say(f"tprank: stopping; the open rows get {DRAIN_SECONDS:g} s, or until a second signal")
            meter.tick()

        feeder = Feeder(
            server,
            Pacing(manifest.losses),
            stop,
            encode=lambda row: self._recipe.request(row, info["chat_template"]),
            deliver=deliver,
            on_loss=lambda: manifest.write(self._output.path),
        )
        with meter:
            try:
                feeder.run((row for row in self._source if self._lacks(row.number)), tick)
            finally:
                self._output.sync()
        manifest.write(self._output.path)

    def _lacks(self, number: int) -> bool:
        return number in self._shard and number not in (self._history.answered if self._retry_errors else self._history)

    def _check_input(self, earlier: Identity) -> None:
        if earlier.input == self._input:
            return
        problem = f"other input than {self._source.path}"
        if not self._history.answers_fit(self._source):
            self._refuse(problem, "give the input that it was started with")
        if not self._retry_errors:
            self._refuse(f"{problem}, though no answered row has changed", "pass --retry-errors to accept the new one")

    def _check(self, part: str, stored: str, current: dict[str, Any]) -> None:
        if digest(current) != stored:
            old = getattr(self._manifest, part, None)
            detail = f" ({changes(old, current)})" if old is not None and digest(old) == stored else ""
            self._refuse(f"other {part}{detail}", f"use the same {part} to resume it")

    def _refuse(self, problem: str, fix: str) -> NoReturn:
        raise TprankError(f"{self._output.path} is the output of {problem}; {fix}, or choose another output")

    def _new_manifest(self, weights: dict[str, Any], info: Body, launch: dict[str, Any] | None) -> Manifest:
        new = Manifest(
            tprank_batch=1,
            input=self._source.digest,
            parameters=self._recipe.describe(),
            weights=weights,
            server={name: info[name] for name in ("model", "revision", "version", *_CIRCUMSTANCES)},
            launch=launch,
        )
        old = self._manifest
        if old and (old.input, digest(old.parameters), old.weights) == (new.input, digest(new.parameters), weights):
            new.losses = {number: count for number, count in old.losses.items() if self._lacks(number)}
            before, now = ({name: each.server.get(name) for name in _CIRCUMSTANCES} for each in (old, new))
            if before != now and self.tally.done:
                say(f"tprank: warning: {changes(before, now)}, so answers may differ from an undisturbed run's")
        return new

    def _tidy(self, identity: Identity) -> None:
        """Leave only whole lines, of rows that stay done."""
        history = self._history
        if self._retry_errors and (len(history.failed) or history.identity not in (None, identity)):
            self._output.rewrite(self._answers(identity))
        else:
            self._output.drop_torn_line()

    def _answers(self, identity: Identity) -> Iterator[bytes]:
        return (line.restamped(identity) for _, line in self._output.read(begun=True) if not line.failed)
