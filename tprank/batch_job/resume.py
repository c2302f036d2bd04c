"""What a job has done so far, and whether this run's input, options and model go with that."""

from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from tprank.batch_job import migration
from tprank.batch_job.options import JobOptions, RowShard
from tprank.batch_job.output import Identity, Line, Manifest, OutputFile, choices_of, digest, read_manifest, stamped
from tprank.batch_job.progress import JobProgress
from tprank.batch_job.row_requests import DEFAULT_TASKS, FIELDS, RequestBuilder
from tprank.batch_job.rows import Kind, files_digest
from tprank.batch_job.source import InputRows
from tprank.errors import TprankError, UsageError
from tprank.protocol.wire import Body
from tprank.terminal import say
from tprank.version import __version__

_ANSWERED, _FAILED = 1, 2
_WEIGHTS = ("fingerprint", "weights", "kv_dtype", "defaults")
_CIRCUMSTANCES = ("version", "kernels", "activations", "kv_dtype", "max_context", "path")
"""What may change with only a warning: a requeued job may land on other hardware, or a retry need a longer context."""


def answers_alike(earlier: Body, later: Body) -> bool:
    """Whether a server with the `info` `later` answers every row as one with `earlier` does."""
    has_adapters = earlier.get("adapters", {}).items() <= later.get("adapters", {}).items()
    names = (*_WEIGHTS, *_CIRCUMSTANCES, "served_model_name")
    return has_adapters and all(earlier.get(name) == later.get(name) for name in names)


class History:
    """What earlier runs have left in the output. The answers of the `stale` rows count as failures."""

    def __init__(
        self, path: Path, lines: Iterable[tuple[int, Line]], rows: int, shard: RowShard, stale: Collection[int] = ()
    ) -> None:
        self.states = states = bytearray(rows + 1)  # by row number; 0 for a row without a line
        self.identity: Identity | None = None
        self.cut_short = 0
        self._file_digests = array("Q")  # by row number, once a line has one; 0 for a row without
        self._answered_sum = 0  # of the rows' digests: a sum can be compared in any order, with no list of them
        self._overshoots = False
        stamp = None

        def refusal(problem: str) -> TprankError:
            return TprankError(f"{path}, line {number}: {problem}")

        for number, line in lines:  # noqa: B007
            if stamp is None:
                stamp, self.identity = line.stamp, line.identity
            if line.stamp != stamp:
                raise refusal("this line is another job's than those above; give each job its own file")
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
                if line.files_digest:
                    self._file_digests = self._file_digests or array("Q", [0]) * (rows + 1)
                    self._file_digests[line.row] = int(line.files_digest, 16)
                if choices := choices_of(line.record):
                    self.cut_short += any(choice.get("finish_reason") == "length" for choice in choices)
        self.answered, self.failed = states.count(_ANSWERED), states.count(_FAILED)

    @property
    def has_answers(self) -> bool:
        return bool(self.answered) or self._overshoots

    def answers_fit(self, source: InputRows) -> bool:
        """Whether every row that has an answer is, in this input, as it was when it got it."""
        rows = source.select(lambda number: self.states[number] == _ANSWERED)
        return sum(int(digest(row.canonical()), 16) for row in rows) == self._answered_sum and not self._overshoots

    def with_changed_files(self, source: InputRows) -> set[int]:
        """The answered rows whose files hold something else now. A file that is gone says nothing of that."""
        recorded = self._file_digests
        rows = source.select(lambda number: recorded[number] != 0) if recorded else ()
        current = ((row.number, files_digest(row, source.folder)) for row in rows)
        return {number for number, now in current if now is not None and int(now, 16) != recorded[number]}


