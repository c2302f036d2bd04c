"""`tprank batch` in this process, which saves the interpreter's start. Tests that kill it use a process of its own."""

import gc
import signal
import sys
from typing import NamedTuple

import pytest

from tests.batch_job.mock_server import MockServer
from tprank.batch_job.feeder import SIGNALS
from tprank.cli import main


class Run(NamedTuple):
    status: int
    log: str


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command with exactly these arguments."""

    monkeypatch.setattr(gc, "freeze", lambda: None)  # which would keep other tests' garbage for ever

    def run(*arguments):
        handlers = {number: signal.getsignal(number) for number in SIGNALS}
        monkeypatch.setattr(sys, "argv", ["tprank", "batch", *map(str, arguments)])
        try:
            with pytest.raises(SystemExit) as exited:
                main()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        printed = capsys.readouterr()
        assert printed.out == ""
        return Run(exited.value.code, printed.err)

    return run


@pytest.fixture
def batch(command, tiny_server):
    """Runs it against the shared server."""
    return lambda *arguments: command(*arguments, "--connect", tiny_server.endpoint_file)


@pytest.fixture
def mocked(command):
    """Runs it against a server that answers a prompt with the prompt in capitals, and out of order."""
    with MockServer() as server:
        yield lambda *arguments: command(*arguments, "--connect", server.address)
