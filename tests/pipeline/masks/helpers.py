"""A synthetic lesion, and sources of mask images."""

import json

import numpy as np

from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import write_file

RGB, MASK = generate_lesion(7, 96, 128)
WHITE_MASK = MASK.astype(np.uint8) * 255
STRIPE = np.zeros_like(MASK)
STRIPE[:6] = True
Y, X = np.mgrid[-1:1:96j, -1:1:128j]
VOC_PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, *[0] * 756, 224, 224, 192]

# The image and mask path templates of each directory layout.
PLAIN = ("images/{}.png", "masks/{}.png")
NNUNET = ("imagesTr/{}_0000.png", "labelsTr/{}.png")
MMSEGMENTATION = ("img_dir/{}.png", "ann_dir/{}.png")
VOC = ("JPEGImages/{}.png", "SegmentationClass/{}.png")


def write_pairs(layout=PLAIN, image=RGB, **masks):
    """Write each of `masks`, which are arrays or encoded files, with a copy of `image`."""
    for name, mask in masks.items():
        write_file(f"data/{layout[0].format(name)}", image)
        write_file(f"data/{layout[1].format(name)}", mask if isinstance(mask, bytes) else mask.astype(np.uint8))


def colorize_mask(inside, outside, mask=MASK):
    return np.where(mask[..., None], inside, outside).astype(np.uint8)


def render_lesion(mask):
    """Return a noisy image of a dark lesion that has the shape of `mask`."""
    noise = np.random.default_rng(0).integers(0, 9, RGB.shape, np.uint8)
    return colorize_mask((90, 60, 40), (220, 170, 150), mask) + noise


def write_nnunet_labels(**labels):
    write_file("data/dataset.json", json.dumps({"labels": {"background": 0, **labels}}))
