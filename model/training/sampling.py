"""Which samples each process gets at each step. The order follows from the seed and the epoch's index alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dermprep.model.training.distributed import ProcessGroup, get_default_group
from dermprep.pipeline.hashing import compute_value_digest


@dataclass(kw_only=True)
class BatchSampler:
    """Batches of `batch_size` samples for each process, as from torch's `DataLoader` and `DistributedSampler`.

    Attributes
    ----------
    group
        The processes that share an epoch. None means torch's default group, which may be initialized later.
    weights
        If set, an epoch draws `sample_count` samples with replacement, with these relative probabilities.
    """

    sample_count: int
    batch_size: int
    shuffle: bool = False
    seed: int = 0
    drop_last: bool = False
    group: ProcessGroup | None = None
    weights: Tensor | None = None
    epoch: int = 0

    def __len__(self) -> int:
        return len(self._split_into_batches(torch.arange(self.sample_count), self.get_group()))

    def set_epoch(self, epoch: int) -> None:
        """Set the index of the next epoch. Lightning calls this method."""
        self.epoch = epoch

    def get_group(self) -> ProcessGroup:
        return self.group or get_default_group()

    def derive_seed(self, *keys: object) -> int:
        """Return a seed for the current epoch and the purpose that `keys` name."""
        return int(compute_value_digest(self.seed, self.epoch, *keys), 16) >> 1

    def create_batches(self) -> list[Tensor]:
        """Return this process's sample indices for each step of the current epoch."""
        generator = torch.Generator().manual_seed(self.derive_seed("order"))
        if self.weights is not None:
            order = torch.multinomial(self.weights, self.sample_count, replacement=True, generator=generator)
        elif self.shuffle:
            order = torch.randperm(self.sample_count, generator=generator)
        else:
            order = torch.arange(self.sample_count)
        return self._split_into_batches(order, self.get_group())

    def _split_into_batches(self, order: Tensor, group: ProcessGroup) -> list[Tensor]:
        """Every process gets the same number of batches, or DDP would deadlock."""
        shard = order[group.rank :: group.size]
        batches = list(shard.split(self.batch_size)) if len(shard) else []
        if self.drop_last:
            return batches[: len(order) // (group.size * self.batch_size)]
        if len(batches) == math.ceil(len(order) / (group.size * self.batch_size)):
            return batches
        if batches and self.batch_size > 1:
            return [*batches[:-1], *batches[-1].tensor_split(2)]
        return [*batches, order[:1]]  # the only case in which a sample is repeated


class EvenBatchSampler(BatchSampler):
    """The batches of `train`: their sizes differ by at most 1, and `batch_size` is the total over all processes.

    Each process gets at least two samples in a step, for batch normalization.
    """

    def _split_into_batches(self, order: Tensor, group: ProcessGroup) -> list[Tensor]:
        min_batch_size = 2 * group.size
        step_count = min(math.ceil(len(order) / self.batch_size), len(order) // min_batch_size)
        if len(order) < min_batch_size:
            order = order.repeat(min_batch_size)[:min_batch_size]
        return [indices[group.rank :: group.size] for indices in order.tensor_split(max(step_count, 1))]
