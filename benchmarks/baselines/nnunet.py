"""nnU-Net 2d, with its own planning, preprocessing and trainer: ``SOURCE WORK_DIRECTORY SIZE SECONDS``.

With its default settings, one epoch on a CPU exceeds the benchmark's timeout. So the batch size is 16, and the learning
rate schedule ends after SECONDS.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from .isic import SCORING_SIZE, print_validation_iou, read_split

DATASET_NAME = "Dataset001_ISIC"
VALIDATION_INTERVAL_SECONDS = 30


def main(source, work_directory, size, seconds):
    deadline = time.monotonic() + seconds
    os.environ.update({f"nnUNet_{name}": str(work_directory / name) for name in ("raw", "preprocessed", "results")})
    os.environ.update(nnUNet_n_proc_DA="1", nnUNet_compile="f")
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.run.run_training import get_trainer_from_args

    core_count = len(os.sched_getaffinity(0))
    write_raw_dataset(source, work_directory / "raw" / DATASET_NAME, size)
    api.extract_fingerprints([1], num_processes=core_count, verbose=False)
    api.plan_experiments([1])
    api.preprocess([1], configurations=["2d"], num_processes=[core_count])
    plans_path = work_directory / "preprocessed" / DATASET_NAME / "nnUNetPlans.json"
    plans = json.loads(plans_path.read_text())
    plans["configurations"]["2d"]["batch_size"] = 16
    plans_path.write_text(json.dumps(plans))

    os.environ.update(nnUNet_n_proc_DA="0")  # augmentation processes would compete with the network for cores
    torch.set_num_threads(core_count)
    trainer = get_trainer_from_args("1", "2d", "all", device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.network.to(memory_format=torch.channels_last)
    validation_images, validation_masks = read_split(source, "Validation", size, SCORING_SIZE)
    inputs = torch.from_numpy(validation_images).permute(0, 3, 1, 2).float()
    inputs = (inputs - inputs.mean(dim=(2, 3), keepdim=True)) / inputs.std(dim=(2, 3), keepdim=True)
    start_time = time.monotonic()
    while time.monotonic() < deadline:
        trainer.network.train()
        next_validation_time = min(time.monotonic() + VALIDATION_INTERVAL_SECONDS, deadline)
        while (now := time.monotonic()) < next_validation_time:
            trainer.lr_scheduler.step(trainer.num_epochs * (now - start_time) / (deadline - start_time))
            trainer.train_step(next(trainer.dataloader_train))
        trainer.network.eval()
        print_validation_iou(lambda batch: trainer.network(batch)[0].diff(dim=1), inputs, validation_masks)


def write_raw_dataset(source, directory, size):
    for name in ("imagesTr", "labelsTr"):
        (directory / name).mkdir(parents=True)
    images, masks = read_split(source, "Training", size, size)
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        Image.fromarray(image).save(directory / f"imagesTr/c{index}_0000.png")
        Image.fromarray(mask.astype(np.uint8)).save(directory / f"labelsTr/c{index}.png")
    metadata = {
        "channel_names": dict(enumerate("RGB")),
        "labels": {"background": 0, "lesion": 1},
        "numTraining": len(images),
        "file_ending": ".png",
    }
    (directory / "dataset.json").write_text(json.dumps(metadata))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
