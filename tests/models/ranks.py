"""Jobs of 1, 2 and 3 real ranks that load whichever model a test names, and answer its requests."""

import contextlib
import os
import subprocess
import sys
from collections import Counter

import msgpack

from tests.models.served import Served
from tests.rotation import WHOLE_PRODUCT
from tests.support import MPIRUN, ROOT
from tprank.errors import StartupError

COUNTS = (1, 2, 3) if WHOLE_PRODUCT else (1, 3)
"""Of `each` and `alike`. Most tests that name a single count name 2."""

MOST_LOADS = 300
"""Of one job. A rank keeps a few communicators for each model, and MPICH has 2,048."""


class Ranks(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._order, self._jobs = folder / "order", {}
        self._loads = Counter()

    def on(self, ranks, folder, *rounds, **options):
        """Raises StartupError if the model is refused. Each round is a list of requests that run together."""
        options = {"kv_cache_tokens": 4096, "threads": 2 if ranks == 1 else 1} | options
        self._order.write_bytes(msgpack.packb({"folder": str(folder), "options": options, "rounds": rounds}))
        job = self._job(ranks)
        print(self._order, file=job.stdin, flush=True)
        if "done\n" not in job.stdout:
            del self._jobs[ranks]
            raise AssertionError(f"the job of {ranks} ranks has ended; see its stderr")
        result = msgpack.unpackb(self._order.with_suffix(".result").read_bytes())
        if "refusal" in result:
            raise StartupError(result["refusal"])
        return Served(**result)

    def each(self, folder, *rounds, **options):
        return [self.on(ranks, folder, *rounds, **options) for ranks in COUNTS]

    def alike(self, folder, *rounds, **options):
        """What one rank and several all answer, to the bit."""
        one, *sharded = self.each(folder, *rounds, **options)
        for served in sharded:
            assert served.replies == one.replies
        return sharded[0]

    def _job(self, ranks):
        self._loads[ranks] += 1
        if not self._loads[ranks] % MOST_LOADS and ranks in self._jobs:
            self._jobs.pop(ranks).terminate()
        if ranks not in self._jobs:
            command = [MPIRUN, "-n", str(ranks), sys.executable, "-m", "mpi4py", "-m", "tests.models.job"]
            environment = os.environ | {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            job = self._jobs[ranks] = subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes)
            self.enter_context(job)
            self.callback(job.terminate)  # unlike a kill, this lets mpirun end its ranks
        return self._jobs[ranks]
