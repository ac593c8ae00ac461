"""MONAI's PersistentDataset with the reference channels: ``MODE SOURCE CACHE SIZE WORKERS``.

MODE is ``fill``, ``read``, or ``transform``, which reads with a random transform. The last two print the seconds for an
epoch with WORKERS worker processes.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch

from reference.channels import stack_paper_channels

from .data_loading import apply_flips_and_gain, create_data_loader, time_epoch

if not hasattr(torch.jit, "interface"):  # MONAI 1.6 imports it, and torch 2.16 has removed it
    torch.jit.interface = lambda cls: cls

from monai import transforms
from monai.data import PersistentDataset


class PairDataset(PersistentDataset):
    """Applies `random_transform` after the cache, which is faster here than through MONAI's `Compose`."""

    random_transform = None

    def __getitem__(self, index):
        item = super().__getitem__(index)
        pair = item["image"], item["mask"]
        return self.random_transform(*pair) if self.random_transform else pair


def create_dataset(source, cache_directory, size):
    paths, keys = sorted((source / "images").iterdir()), ["image", "mask"]
    items = [{"image": str(path), "mask": str(source / "masks" / f"{path.stem}.png")} for path in paths]
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True, reverse_indexing=False),
        transforms.Resized(keys, (size, size), mode="area"),
        transforms.Lambda(preprocess_item, track_meta=False),
    ]
    return PairDataset(items, transforms.Compose(steps), cache_directory)


def preprocess_item(item):
    """Return plain tensors, which load several times faster than MONAI's MetaTensors."""
    rgb = np.asarray(item["image"]).round().astype(np.uint8).transpose(1, 2, 0)
    return {
        "image": torch.from_numpy(stack_paper_channels(rgb)),
        "mask": torch.from_numpy(np.asarray(item["mask"]) > 127),
    }


if __name__ == "__main__":
    mode, source, cache_directory, size, worker_count = sys.argv[1:]
    dataset = create_dataset(Path(source), Path(cache_directory), int(size))
    if mode == "fill":
        for _ in torch.utils.data.DataLoader(dataset, 8, num_workers=len(os.sched_getaffinity(0))):
            pass
    else:
        dataset.random_transform = apply_flips_and_gain if mode == "transform" else None
        print(time_epoch(create_data_loader(dataset, int(worker_count))))
