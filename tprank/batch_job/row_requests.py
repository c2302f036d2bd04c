"""Turns a row and the command's flags into a request for the job's task."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tprank.batch_job.readers.layout import InputLayout
from tprank.batch_job.rows import RAW_WITH_SYSTEM, Kind, Row, recording_of, with_image_paths, with_system
from tprank.client import encoding
from tprank.errors import InvalidRequest, UsageError
from tprank.protocol import requests
from tprank.protocol.faults import quote, suggestion
from tprank.protocol.requests import ALIASES

if TYPE_CHECKING:
    from tprank.batch_job.line_requests import LineRequest

DEFAULT_TASKS = ("generate", "classify", "entities", "embed")
"""Without --task, a job does the first of these that the model serves."""

ON_TEXTS = ("classify", "entities", "embed")
"""The tasks whose requests are lists of texts."""

_INTERNAL = {"stream", "resume", "first_cache_tokens", "clip_max_tokens", "texts", "labels", "features"}
FIELDS = {
    "generate": requests.Generate.model_fields.keys() - _INTERNAL | ALIASES.keys(),
    "choose": requests.Choose.model_fields.keys() - _INTERNAL,
    "score": requests.Score.model_fields.keys() - _INTERNAL,
    "embed": requests.Embed.model_fields.keys() - _INTERNAL | {"prompt"},
    "classify": requests.Classify.model_fields.keys() - _INTERNAL | {"prompt", "text_pair"},
    "entities": requests.Entities.model_fields.keys() - _INTERNAL | {"prompt"},
    "transcribe": requests.Transcribe.model_fields.keys() - _INTERNAL | {"audio", "parallel"},
}
"""What a row may give, by task. `choose` is the task of --labels."""


class AudioRequest(NamedTuple):
    """A recording, which takes a request for each of its windows."""

    audio: Path | bytes
    params: dict[str, Any]

    @property
    def size(self) -> int:
        return len(self.audio) if isinstance(self.audio, bytes) else 0


class RowRequest(NamedTuple):
    """A row's request. A text for a task in `ON_TEXTS` may share a list with others that have the same `pooling`."""

    row: Row
    op: str  # the task, or "line" for one of OpenAI's lines
    message: "encoding.Request | LineRequest | AudioRequest"
    text: Any = None
    pooling: dict[str, Any] | None = None  # the parameters

    @property
    def size(self) -> int:
        return len(self.message.data) if isinstance(self.message, encoding.Request) else self.message.size


