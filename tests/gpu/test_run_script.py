"""tests/gpu/run.sh, with the CPU as its device."""

import os
import re
import subprocess
from pathlib import Path


def run(report, *arguments):
    environment = os.environ | {"TPRANK_GPU_REPORT": str(report), "CUDA_VISIBLE_DEVICES": ""}
    command = [Path(__file__).with_name("run.sh"), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_rehearsal_runs_every_step_and_writes_one_report(tmp_path):
    result = run(tmp_path / "report.md", "--rehearse", "-n0", "-k", "in_every_type and NormCase")
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "report.md").read_text()
    assert (len(re.findall(r"^Passed in", report, re.MULTILINE)), "3 passed" in report) == (4, True)
    assert re.search(r"^\| 1 of 5 in and 1 out( \| [\d,.]+){4} \|$", report, re.MULTILINE)
    assert re.search(r"^\| 1 \| 1( \| [\d.]+){2} \|$", report, re.MULTILINE)


def test_without_a_gpu_it_says_so_and_reports_nothing(tmp_path):
    result = run(tmp_path / "report.md")
    assert (result.returncode, "torch sees no GPU" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])
