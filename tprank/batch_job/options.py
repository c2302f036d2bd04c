"""The options that say what a job asks of each row, read and checked. Each fault is a UsageError."""

import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tprank import charset
from tprank.batch_job.layout import Layout, Template
from tprank.batch_job.requests import DEFAULT_TASKS, FIELDS, RequestBuilder
from tprank.batch_job.rows import UsageError
from tprank.protocol import limits
from tprank.protocol.requests import quote

_SPACE_BEFORE_COMMA = re.compile(r'("[^"]*")|\s+(?=,)')


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """The options as they were typed. `params` has the request parameters among them."""

    params: dict[str, Any]
    raw: bool
    system: str | None
    template: str | None
    template_file: Path | None
    continuation: str | None
    text_pair: str | None
    id_column: str | None
    image_column: str | None
    sheet: str | None
    task: str | None
    labels: str | None
    prompt_name: str | None
    chat_template_kwargs: str | None
    json_schema: str | None

    @property
    def given_task(self) -> str | None:
        """The task that the options name or imply. Otherwise the model decides."""
        if self.labels is not None:
            if self.task not in (None, "generate"):
                raise UsageError(f"are answers for a model that writes text, and don't go with {self.task}", "labels")
            return "choose"
        implied = "score" if self.continuation is not None else "classify" if self.text_pair is not None else None
        return self.task or implied

    def builder(self, folder: Path) -> RequestBuilder:
        """The checked builder. Without a given task, it has the first default one that takes the flags."""
        flags = self._flags()
        layout = Layout(self._templates(), self.id_column, self.image_column, self.sheet, self.task == "score")
        task = self.given_task or next((task for task in DEFAULT_TASKS if flags.keys() <= FIELDS[task]), "generate")
        builder = RequestBuilder(task, flags, self.raw, self.system, layout, folder)
        builder.check_flags()
        return builder

    def _flags(self) -> dict[str, Any]:
        schema, labels = self.json_schema, self.labels
        if schema is not None and not schema.lstrip().startswith(("{", "[")):
            schema = _read(Path(schema), "json_schema")
        flags = {
            "json_schema": _json_object(schema, "json_schema"),
            "chat_template_kwargs": _json_object(self.chat_template_kwargs, "chat_template_kwargs"),
            "labels": None if labels is None else _labels(labels),
            "prompt_name": self.prompt_name,
        }
        return self.params | {name: value for name, value in flags.items() if value is not None}

    def _templates(self) -> dict[str, Template]:
        templates = {}
        if self.template is not None:
            if self.template_file is not None:
                raise UsageError("give either this or --template", "template_file")
            templates["prompt"] = Template(self.template, "template")
        elif self.template_file is not None:  # an editor ends the last line, which its user doesn't see
            templates["prompt"] = Template(
                _read(self.template_file, "template_file").removesuffix("\n"), "template_file"
            )
        for name, text in {"continuation": self.continuation, "text_pair": self.text_pair}.items():
            if text is not None:
                if not templates:
                    raise UsageError("goes with --template", name)
                templates[name] = Template(text, name)
        if templates and self.image_column is None and not any(each.columns for each in templates.values()):
            fault = "names no column, so every row would get the same prompt; {column} is a cell"
            raise UsageError(fault, templates["prompt"].option)
        return templates


def _read(path: Path, option: str) -> str:
    try:
        with path.open("rb") as file:
            data = io.BytesIO(file.read(limits.MESSAGE_BYTES + 1))
        if len(data.getvalue()) > limits.MESSAGE_BYTES:
            raise UsageError(f"{path} has more than {limits.MESSAGE_BYTES:,} bytes, which no request can hold", option)
        return io.TextIOWrapper(data, charset.encoding_of(data)).read().removeprefix("\ufeff")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"can't read the file {path}: {getattr(error, 'strerror', error)}", option) from None


def _json_object(text: str | None, option: str) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"is not JSON: {error}", option) from None
    if not isinstance(value, dict):
        raise UsageError("should be a JSON object", option)
    return value


def _labels(text: str) -> list[str]:
    """Labels as a line of CSV: one with a comma, or that starts with a space, is in double quotes."""
    try:
        labels = next(csv.reader([_SPACE_BEFORE_COMMA.sub(r"\1", text.strip())], skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise UsageError(f"should be a line of CSV: {error}", "labels") from None
    if len(labels) < 2 or "" in labels:
        raise UsageError("should be two or more texts with commas between them, such as yes,no", "labels")
    for label in labels:
        if labels.count(label) > 1:
            raise UsageError(f"has {quote(label)} twice", "labels")
    return labels
