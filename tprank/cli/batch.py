"""`tprank batch`."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tprank.batch_job.job import run_job
from tprank.batch_job.options import JobOptions, RowShard
from tprank.cli.options import (
    Connect,
    Options,
    PrivateModel,
    Raw,
    System,
    as_usage_error,
    checked_settings,
    choose_adapter,
    endpoint_of,
    model_flags,
    request_flags,
    server_flags,
)

_GROUPS = {"template": "Input", "task": "Task", "json_schema": "Structured output", "audio_column": "Recordings"}


def _shard(text: str) -> RowShard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise typer.BadParameter("the value should be I/N with I from 0 to N-1, such as 0/4")
    return RowShard(int(found[1]), int(found[2]))


@server_flags(private=True)
@request_flags("json_schema")
@model_flags("job", JobOptions, _GROUPS)
def batch(
    input_path: Annotated[
        Path,
        typer.Argument(
            metavar="IN",
            help="Read this Parquet, workbook, CSV, JSON Lines, OpenAI batch or text file, or folder of recordings.",
        ),
    ],
    output_path: Annotated[Path, typer.Argument(metavar="OUT", help="Write this JSON Lines file, or resume it.")],
    job: Options,
    params: Options,
    options: Options,
    connect: Connect = None,
    model: PrivateModel = None,
    shard: Annotated[
        RowShard | None,
        typer.Option(parser=_shard, metavar="I/N", help="Answer every Nth row from row I+1; I is from 0 to N-1."),
    ] = None,
    raw: Raw = False,
    system: System = None,
) -> None:
    """Answer a file of requests, label, extract, embed or score a table's rows, or transcribe recordings.

    Run it again to resume.

    Exit status: 0 done, 1 failed, 2 bad usage, 3 some rows failed, 75 unfinished (signalled, or the server was lost).
    """
    choose_adapter(model, options, params)
    job |= {"params": params, "shard": shard or RowShard(), "raw": raw, "system": system}
    asked = JobOptions(input_path=input_path, output_path=output_path, **job)
    raise typer.Exit(run_job(asked, _ServerOptions(connect, model, options)))


@dataclass
class _ServerOptions:
    """--connect, or --model and its options, as a `JobServer`."""

    connect: str | None
    model: str | None
    options: Options

    def check_options(self, flags: Options) -> dict[str, Any] | None:
        if self.model is None or self.connect is not None:
            return None
        self._settings = checked_settings(self.model, self.options)
        if flags.keys() & {"regex", "json_schema"}:  # before the server spends minutes on loading
            from tprank.frontend.structured_output import check_grammar

            with as_usage_error():
                check_grammar(flags.get("json_schema"), flags.get("regex"))
        return self._settings.model_dump(include={"weights", "kv_dtype"})

    def fingerprint(self) -> str:
        from tprank.launcher.preflight import require_servable
        from tprank.weights.checkpoint import fingerprint
        from tprank.weights.hub import fetch_model

        settings = self._settings
        require_servable(settings.model, settings.revision, settings.trust_remote_code)
        _, folder, lora = fetch_model(settings)
        return fingerprint(folder, settings.chat_template, lora, settings.max_image_pixels)

    def endpoint(self) -> AbstractContextManager[str | None]:
        return endpoint_of(self.connect, self.model, self.options)
