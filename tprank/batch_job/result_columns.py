"""The columns that each task adds to the file of --table."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from tprank.batch_job.column_types import TypeInference, chunks
from tprank.batch_job.output import choices_of
from tprank.batch_job.row_requests import RequestBuilder
from tprank.batch_job.rows import Json
from tprank.protocol.schemas import properties_of

Records = Callable[[], Iterator[Json]]
"""Reads the output's lines, from the first."""

_ENTITY = pa.struct(
    {"label": pa.string(), "text": pa.string(), "start": pa.int64(), "end": pa.int64(), "score": pa.float64()}
)
_SENTENCE_END = re.compile(r"[.?!\u2026\u3002\uff01\uff1f\u061f\u0964]\W*$")
_SAMPLES = {"integer": 0, "number": 0.0, "boolean": False, "string": ""}


class ResultColumn(NamedTuple):
    name: str
    type: Any
    value: Callable[[Json], Any]  # of an output line


def result_columns(
    builder: RequestBuilder, row_fields: set[str], records: Records, has_passages: bool = False
) -> list[ResultColumn]:
    """The task's columns, and `error`. `row_fields` has the parameters that some row gives."""
    if builder.task == "generate":
        columns = _generated(builder, row_fields | builder.flags.keys(), records)
    elif builder.task == "embed":
        columns = [_copied("embedding", pa.list_(pa.float32()))]
    elif builder.task == "transcribe":
        times = [_copied("start", pa.float64()), _copied("end", pa.float64())] if has_passages else []
        columns = [*times, _copied("text", pa.string()), _copied("language", pa.string())]
    elif builder.task == "entities":
        kinds = {entity["label"] for record in records() for entity in record.get("entities", ())}
        columns = [*map(_entities_with, sorted(kinds)), _copied("entities", pa.list_(_ENTITY))]
    elif builder.task == "score":
        columns = [_copied("total", pa.float64()), _copied("logprobs", pa.list_(pa.float64()))]
    else:
        labels = builder.flags.get("labels") or next((one["scores"] for one in records() if "scores" in one), ())
        columns = [_copied("label", pa.string()), *map(_score, labels)]
    return [*columns, ResultColumn("error", pa.string(), _error)]


def passages(record: Json, seconds: float) -> list[Json]:
    """A transcript's line as one for each passage, or as itself if it has no speech.

    A passage ends with the first sentence after `seconds`, and with any segment after twice that time.
    """
    groups: list[list[Json]] = [[]]
    for segment in record.get("segments", ()):
        groups[-1].append(segment)
        lasted = segment["end"] - groups[-1][0]["start"]
        if lasted >= 2 * seconds or (lasted >= seconds and _SENTENCE_END.search(segment["text"])):
            groups.append([])
    found = [
        {"start": group[0]["start"], "end": group[-1]["end"], "text": "".join(each["text"] for each in group).strip()}
        for group in groups
        if group
    ]
    return [record | passage for passage in found] or [record]


def _entities_with(label: str) -> ResultColumn:
    """A column that a person can read and filter: each text with this label, once."""

    def texts(record: Json) -> str | None:
        found = (entity["text"] for entity in record.get("entities", ()) if entity["label"] == label)
        return "; ".join(dict.fromkeys(found)) or None

    return ResultColumn(f"entities_{label}", pa.string(), texts)


def _copied(name: str, kind: Any) -> ResultColumn:
    return ResultColumn(name, kind, lambda record: record.get(name))


def _score(label: str) -> ResultColumn:
    return ResultColumn(f"score_{label}", pa.float64(), lambda record: record.get("scores", {}).get(label))


def _error(record: Json) -> str | None:
    """What went wrong with the row in the jobs that made the input, and in this one."""
    faults = [record.get("earlier_error")]
    if error := record.get("error"):
        faults.append(f"{error['field']}: {error['message']}" if error.get("field") else str(error["message"]))
    return "; ".join(dict.fromkeys(filter(None, faults))) or None


def _first_choice(record: Json) -> Json:
    return next(iter(choices_of(record)), {})


def _generated(builder: RequestBuilder, asked: set[str], records: Records) -> list[ResultColumn]:
    columns = _answer_fields(builder.flags.get("json_schema", {}), records)
    columns.append(ResultColumn("text", pa.string(), lambda record: _first_choice(record).get("text")))
    has_openai_lines = "body" in asked
    if not has_openai_lines and any(record.get("reasoning") for record in records()):
        columns += [_copied("content", pa.string()), _copied("reasoning", pa.string())]
    if "n" in asked or has_openai_lines:
        texts = pa.list_(pa.string())
        columns.append(
            ResultColumn("choices", texts, lambda record: [one["text"] for one in choices_of(record)] or None)
        )
    if "logprobs" in asked and not has_openai_lines:
        columns.append(_copied("logprobs", pa.list_(pa.float64())))
    return [
        *columns,
        ResultColumn("finish_reason", pa.string(), lambda record: _first_choice(record).get("finish_reason")),
    ]


def _answer_fields(schema: Json, records: Records) -> list[ResultColumn]:
    """A column for each of the schema's top-level fields, of a type that holds what the model wrote there."""
    inferences: dict[str, TypeInference] = {}
    for name, inner in properties_of(schema, schema, set()):
        declared = inner.get("type") if isinstance(inner, dict) else None
        kinds = declared if isinstance(declared, list) else [declared]
        inferences.setdefault(name, TypeInference()).observe([_SAMPLES.get(str(kind)) for kind in kinds])
    for answers in chunks(map(_answer, records() if inferences else ()), 1024):
        for name, inference in inferences.items():
            inference.observe([answer.get(name) for answer in answers])

    def column(name: str) -> ResultColumn:
        return ResultColumn(name, inferences[name].type, lambda record: _answer(record).get(name))

    return list(map(column, inferences))


def _answer(record: Json) -> Json:
    """The JSON object that the model wrote; an empty one if the row failed or was cut short."""
    if "answer" not in record:  # each of the row's columns asks
        try:
            answer = json.loads(_first_choice(record).get("text") or "")
        except (ValueError, RecursionError):
            answer = None
        record["answer"] = answer if isinstance(answer, dict) else {}
    found: Json = record["answer"]
    return found
