"""A rank under the supervisor. Its one argument is its RankConfig, as JSON."""

import os
import sys

from tprank.launcher.messages import RankConfig
from tprank.rank.control_channel import Supervised
from tprank.rank.lifecycle import run_rank

config = RankConfig.model_validate_json(sys.argv[1])
if config.cpus:
    config = config.fitted(len(os.sched_getaffinity(0)), len(os.environ.get("SLURM_GTIDS", "0").split(",")))
run_rank(config.settings, Supervised(config))
