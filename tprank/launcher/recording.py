"""Keeps a deployment's run record, from before it has an endpoint file until it has ended."""

import contextlib
from collections.abc import Iterator

from tprank import logs
from tprank.client.run_monitor import is_served
from tprank.errors import TprankError
from tprank.launcher.deployment import endpoint_path
from tprank.protocol.run_record import RunRecord
from tprank.settings import Settings


def record_start(settings: Settings) -> None:
    RunRecord.of_this_process().write(endpoint_path(settings))


def record_failure(settings: Settings, cause: str) -> None:
    RunRecord.of_this_process(cause).write(endpoint_path(settings))


def record_stop(settings: Settings) -> None:
    RunRecord.of_this_process().remove(endpoint_path(settings))


@contextlib.contextmanager
def recorded(settings: Settings) -> Iterator[None]:
    if is_served(endpoint_path(settings)):  # this start will be refused, and the record is the live deployment's
        yield
        return
    record_start(settings)
    try:
        yield
    except Exception as error:
        record_failure(settings, str(error) if isinstance(error, TprankError) else logs.cause(error))
        raise
    finally:
        record_stop(settings)  # which leaves a failure's record
