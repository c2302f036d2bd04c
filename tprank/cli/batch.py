"""`tprank batch`."""

import contextlib
import re
from pathlib import Path
from typing import Annotated

import typer

from tprank.cli.generate import Raw, System, uses_template
from tprank.cli.options import Connect, Options, PrivateModel, check_params, endpoint_of, request_flags, server_flags
from tprank.client.batch.feeder import ServerLost
from tprank.client.batch.job import Job
from tprank.client.batch.output import Output
from tprank.client.batch.recipe import Recipe
from tprank.client.batch.rows import Shard
from tprank.client.batch.signals import Interrupted, Stop
from tprank.client.batch.source import Format, Source
from tprank.client.batch.text import TextFile
from tprank.client.blocking import Client
from tprank.client.session import Session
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


@server_flags()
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
    stop = Stop()
    stop.listen()
    check_params(params)
    recipe, job = Recipe(params, raw, system), None
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(contextlib.closing(TextFile(input_path, encoding)))
            with contextlib.suppress(OSError):
                if output_path.samefile(input_path):
                    raise typer.BadParameter("is the same file as IN; choose another name", param_hint="OUT")
            source = Source(file, input_format)
            for note in source.notes():
                say(f"tprank: {note}")
            output = stack.enter_context(contextlib.closing(Output(output_path)))
            job = Job(source, output, recipe, shard or Shard(), retry_errors)
            target = stack.enter_context(endpoint_of(connect, model, options))
            if source.is_plain:
                with Client(target) as client:
                    uses_template(client, raw, system)
            session = stack.enter_context(contextlib.closing(Session(target, None)))
            job.run(session, session.info().result(), stop)
    except Interrupted:
        say("tprank: stopped before any row was sent")
    except ServerLost as lost:
        say(f"tprank: the server was lost: {one_line(str(lost))}")
    if job is None:
        raise typer.Exit(UNFINISHED)
    say(f"tprank: {job.tally.summary(output_path)}")
    raise typer.Exit(UNFINISHED if job.tally.left else SOME_FAILED if job.tally.failed else 0)
