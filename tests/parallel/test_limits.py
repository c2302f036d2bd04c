"""Under the limits of an account or a container, tprank works or names the limit."""

import os
import resource
import subprocess
import sys

import pytest

from tests.parallel.test_shares import write
from tests.support import ROOT
from tests.tiny import make_checkpoint
from tprank.errors import StartupError
from tprank.parallel import limits
from tprank.parallel.requirements import require_rank_room, require_supervisor_room


def under(ulimit, program):
    """The last line that a Python program prints, or fails with, under real limits."""
    imports = "from tprank.parallel.limits import *; from tprank.parallel.requirements import *; "
    command = ["bash", "-c", f'{ulimit} && exec "$@"', "bash", sys.executable, "-B", "-c", imports + program]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    return (done.stdout + done.stderr).splitlines()[-1]


@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_the_address_space_that_is_left_can_be_reserved_and_no_more(flag):
    program = (
        "from tprank.weights.memory import reserve; _, left = address_space(); "
        "held = reserve(left - (16 << 20), huge_pages=False); reserve(32 << 20, huge_pages=False)"
    )
    line = under(f"ulimit {flag} 2000000", program)
    assert "can't reserve 32 MB" in line
    assert f"held to `ulimit {flag} 2000000`" in line


@pytest.mark.parametrize(
    ("ulimit", "call", "words"),
    [
        ("ulimit -v 400000", "require_rank_room('')", "`ulimit -v 400000` leaves a rank no room"),
        ("ulimit -n 40", "require_rank_room('')", "`ulimit -n` allows 40"),
        (
            "ulimit -n 500 && ulimit -Sn 40",
            "require_rank_room(''), resource.getrlimit(resource.RLIMIT_NOFILE)",
            "500, 500",
        ),
        ("ulimit -f 100", "require_rank_room('MPICH')", "raise `ulimit -f`"),
        ('cd "$(mktemp -d)" && rmdir "$PWD"', "require_supervisor_room(1)", "the working folder has been deleted"),
        ("umask 277", "require_supervisor_room(1)", "the umask 0277"),
    ],
)
def test_a_limit_that_is_too_low_is_raised_or_named(ulimit, call, words):
    assert words in under(ulimit, f"print({call})")


def test_mpich_is_refused_without_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "SHARED_MOUNT", str(tmp_path / "absent"))
    require_rank_room("Open MPI v5")
    with pytest.raises(StartupError, match=r"absent, which is missing.*--shm-size"):
        require_rank_room("MPICH Version: 5")


@pytest.mark.parametrize(("line", "folder"), [("0::/box", "box"), ("4:pids:/box", "pids/box")])
def test_a_control_group_limits_tasks(tmp_path, line, folder):
    write(tmp_path, {"proc/self/cgroup": line})
    write(tmp_path / "sys/fs/cgroup" / folder, {"pids.max": 30, "pids.current": 9})
    assert limits.tasks_left(tmp_path) == 21


def test_too_few_tasks_for_the_ranks_are_refused(monkeypatch):
    unlimited = limits.soft_limit
    monkeypatch.setattr(os, "getuid", lambda: 2**31)  # who has no process
    monkeypatch.setattr(limits, "soft_limit", lambda kind: 25 if kind == resource.RLIMIT_NPROC else unlimited(kind))
    require_supervisor_room(1)
    with pytest.raises(StartupError, match=r"needs 28 more.*leave 25: raise `ulimit -u`"):
        require_supervisor_room(2)


def test_a_throttle_and_strict_overcommit_limit_memory(tmp_path):
    write(tmp_path, {"proc/self/cgroup": "0::/", "proc/meminfo": "CommitLimit: 7 kB\nCommitted_AS: 5 kB"})
    write(tmp_path / "sys/fs/cgroup", {"memory.max": "max", "memory.high": 9000, "memory.current": 1000})
    assert limits.available_memory(tmp_path) == 8000
    write(tmp_path, {"proc/sys/vm/overcommit_memory": 2})
    assert limits.available_memory(tmp_path) == 2048


def test_a_model_is_served_under_a_small_address_space_by_an_account_without_a_home(tmp_path):
    model = make_checkpoint(tmp_path / "model", "llama")
    # Python imports this in every process, so each finds no entry for its user, as in a container.
    (tmp_path / "sitecustomize.py").write_text("import pwd\npwd.getpwuid = lambda uid: {}[uid]\n")
    unset = ("HOME", "USER", "LOGNAME", "TPRANK_STATE_DIR")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    variables["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(ROOT)])

    def run(*arguments):
        command = ["bash", "-c", 'ulimit -v 3000000 && exec "$@"', "bash", sys.executable, "-m", "tprank", *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=variables, timeout=120)

    served = run("generate", "Hi", "--model", str(model), "-n", "2", "--threads", "1", "--max-tokens", "2")
    assert served.returncode == 0, served.stderr
    named = run("serve", str(model))
    assert (named.returncode, "Traceback" in named.stderr, "set TPRANK_STATE_DIR" in named.stderr) == (1, False, True)
