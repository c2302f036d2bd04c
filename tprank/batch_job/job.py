"""A batch job: an input, flags and an output that agree, and a run that answers the rows which are left."""

import time
from array import array
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from tprank.batch_job import migration, row_images
from tprank.batch_job.feeder import Feeder, Pacing, ServerLost, StopSignals
from tprank.batch_job.output import Identity, Manifest, Output, choices_of, digest, format_line, read_manifest, stamped
from tprank.batch_job.pinned_client import PinnedClient, outcomes
from tprank.batch_job.progress import JobProgress
from tprank.batch_job.requests import DEFAULT_TASKS, FIELDS, RequestBuilder, RowRequest, sample_row
from tprank.batch_job.rows import Answer, Row, UsageError
from tprank.batch_job.source import Source
from tprank.errors import InvalidRequest, Overloaded, ServerUnavailable, TprankError
from tprank.protocol.wire import Body
from tprank.terminal import say
from tprank.version import __version__

_JUDGED_BY_THE_MODEL = {
    *("regex", "json_schema", "labels", "logit_bias", "stop_token_ids"),
    *("num_beams", "prompt_name", "chat_template_kwargs"),
}
"""Flags that only the server can tell to be wrong, and that would then fail every row."""
_ANSWERED, _FAILED = 1, 2
_WEIGHTS = ("fingerprint", "weights", "kv_dtype", "defaults")
_CIRCUMSTANCES = ("version", "kernels", "activations", "max_context", "path")
"""What may change with only a warning: a requeued job may land on other hardware, or a retry need a longer context."""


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


class History:
    """What earlier runs have left in the output. The answers of the `stale` rows count as failures."""

    def __init__(self, output: Output, rows: int, shard: Shard, begun: bool, stale: Collection[int] = ()) -> None:
        self.states = states = bytearray(rows + 1)  # by row number; 0 for a row without a line
        self.identity: Identity | None = None
        self.cut_short = 0
        self._image_digests = array("Q")  # by row number, once a line has one; 0 for a row without
        self._answered_sum = 0  # of the rows' digests: a sum can be compared in any order, with no list of them
        self._overshoots = False
        stamp = None

        def refusal(problem: str) -> TprankError:
            return TprankError(f"{output.path}, line {number}: {problem}")

        for number, line in output.read(begun):  # noqa: B007
            if stamp is None:
                stamp, self.identity = line.stamp, line.identity
            if line.stamp != stamp:
                raise refusal("this is another job's line than those above; give each job its own file")
            if line.row not in shard:
                raise refusal(f"row {line.row} isn't in shard {shard}; give each shard its own output")
            if line.row > rows:
                self._overshoots |= not line.failed
            elif states[line.row]:
                raise refusal(f"row {line.row} is answered a second time; delete one of its lines")
            elif line.failed or line.row in stale:
                states[line.row] = _FAILED
            else:
                states[line.row] = _ANSWERED
                self._answered_sum += int(line.row_digest, 16)
                if line.images_digest:
                    self._image_digests = self._image_digests or array("Q", [0]) * (rows + 1)
                    self._image_digests[line.row] = int(line.images_digest, 16)
                if choices := choices_of(line.record):
                    self.cut_short += any(choice.get("finish_reason") == "length" for choice in choices)
        self.answered, self.failed = states.count(_ANSWERED), states.count(_FAILED)

    @property
    def has_answers(self) -> bool:
        return bool(self.answered) or self._overshoots

    def answers_fit(self, source: Source) -> bool:
        """Whether every row that has an answer is, in this input, as it was when it got it."""
        rows = source.select(lambda number: self.states[number] == _ANSWERED)
        return sum(int(digest(row.canonical()), 16) for row in rows) == self._answered_sum and not self._overshoots

    def with_changed_images(self, source: Source, folder: Path) -> set[int]:
        """The answered rows whose image files hold something else now. A file that is gone says nothing of that."""
        recorded = self._image_digests
        rows = source.select(lambda number: recorded[number] != 0) if recorded else ()
        current = ((row.number, row_images.files_digest(row, folder)) for row in rows)
        return {number for number, now in current if now is not None and int(now, 16) != recorded[number]}


