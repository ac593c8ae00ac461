import pytest
import torch
from msgspec.structs import replace

from dermprep.model.networks.unet import MAX_LOGIT_CORRECTION, PretrainedUNet
from dermprep.model.recipes import get_recipe
from dermprep.pipeline import DermprepError


@pytest.fixture(scope="module", params=["test_vit", "test_convnext", "test_resnet"])
def pretrained_unet(request):
    recipe = replace(get_recipe("default"), encoder=request.param, style_count=1, refines_with_channels=False)
    return PretrainedUNet(["gray", "rgb", "rgb", "rgb", "sa"], recipe, None)


@pytest.fixture
def input_batch():
    return torch.randn(2, 5, 64, 64, requires_grad=True)


def test_logits_have_input_size(pretrained_unet, input_batch):
    assert pretrained_unet(input_batch).shape == (2, 1, 64, 64)


def test_encoder_receives_only_rgb(pretrained_unet, input_batch):
    encoder_inputs = []
    with pretrained_unet.encoder.register_forward_pre_hook(lambda _, arguments: encoder_inputs.extend(arguments)):
        pretrained_unet(input_batch)
    assert torch.equal(encoder_inputs[0], input_batch[:, 1:4])


def test_every_input_channel_affects_logits(pretrained_unet, input_batch):
    pretrained_unet(input_batch).square().sum().backward()
    assert input_batch.grad.abs().amax(dim=(0, 2, 3)).all()


def test_every_trainable_parameter_gets_gradient(pretrained_unet, input_batch):
    """`DistributedDataParallel` requires this."""
    pretrained_unet(input_batch).square().sum().backward()
    assert all(parameter.grad is not None for parameter in pretrained_unet.get_lr_scales())


def create_general_unet(channel_names=("rgb", "rgb", "rgb", "gray", "sa")):
    torch.manual_seed(0)
    return PretrainedUNet(channel_names, replace(get_recipe("general"), encoder="test_vit"), None)


def randomize_parameters(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1)


def test_new_refiner_equals_rgb_network(input_batch):
    expected = create_general_unet(("rgb",) * 3).eval()(input_batch[:, :3])
    assert torch.equal(create_general_unet().eval()(input_batch), expected)


def test_refined_logits_train_only_refiner(input_batch):
    network = create_general_unet()
    network(input_batch).chunk(2, dim=1)[1].sum().backward()
    trained = [name for name, value in network.named_parameters() if value.grad is not None and value.grad.any()]
    assert trained == ["refiner.head.weight"]


def test_derived_channels_have_bounded_effect(input_batch):
    network = create_general_unet()
    randomize_parameters(network.refiner)
    unrefined, refined = network(input_batch).chunk(2, dim=1)
    assert 0 < (refined - unrefined).abs().max() <= MAX_LOGIT_CORRECTION + 1e-4


def test_adapters_freeze_timm_model():
    assert not any(parameter.requires_grad for parameter in create_general_unet().encoder.model.parameters())


def test_merged_adapters_give_same_logits(input_batch):
    network = create_general_unet().eval()
    randomize_parameters(network.encoder.adapters)
    expected = network(input_batch)
    network.encoder.merge_adapters()
    torch.testing.assert_close(network(input_batch), expected, atol=1e-4, rtol=1e-4)


def test_adapters_refuse_convolutional_encoder():
    with pytest.raises(DermprepError, match="not a ViT"):
        PretrainedUNet(["rgb"] * 3, replace(get_recipe("general"), encoder="test_resnet"), None)
