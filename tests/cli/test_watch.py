"""`tprank status --watch`, on a pseudo-terminal and in a pipe."""

import fcntl
import json
import os
import pty
import re
import signal
import struct
import subprocess
import termios

import pytest

from tests.support import ENDLESS, TPRANK, cli


@pytest.fixture
def watch(tiny_server, client):
    with client.stream("a", n=8, **ENDLESS) as stream:
        next(stream)
        yield ["status", "--watch", "--interval", "0.1", "--connect", tiny_server.endpoint_file]


@pytest.mark.parametrize("columns", [100, 40])
def test_a_terminal_gets_a_bar_a_rank_and_is_restored(watch, columns):
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    environment |= {"TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen([*TPRANK, *watch], stdin=terminal, stdout=terminal, env=environment) as process:
        seen = b""
        while len(re.findall("█.*%", seen.decode(errors="ignore"))) < 2:
            seen += os.read(reader, 65536)
        process.send_signal(signal.SIGINT)
        while b"\x1b[?1049l" not in seen:  # back from the alternate screen
            seen += os.read(reader, 65536)
    assert process.returncode == 0
    lines = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", seen.decode().replace("\x1b[H", "\n")).splitlines()
    assert {line[0] for line in lines if re.search("█.*%", line)} == {"0", "1"}
    assert any("1 running" in line for line in lines)
    assert max(map(len, lines)) <= columns


def test_a_pipe_gets_a_line_a_reading(watch):
    header, *rows = cli(*watch, "--timeout", 1).stdout.splitlines()
    assert header.split()[:3] == ["time", "state", "running"]
    assert rows[-1].split()[1:3] == ["ready", "1"]
    last = json.loads(cli(*watch, "--timeout", 1, "--json").stdout.splitlines()[-1])
    assert last["recent"]["generated_per_second"] > 0


def test_a_mistyped_name_is_an_error(state_dir):
    run = cli("status", "--watch", "--connect", "nobody")
    assert (run.returncode, run.stdout) == (1, "")
    assert "nobody" in run.stderr