@dataclass(frozen=True)
class RequestBuilder:
    """The job's task, and all that the command line adds to its rows. Paths start from `folder`."""

    task: str = "generate"
    flags: dict[str, Any] = field(default_factory=dict)
    raw: bool = False
    system: str | None = None
    layout: InputLayout = field(default_factory=InputLayout)
    folder: Path = Path()

    @property
    def takes_messages(self) -> bool:
        return "messages" in FIELDS[self.task]

    def describe(self) -> dict[str, Any]:
        """The flags that shape an answer. A timeout doesn't, so a rerun may have another."""
        given = {"seed": 0} | self.flags | {"raw": self.raw or None, "system": self.system, "timeout": None}
        given |= self.layout.describe() | {"task": None if self.task == "generate" else self.task}
        return {name: value for name, value in given.items() if value is not None}

    def check_flags(self) -> None:
        """Raise UsageError for a flag that the task doesn't take, or whose value no model would."""
        options = {name: name for name in [*self.flags, *self.layout.templates] if name != "labels"}
        options |= {} if self.system is None else {"messages": "system"}
        options |= {} if self.layout.image_column is None else {"images": "image_column"}
        for name, option in options.items():
            if name not in FIELDS[self.task]:
                raise UsageError(f"this option doesn't go with {self.task_name}", option)
        try:
            if self.task == "transcribe":
                requests.decode(self.sample_window(bytes(4)).data)
            else:
                sample = replace(self, raw=False).build(sample_row(), has_template=True).message
                assert isinstance(sample, encoding.Request)
                requests.decode(sample.data)
        except InvalidRequest as error:
            raise UsageError(error.message, options.get(error.field or "", error.field)) from None

    def sample_window(self, features: bytes) -> encoding.Request:
        """A request on which to try a transcription's flags."""
        return encoding.encode("transcribe", self.flags | {"parallel": None}, features=features)

    @property
    def task_name(self) -> str:
        return "--labels" if self.task == "choose" else f"the task {self.task}"

    def build(self, row: Row, has_template: bool) -> RowRequest:
        """A row's request. Raises InvalidRequest if the row can't be sent."""
        if row.fault:
            raise row.fault
        if row.kind is Kind.OPENAI:
            from tprank.batch_job.line_requests import LineRequest

            line = LineRequest.of(row, self._fields(replace(row, fields={})), self.system)
            line.defaults.update(with_image_paths(line.defaults, self.folder))
            return RowRequest(row, "line", line)
        fields = self._fields(row)
        if (audio := recording_of(row, self.folder)) is not None:
            del fields["audio"]
            return RowRequest(row, self.task, AudioRequest(audio, fields))
        if fields.get("prompt") == "" and self.task != "entities":
            raise InvalidRequest("the prompt is empty", "prompt")
        if self.task in ON_TEXTS:
            if "prompt" not in fields:
                raise InvalidRequest("a prompt is required", "prompt")
            text = [fields.pop("prompt"), fields.pop("text_pair")] if "text_pair" in fields else fields.pop("prompt")
            if not isinstance(text, str | list):
                raise InvalidRequest("the prompt should be a string or a list of token ids", "prompt")
            return RowRequest(row, self.task, encoding.encode(self.task, fields | {"texts": [text]}), text, fields)
        if self.takes_messages:
            self._converse(fields, as_turn=row.kind is Kind.PLAIN and has_template and not self.raw)
            fields |= with_image_paths(fields, self.folder)
        if self.task == "generate":
            source: dict[str, Any] = {name: fields.pop(name) for name in ("prompt", "messages") if name in fields}
            return RowRequest(row, self.task, encoding.generation(source, fields, None))
        return RowRequest(row, self.task, encoding.with_images(self.task, fields, None))

    def _fields(self, row: Row) -> dict[str, Any]:
        """The row's own fields, over the flags."""
        own = row.fields
        for name in own:
            if name not in (known := FIELDS[self.task]):
                advice = suggestion(name.lower(), sorted({*known, "id", "metadata"}))
                advice = advice or '; put your own data under "metadata", or use --template'
                of_task = "" if self.task == "generate" else f" of {self.task_name}"
                raise InvalidRequest(f"this is not a parameter{of_task}{advice}", quote(name)[1:-1])
        overridden = {ALIASES.get(name, name) for name in own}
        fields = {name: value for name, value in self.flags.items() if name not in overridden}
        if self.task in ("generate", "transcribe"):
            fields["seed"] = _derived_seed(self.flags.get("seed", 0), row.id)
        return fields | own

    def _converse(self, fields: dict[str, Any], as_turn: bool) -> None:
        """Make the prompt a user's turn if `as_turn`, and put --system first."""
        if as_turn:
            content = fields.pop("prompt")
            if self.layout.image_column is not None and "images" in fields:  # so that no cell can place an image
                content = [*({"type": "image"} for _ in fields["images"]), {"type": "text", "text": content}]
            fields["messages"] = [{"role": "user", "content": content}]
        if self.system is not None:
            if "prompt" in fields:
                raise InvalidRequest(RAW_WITH_SYSTEM, "prompt")
            if "messages" in fields:
                fields["messages"] = with_system(fields["messages"], self.system)


def sample_row(**fields: Any) -> Row:
    """A row on which to try the flags."""
    return Row(1, 1, Kind.PLAIN, fields={"prompt": "a", **fields})


def _derived_seed(seed: int, row_id: str | int) -> int:
    """A row's seed, of 53 bits so that any JSON reader keeps it. The ids 7 and "7" are one, as in a CSV file."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{row_id}".encode()).digest()[:8]) >> 11
