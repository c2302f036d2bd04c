"""The scripts of launch/, submitted as a user would."""

import os
import sys
from pathlib import Path

from tests.support import ROOT, wait_until

VENV = Path(sys.executable).parents[1]


class Job:
    """A script of launch/, submitted from a folder far from the checkout, with no tprank on PATH."""

    def __init__(self, slurm, folder, shape, script, *arguments, env=None, venv=True):
        checkout = folder / "a checkout"
        (checkout / "launch").mkdir(parents=True, exist_ok=True)
        (checkout / "launch" / script).write_bytes((ROOT / "launch" / script).read_bytes())
        if venv and not (checkout / ".venv").exists():
            (checkout / ".venv").symlink_to(VENV)
        environment = slurm.environment | {"TPRANK_STATE_DIR": str(folder)} | (env or {})
        environment.pop("TPRANK_VENV", None)
        path = [part for part in environment["PATH"].split(os.pathsep) if not Path(part, "tprank").exists()]
        environment["PATH"] = os.pathsep.join(path)
        command = ["sbatch", "--parsable", *shape, checkout / "launch" / script, *arguments]
        self.id = slurm(*command, env=environment, cwd=folder)
        self.endpoint_file = folder / f"job-{self.id}.json"
        self._slurm, self._folder = slurm, folder

    @property
    def log(self):
        return "".join(path.read_text() for path in self._folder.glob(f"*-{self.id}.log"))

    def ended(self):
        job = self._slurm.job(self.id)
        return job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED") and (job["JobState"], job["ExitCode"])

    def wait(self, condition, seconds=120):
        wait_until(lambda: condition() or self.ended(), seconds)
        assert condition(), f"{self.log}\n{self._slurm.job(self.id)}"
