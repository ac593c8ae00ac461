"""A segmentation_models.pytorch U-Net with a pretrained ResNet-34 encoder: ``SOURCE SIZE EPOCHS SEED``.

It repeats one-cycle schedules of EPOCHS until it is killed, because the score peaks at the end of a cycle.
"""

import math
import sys
from itertools import count
from pathlib import Path

import segmentation_models_pytorch as smp
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from .isic import SCORING_SIZE, print_validation_iou, read_split

BATCH_SIZE = 16


def main(source, size, cycle_epoch_count, seed):
    torch.manual_seed(seed)
    images, masks = read_split(source, "Training", size, size)
    validation_images, validation_masks = read_split(source, "Validation", size, SCORING_SIZE)
    images, validation_images = (torch.from_numpy(x).permute(0, 3, 1, 2) / 255 for x in (images, validation_images))
    normalize = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    affine = v2.RandomAffine(180, (0.07, 0.07), (0.87, 1.28), interpolation=2, fill=0)
    augment = v2.Compose([v2.RandomHorizontalFlip(), affine, v2.ColorJitter(0.1, 0.18, 0.18), normalize])

    network = smp.Unet("tu-resnet34", encoder_weights="imagenet").to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    losses = smp.losses.JaccardLoss("binary"), torch.nn.BCEWithLogitsLoss()
    cycle_step_count = cycle_epoch_count * math.ceil(len(images) / BATCH_SIZE)
    for epoch in count():
        if epoch % cycle_epoch_count == 0:
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, cycle_step_count, pct_start=0.1)
        network.train()
        for indices in torch.randperm(len(images)).split(BATCH_SIZE):
            pairs = [
                augment(tv_tensors.Image(images[index]), tv_tensors.Mask(masks[index][None], dtype=torch.uint8))
                for index in indices
            ]
            inputs, targets = map(torch.stack, zip(*pairs, strict=True))
            logits = network(inputs.contiguous(memory_format=torch.channels_last))
            optimizer.zero_grad()
            sum(loss(logits, targets.float()) for loss in losses).backward()
            optimizer.step()
            scheduler.step()
        print_validation_iou(network.eval(), normalize(validation_images), validation_masks)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
