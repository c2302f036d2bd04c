"""A job's script that starts each replica's step as `serve` does, with tasks that only note their node and GPUs.

Arguments: the number of replicas, and a folder. No task ends until all have begun.
"""

import subprocess
import sys

from tprank.launcher.plan import plan
from tprank.settings import Settings

TASK = """
echo "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES" >>tasks
until [ "$(wc -l <tasks)" -eq "$0" ]; do sleep 0.05; done
"""

if __name__ == "__main__":
    launches = plan(Settings.from_options("model", replicas=int(sys.argv[1]), launcher_args="--mpi=none"))
    task = ["sh", "-c", TASK, str(sum(launch.ranks for launch in launches))]
    steps = [subprocess.Popen(one.command + task, cwd=sys.argv[2], env=one.environment) for one in launches]
    sys.exit(any(step.wait() for step in steps))
