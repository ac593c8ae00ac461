import torch

from dermprep.model.data.scaling import Scaling
from dermprep.model.recipes import BOX_CROP_SCALE, MAX_BOX_ERROR
from dermprep.model.training.augmentation import Augmentation, Augmenter
from dermprep.model.training.batches import Batch

SIZE = 128


def create_masks():
    masks = torch.zeros(16, 1, 128, 128)
    masks[..., 30:50, 60:95] = 1
    return masks


def augment_images(inputs, masks, **probabilities):
    augmenter = Augmenter(Augmentation(**probabilities), Scaling(("gray",), (0,), (1,)), torch.device("cpu"))
    parameters = augmenter.sample_parameters(len(masks), torch.Generator().manual_seed(0))
    return augmenter.transform_batch(Batch(inputs, masks, torch.zeros(len(masks))), parameters, SIZE)


def test_box_prompt_has_lesion_edges_near_central_box():
    masks = augment_images(create_masks(), create_masks(), box_probability=1).targets[:, 0] > 0.5
    profiles = torch.cat([masks.any(dim=1), masks.any(dim=2)]).int()
    margins = torch.cat([profiles.argmax(dim=1), profiles.flip(1).argmax(dim=1)])
    box_size = SIZE / BOX_CROP_SCALE
    assert (margins - (SIZE - box_size) / 2).abs().max() <= MAX_BOX_ERROR * box_size + 2


def test_empty_mask_is_never_prompted():
    masks = create_masks()
    masks[0] = 0
    assert augment_images(masks, masks, box_probability=1).is_prompted.tolist() == [False] + [True] * 15


def test_crop_enlarges_small_lesion():
    batch = augment_images(create_masks(), create_masks(), crop_probability=1)
    assert batch.targets.mean() > 1.5 * create_masks().mean()


def test_pasted_lesion_keeps_contrast_on_other_skin():
    skin_levels = torch.arange(16.0).view(-1, 1, 1, 1)
    batch = augment_images(skin_levels - create_masks(), create_masks(), paste_probability=1)
    is_pasted = batch.targets.mean(dim=(1, 2, 3)) < create_masks().mean() / 2
    expected = skin_levels.roll(1, dims=0) - batch.targets
    assert is_pasted.sum() >= 8
    assert (batch.inputs - expected)[is_pasted].abs().sum() < 0.3 * batch.targets[is_pasted].sum()
