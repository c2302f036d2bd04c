"""A batch job's order of events, in `run_job`, and the checks that keep it from failing row after row."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

from tprank.batch_job.feeder import Feeder, Interrupted, JobSession, Pacing, ServerLost, StopSignals, outcomes
from tprank.batch_job.files import Privacy
from tprank.batch_job.options import JobOptions
from tprank.batch_job.output import OutputFile, format_line
from tprank.batch_job.resume import JobState
from tprank.batch_job.row_requests import FIELDS, ON_TEXTS, RequestBuilder, RowRequest, sample_row
from tprank.batch_job.rows import Answer, Kind, Row, RowOutcome, files_digest
from tprank.batch_job.source import InputRows, open_input
from tprank.client.abilities import require_generation, uses_template
from tprank.errors import InvalidRequest, Overloaded, ServerUnavailable, TprankError, UsageError
from tprank.protocol.faults import quote
from tprank.protocol.wire import Body
from tprank.terminal import one_line, say

SOME_FAILED, UNFINISHED = 3, 75

_JUDGED_BY_THE_MODEL = {
    *("regex", "json_schema", "labels", "logit_bias", "stop_token_ids"),
    *("num_beams", "prompt_name", "chat_template_kwargs", "lora"),
    *("language", "translate", "prompt"),
}
"""Flags that only the server can tell to be wrong, and that would then fail every row."""


class JobServer(Protocol):
    """The server that the options name: a running one, or a private one. It takes packages that a job can't import."""

    def check_options(self, flags: dict[str, Any]) -> dict[str, Any] | None:
        """Refuse what a private server would, without starting it. Returns its `Manifest.launch`; None for another."""

    def fingerprint(self) -> str:
        """The fingerprint that the private server would report, in a fraction of the time to start it."""

    def endpoint(self) -> AbstractContextManager[str | None]:
        """The client's target. A private server lasts as long as the block."""


def run_job(options: JobOptions, server: JobServer) -> int:
    """Answer the rows that the output lacks, and write the table. Returns the exit status."""
    stop, job, table_is_due = StopSignals(), None, options.table is not None
    try:
        with stop.listening(), ExitStack() as stack:
            # All that needs no server is checked first, since a private one may take minutes to start.
            builder = options.builder()
            launch = server.check_options(builder.flags)
            options.check_paths()
            if builder.task == "transcribe":
                from tprank.client.audio import require_decoder

                require_decoder()
            source = open_input(
                stack, options.input_path, builder.layout, options.encoding, options.format, options.output_path
            )
            _check_input(source, builder, options)
            privacy = Privacy(chain(options.inputs, source.named_files()))
            output = OutputFile(options.output_path, privacy, source.rows if options.table else 0)
            stack.callback(output.close)
            job = JobState(source, output, builder, options)

            needs_no_server = job.finished and launch is not None and job.came_from(server.fingerprint(), launch)
            if not needs_no_server:
                with _abandoning(output), server.endpoint() as target, closing(JobSession(target, None)) as client:
                    info = _greet(client, is_needed=not job.finished)
                    if info is not None:
                        job.adopt(info)
                    if info is not None and not job.finished:
                        _check_model(job, info, options)
                        if source.is_plain and job.builder.takes_messages:
                            uses_template(info, job.builder.raw, job.builder.system)
                        if not job.has_answers:
                            _try_flags(job.builder, client, info)
                        _answer_rows(job, client, info, launch, stop)

            if options.table and not job.progress.left:
                from tprank.batch_job.result_table import write_table

                options.check_table(job.builder.task)
                stop.defer()
                write_table(options.table, source, output, job.builder, options.passage_seconds, stop.raise_if_overdue)
                table_is_due = False
    except Interrupted:
        is_answered = job and options.table and not job.progress.left
        event = f"{options.table} was written" if is_answered else "any row was sent"
        say(f"tprank: stopped before {event}")
    except ServerLost as lost:
        say(f"tprank: the server was lost: {one_line(str(lost))}")
    if job is None:
        return UNFINISHED
    say(f"tprank: {job.progress.summary(options.output_path)}")
    if job.progress.left or table_is_due:
        return UNFINISHED
    return SOME_FAILED if job.progress.failed else 0


def _check_input(source: InputRows, builder: RequestBuilder, options: JobOptions) -> None:
    """Say how the input was understood, and refuse arguments that don't go with it."""
    if source.raw_line and builder.system is not None:
        fault = f"the raw `prompt` of line {source.raw_line} takes no system message; give that row `messages`"
        raise UsageError(fault, "system")
    if Kind.OPENAI in source.kinds and builder.task != "generate":
        raise UsageError(
            "OpenAI batch lines name their own task, so they can't take the options of another task than generate"
        )
    for note in source.notes:
        say(f"tprank: {note}")
    if source.raw_line and not builder.raw and builder.takes_messages:
        say("tprank: a JSON row's `prompt` is sent as it is; `messages` go through the chat template")
    if options.table and source.has_pooling_lines:
        raise UsageError("the table has no columns for OpenAI's embedding and reranking lines; read OUT", "table")
    if options.table:
        from tprank.batch_job.result_table import check_fit

        check_fit(options.table, source, builder)


