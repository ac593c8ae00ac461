import numpy as np
import pytest
import torch

from dermprep.model.data.samples import create_samples
from dermprep.model.runs.run import Run
from dermprep.model.training.batches import (
    FlipParameters,
    compute_solidity,
    copy_images_at_once,
    copy_images_by_row,
    create_mask_source,
)
from dermprep.pipeline import open_store


@pytest.mark.parametrize("mask", [np.pad(np.ones((20, 20), bool), 6), np.zeros((4, 4), bool)], ids=["convex", "empty"])
def test_solidity_is_one_without_concavity(mask):
    assert compute_solidity(mask) == 1


def test_solidity_is_area_over_convex_hull_area():
    mask = np.pad(np.ones((20, 20), bool), 6)
    mask[6:12, 10:20] = False
    assert compute_solidity(mask) == pytest.approx(0.85)


def test_copies_to_mps_are_blocking(lesion_store, trained_run, monkeypatch):
    samples = create_samples(open_store(lesion_store), range(4))
    configuration = Run.from_directory(trained_run).configuration
    source = create_mask_source(samples, configuration, torch.device("cpu"), stream=True)
    source.device = torch.device("mps")
    non_blocking_flags = set()
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: non_blocking_flags.add(non_blocking))
    list(source._stream_batches([torch.arange(4)]))
    assert non_blocking_flags == {False}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
@pytest.mark.parametrize("is_augmented", [False, True])
def test_gpu_and_cpu_copies_are_equal(dtype, is_augmented):
    images = torch.randint(255, (6, 3, 4, 4)).to(dtype)
    indices = torch.arange(24) % 5
    parameters = FlipParameters.from_generator(24, torch.Generator()) if is_augmented else (None, None)
    expected = copy_images_by_row(images, indices, *parameters)
    torch.testing.assert_close(copy_images_at_once(images, indices, *parameters), expected)
