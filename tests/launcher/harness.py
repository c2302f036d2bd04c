"""A server run as its user would run it, and streams to disturb it under."""

import contextlib
import json
import os
import signal
import socket
from pathlib import Path

import psutil

import tprank
from tests.support import TPRANK, background, is_gone, wait_until

STREAMS = 8
STREAM_TOKENS = 500


class Running:
    """A `tprank serve`, or the mpirun around it."""

    def __init__(self, process, log, endpoint_file):
        self.process = process
        self.endpoint_file = endpoint_file
        self.client = tprank.Client(endpoint_file, timeout=120)
        self._log = log

    @property
    def log(self):
        return self._log.read_text()

    def endpoint(self):
        return json.loads(self.endpoint_file.read_text())

    def states(self):
        return [replica["state"] for replica in self.endpoint()["replicas"]]

    def wait_ready(self):
        wait_until(lambda: "ready in" in self.log or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log
        return self

    def family(self):
        """The ids of the process and of all that it has started."""
        return [self.process.pid, *(child.pid for child in psutil.Process(self.process.pid).children(recursive=True))]

    def stop_by(self, action, expected=None):
        """`action` must drain the server, which must then end well and leave nothing behind."""
        family = self.family()
        expected = expected or undisturbed(self.client)
        streams = Streams(self.client)
        action()
        assert streams.finish() == expected
        assert self.process.wait(60) == 0, self.log
        wait_gone(family)
        assert not self.endpoint_file.exists()
        assert "Traceback" not in self.log
        assert "failed" not in self.log.rpartition("stopping once")[2]


@contextlib.contextmanager
def serving(folder, model, *options, launcher=(), name="served", **popen):
    """Start a server whose state directory and log are in `folder`. It may not be ready yet."""
    environment = popen.pop("env", os.environ) | {"TPRANK_STATE_DIR": str(folder)}
    command = [*launcher, *TPRANK, "serve", model, "--name", name, "--kv-cache-tokens", 16384, *options]
    log = Path(folder, f"{name}.log")
    with background(command, log, env=environment, **popen) as process:
        server = Running(process, log, Path(folder, f"{name}.json"))
        try:
            yield server
        finally:
            server.client.close()
            print(server.log)  # pytest shows it if the test has failed


def rank_pid(client, rank, replica=0):
    return next(one["pid"] for one in client.info()["ranks"] if (one["replica"], one["rank"]) == (replica, rank))


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def wait_gone(pids, seconds=10):
    wait_until(lambda: all(map(is_gone, pids)), seconds)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _request(index):
    return {"prompt": f"story {index}", "seed": index, "temperature": 0.9, "logprobs": 0, "ignore_eos": True}


class Streams:
    """Seeded streams. When it has been made, each has had its first token."""

    def __init__(self, client, tokens=STREAM_TOKENS):
        self._streams = [client.stream(**_request(index), max_tokens=tokens) for index in range(STREAMS)]
        self._firsts = [next(stream) for stream in self._streams]

    def finish(self):
        """Each stream's text, token ids and log-probabilities."""
        return [_joined([first, *stream]) for first, stream in zip(self._firsts, self._streams, strict=True)]


def _joined(chunks):
    return (
        "".join(chunk.text for chunk in chunks),
        [token for chunk in chunks for token in chunk.token_ids],
        [value for chunk in chunks for value in chunk.logprobs],
    )


def undisturbed(client, tokens=STREAM_TOKENS):
    return Streams(client, tokens).finish()