class BatchJob:
    """A job, checked as far as needs no server. Nothing is written before `run` has checked the rest.

    Unless `task_is_given`, the builder's task is only a guess until `adopt` has seen what the model serves.
    """

    def __init__(
        self,
        source: Source,
        output: Output,
        builder: RequestBuilder,
        task_is_given: bool,
        shard: Shard,
        retry_errors: bool,
    ) -> None:
        self._source, self._output, self.builder, self._shard = source, output, builder, shard
        self._task_is_given, self._retry_errors = task_is_given, retry_errors
        self._input = digest(source.digest)
        self._manifest = read_manifest(output.path)
        self._history = history = History(output, source.rows, shard, begun=self._manifest is not None)
        # Errors alone are nothing to stay consistent with, if they are all to be redone.
        self._earlier = history.identity if history.has_answers or not retry_errors else None
        if earlier := self._earlier:
            if not task_is_given:
                guesses = (replace(builder, task=task) for task in DEFAULT_TASKS)
                self.builder = next((one for one in guesses if digest(one.describe()) == earlier.parameters), builder)
            self._check("parameters", earlier.parameters, self.builder.describe())
            self._check_input(earlier)
            if stale := history.with_changed_images(source, builder.folder):
                if not retry_errors:
                    rows = f"row {min(stale)}" + (f" and {len(stale) - 1:,} more" if len(stale) > 1 else "")
                    self._refuse(
                        f"other images (those of {rows} have changed)", "pass --retry-errors to redo such rows"
                    )
                self._history = history = History(output, source.rows, shard, begun=True, stale=stale)
        failed = 0 if retry_errors else history.failed
        total = shard.size(source.rows)
        self.progress = JobProgress(total, history.answered, failed, history.cut_short, source.repeated_ids)

    @property
    def finished(self) -> bool:
        return not self.progress.left and (self._earlier is None or self._earlier.input == self._input)

    def came_from(self, fingerprint: str, launch: dict[str, Any] | None) -> bool:
        """Whether the output's lines are known to be those of a private server with this model and these options."""
        earlier, manifest = self._earlier, self._manifest
        if earlier is None or manifest is None or digest(manifest.weights) != earlier.weights:
            return False
        return (manifest.weights.get("fingerprint"), manifest.launch) == (fingerprint, launch)

    def adopt(self, info: Body) -> None:
        """Settle the task by what the model serves, and refuse a model that isn't the one the job began with."""
        if not self._task_is_given:
            self.builder = replace(self.builder, task=self._default_task(info))
        if earlier := self._earlier:
            self._check("weights", earlier.weights, self._weights(info))
            self._check("parameters", earlier.parameters, self.builder.describe())

    def _default_task(self, info: Body) -> str:
        """The task that the model is for. If an embedding model has kept its LM head, the job has to tell which."""
        tasks = [task for task in DEFAULT_TASKS if task in info["serves"]]
        if not tasks:
            raise TprankError(f"{info['model']} does none of a batch job's tasks: it can't {', '.join(DEFAULT_TASKS)}")
        if (head := info.get("unserved_head")) and not self._earlier:
            raise UsageError(f"is needed, since tprank doesn't serve {head}; --task embed gives embeddings", "task")
        if not {"generate", "embed"} <= set(tasks):
            return tasks[0]
        asked = {*self.builder.flags, *self._source.fields, *(() if self.builder.system is None else ["messages"])}
        fitting = [task for task in tasks if asked <= FIELDS[task]]
        if self._earlier or not fitting:
            return self.builder.task
        if len(fitting) > 1:
            raise UsageError(f"is needed, since {info['model']} can both generate and embed", "task")
        return fitting[0]

    def _weights(self, info: Body) -> dict[str, Any]:
        """What the server's answers depend on, in the form in which the output has it."""
        current = {name: info[name] for name in _WEIGHTS}
        forms = migration.earlier_weights(current, self._manifest.weights if self._manifest else None)
        return next((form for form in forms if self._earlier and digest(form) == self._earlier.weights), current)

    def run(self, server: PinnedClient, info: Body, stop: StopSignals, launch: dict[str, Any] | None) -> None:
        """Answer the rows that are left, until `stop` is asked. Raises ServerLost."""
        if not self._history.has_answers:
            self._try_flags(server, info)
        weights = self._weights(info)
        identity = Identity(self._input, digest(self.builder.describe()), digest(weights))
        manifest = self._new_manifest(weights, info, launch)
        self._warn_of_changes(manifest)
        self._output.restrict()
        save_manifest = partial(self._output.write_manifest, manifest)
        save_manifest()
        self._tidy(identity)
        if self.progress.done:
            say(f"tprank: resuming: {self.progress.done:,} rows are done, and {self.progress.left:,} are left")
        stop.defer()

        def deliver(row: Row, outcome: Answer | TprankError) -> None:
            self._output.append(row.number, format_line(row, outcome, identity))
            self.progress.count(row, outcome)

        def build(row: Row) -> RowRequest:
            # The digest comes first, so that a file which changes in between counts as changed.
            row.images_digest = row_images.files_digest(row, self.builder.folder)
            return self.builder.build(row, info["chat_template"])

        feeder = Feeder(server, Pacing(manifest.losses), stop, build, deliver, on_loss=save_manifest)
        with self.progress.running():
            try:
                feeder.run(self._source.select(self._lacks), self.progress.tick)
            finally:
                self._output.sync()
        save_manifest()

    def _try_flags(self, server: PinnedClient, info: Body) -> None:
        """Send one short request with the flags, and raise UsageError if the server blames one of them."""
        if _JUDGED_BY_THE_MODEL.isdisjoint(flags := self.builder.flags):
            return
        short = {"max_tokens": 1, "min_tokens": 0} if self.builder.task == "generate" else {}
        requests = [replace(self.builder, system=None).build(sample_row(**short), info["chat_template"])]
        while isinstance(outcome := outcomes(requests, server.send(requests))[0], Overloaded):
            time.sleep(0.5)
        if isinstance(outcome, ServerUnavailable):
            raise ServerLost(outcome)
        if isinstance(outcome, InvalidRequest) and outcome.field in flags:
            raise UsageError(outcome.message, outcome.field)
        if isinstance(outcome, InvalidRequest) and outcome.field == "op":
            raise TprankError(f"{info['model']} can't be used with {self.builder.task_name}: {outcome}")

    def _lacks(self, number: int) -> bool:
        state = self._history.states[number]
        return (not state or (state == _FAILED and self._retry_errors)) and number in self._shard

    def _check_input(self, earlier: Identity) -> None:
        if earlier.input == self._input:
            return
        problem = f"other input than {self._source.path}"
        if not self._history.answers_fit(self._source):
            fix = "give the input that the job was started with"
            if self._manifest and (release := self._manifest.server.get("version")) != __version__:
                fix += f" (if this is it, tprank {release} misread its rows, and the job has to start over)"
            self._refuse(problem, fix)
        if not self._retry_errors:
            self._refuse(f"{problem}, though no answered row has changed", "pass --retry-errors to accept the new one")

    def _check(self, part: str, stored: str, current: dict[str, Any]) -> None:
        if digest(current) != stored:
            old = getattr(self._manifest, part, None)
            detail = f" ({_changes(old, current)})" if old is not None and digest(old) == stored else ""
            fix = "pass --retry-errors to start over, as no row has an answer"
            self._refuse(
                f"other {part}{detail}", f"use the same {part} to resume it" if self._history.has_answers else fix
            )

    def _refuse(self, problem: str, fix: str) -> NoReturn:
        raise TprankError(f"{self._output.path} is the output of {problem}; {fix}, or choose another output")

    def _new_manifest(self, weights: dict[str, Any], info: Body, launch: dict[str, Any] | None) -> Manifest:
        new = Manifest(
            tprank_batch=1,
            input=self._source.digest,
            parameters=self.builder.describe(),
            weights=weights,
            server={name: info.get(name) for name in ("model", "revision", *_CIRCUMSTANCES)},
            launch=launch,
        )
        old = self._manifest
        if old and (old.input, digest(old.parameters), old.weights) == (new.input, digest(new.parameters), weights):
            new.losses = {
                number: count
                for number, count in old.losses.items()
                if 0 < number <= self._source.rows and self._lacks(number)
            }
        return new

    def _warn_of_changes(self, new: Manifest) -> None:
        """Say if the rows that are left may be answered otherwise than those that are done."""
        if not self._history.answered:
            return
        if self._manifest is None:
            lacking = f"{self._output.path} has no manifest to say which release and kernels wrote it"
            say(f"tprank: warning: {lacking}, so answers may differ from its own")
            return
        now = {name: new.server[name] for name in _CIRCUMSTANCES}
        recorded = migration.recorded_server(self._manifest.server, now)
        before = {name: recorded[name] for name in _CIRCUMSTANCES}
        if before != now:
            say(f"tprank: warning: {_changes(before, now)}, so answers may differ from an undisturbed run's")
            if {before["activations"], now["activations"]} == {"float32", "bfloat16"}:
                say(f"tprank: a server with --activations {before['activations']} would round as before")

    def _tidy(self, identity: Identity) -> None:
        """Leave only whole lines, of rows that stay done."""
        history = self._history
        if self._retry_errors and (history.failed or history.identity not in (None, identity)):
            lines = (line for _, line in self._output.read(begun=True) if not line.failed)
            answers = (line for line in lines if history.states[line.row] == _ANSWERED)
            self._output.rewrite((line.row, stamped(line.record, identity, line.row_digest)) for line in answers)
        else:
            self._output.drop_torn_line()


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        return "unset" if value is None else repr(value)[:80]

    names = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} was {show(old.get(name))} and is now {show(new.get(name))}" for name in names)
