"""A rank under the supervisor. Its one argument is its Orders, as JSON."""

import sys

from tprank.launcher.orders import Orders
from tprank.rank.lifecycle import run_rank
from tprank.rank.owners import Supervised

orders = Orders.model_validate_json(sys.argv[1])
run_rank(orders.settings, Supervised(orders))
