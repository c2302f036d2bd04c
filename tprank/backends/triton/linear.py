"""Linear layers on the Triton matmul: plain, for each expert, or for each head."""

from dataclasses import dataclass

from torch import Tensor

from tprank.backends.interface import GroupedLinear, Linear, Routing
from tprank.backends.torch.linear import TorchLinear
from tprank.backends.triton.tiles import Tiles
from tprank.batch import Ints
from tprank.kernels.triton.common import blocks
from tprank.kernels.triton.matmul import Epilogue, Operand, matmul
from tprank.kernels.triton.routing import ExpertLists

_MOST_EXPERT_ROWS = 128
"""Of a tile. Each expert's last tile is partly empty, so a taller one would waste more than it gains."""


@dataclass(frozen=True)
class Matmul:
    """A layer's weights, and what is done with their products."""

    tiles: Tiles
    first: Operand
    up: Operand | None = None
    epilogue: Epilogue = Epilogue()  # noqa: RUF009

    def __call__(self, out: Tensor, x: Tensor, experts: ExpertLists | None = None) -> None:
        if not out.numel():
            return
        weights = self.first.weights
        matrices = min(len(weights), len(out)) if weights.ndim == 3 else 1
        rows = blocks(len(out), matrices)
        if experts:  # a busy expert gets far more visits than the mean
            rows = min(2 * rows, _MOST_EXPERT_ROWS)
        tile = self.tiles.matmul(rows, out.shape[1] * (2 if self.up else 1), weights.itemsize, matrices)
        matmul(out, x, self.first, self.up, self.epilogue, tile, experts)


@dataclass
class TritonLinear(Linear[Tensor]):
    multiply: Matmul
    table: TorchLinear  # the same weights

    def __call__(self, out: Tensor, x: Tensor) -> None:
        self.multiply(out, x)

    def look_up(self, out: Tensor, ids: Ints, entries: slice) -> None:
        self.table.look_up(out, ids, entries)


@dataclass
class TritonRouting(Routing[Tensor]):
    weights: Tensor
    experts: Tensor  # [T, k]
    lists: ExpertLists

    @property
    def chosen(self) -> Ints:
        return self.experts.flatten().cpu().numpy()


@dataclass
class TritonGroupedLinear(GroupedLinear[Tensor]):
    multiply: Matmul

    def __call__(self, out: Tensor, x: Tensor, routing: Routing[Tensor]) -> None:
        assert isinstance(routing, TritonRouting)
        self.multiply(out, x, routing.lists)
