"""Workloads that are timed inside their process: ``epoch|channels|step ARGUMENTS...``. It prints the seconds last.

Each workload imports only what it uses, because the peak memory of the process is reported.
"""

import sys
import time
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from dermprep.model import StoreDataset
    from dermprep.model.recipes import Recipe

UNTIMED_STEP_COUNT = 5


def time_loader_epoch(store_path, mode):
    """Return the seconds for an epoch.

    `mode` is ``dataset`` for a `DataLoader` over `StoreDataset`, or for `StoreLoader` ``plain``, or with flips and a
    gain ``augmented``, ``streamed``, or ``first``, which includes opening the store and filling the cache.
    """
    from dermprep.model import StoreDataset, StoreLoader

    from .baselines.data_loading import BATCH_SIZE, create_data_loader, time_epoch

    if mode == "dataset":
        return time_epoch(create_data_loader(StoreDataset(store_path, "all"), worker_count=0))
    start_time = time.perf_counter()
    options = {"shuffle": True, "augment": mode != "plain", "stream": mode == "streamed", "device": "cpu"}
    loader = StoreLoader(store_path, "all", batch_size=BATCH_SIZE, **options)
    return time.perf_counter() - start_time + time_epoch(loader, 1) if mode == "first" else time_epoch(loader)


def time_channels(store_path, variant):
    """Return the seconds per image, after one warm-up call. `variant` is ``dermprep`` or ``reference``."""
    from dermprep.pipeline import compute_channels, open_store
    from reference.channels import stack_paper_channels

    compute = compute_channels if variant == "dermprep" else stack_paper_channels
    store = open_store(store_path)
    images = np.moveaxis(store.read_rows("rgb", store.select()[:60]), 1, 3).copy()
    compute(images[0])
    start_time = time.perf_counter()
    for image in images:
        compute(image)
    return (time.perf_counter() - start_time) / len(images)


def time_training_step(store_path, variant, recipe_name="paper"):
    """Return the seconds per step. On a CPU, the plain U-Net has width 16.

    `variant` is ``dermprep``, ``torch`` for a plain PyTorch loop, or ``preloaded`` to skip loading and augmentation.
    """
    from msgspec.structs import replace

    from dermprep.model import StoreDataset
    from dermprep.model.devices import choose_device, get_hardware_type
    from dermprep.model.networks.registry import create_network
    from dermprep.model.recipes import get_recipe, resolve_recipe
    from dermprep.model.training.losses import compute_dice_loss

    from .baselines import torch_loop

    device = choose_device()
    dataset = StoreDataset(store_path)
    recipe = resolve_recipe(get_recipe(recipe_name), get_hardware_type(device), 128, len(dataset))
    if device.type == "cpu" and recipe.width:
        recipe = replace(recipe, width=16)
    image_count = min(recipe.batch_size * (250 if device.type == "cuda" else 12), len(dataset))
    image_count -= image_count % recipe.batch_size
    network = create_network(recipe, dataset.scaling.channel_names)
    if variant == "torch":
        pairs = [(dataset.scaling(inputs), mask) for inputs, mask in dataset.__getitems__(range(image_count))]
        steps = torch_loop.run_steps(
            network, lambda *pair: compute_dice_loss(*pair).mean(), pairs, recipe.batch_size, device
        )
    else:
        steps = _run_dermprep_steps(dataset, image_count, network, recipe, is_preloaded=variant == "preloaded")
    end_times = list(steps)
    return (end_times[-1] - end_times[UNTIMED_STEP_COUNT - 1]) / (len(end_times) - UNTIMED_STEP_COUNT)


def _run_dermprep_steps(dataset: StoreDataset, image_count, network, recipe: Recipe, is_preloaded):
    """Yield the time at the end of each step."""
    from types import SimpleNamespace

    from dermprep.model import StoreLoader, keep_freed_memory
    from dermprep.model.devices import choose_device, configure_training, get_memory_format
    from dermprep.model.training.batches import create_mask_source
    from dermprep.model.training.distributed import ProcessGroup
    from dermprep.model.training.sampling import EvenBatchSampler
    from dermprep.model.training.trainer import Trainer

    keep_freed_memory()  # as the `train` command does
    device = choose_device()
    configuration = SimpleNamespace(
        recipe=recipe, scaling=dataset.scaling, channels=dataset.channels, parameters=dataset.stores.first.parameters
    )
    source = create_mask_source(dataset.samples[:image_count], configuration, device, stream=False)
    sampler = EvenBatchSampler(sample_count=image_count, batch_size=recipe.batch_size, shuffle=True)
    batches = StoreLoader.from_source(source, sampler).iterate_batches(recipe.augmentation, recipe.input_size)
    trainer = Trainer(network, recipe, device, ProcessGroup())
    step_count = len(sampler)
    batch = None
    with configure_training(device):
        for step_index in range(step_count):
            if not (is_preloaded and batch):
                batch = next(batches)
                batch = batch._replace(inputs=batch.inputs.contiguous(memory_format=get_memory_format(device)))
            loss = trainer.train_step(batch, 0.5)
            if step_index in (UNTIMED_STEP_COUNT - 1, step_count - 1):
                loss.item()  # synchronize with the device at the two times that are used
            yield time.perf_counter()


if __name__ == "__main__":
    workloads = {"epoch": time_loader_epoch, "channels": time_channels, "step": time_training_step}
    print(workloads[sys.argv[1]](*sys.argv[2:]))
