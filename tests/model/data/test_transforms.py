import albumentations
import pytest
import torch
from albumentations.pytorch import ToTensorV2

from dermprep.model import StoreDataset


@pytest.mark.parametrize("channels", ["rgb", "gray,rgb,sa", "gray"])
@pytest.mark.parametrize("final_steps", [[], [ToTensorV2()], [ToTensorV2(transpose_mask=True)]])
def test_albumentations_flips_all_channels_and_masks(lesion_store, channels, final_steps):
    options = {"channels": channels, "targets": ("mask", "valid")}
    transform = albumentations.Compose([albumentations.HorizontalFlip(p=1), *final_steps])
    actual = StoreDataset(lesion_store, transform=transform, **options)[0]
    for tensor, original in zip(actual, StoreDataset(lesion_store, **options)[0], strict=True):
        assert torch.equal(tensor, original.flip(-1))


def test_albumentations_normalizes_only_rgb_from_its_default_range(lesion_store):
    transform = albumentations.Compose([albumentations.Normalize(mean=(0.5,) * 3, std=(0.25,) * 3)])
    original = StoreDataset(lesion_store)[0][0]
    expected = torch.cat([(original[:3] - 0.5) / 0.25, original[3:]])
    assert torch.allclose(StoreDataset(lesion_store, transform=transform)[0][0], expected, atol=1e-5)


def test_albumentations_resizes_without_a_mask(lesion_store):
    dataset = StoreDataset(lesion_store, channels="rgb", targets=(), transform=albumentations.Resize(20, 24))
    assert dataset[0][0].shape == (3, 20, 24)