@contextmanager
def _abandoning(output: OutputFile) -> Iterator[None]:
    """Leave no empty output behind bad usage that only the server could show."""
    try:
        yield
    except UsageError:
        output.abandon()
        raise


def _greet(client: JobSession, is_needed: bool) -> Body | None:
    """The server's `info`. None if it isn't there, and the job can do without it."""
    try:
        return client.greet()
    except ServerUnavailable as error:
        if is_needed:
            raise
        say(f"tprank: no row is left, and the weights were not compared: {one_line(str(error))}")
        return None


def _check_model(job: JobState, info: Body, options: JobOptions) -> None:
    """Refuse a job of which this model would fail every row."""
    builder, source = job.builder, job.source
    if source.has_pooling_lines:
        return
    if builder.task in (*ON_TEXTS, "transcribe"):
        if builder.task not in info["serves"]:
            raise TprankError(
                f"{info['model']} can't do {builder.task_name}; its tasks are {', '.join(info['serves'])}"
            )
    elif builder.task not in info["serves"]:  # an NLI model chooses without generating
        require_generation(info)
    builder.check_flags()
    options.check_table(builder.task)
    if builder.layout.image_column is not None and not info["images"]:
        raise UsageError(f"an image column needs a vision-language model, which {info['model']} is not", "image_column")
    if source.is_plain and (unknown := sorted(source.fields - FIELDS[builder.task])):
        fault = (
            f"the column {quote(unknown[0])} of {source.path} is a parameter that doesn't go with {builder.task_name}"
        )
        raise UsageError(f"{fault}; if it is data, leave it out of --parameter-columns", "task")
    if not builder.takes_messages:
        say(f"tprank: the task is {builder.task}")


def _try_flags(builder: RequestBuilder, client: JobSession, info: Body) -> None:
    """Send one short request with the flags, and raise UsageError if the server blames one of them."""
    if _JUDGED_BY_THE_MODEL.isdisjoint(builder.flags):
        return
    while isinstance(outcome := _trial(builder, client, info), Overloaded):
        time.sleep(0.5)
    if isinstance(outcome, ServerUnavailable):
        raise ServerLost(outcome)
    if isinstance(outcome, InvalidRequest) and outcome.field in builder.flags:
        raise UsageError(outcome.message, outcome.field)
    if isinstance(outcome, InvalidRequest) and outcome.field == "op":
        raise TprankError(f"{info['model']} can't be used with {builder.task_name}: {outcome}")


def _trial(builder: RequestBuilder, client: JobSession, info: Body) -> object:
    if builder.task == "transcribe":
        features = bytes(4 * info["audio"]["window_frames"] * info["audio"]["mels"])
        return client.send(builder.sample_window(features)).exception()
    short = {"max_tokens": 1, "min_tokens": 0} if builder.task == "generate" else {}
    requests = [replace(builder, system=None).build(sample_row(**short), info["chat_template"])]
    return outcomes(requests, client.submit(requests))[0]


def _is_blank(row: Row) -> bool:
    return row.fault is None and isinstance(prompt := row.fields.get("prompt"), str) and not prompt.strip()


def _answer_rows(
    job: JobState, client: JobSession, info: Body, launch: dict[str, Any] | None, stop: StopSignals
) -> None:
    """Make each row that is left a request, and its answer a line, until `stop` is asked. Raises ServerLost."""
    output, progress = job.output, job.progress
    identity, manifest = job.begin(info, launch)
    if progress.done:
        say(f"tprank: resuming: {progress.done:,} rows are done, and {progress.left:,} are left")
    stop.defer()
    is_zero_shot = job.builder.task == "choose" and "choose" in info["serves"]

    def build(row: Row) -> RowRequest | Answer:
        if is_zero_shot and _is_blank(row):  # such as a silent recording's text, or a question that was skipped
            return Answer({"label": None, "scores": {}, "prompt_tokens": 0}, prompt_tokens=0)
        # The digest comes first, so that a file which changes in between counts as changed.
        row.files_digest = files_digest(row, job.builder.folder)
        return job.builder.build(row, info["chat_template"])

    def deliver(finished: list[tuple[Row, RowOutcome]]) -> None:
        output.append([(row.number, format_line(row, outcome, identity)) for row, outcome in finished])
        for row, outcome in finished:
            progress.count(row, outcome)
            if client.transcriber and isinstance(outcome, Answer):
                client.transcriber.saved.forget(row)

    save_manifest, pacing = partial(output.write_manifest, manifest), Pacing(manifest.losses)
    with progress.running(), ExitStack() as stack:
        stack.callback(output.sync)
        if job.builder.task == "transcribe":
            from tprank.batch_job.transcripts import transcribing
            from tprank.client.transcription import open_recordings

            client.transcriber = stack.enter_context(transcribing(client, output, identity, progress))
            pacing = Pacing(manifest.losses, open_recordings(bool(job.builder.flags.get("parallel"))))
        Feeder(client, pacing, stop, build, deliver, save_manifest).run(job.source.select(job.lacks), progress.tick)
    save_manifest()
