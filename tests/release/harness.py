"""Running the command line, and comparing what comes back with what a release gave."""

import atexit
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import UnionType

import pytest

TOLERANCE = 1e-3
"""Of a log-probability or an embedding. Another order of summation moves these by about 1e-5."""

PATIENCE = 200
"""Seconds to wait for anything, on a busy machine."""

STORED = Path(__file__).with_name("stored")
LAUNCH = Path(__file__).parents[2] / "launch"


def environment(folder):
    """The variables that keep tprank within `folder` and off the network, and put this Python's commands first."""
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "TPRANK_STATE_DIR": str(folder / "state"),
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
    }


def _variables(added):
    return os.environ | {name: str(value) for name, value in added.items()}


def run(*command, status=0, **variables):
    """The finished process, which must have exited with `status`."""
    words = list(map(str, command))
    done = subprocess.run(words, input="", capture_output=True, text=True, timeout=PATIENCE, env=_variables(variables))
    assert done.returncode == status, done.stderr
    return done


@functools.cache
def _fork_server():
    command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def cli(*arguments, status=0, stdin="", **variables):
    """`run` for the `tprank` command, without the time that it takes to import."""
    words, server = list(map(str, arguments)), _fork_server()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
        for file, text in zip(files, (stdin, "", ""), strict=True):
            file.write_text(text)
        call = [words, _variables(variables), Path.cwd(), PATIENCE, files]
        print(json.dumps(call, default=str), file=server.stdin, flush=True)
        done = subprocess.CompletedProcess(words, int(server.stdout.readline()), *map(Path.read_text, files[1:]))
    assert done.returncode == status, done.stderr
    return done


@contextlib.contextmanager
def running(*command, stderr=None, **variables):
    """A process that gets SIGTERM at the end, unless it has ended."""
    words = list(map(str, command))
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=stderr, env=_variables(variables)) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def dead_address():
    """A port of our own, at which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{holder.getsockname()[1]}"


def read_json(path):
    return json.loads(path.read_bytes())


@dataclass(frozen=True)
class Each:
    """In a pattern: a list, not empty, whose items all match `pattern`."""

    pattern: object


def assert_matches(value, pattern, place="value"):
    """In a pattern, a type matches its instances, a float what is within `TOLERANCE`, and a dict any superset."""
    match pattern:
        case type() | UnionType():
            assert isinstance(value, pattern), place
        case dict():
            assert pattern.keys() <= value.keys(), place
            for key, inner in pattern.items():
                assert_matches(value[key], inner, f"{place}[{key!r}]")
        case Each():
            assert_matches(value, [pattern.pattern] * max(len(value), 1), place)
        case list() | tuple():
            assert (type(value), len(value)) == (type(pattern), len(pattern)), place
            for index, inner in enumerate(pattern):
                assert_matches(value[index], inner, f"{place}[{index}]")
        case float():
            assert value == pytest.approx(pattern, abs=TOLERANCE), place
        case _:
            assert (type(value), value) == (type(pattern), pattern), place
