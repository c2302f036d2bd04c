"""Gathers of tensors, where every rank has buffers of its own. Uneven parts travel padded to the largest."""

import atexit
import os
import socket
import time

import numpy as np
import psutil
import torch
from torch import Tensor, distributed

from tprank.batch import Ints
from tprank.errors import StartupError
from tprank.parallel.group import Group
from tprank.parallel.partition import ExpertPartition, Partition
from tprank.parallel.rounding import Rounding
from tprank.terminal import first_line


class _Padded:
    shares_memory = False

    def __init__(self, group: Group) -> None:
        self._group = group

    def _exchange(self, mine: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        raise NotImplementedError

    def gather(self, buffer: Tensor, columns: Partition, rounding: Rounding = None, /) -> None:
        sizes, rank = columns.sizes, self._group.rank
        mine = buffer.new_empty(len(buffer), max(sizes))
        mine[:, : sizes[rank]] = buffer[:, columns.of(rank)]
        buffer.copy_(torch.cat([part[:, :size] for part, size in zip(self._exchange(mine), sizes, strict=True)], dim=1))

    gather_to_first = gather

    def gather_rows(self, buffer: Tensor, ids: Ints, entries: Partition | ExpertPartition) -> None:
        assert isinstance(entries, Partition)  # torch has no panels, so it splits all experts alike
        owners = entries.owners(ids)
        owned = [np.flatnonzero(owners == rank) for rank in range(self._group.size)]
        most, order = max(map(len, owned)), np.empty_like(owners)
        for rank, rows in enumerate(owned):
            order[rows] = rank * most + np.arange(len(rows))
        mine = np.resize(owned[self._group.rank], most)
        sent, received = (torch.from_numpy(rows).to(buffer.device, non_blocking=True) for rows in (mine, order))
        buffer.copy_(self._exchange(buffer[sent]).flatten(0, 1)[received])

    def barrier(self) -> None:
        """No rank can write what another reads."""


class Staged(_Padded):
    """Through host memory and MPI: for encrypted gathers, and for ranks that share a GPU, which NCCL refuses."""

    name = "mpi"

    def _exchange(self, mine: Tensor) -> Tensor:
        everyone = torch.empty((self._group.size, *mine.shape), dtype=mine.dtype)
        self._group.all_gather(mine.cpu().view(torch.uint8).numpy(), everyone.view(torch.uint8).numpy())
        return everyone.to(mine.device)


class Distributed(_Padded):
    """Through torch.distributed: NCCL between GPUs, gloo between CPUs."""

    def __init__(self, group: Group, device: torch.device) -> None:
        super().__init__(group)
        self.name = "nccl" if device.type == "cuda" else "gloo"
        try:
            if not distributed.is_initialized():
                _initialise(group, self.name, device)
            self._exchange(torch.zeros(1, device=device))
        except (OSError, RuntimeError) as error:
            raise StartupError(
                f"the ranks can't connect through {self.name} ({first_line(error)}); try --collectives mpi"
            ) from error

    def _exchange(self, mine: Tensor) -> Tensor:
        everyone, start = mine.new_empty(self._group.size, *mine.shape), time.perf_counter()
        distributed.all_gather(list(everyone), mine)
        self._group.count_sent(mine.nbytes)
        self._group.beat(time.perf_counter() - start)
        return everyone


def _initialise(group: Group, backend: str, device: torch.device) -> None:
    """Rank 0 listens on a free port of the one interface that leads to the others, and MPI tells them where."""
    address = _own_address(group)
    interfaces = [name for name, found in psutil.net_if_addrs().items() if address in (each.address for each in found)]
    if interfaces:
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", interfaces[0])
    listener = socket.create_server((address, 0)) if group.rank == 0 else None
    host, port = group.exchange(listener and listener.getsockname())[0]
    descriptor = listener.detach() if listener else None
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        host, port, group.size, group.rank == 0, master_listen_fd=descriptor
    )
    gpu = device if device.type == "cuda" else None
    distributed.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, device_id=gpu)
    atexit.register(distributed.destroy_process_group)


def _own_address(group: Group) -> str:
    other = next((host for host in group.hosts if host != group.host), None)
    if other is None:
        return "127.0.0.1"
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((other, 1))  # sends nothing: it only picks the route
        return str(probe.getsockname()[0])
