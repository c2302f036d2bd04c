"""CUDA graphs' stand-in on the CPU: a tape of a step's launches and torch operations, with their very arguments.

Like a graph, a tape keeps whatever Python decided during the capture, and refuses a copy from or to the host.
"""

from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from tprank.backends.triton.graphs import Graphs

_HOST_COPIES = (torch.ops.aten.lift_fresh.default, torch.ops.aten._local_scalar_dense.default)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation not in _HOST_COPIES
        options = options or {}
        if operation._schema.is_mutable:
            self.calls.append(lambda: operation(*arguments, **options))
            return options.get("out", arguments[0])
        result = operation(*arguments, **options)
        if not operation.is_view:
            self.calls.append(lambda: result.copy_(operation(*arguments, **options)))
        return result

    def replay(self):
        with np.errstate(all="ignore"):
            for call in self.calls:
                call()


class Tapes(Graphs):
    def __init__(self):
        self.replays, self._recordings = 0, {}

    def _capture(self, run):
        tape, launch = Tape(), InterpretedFunction.run

        def record(*arguments, **options):
            tape.calls.append(lambda: launch(*arguments, **options))

        with tape, patch.object(InterpretedFunction, "run", record):
            run()
        return tape
