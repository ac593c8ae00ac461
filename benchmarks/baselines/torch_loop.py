"""A plain PyTorch training loop over cached channels, with a DataLoader and per-image augmentation."""

import random
import time

import torch
from torchvision.transforms import v2


class AugmentedDataset(torch.utils.data.Dataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        stacked = torch.cat(self.pairs[index])
        stacked = stacked.flip(-1) if random.random() < 0.5 else stacked
        stacked = v2.functional.rotate(stacked, random.uniform(-180, 180), v2.InterpolationMode.BILINEAR)
        return stacked[:-1], stacked[-1:]


def run_steps(network, compute_loss, pairs, batch_size, device):
    """Train for one epoch, and yield the time at the end of each step."""
    optimizer = torch.optim.SGD(network.to(device).parameters(), 1e-3, momentum=0.9)
    worker_count = 0 if device.type == "cpu" else 8  # on a CPU, workers would compete with the network for cores
    loader = torch.utils.data.DataLoader(AugmentedDataset(pairs), batch_size, shuffle=True, num_workers=worker_count)
    for inputs, masks in loader:
        optimizer.zero_grad()
        loss = compute_loss(network(inputs.to(device)), masks.to(device))
        loss.backward()
        optimizer.step()
        loss.item()
        yield time.perf_counter()
