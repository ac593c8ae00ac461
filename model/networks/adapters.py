"""Low-rank adapters, which fine-tune the linear layers of a frozen encoder with few parameters.

References
----------
Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", ICLR 2022.
"""

import torch
from torch import Tensor, nn


class LowRankAdapter(nn.Module):
    """Adds ``up @ down`` to the weight of `layer`, through a hook. So the layer keeps its keys in a state dict."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))
        self._hook = layer.register_forward_hook(self._add_update)

    @torch.no_grad()
    def merge_into(self, layer: nn.Linear) -> None:
        """Add the update to the weight of `layer`, and remove the hook."""
        layer.weight += self.up @ self.down
        self._hook.remove()

    def _add_update(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        projected = arguments[0].flatten(0, -2) @ self.down.T
        return torch.addmm(output.flatten(0, -2), projected, self.up.T).view_as(output)
