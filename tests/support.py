"""What the service's tests share: waiting, the command line as a process, and the wire without the client."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import numpy as np
import psutil
import zmq

from tprank.engine.executor import Executor
from tprank.engine.sampler import HostOutputs, Reducer
from tprank.kernels import dispatch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
GPT2 = "openai-community/gpt2"

ROOT = Path(__file__).parents[1]
TPRANK = [sys.executable, "-m", "tprank"]
MPIRUN = str(Path(sys.executable).with_name("mpirun"))

ANY_PORT = "127.0.0.1:0"

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}
"""Parameters that keep the tiny model busy for seconds."""


def wait_until(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def is_idle(client):
    stats = client.stats()
    return stats["running"] == stats["waiting"] == stats["kv_tokens_used"] == 0


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def bits(result):
    """All of a completion that must not depend on what else the server did, or a score as it is."""
    return getattr(result, "choices", result)


def cli(*arguments, **options):
    return subprocess.run([*TPRANK, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)


@contextlib.contextmanager
def background(command, log, **options):
    """A process whose output goes to the file `log`. Whatever is left of it and its children is killed at the end."""
    with Path(log).open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT, **options
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


class Wire:
    """A bare DEALER socket to a server's first replica."""

    def __init__(self, endpoint_file, **socket_options):
        endpoint = json.loads(Path(endpoint_file).read_text())
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        options = {"linger": 0, "rcvtimeo": 60_000}
        if keys := endpoint["keys"]:
            options["curve_serverkey"] = keys["server_public"].encode()
            options["curve_publickey"] = keys["client_public"].encode()
            options["curve_secretkey"] = keys["client_secret"].encode()
        for name, value in (options | socket_options).items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint["replicas"][0]["address"])

    def send(self, body, request_id=b"1"):
        self.socket.send_multipart([b"tprank/1", request_id, body if isinstance(body, bytes) else msgpack.packb(body)])

    def receive(self, kinds=("result", "error")):
        """The next reply of these kinds, with its request id."""
        while True:
            _, request_id, data = self.socket.recv_multipart()
            if (body := msgpack.unpackb(data))["type"] in kinds:
                return request_id, body

    def ask(self, body):
        self.send(body)
        return self.receive()[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


def local_executor(forward):
    """The engine's executor for a model in this process. `forward` takes a batch, and gives its outputs or logits."""
    kernels = dispatch.rounder()

    def step(batch):
        outputs = forward(batch)
        return HostOutputs(outputs, kernels) if isinstance(outputs, np.ndarray) else outputs

    return Executor(step, Reducer(kernels))
