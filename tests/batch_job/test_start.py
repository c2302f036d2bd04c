"""A short job's time is mostly its start."""

import subprocess
import sys
from pathlib import Path

from tests.batch_job.mock_server import MockServer


def test_a_plain_job_imports_nothing_that_only_other_jobs_need():
    Path("in.txt").write_text("one\n")
    with MockServer() as server:
        server.info["serves"] = ["embed"]
        command = [sys.executable, "-X", "importtime", "-m", "tprank", "batch", "in.txt", "out"]
        log = subprocess.run([*command, "--connect", server.address], capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "tprank.batch_job.feeder" in imported
    assert imported.isdisjoint({"numpy", "pyarrow", "rich", "av", "tprank.openai_api.bodies", "tprank.launcher.server"})
