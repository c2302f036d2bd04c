"""A job's options, read and checked. Each fault is a UsageError."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from tprank.batch_job.readers.layout import InputLayout, Quoting, Template
from tprank.batch_job.readers.recordings import is_folder_of_recordings
from tprank.batch_job.row_requests import DEFAULT_TASKS, FIELDS, RequestBuilder
from tprank.batch_job.source import WORKBOOK_SUFFIXES, Format
from tprank.errors import UsageError
from tprank.option_values import json_object, json_schema, read_text, schema_file
from tprank.protocol.faults import quote
from tprank.terminal import say

_TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".xls", *WORKBOOK_SUFFIXES)
_OF_TRANSCRIBE = ("audio_column", "language", "translate", "prompt", "parallel", "passage_seconds")
_SPACE_BEFORE_COMMA = re.compile(r'("[^"]*")|\s+(?=,)')


@dataclass(frozen=True)
class RowShard:
    """Every `count`th row, starting with row `index` + 1."""

    index: int = 0
    count: int = 1

    def __contains__(self, number: int) -> bool:
        return (number - 1) % self.count == self.index

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def size(self, rows: int) -> int:
        return len(range(self.index, rows, self.count))


def _option(metavar: str | None, description: str) -> Any:
    return Field(None, title=metavar, description=description)


class JobOptions(BaseModel, frozen=True):
    """The options as they were typed. Those with a description become the flags of `tprank batch`."""

    input_path: Path
    output_path: Path
    params: dict[str, Any]  # the request parameters
    shard: RowShard
    raw: bool
    system: str | None

    table: Path | None = _option(
        "FILE", "At the end, write IN's columns and the results to this .parquet, .csv or .xlsx."
    )
    retry_errors: bool = Field(False, description="Redo the rows that failed. They may have been corrected in IN.")

    template: str | None = _option("TEXT", "Make each prompt from this text, with {column} for a cell.")
    template_file: Path | None = _option("FILE", "Read --template from this file.")
    id_column: str | None = _option("NAME", "Take the rows' ids from this column. Default: id, else their numbers.")
    image_column: str | None = _option("NAME", "Take images, or their paths from IN's folder, from this column.")
    sheet: str | None = _option("NAME", "Read this sheet of a workbook. Default: the one with the needed columns.")
    header_lines: str | None = _option("N|N-M", "Take this line, or these lines, as the header. Default: detected.")
    column_names: str | None = _option("A,B,...", "Name the columns of a table that has no header.")
    parameter_columns: str | None = _option(
        "NAMES", "Take request parameters from these columns, or with '' from none. Default: by their names."
    )
    quoting: Quoting | None = _option(None, "Say how the CSV escapes a quote inside a cell. Default: detected.")
    format: Format | None = _option(None, "Read text in this format. Default: by its name, else by its first lines.")
    encoding: str | None = _option("NAME", "Read text in this encoding. Default: UTF-8, UTF-16 or UTF-32.")

    task: Literal["generate", "embed", "classify", "score", "entities", "transcribe"] | None = _option(
        None, "Run this task. Default: the one that the model is for."
    )
    labels: str | None = _option("A,B,...", "Answer with the probability of each of these labels.")
    hypothesis: str | None = _option(
        "TEXT", "Give an NLI model each label in this text. Default: 'This example is {}.'"
    )
    multi_label: bool = Field(
        False, description="Have an NLI model score each label by itself, so that several may hold."
    )
    continuation: str | None = _option("TEXT", "Score the text of this template after the prompt.")
    text_pair: str | None = _option("TEXT", "Classify the prompt paired with the text of this template.")
    prompt_name: str | None = _option("NAME", "Prefix each text with the embedding model's prompt of this name.")
    chat_template_kwargs: str | None = _option(
        "JSON", 'Set the chat template\'s variables: {"enable_thinking": false}.'
    )
    json_schema: str | None = _option("JSON|FILE", "Answer with JSON that fits this schema.")

    audio_column: str | None = _option("NAME", "Take recordings' paths from this column. Default: audio.")
    language: str | None = _option("CODE", "Take the speech to be in this language, such as de. Default: detected.")
    translate: bool = Field(False, description="Translate the speech into English.")
    prompt: str | None = _option("TEXT", "Have the model spell names and terms as this text does.")
    parallel: bool = Field(
        False, description="Cut recordings at pauses, and batch the parts: faster for a few long ones."
    )
    passage_seconds: float | None = _option(
        "N", "Give the table a row for each passage of about N seconds; with 0, for each segment."
    )

    @cached_property
    def given_task(self) -> str | None:
        """The task that the options name or imply. Otherwise the model decides."""
        if self.labels is not None:
            if self.task not in (None, "generate"):
                raise UsageError(f"labels are a task of their own, and don't go with the task {self.task}", "labels")
            return "choose"
        if self.task is None and (self.audio_column is not None or is_folder_of_recordings(self.input_path)):
            return "transcribe"
        implied = "score" if self.continuation is not None else "classify" if self.text_pair is not None else None
        return self.task or implied

    def builder(self) -> RequestBuilder:
        """The checked builder. Without a given task, it has the first default one that takes the flags."""
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            fault = "this is not a known encoding; some are utf-8, utf-16, cp1251 and shift_jis"
            raise UsageError(fault, "encoding") from None
        self._check_transcription()
        flags = self._flags()
        is_listed = self.given_task == "transcribe" and not self._is_recordings
        layout = InputLayout(
            templates=self._templates(),
            id_column=self.id_column,
            image_column=self.image_column,
            audio_column=(self.audio_column or "audio") if is_listed else None,
            is_recordings=self._is_recordings,
            sheet=self.sheet,
            has_continuations=self.task == "score",
            header_lines=None if self.header_lines is None else _header_lines(self.header_lines),
            column_names=None if self.column_names is None else _csv_line(self.column_names, "column_names"),
            quoting=self.quoting,
            parameter_columns=self._parameter_columns(),
        )
        task = self.given_task or next((task for task in DEFAULT_TASKS if flags.keys() <= FIELDS[task]), "generate")
        builder = RequestBuilder(task, flags, self.raw, self.system, layout, layout.folder_of(self.input_path))
        builder.check_flags()
        return builder

    def check_paths(self) -> None:
        """Refuse an output or a table that would harm the job's other files, or could not be written at the end."""
        with suppress(OSError):
            if self.output_path.samefile(self.input_path):
                raise UsageError("the output is the same file as IN; choose another name", "OUT")
        if self.output_path.suffix.lower() in _TABLE_SUFFIXES:
            say("tprank: warning: OUT is JSON Lines whatever its name; for a table, add --table FILE")
        if self.table is not None:
            from tprank.batch_job.result_table import check_path

            if self.shard.count > 1:
                fault = "the table needs every row; join the shards' outputs with cat, and rerun with that as OUT"
                raise UsageError(fault, "table")
            may_be_inside = self._is_recordings and self.table.suffix.lower() != ".parquet"
            check_path(self.table, ({} if may_be_inside else {"IN": self.input_path}) | {"OUT": self.output_path})
        self.check_table(self.given_task)

    def check_table(self, task: str | None) -> None:
        if self.table is not None and self.table.suffix.lower() == ".xlsx" and task == "embed":
            raise UsageError("a workbook's cell can't hold an embedding; write a .parquet table", "table")

    @property
    def inputs(self) -> list[Path]:
        """IN, and the files whose text the options take."""
        paths = self.input_path, self.template_file, schema_file(self.json_schema)
        return [path for path in paths if path is not None]

    @property
    def _is_recordings(self) -> bool:
        """Whether IN is a folder of recordings. With a column's name, a folder is a table of Parquet files."""
        return self.given_task == "transcribe" and self.audio_column is None and self.input_path.is_dir()

    def _check_transcription(self) -> None:
        is_transcription = self.given_task == "transcribe"
        for name in ("template", "template_file", "parameter_columns") if is_transcription else _OF_TRANSCRIBE:
            if getattr(self, name) is not type(self).model_fields[name].default:
                fault = "doesn't go with recordings" if is_transcription else "goes with --task transcribe"
                raise UsageError(f"this option {fault}", name)
        if self.passage_seconds is not None and self.table is None:
            raise UsageError("this option goes with --table, which is missing", "passage_seconds")
        if self.passage_seconds is not None and not self.passage_seconds >= 0:
            raise UsageError("the value should be 0 or more", "passage_seconds")

    def _flags(self) -> dict[str, Any]:
        flags = {
            "json_schema": json_schema(self.json_schema),
            "chat_template_kwargs": json_object(self.chat_template_kwargs, "chat_template_kwargs"),
            "labels": None if self.labels is None else _labels(self.labels),
        }
        flags |= self.model_dump(
            include={"prompt_name", "hypothesis", "multi_label", "language", "translate", "prompt", "parallel"},
            exclude_defaults=True,
        )
        return self.params | {name: value for name, value in flags.items() if value is not None}

    def _parameter_columns(self) -> list[str] | None:
        if self.parameter_columns is None:
            return None
        names = _csv_line(self.parameter_columns, "parameter_columns")
        if names and (self.template is not None or self.template_file is not None):
            raise UsageError("a template makes every column data, so leave this option out", "parameter_columns")
        return names

    def _templates(self) -> dict[str, Template]:
        templates = {}
        if self.template is not None:
            if self.template_file is not None:
                raise UsageError("give either --template-file or --template", "template_file")
            templates["prompt"] = Template(self.template, "template")
        elif self.template_file is not None:  # an editor ends the last line, which its user doesn't see
            templates["prompt"] = Template(
                read_text(self.template_file, "template_file").removesuffix("\n"), "template_file"
            )
        for name, text in {"continuation": self.continuation, "text_pair": self.text_pair}.items():
            if text is not None:
                if not templates:
                    raise UsageError("this option goes with --template, which is missing", name)
                templates[name] = Template(text, name)
        if templates and self.image_column is None and not any(each.columns for each in templates.values()):
            fault = "the template names no column, so every row would get the same prompt; {column} is a cell"
            raise UsageError(fault, templates["prompt"].option)
        return templates


def _header_lines(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9][0-9]{0,8})(?:-([0-9]{1,9}))?", text)
    if not found or int(found[2] or found[1]) < int(found[1]):
        raise UsageError("the value should be a line's number, such as 3, or a range, such as 1-2", "header_lines")
    return int(found[1]), int(found[2] or found[1])


def _csv_line(text: str, option: str) -> list[str]:
    """Texts as a line of CSV: one with a comma, or that starts with a space, is in double quotes."""
    try:
        return next(csv.reader([_SPACE_BEFORE_COMMA.sub(r"\1", text.strip())], skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise UsageError(f"the value should be a line of CSV: {error}", option) from None


def _labels(text: str) -> list[str]:
    labels = _csv_line(text, "labels")
    if len(labels) < 2 or "" in labels:
        raise UsageError("the value should be two or more texts with commas between them, such as yes,no", "labels")
    for label in labels:
        if labels.count(label) > 1:
            raise UsageError(f"the list has {quote(label)} twice", "labels")
    return labels
