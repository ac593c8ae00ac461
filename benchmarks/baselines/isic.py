"""Reading and scoring ISIC 2017, for the baseline networks."""

import zipfile

import numpy as np
import torch
from PIL import Image

SCORING_SIZE = 128


def read_split(source, split, image_size, mask_size):
    """Return the (N, image_size, image_size, 3) images and the boolean masks of a split of zipped ISIC 2017."""

    def read_archive(part, suffix, size):
        archive = zipfile.ZipFile(source / f"ISIC-2017_{split}_{part}.zip")
        names = sorted(name for name in archive.namelist() if name.endswith(suffix))
        return np.stack([Image.open(archive.open(name)).resize((size, size), Image.Resampling.BOX) for name in names])

    images = read_archive("Data", ".jpg", image_size)
    return images, read_archive("Part1_GroundTruth", "_segmentation.png", mask_size) > 127


@torch.no_grad()
def print_validation_iou(compute_logits, inputs, masks):
    """Print the score that dermprep logs for each epoch: the mean IoU at `SCORING_SIZE`, with threshold 0.5."""
    logits = torch.cat([compute_logits(batch) for batch in inputs.split(16)])
    predicted = torch.nn.functional.interpolate(logits, SCORING_SIZE, mode="bilinear")[:, 0].numpy() > 0
    ious = (predicted & masks).sum(axis=(1, 2)) / (predicted | masks).sum(axis=(1, 2))
    print(f"validation Jaccard {ious.mean():.4f}", flush=True)
