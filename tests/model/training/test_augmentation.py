from dataclasses import replace

import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from dermprep.model.data.scaling import Scaling
from dermprep.model.training.augmentation import AUGMENTATIONS, Augmentation, Augmenter
from dermprep.model.training.batches import Batch

RIGID_AUGMENTATION = AUGMENTATIONS["flips_and_rotations"]


def create_augmenter(augmentation):
    return Augmenter(augmentation, Scaling(("gray",), (0,), (1,)), torch.device("cpu"))


def sample_parameters(augmentation, batch_size):
    return create_augmenter(augmentation).sample_parameters(batch_size, torch.Generator().manual_seed(0))


def augment_images(augmentation, images):
    """Augment `images` as both inputs and targets, with the parameters of `sample_parameters`."""
    parameters = sample_parameters(augmentation, len(images))
    return create_augmenter(augmentation).transform_batch(Batch(images, images, None), parameters, images.shape[-1])


def create_rectangle_masks():
    masks = torch.zeros(16, 1, 32, 32)
    masks[..., 8:20, 12:17] = 1
    return masks


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_inputs_and_masks_get_same_geometry(name):
    batch = augment_images(replace(AUGMENTATIONS[name], paste_probability=0), create_rectangle_masks())
    assert torch.equal(batch.inputs > 0, batch.targets > 0)


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_each_image_gets_distinct_transform(name):
    assert len(augment_images(AUGMENTATIONS[name], create_rectangle_masks()).targets.unique(dim=0)) == 16


def test_flips_and_rotations_preserve_area():
    areas = augment_images(RIGID_AUGMENTATION, create_rectangle_masks()).targets.sum(dim=(1, 2, 3))
    assert areas.tolist() == pytest.approx([60] * 16, rel=0.03)


def test_about_half_of_images_are_flipped():
    determinants = torch.linalg.det(sample_parameters(RIGID_AUGMENTATION, 400).affine[..., :2])
    assert 0.4 < (determinants < 0).float().mean() < 0.6


@pytest.mark.parametrize(("option", "expected"), [("two_lesion_probability", 2), ("no_lesion_probability", 0)])
def test_lesion_count_changes_in_inputs_and_masks(option, expected):
    batch = augment_images(Augmentation(**{option: 1.0}), functional.pad(torch.ones(32, 1, 8, 8), [28] * 4))
    assert torch.equal(batch.inputs, batch.targets)
    assert {ndimage.label(mask[0] > 0.5)[1] for mask in batch.targets} == {expected}


def test_border_is_replicated_without_padding_mode(monkeypatch):
    """MPS may lack ``padding_mode="border"``."""
    grid_sample = functional.grid_sample
    images = torch.rand(4, 1, 32, 32)
    grid = functional.affine_grid(sample_parameters(RIGID_AUGMENTATION, 4).affine, images.shape, align_corners=False)
    expected = grid_sample(images, grid, padding_mode="border", align_corners=False)
    monkeypatch.setattr(
        functional, "grid_sample", lambda x, grid, align_corners: grid_sample(x, grid, align_corners=align_corners)
    )
    batch = augment_images(RIGID_AUGMENTATION, images)
    torch.testing.assert_close((batch.inputs, batch.targets), (expected, expected), atol=1e-4, rtol=1e-5)
