"""A rank under the supervisor. Its one argument is its Orders, as JSON."""

import os
import sys

from tprank.launcher.orders import Orders
from tprank.rank.lifecycle import run_rank
from tprank.rank.owners import Supervised

orders = Orders.model_validate_json(sys.argv[1])
if orders.cpus:
    orders = orders.fitted(len(os.sched_getaffinity(0)), len(os.environ.get("SLURM_GTIDS", "0").split(",")))
run_rank(orders.settings, Supervised(orders))
