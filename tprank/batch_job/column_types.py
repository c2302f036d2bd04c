"""Arrow's types and arrays for columns whose types nothing states."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from itertools import islice
from types import NoneType
from typing import Any, TypeVar

import pyarrow as pa

from tprank.batch_job.readers.cells import cell_text

T = TypeVar("T")

_SCALARS = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({date}): pa.date32(),
    frozenset({datetime}): pa.timestamp("us"),
    frozenset({date, datetime}): pa.timestamp("us"),  # a workbook has a date for a time that falls on midnight
    frozenset({time}): pa.time64("us"),
    frozenset({timedelta}): pa.duration("us"),
}
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError, RecursionError)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    items = iter(items)
    while chunk := list(islice(items, size)):
        yield chunk


class TypeInference:
    """Finds the one Arrow type that holds all of a column's values, or else text. They come a chunk at a time."""

    def __init__(self) -> None:
        self._kinds: set[type] = set()
        self._largest = 0  # of the whole numbers
        self._nested = pa.null()  # None once lists or maps have been seen that no one type holds

    def observe(self, values: Sequence[Any]) -> None:
        kinds = set(map(type, values)) - {NoneType}
        self._kinds |= kinds
        if int in kinds:
            self._largest = max(self._largest, *(abs(value) for value in values if type(value) is int))
        if kinds and kinds <= {list, dict} and self._nested is not None:
            try:
                array = pa.array(values)
                schemas = [pa.schema({"value": each}) for each in (self._nested, array.type)]
                self._nested = pa.unify_schemas(schemas, promote_options="permissive").types[0]
                if "double" in str(array.type) and _truths(array.to_pylist()) != _truths(values):
                    self._nested = None  # Arrow makes a truth value among floats a number
            except _MISFITS:
                self._nested = None

    @property
    def type(self) -> Any:
        if self._kinds in ({list}, {dict}):
            is_writable = self._nested is not None and "struct<>" not in str(self._nested)  # Parquet has no such type
            return self._nested if is_writable else pa.string()
        if self._largest >= (2**53 if float in self._kinds else 2**63):
            return pa.string()
        return _SCALARS.get(frozenset(self._kinds), pa.string())


def _truths(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_truths, value.values() if isinstance(value, dict) else value))
    return int(isinstance(value, bool))


def to_array(values: Sequence[Any], kind: Any) -> Any:
    """An Arrow array of a type that `TypeInference` found, or that the values are known to have."""
    if kind == pa.string():
        if set(map(type, values)) <= {str, NoneType}:
            with suppress(UnicodeError):
                return pa.array(values, kind)
        return pa.array([None if value is None else valid_text(cell_text(value)) for value in values], kind)
    if pa.types.is_timestamp(kind):
        values = [datetime.combine(value, time()) if type(value) is date else value for value in values]
    return pa.array(values, kind)


def valid_text(text: str) -> str:
    """The text with `?` for each lone surrogate, which stands for what could not be decoded."""
    return text if text.isascii() else text.encode(errors="replace").decode()
