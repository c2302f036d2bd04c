"""`tprank batch`."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tprank.batch_job.feeder import Interrupted, ServerLost, StopSignals
from tprank.batch_job.files import Privacy
from tprank.batch_job.job import BatchJob, Shard
from tprank.batch_job.layout import Quoting
from tprank.batch_job.options import TaskOptions
from tprank.batch_job.output import Output
from tprank.batch_job.pinned_client import PinnedClient
from tprank.batch_job.requests import FIELDS, RequestBuilder
from tprank.batch_job.rows import Kind, UsageError
from tprank.batch_job.source import WORKBOOK_SUFFIXES, Format, Source, open_source
from tprank.cli.generate import Raw, System, require_writer, uses_template
from tprank.cli.options import (
    Connect,
    Options,
    PrivateModel,
    checked_settings,
    endpoint_of,
    request_flags,
    server_flags,
)
from tprank.client.blocking import Client
from tprank.errors import InvalidRequest, ServerUnavailable, TprankError
from tprank.protocol.requests import quote
from tprank.protocol.wire import Body
from tprank.settings import Settings
from tprank.terminal import one_line, say

SOME_FAILED, UNFINISHED = 3, 75

_TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".xls", *WORKBOOK_SUFFIXES)


def _shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise typer.BadParameter("should be I/N with I from 0 to N-1, such as 0/4")
    return Shard(int(found[1]), int(found[2]))


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise typer.BadParameter("is not a known encoding; some are utf-8, utf-16, cp1251 and shift_jis") from None
    return name


def _option(group: str, metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=group, **more)


@server_flags(private=True)
@request_flags("json_schema")
def batch(
    input_path: Annotated[
        Path,
        typer.Argument(metavar="IN", help="Parquet, a workbook, CSV, JSON Lines, OpenAI batch lines or plain text."),
    ],
    output_path: Annotated[Path, typer.Argument(metavar="OUT", help="JSON Lines. If it exists, the job resumes.")],
    params: Options,
    options: Options,
    connect: Connect = None,
    model: PrivateModel = None,
    table: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="At the end, write IN's columns and the results to this .parquet or .csv."),
    ] = None,
    shard: Annotated[
        Shard | None,
        typer.Option(parser=_shard, metavar="I/N", help="Answer every Nth row; I is from 0 to N-1."),
    ] = None,
    retry_errors: Annotated[
        bool, typer.Option("--retry-errors", help="Redo the rows that failed. They may have been corrected in IN.")
    ] = False,
    raw: Raw = False,
    system: System = None,
    template: Annotated[str | None, _option("Input", "TEXT", "The prompt, with {column} for a cell.")] = None,
    template_file: Annotated[Path | None, _option("Input", "FILE", "The same, from a file.")] = None,
    id_column: Annotated[
        str | None, _option("Input", "NAME", "The rows' ids. Default: id, else their numbers.")
    ] = None,
    image_column: Annotated[str | None, _option("Input", "NAME", "Images, or their paths from IN's folder.")] = None,
    sheet: Annotated[
        str | None, _option("Input", "NAME", "A workbook's sheet. Default: the one with the columns.")
    ] = None,
    header_lines: Annotated[
        str | None, _option("Input", "N|N-M", "The header's line, or its first and last. Default: found.")
    ] = None,
    column_names: Annotated[
        str | None, _option("Input", "A,B,...", "The columns of a table that has no header.")
    ] = None,
    quoting: Annotated[
        Quoting | None, _option("Input", None, "How CSV has a quote inside a cell. Default: whichever fits the file.")
    ] = None,
    input_format: Annotated[
        Format | None,
        _option("Input", None, "The format of text. Default: by its name, else by its first lines.", "--format"),
    ] = None,
    encoding: Annotated[
        str | None,
        _option("Input", "NAME", "The encoding of text. Default: UTF-8, UTF-16 or UTF-32.", parser=_encoding),
    ] = None,
    task: Annotated[
        Literal["generate", "embed", "classify", "score"] | None,
        _option("Task", None, "Default: what the model is for, of generate, classify and embed."),
    ] = None,
    labels: Annotated[str | None, _option("Task", "A,B,...", "Give each label's probability as the answer.")] = None,
    continuation: Annotated[
        str | None, _option("Task", "TEXT", "A template of the text to score after the prompt.")
    ] = None,
    text_pair: Annotated[str | None, _option("Task", "TEXT", "A template of the second text to classify.")] = None,
    prompt_name: Annotated[str | None, _option("Task", "NAME", "One of an embedding model's prompts.")] = None,
    chat_template_kwargs: Annotated[
        str | None, _option("Task", "JSON", 'Variables of the chat template: {"enable_thinking": false}.')
    ] = None,
    json_schema: Annotated[
        str | None, _option("Structured output", "JSON|FILE", "Answer with JSON that fits this schema.")
    ] = None,
) -> None:
    """Answer a file of requests, or label, extract, embed or score a table's rows. Run it again to resume.

    Exit status: 0 done, 1 failed, 2 bad usage, 3 some rows failed, 75 unfinished (signalled, or the server was lost).
    """
    stop, job, table_is_due = StopSignals(), None, table is not None
    shard = shard or Shard()
    asked = TaskOptions(
        params=params,
        raw=raw,
        system=system,
        template=template,
        template_file=template_file,
        continuation=continuation,
        text_pair=text_pair,
        id_column=id_column,
        image_column=image_column,
        sheet=sheet,
        header_lines=header_lines,
        column_names=column_names,
        quoting=quoting,
        task=task,
        labels=labels,
        prompt_name=prompt_name,
        chat_template_kwargs=chat_template_kwargs,
        json_schema=json_schema,
    )
    try:
        with stop.listening(), _as_bad_usage(), ExitStack() as stack:
            builder = asked.builder(input_path.parent)
            settings = None if model is None or connect is not None else checked_settings(model, options)
            if settings:
                _check_grammar(builder.flags)
            _check_paths(input_path, output_path, table, shard)

            source = open_source(stack, input_path, builder.layout, encoding, input_format, output_path)
            _announce(source, builder)
            if table and source.has_pooling_lines:
                raise UsageError("has no columns for OpenAI's embedding and reranking lines; read OUT", "table")
            privacy = Privacy([input_path, *asked.files])
            output = stack.enter_context(
                closing(Output(output_path, privacy, indexed_rows=source.rows if table else 0))
            )
            task_is_given = asked.given_task is not None or Kind.OPENAI in source.kinds
            job = BatchJob(source, output, builder, task_is_given, shard, retry_errors)
            launch = settings.model_dump(include={"weights", "kv_dtype"}) if settings else None
            if not (job.finished and settings and job.came_from(_fingerprint(settings), launch)):
                with _abandoning(output), endpoint_of(connect, model, options) as target:
                    _serve(job, source, target, stop, launch)
            if table and not job.progress.left:
                from tprank.batch_job.result_table import write_table

                stop.defer()
                write_table(table, source, output, job.builder, stop.raise_if_overdue)
                table_is_due = False
    except Interrupted:
        is_done = job and table and not job.progress.left
        say(f"tprank: stopped before {f'{table} was written' if is_done else 'any row was sent'}")
    except ServerLost as lost:
        say(f"tprank: the server was lost: {one_line(str(lost))}")
    if job is None:
        raise typer.Exit(UNFINISHED)
    say(f"tprank: {job.progress.summary(output_path)}")
    raise typer.Exit(UNFINISHED if job.progress.left or table_is_due else SOME_FAILED if job.progress.failed else 0)


@contextmanager
def _as_bad_usage() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        flag = error.field and ("--choices" if error.field == "n" else f"--{error.field}".replace("_", "-"))
        raise typer.BadParameter(one_line(error.message), param_hint=flag) from None


@contextmanager
def _abandoning(output: Output) -> Iterator[None]:
    """Leave no empty output behind bad usage that only the server could show."""
    try:
        yield
    except (UsageError, typer.BadParameter):
        output.abandon()
        raise


def _check_grammar(flags: Options) -> None:
    """Find most bad grammars before a private server spends minutes on loading. The server finds the rest."""
    if flags.keys() & {"regex", "json_schema"}:
        from tprank.frontend.grammars import check_form

        try:
            check_form(flags.get("json_schema"), flags.get("regex"))
        except InvalidRequest as error:
            raise UsageError(error.message, error.field) from None


def _check_paths(input_path: Path, output_path: Path, table: Path | None, shard: Shard) -> None:
    with suppress(OSError):
        if output_path.samefile(input_path):
            raise typer.BadParameter("is the same file as IN; choose another name", param_hint="OUT")
    if output_path.suffix.lower() in _TABLE_SUFFIXES:
        say("tprank: warning: OUT is JSON Lines whatever its name; for a table, add --table FILE.parquet or .csv")
    if table is not None:
        from tprank.batch_job.result_table import check_path

        if shard.count > 1:
            raise UsageError("needs every row; join the shards' outputs with cat, and run it on that as OUT", "table")
        check_path(table, input_path, output_path)


def _announce(source: Source, builder: RequestBuilder) -> None:
    """Say how the input was understood, and refuse arguments that don't go with it."""
    if source.raw_line and builder.system is not None:
        fault = f"can't go with the raw `prompt` of line {source.raw_line}; give that row `messages` instead"
        raise UsageError(fault, "system")
    if Kind.OPENAI in source.kinds and builder.task != "generate":
        raise UsageError(
            "OpenAI batch lines say what they ask, so no option of another task than generate goes with them"
        )
    for note in source.notes:
        say(f"tprank: {note}")
    if source.raw_line and not builder.raw and builder.takes_messages:
        say("tprank: a JSON row's `prompt` is sent as it is; `messages` go through the chat template")


