"""Embeddings from a plain loop with a `DataLoader` and timm: ``SOURCE OUTPUT_FILE``."""

import os
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image


class ImageDataset(torch.utils.data.Dataset):
    def __init__(self, directory, transform):
        self.paths = sorted(directory.iterdir())
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


if __name__ == "__main__":
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=224).eval()
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 224, 224)}
    dataset = ImageDataset(Path(sys.argv[1], "images"), timm.data.create_transform(**config))
    loader = torch.utils.data.DataLoader(dataset, 16, num_workers=len(os.sched_getaffinity(0)))
    with torch.inference_mode():
        np.save(sys.argv[2], torch.cat([model(batch) for batch in loader]).numpy())
