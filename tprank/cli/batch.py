"""`tprank batch`."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tprank.batch_job.job import run_job
from tprank.batch_job.layout import Quoting
from tprank.batch_job.options import JobOptions, Shard
from tprank.batch_job.source import Format
from tprank.cli.generate import Raw, System
from tprank.cli.options import (
    Connect,
    Options,
    PrivateModel,
    checked_settings,
    endpoint_of,
    request_flags,
    server_flags,
)
from tprank.errors import InvalidRequest, UsageError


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
    parameter_columns: Annotated[
        str | None, _option("Input", "NAMES", "The columns that set parameters; '' for none. Default: by their names.")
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
    asked = JobOptions(
        input_path=input_path,
        output_path=output_path,
        table=table,
        shard=shard or Shard(),
        retry_errors=retry_errors,
        input_format=input_format,
        encoding=encoding,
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
        parameter_columns=parameter_columns,
        task=task,
        labels=labels,
        prompt_name=prompt_name,
        chat_template_kwargs=chat_template_kwargs,
        json_schema=json_schema,
    )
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
        _check_grammar(flags)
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


def _check_grammar(flags: Options) -> None:
    """Find most bad grammars before a private server spends minutes on loading. The server finds the rest."""
    if flags.keys() & {"regex", "json_schema"}:
        from tprank.frontend.structured_output import check_grammar

        try:
            check_grammar(flags.get("json_schema"), flags.get("regex"))
        except InvalidRequest as error:
            raise UsageError(error.message, error.field) from None
