"""Augmentation, networks and losses on tensors that have a device and a shape but no values.

Mixing devices fails on fake CUDA tensors as on real ones. Reading a value, which synchronizes and cannot be captured in
a CUDA graph, fails on meta tensors.
"""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from torch._subclasses import FakeTensorMode

from dermprep.model.data.scaling import Scaling
from dermprep.model.inference.torch_backend import EnsembleMember
from dermprep.model.networks.registry import create_network
from dermprep.model.recipes import get_recipe
from dermprep.model.training.augmentation import AUGMENTATIONS, Augmenter
from dermprep.model.training.batches import Batch
from dermprep.model.training.distributed import ProcessGroup
from dermprep.model.training.losses import LOSSES, reduce_style_losses
from dermprep.model.training.trainer import Trainer

SCALING = Scaling(("rgb", "rgb", "rgb", "intrinsic"), (0.5,) * 4, (0.2,) * 4)
RECIPES = [
    replace(get_recipe("default"), encoder="test_vit", input_size=64),
    replace(get_recipe("fast"), encoder="test_convnext", input_size=64),
    replace(get_recipe("paper"), width=2, input_size=64),
]
pytestmark = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)


def create_augmented_batch(recipe, device):
    inputs = torch.empty(4, 4, 32, 32, dtype=torch.float16, device=device)
    batch = Batch(inputs, inputs.new_empty(4, 1, 32, 32), torch.zeros(4, dtype=torch.int64, device=device))
    augmenter = Augmenter(AUGMENTATIONS[recipe.augmentation], SCALING, device)
    return augmenter.transform_batch(batch, augmenter.sample_parameters(4, None), 64)


def test_training_step_reads_no_tensor_value(recipe, monkeypatch):
    device = torch.device("meta")
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *_, **__: scaler)
    trainer = Trainer(create_network(recipe, SCALING.channel_names), recipe, device, ProcessGroup())
    loss, *gradients = trainer.forward_backward(*create_augmented_batch(recipe, device))
    assert loss.is_meta
    assert [tensor.shape for tensor in gradients] == [tensor.shape for tensor in trainer.trainable_parameters]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch has no fake CUDA tensors")
def test_forward_pass_uses_no_cpu_tensor(recipe):
    network = create_network(recipe, SCALING.channel_names).eval()
    member = EnsembleMember(SimpleNamespace(scaling=SCALING, recipe=recipe), network, averages_flips=True)
    cpu_state = member.state_dict()
    with FakeTensorMode(), torch.no_grad():
        state = {key: torch.empty(value.shape, dtype=value.dtype, device="cuda") for key, value in cpu_state.items()}
        batch = create_augmented_batch(recipe, torch.device("cuda"))
        maps = torch.func.functional_call(member, state, batch.inputs)
        loss = reduce_style_losses(LOSSES[recipe.loss](maps, batch.targets), batch.targets, batch.styles)
    assert loss.is_cuda
    assert maps.shape == (4, recipe.style_count, 64, 64)
