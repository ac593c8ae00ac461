"""Data-parallel training across the processes that `torchrun` started, or in a single process."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

# The other ranks wait while the leader downloads, validates, tunes and scores. NCCL's default is 10 minutes.
COLLECTIVE_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's `rank` among `size` processes. In a single process, no method communicates."""

    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """Only the leader, rank 0, validates and writes files."""
        return self.rank == 0

    def broadcast_value(self, value: Any) -> Any:
        """Return the leader's `value` in every process."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def reduce_mean(self, value: Tensor) -> float:
        """Return the mean of the scalar `value` over all processes. `value` is overwritten."""
        if self.size > 1:
            distributed.all_reduce(value)
        return value.item() / self.size

    def wrap_network(self, network: torch.nn.Module, device: torch.device) -> torch.nn.Module:
        """Return `network` with gradients averaged over all processes.

        On CUDA, batch statistics are synchronized too, because a process may have as few as two images.
        """
        if self.size == 1:
            return network
        if device.type == "cuda":  # this replaces layers in place. In evaluation mode they do not synchronize
            torch.nn.SyncBatchNorm.convert_sync_batchnorm(network)
        return torch.nn.parallel.DistributedDataParallel(network)

    def wait_for_all(self) -> None:
        """Block until every process has reached this barrier."""
        if self.size > 1:
            distributed.barrier()


def get_default_group() -> ProcessGroup:
    """Return torch's default process group, or a group of one if there is none."""
    if distributed.is_available() and distributed.is_initialized():
        return ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    return ProcessGroup()


@contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Join the group that `torchrun`'s environment variables describe, or else yield a group of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield ProcessGroup()
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        group = get_default_group()
        yield group
        group.wait_for_all()  # if another process failed on exit, torchrun would kill the leader while it writes
    finally:
        gc.collect()  # DistributedDataParallel must be destroyed before its process group is
        distributed.destroy_process_group()