def _serve(job: BatchJob, source: Source, target: str | None, stop: StopSignals, launch: dict[str, Any] | None) -> None:
    """Answer the rows that are left, if the model goes with the job. A finished job can do without a server."""
    with closing(PinnedClient(target)) as server:
        try:
            info = server.greet()
        except ServerUnavailable as error:
            if not job.finished:
                raise
            say(f"tprank: no row is left, and the weights were not compared: {one_line(str(error))}")
            return
        job.adopt(info)
        if job.finished:
            return
        _check_model(job.builder, source, info)
        if source.is_plain and job.builder.takes_messages:
            with Client(target) as client:
                uses_template(client, job.builder.raw, job.builder.system)
        job.run(server, info, stop, launch)


def _check_model(builder: RequestBuilder, source: Source, info: Body) -> None:
    """Refuse a job of which this model would fail every row."""
    if source.has_pooling_lines:
        return
    if builder.task not in ("embed", "classify"):
        require_writer(info)
    elif builder.task not in info["serves"]:
        raise TprankError(f"{info['model']} can't {builder.task}; it can {' and '.join(info['serves'])}")
    builder.check_flags()
    if builder.layout.image_column is not None and not info.get("images"):
        raise UsageError(f"needs a vision-language model, which {info['model']} is not", "image_column")
    if source.is_plain and (unknown := sorted(source.fields - FIELDS[builder.task])):
        fault = (
            f"the column {quote(unknown[0])} of {source.path} is a parameter that doesn't go with {builder.task_name}"
        )
        raise UsageError(f"{fault}; rename it, or make the columns data with --template '{{prompt}}'", "task")
    if not builder.takes_messages:
        say(f"tprank: the task is {builder.task}")


def _fingerprint(settings: Settings) -> str:
    """The fingerprint that a private server would report, in a fraction of the time to start one."""
    from tprank.launcher.preflight import require_servable
    from tprank.weights.checkpoint import fingerprint
    from tprank.weights.hub import fetch_model

    require_servable(settings.model, settings.revision, settings.trust_remote_code)
    _, folder, lora = fetch_model(settings)
    return fingerprint(folder, settings.chat_template, lora, settings.max_image_pixels)
