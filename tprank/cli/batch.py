"""`tprank batch`."""

import re
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from tprank.batch_job.feeder import Interrupted, PinnedClient, ServerLost, StopSignals
from tprank.batch_job.job import BatchJob, Shard
from tprank.batch_job.output import Output
from tprank.batch_job.requests import RequestBuilder
from tprank.batch_job.source import Format, Source, open_source
from tprank.cli.generate import Raw, System, require_writer, uses_template
from tprank.cli.options import (
    Connect,
    Options,
    PrivateModel,
    check_params,
    checked_settings,
    endpoint_of,
    request_flags,
    server_flags,
)
from tprank.client.blocking import Client
from tprank.errors import ServerUnavailable
from tprank.protocol.wire import Body
from tprank.settings import Settings
from tprank.terminal import one_line, say

SOME_FAILED, UNFINISHED = 3, 75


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


@server_flags(private=True)
@request_flags()
def batch(
    input_path: Annotated[
        Path,
        typer.Argument(metavar="IN", help="JSON Lines, OpenAI batch lines, CSV with a prompt column, or plain text."),
    ],
    output_path: Annotated[Path, typer.Argument(metavar="OUT", help="JSON Lines. If it exists, the job resumes.")],
    params: Options,
    options: Options,
    connect: Connect = None,
    model: PrivateModel = None,
    raw: Raw = False,
    system: System = None,
    shard: Annotated[
        Shard | None, typer.Option(parser=_shard, metavar="I/N", help="Answer every Nth row; I is from 0 to N-1.")
    ] = None,
    retry_errors: Annotated[
        bool, typer.Option("--retry-errors", help="Redo the rows that failed. They may have been corrected in IN.")
    ] = False,
    input_format: Annotated[
        Format | None, typer.Option("--format", help="IN's format. Default: by its name, else by its first lines.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(parser=_encoding, metavar="NAME", help="IN's encoding. Default: UTF-8, UTF-16 or Windows-1252."),
    ] = None,
) -> None:
    """Answer a file of requests. Run it again to resume.

    Exit status: 0 done, 1 failed, 2 bad usage, 3 some rows failed, 75 unfinished (signalled, or the server was lost).
    """
    check_params(params)
    settings = None if model is None or connect is not None else checked_settings(model, options)
    launch = settings.model_dump(include={"weights", "kv_dtype"}) if settings else None
    stop, job = StopSignals(), None
    try:
        with stop.listening(), ExitStack() as stack:
            source = open_source(stack, input_path, encoding, input_format, output_path)
            _announce(source, output_path, raw, system)
            output = stack.enter_context(closing(Output(output_path)))
            job = BatchJob(source, output, RequestBuilder(params, raw, system), shard or Shard(), retry_errors)
            if not (job.finished and settings and job.came_from(_fingerprint(settings), launch)):
                target = stack.enter_context(endpoint_of(connect, model, options))
                server = stack.enter_context(closing(PinnedClient(target)))
                if info := _greet(server, job):
                    require_writer(info)
                    if source.is_plain and not job.finished:
                        with Client(target) as client:
                            uses_template(client, raw, system)
                    job.run(server, info, stop, launch)
    except Interrupted:
        say("tprank: stopped before any row was sent")
    except ServerLost as lost:
        say(f"tprank: the server was lost: {one_line(str(lost))}")
    if job is None:
        raise typer.Exit(UNFINISHED)
    say(f"tprank: {job.progress.summary(output_path)}")
    raise typer.Exit(UNFINISHED if job.progress.left else SOME_FAILED if job.progress.failed else 0)


def _announce(source: Source, output_path: Path, raw: bool, system: str | None) -> None:
    """Say how the input was understood, and refuse arguments that don't go with it."""
    with suppress(OSError):
        if output_path.samefile(source.path):
            raise typer.BadParameter("is the same file as IN; choose another name", param_hint="OUT")
    if source.raw_line and system is not None:
        raise typer.BadParameter(
            f"can't go with the raw `prompt` of line {source.raw_line}; give that row `messages` instead",
            param_hint="--system",
        )
    for note in source.notes():
        say(f"tprank: {note}")
    if source.raw_line and not raw:
        say("tprank: a JSON row's `prompt` is sent as it is; `messages` go through the chat template")


def _fingerprint(settings: Settings) -> str:
    """The fingerprint that a private server would report, in a fraction of the time to start one."""
    from tprank.launcher.preflight import require_servable
    from tprank.weights.checkpoint import fingerprint
    from tprank.weights.hub import fetch_model

    require_servable(settings.model, settings.revision, settings.trust_remote_code)
    _, folder, lora = fetch_model(settings)
    return fingerprint(folder, settings.chat_template, lora, settings.max_image_pixels)


def _greet(server: PinnedClient, job: BatchJob) -> Body | None:
    """The server's `info`. A finished job can do without."""
    try:
        return server.greet()
    except ServerUnavailable as error:
        if not job.finished:
            raise
        say(f"tprank: no row is left, and the weights were not compared: {one_line(str(error))}")
        return None
