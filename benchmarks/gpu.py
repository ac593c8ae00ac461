"""Everything that needs a GPU: the CUDA tests, the time of a training step, and full-length training runs."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch

from dermprep.model import evaluate, train
from dermprep.pipeline import build

from .timing import (
    REPOSITORY_ROOT,
    TimedCommand,
    create_module_command,
    print_relative_time,
    print_row,
    run_interleaved,
)

BUILD_OPTIONS_BY_RECIPE = {"default": {}, "paper": {"resample": "nearest"}}
CUDA_TEST_PATH = "tests/model/test_cuda.py"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("source", type=Path, help="the directory of ISIC 2017")
    parser.add_argument("--work", type=Path, default="cache/gpu", help="the directory for the stores and runs")
    parser.add_argument("--weights", help="DINOv2 ViT-S as a .safetensors file, instead of a download")
    parser.add_argument("--repeats", type=int, default=2, help="the number of runs of each timing")
    parser.add_argument("--rehearse", action="store_true", help="train for one short epoch, on any device")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.rehearse):
        sys.exit("There is no CUDA device.")

    pytest_command = [sys.executable, "-m", "pytest", "-q", "--dist", "load", CUDA_TEST_PATH]
    test_status = subprocess.run(pytest_command, cwd=REPOSITORY_ROOT).returncode
    stores = {
        recipe_name: build("isic2017", options.source, options.work / f"{recipe_name}.zarr", **build_options).store
        for recipe_name, build_options in BUILD_OPTIONS_BY_RECIPE.items()
    }
    print("| training step | with the batch preloaded on the device | ratio (range) |\n|---|---|---|")
    for recipe_name, store in stores.items():
        time_training_step(recipe_name, store, options.repeats)
    print("\n| recipe | device | epochs | input size | minutes | validation IoU | test IoU |\n|" + "---|" * 7)
    for recipe_name, store in stores.items():
        overrides = {"weights": options.weights} if recipe_name == "default" else {}
        if options.rehearse:
            overrides |= {"epochs": 1, "input_size": 32}
        train_and_evaluate(recipe_name, store, options.work / recipe_name, overrides)
    sys.exit(test_status)


def time_training_step(recipe_name, store, repeat_count):
    step, preloaded = (
        TimedCommand(
            recipe_name, create_module_command("in_process", "step", store, variant, recipe_name), is_self_timed=True
        )
        for variant in ("dermprep", "preloaded")
    )
    run_interleaved(repeat_count, step, preloaded)
    print_relative_time(step, preloaded)


def train_and_evaluate(recipe_name, store, run_directory, overrides):
    start_time = time.perf_counter()
    result = train(store, run_directory, recipe=recipe_name, overwrite=True, **overrides)
    minutes = (time.perf_counter() - start_time) / 60
    run = result.runs[0]
    recipe = run.configuration.recipe
    print_row(
        recipe_name,
        run.provenance.device,
        recipe.epochs,
        recipe.input_size,
        f"{minutes:.1f}",
        f"{result.scores[0]['jaccard']:.3f}",
        f"{evaluate(run_directory, store).summary['jaccard']:.3f}",
    )


if __name__ == "__main__":
    main()