class JobState:
    """A job's input and output, checked against each other as far as needs no server. Only `begin` writes.

    Unless the options or the input give the task, the builder's is only a guess until `adopt` has seen the model.
    """

    def __init__(self, source: InputRows, output: OutputFile, builder: RequestBuilder, options: JobOptions) -> None:
        shard, retry_errors = options.shard, options.retry_errors
        self.source, self.output, self.builder = source, output, builder
        self._shard, self._retry_errors = shard, retry_errors
        self._task_is_given = options.given_task is not None or Kind.OPENAI in source.kinds
        self._input = digest(source.digest)
        self._manifest = read_manifest(output.path)
        self._history = history = History(output.path, self._lines(self._manifest is not None), source.rows, shard)
        # Errors alone are nothing to stay consistent with, if they are all to be redone.
        self._earlier = history.identity if history.has_answers or not retry_errors else None
        if earlier := self._earlier:
            if not self._task_is_given:
                guesses = (replace(builder, task=task) for task in DEFAULT_TASKS)
                self.builder = next((one for one in guesses if digest(one.describe()) == earlier.parameters), builder)
            self._check("parameters", earlier.parameters, self.builder.describe())
            self._check_input(earlier)
            if stale := history.with_changed_files(source):
                if not retry_errors:
                    rows = f"row {min(stale)}" + (f" and {len(stale) - 1:,} more" if len(stale) > 1 else "")
                    files = "recordings" if builder.task == "transcribe" else "images"
                    self._refuse(
                        f"other {files} (those of {rows} have changed)", "pass --retry-errors to redo such rows"
                    )
                self._history = history = History(output.path, self._lines(begun=True), source.rows, shard, stale)
        failed = 0 if retry_errors else history.failed
        total = shard.size(source.rows)
        self.progress = JobProgress(total, history.answered, failed, history.cut_short, source.repeated_ids)

    @property
    def finished(self) -> bool:
        return not self.progress.left and (self._earlier is None or self._earlier.input == self._input)

    @property
    def has_answers(self) -> bool:
        return self._history.has_answers

    def came_from(self, fingerprint: str, launch: dict[str, Any] | None) -> bool:
        """Whether the output's lines are known to be those of a private server with this model and these options."""
        earlier, manifest = self._earlier, self._manifest
        if earlier is None or manifest is None or digest(manifest.weights) != earlier.weights:
            return False
        if "adapters" in manifest.weights:  # only the server tells their fingerprints
            return False
        return (manifest.weights.get("fingerprint"), manifest.launch) == (fingerprint, launch)

    def adopt(self, info: Body) -> None:
        """Settle the task by what the model serves, and refuse a model that isn't the one the job began with."""
        if not self._task_is_given:
            self.builder = replace(self.builder, task=self._default_task(info))
        if earlier := self._earlier:
            weights = self._weights(info)
            self._check("weights", earlier.weights, weights)
            if Kind.OPENAI in self.source.kinds:  # a line's `model` keeps the meaning that it had
                info["adapters"] = weights.get("adapters", {})
            self._check("parameters", earlier.parameters, self.builder.describe())

    def _default_task(self, info: Body) -> str:
        """The task that the model is for. If an embedding model has kept its LM head, the job has to tell which."""
        tasks = [task for task in DEFAULT_TASKS if task in info["serves"]]
        if "transcribe" in info["serves"]:
            raise UsageError(f"{info['model']} transcribes; give a folder of recordings as IN, or --audio-column")
        if self._earlier and self.builder.task == "embed" and "entities" in tasks:
            return "embed"  # as earlier releases did with a token classifier
        if not tasks:
            raise TprankError(f"{info['model']} does none of a batch job's tasks: it can't {', '.join(DEFAULT_TASKS)}")
        if (head := info.get("unserved_head")) and not self._earlier:
            raise UsageError(f"a task is needed, since tprank doesn't serve {head}; --task embed embeds", "task")
        if not {"generate", "embed"} <= set(tasks):
            return tasks[0]
        asked = {*self.builder.flags, *self.source.fields, *(() if self.builder.system is None else ["messages"])}
        fitting = [task for task in tasks if asked <= FIELDS[task]]
        if self._earlier or not fitting:
            return self.builder.task
        if len(fitting) > 1:
            raise UsageError(f"a task is needed, since {info['model']} can both generate and embed", "task")
        return fitting[0]

    def _weights(self, info: Body) -> dict[str, Any]:
        """What the server's answers depend on, in the form in which the output has it."""
        model, stored = {name: info[name] for name in _WEIGHTS}, self._manifest.weights if self._manifest else None
        served = info.get("adapters") or {}
        if Kind.OPENAI not in self.source.kinds and "lora" not in self.source.fields:  # no row can name one
            served = {name: own for name, own in served.items() if name == self.builder.flags.get("lora")}

        def having(adapters: dict[str, str]) -> dict[str, Any]:
            return model | {"adapters": adapters} if adapters else model

        if self._earlier:
            recorded = stored.get("adapters", {}) if stored else {}
            is_alike = recorded != served and self._keeps_its_adapters(recorded, served)
            for current in map(having, [served, recorded] if is_alike else [served]):
                for form in migration.earlier_weights(current, stored):
                    if digest(form) == self._earlier.weights:
                        return form
        return having(served)

    def _keeps_its_adapters(self, recorded: dict[str, str], served: dict[str, str]) -> bool:
        """Whether every adapter that the job names is as it was. The others may come and go."""
        changed = {name for name, _ in recorded.items() ^ served.items()}
        return self.builder.flags.get("lora") not in changed and not self.source.names_model(changed)

    def begin(self, info: Body, launch: dict[str, Any] | None) -> tuple[Identity, Manifest]:
        """Make the output ready for new lines. Returns what they are to be stamped with, and the saved manifest."""
        weights = self._weights(info)
        identity = Identity(self._input, digest(self.builder.describe()), digest(weights))
        manifest = self._new_manifest(weights, info, launch)
        self._warn_of_changes(manifest)
        self.output.restrict()
        self.output.write_manifest(manifest)
        self._tidy(identity)
        return identity, manifest

    def lacks(self, number: int) -> bool:
        """Whether this run has to answer the row."""
        state = self._history.states[number]
        return (not state or (state == _FAILED and self._retry_errors)) and number in self._shard

    def _lines(self, begun: bool) -> Iterator[tuple[int, Line]]:
        """The output's lines. A folder's rows are known by their files, so adding one doesn't unseat the others."""
        rows = self.source.select(lambda _: True) if self.builder.layout.is_recordings else ()
        by_file = {row.id: row for row in rows if not row.fault}
        for number, line in self.output.read(begun):
            if by_file and line.identity.input != self._input:
                row = by_file.get(str(line.record.get("id")))
                place = row.number if row else self.source.rows + 1
                row_digest = digest(row.canonical()) if row else line.row_digest
                line = Line(line.record | {"row": place}, place, line.stamp, row_digest)
            yield number, line

    def _check_input(self, earlier: Identity) -> None:
        if earlier.input == self._input:
            return
        problem = f"other input than {self.source.path}"
        if not self._history.answers_fit(self.source):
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
            self._refuse(f"other {part}{detail}", f"use the same {part} to resume it" if self.has_answers else fix)

    def _refuse(self, problem: str, fix: str) -> NoReturn:
        raise TprankError(f"{self.output.path} is the output of {problem}; {fix}, or choose another output")

    def _new_manifest(self, weights: dict[str, Any], info: Body, launch: dict[str, Any] | None) -> Manifest:
        new = Manifest(
            tprank_batch=1,
            input=self.source.digest,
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
                if 0 < number <= self.source.rows and self.lacks(number)
            }
        return new

    def _warn_of_changes(self, new: Manifest) -> None:
        """Say if the rows that are left may be answered otherwise than those that are done."""
        if not self._history.answered:
            return
        if self._manifest is None:
            lacking = f"{self.output.path} has no manifest to say which release and kernels wrote it"
            say(f"tprank: warning: {lacking}, so answers may differ from its own")
            return
        now = {name: new.server[name] for name in _CIRCUMSTANCES}
        recorded = migration.recorded_server(self._manifest.server, self._manifest.weights, now)
        before = {name: recorded[name] for name in _CIRCUMSTANCES}
        if before != now:
            say(f"tprank: warning: {_changes(before, now)}, so answers may differ from an undisturbed run's")
            if {before["activations"], now["activations"]} == {"float32", "bfloat16"}:
                say(f"tprank: a server with --activations {before['activations']} would round as before")

    def _tidy(self, identity: Identity) -> None:
        """Leave only whole lines, of rows that stay done."""
        history = self._history
        if self._retry_errors and (history.failed or history.identity not in (None, identity)):
            lines = (line for _, line in self._lines(begun=True) if not line.failed)
            answers = (line for line in lines if history.states[line.row] == _ANSWERED)
            self.output.rewrite((line.row, stamped(line.record, identity, line.row_digest)) for line in answers)
        else:
            self.output.drop_torn_line()


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        return "unset" if value is None else repr(value)[:80]

    names = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} was {show(old.get(name))} and is now {show(new.get(name))}" for name in names)
