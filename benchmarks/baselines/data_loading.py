"""The transform and the timed loop that the data loading benchmarks share.

As a program, it prints the seconds for an epoch of a two-worker `DataLoader` over the tensors of ``STORE`` in memory.
"""

import sys
import time

import torch

BATCH_SIZE = 40


def apply_flips_and_gain(inputs, mask):
    """Apply a typical user transform: random flips and a random gain."""
    axes = [axis for axis in (-1, -2) if torch.rand(()) < 0.5]
    return inputs.flip(axes) * (0.9 + 0.2 * torch.rand(())), mask.flip(axes)


def create_data_loader(dataset, worker_count):
    return torch.utils.data.DataLoader(
        dataset, BATCH_SIZE, shuffle=True, num_workers=worker_count, persistent_workers=worker_count > 0
    )


def time_epoch(loader, epoch_count=2):
    """Return the seconds for the last epoch. The first fills the page cache and starts any workers."""
    for _ in range(epoch_count):
        start_time = time.perf_counter()
        for inputs, _ in loader:
            assert inputs.shape[1] == 10
    return time.perf_counter() - start_time


def read_tensor_dataset(store_path):
    from dermprep.model import StoreDataset

    return torch.utils.data.TensorDataset(*map(torch.stack, zip(*StoreDataset(store_path, "all"), strict=True)))


if __name__ == "__main__":
    print(time_epoch(create_data_loader(read_tensor_dataset(sys.argv[1]), worker_count=2)))
