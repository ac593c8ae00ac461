import pytest
import torch

from dermprep.model.networks.registry import NETWORKS, create_network
from dermprep.model.recipes import Recipe


@pytest.mark.parametrize("name", NETWORKS)
def test_built_in_network_outputs_one_channel_for_non_square_input(name):
    recipe = Recipe(name="any", network=name, encoder="test_resnet", width=2)
    assert create_network(recipe, ["gray", "rgb", "rgb", "rgb"])(torch.ones(2, 4, 64, 96)).shape == (2, 1, 64, 96)
