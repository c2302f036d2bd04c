"""A task that only tells how large its MPI job is, so that a launcher can be tried before it is trusted."""

import os

from tprank.launcher import messages
from tprank.rank.lifecycle import NO_MPI

try:
    from tprank.parallel.group import Group
except (ImportError, RuntimeError) as error:
    messages.emit("failed", cause=NO_MPI.format(error))
    os._exit(1)

messages.emit("joined", size=Group(trusted_network=True).size)  # it sends nothing that is worth a key
