"""Segmentation networks, pretrained timm encoders, and weight files."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

# Evaluated lazily, so `inspect.signature` works without importing torch.
type NetworkLike = Callable[..., nn.Module] | str | None
