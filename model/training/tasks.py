"""What the training loop optimizes and validates, and its definition for segmentation."""

import math
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dermprep.model.data.scaling import resize_batch
from dermprep.model.networks.registry import convert_to_binary_logits, get_lr_scales
from dermprep.model.recipes import Recipe
from dermprep.model.runs.records import Epoch
from dermprep.model.training.batches import Batch
from dermprep.model.training.losses import LOSSES, SPATIAL_DIMS, reduce_style_losses

BOX_LOSS_WEIGHT = 1.5


class Task(Protocol):
    """The parts of training that depend on what the network predicts."""

    epoch_type: Any  # a dataclass with the fields of `Epoch`, but with `metric_key` for the validation metric
    metric_key: str
    metric_name: str
    supports_cuda_graph: bool  # false if the network may branch on its input

    def get_lr_scales(self, network: Any) -> dict[nn.Parameter, float]:
        """Return the learning rate scale of each trainable parameter of `network`."""

    def compute_losses(self, logits: Tensor, batch: Batch) -> list[Tensor]:
        """Return scalars whose sum is minimized, without synchronizing. The last one is logged."""

    def compute_metric(self, predictions: Iterable[tuple[Tensor, Batch]]) -> float:
        """Return the validation metric, which is better if higher, from each batch's logits."""


class SegmentationTask:
    """Per-pixel logits for each mask style or class of `recipe`."""

    epoch_type: Any = Epoch
    metric_key = "validation_jaccard"
    metric_name = "Jaccard"

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.loss_function = LOSSES[recipe.loss]
        self.supports_cuda_graph = not recipe.has_custom_network

    def get_lr_scales(self, network: nn.Module) -> dict[nn.Parameter, float]:
        return get_lr_scales(network)

    def compute_losses(self, logits: Tensor, batch: Batch) -> list[Tensor]:
        stages = logits.split(self.recipe.output_count, dim=1)  # two, if the network has a `ChannelRefiner`
        return [self._compute_loss(stage, batch) for stage in stages]

    def compute_metric(self, predictions: Iterable[tuple[Tensor, Batch]]) -> float:
        """Return the Jaccard index, averaged over images and then classes."""
        jaccards = torch.cat([self._compute_jaccard(logits, batch) for logits, batch in predictions])
        return jaccards.nanmean(dim=0).nanmean().nan_to_num().item()

    def _compute_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        logits = convert_to_binary_logits(logits, self.recipe)
        if self.recipe.class_count > 1:  # most images lack a rare class, so overlap is pooled over the batch
            return self.loss_function(logits, batch.targets, batch.weights, (0, *SPATIAL_DIMS)).mean()
        assert batch.styles is not None
        losses = self.loss_function(logits, batch.targets, batch.weights)
        loss = reduce_style_losses(losses[:, : self.recipe.style_count], batch.targets, batch.styles)
        if self.recipe.has_box_output and batch.is_prompted is not None:
            loss = loss + BOX_LOSS_WEIGHT * (losses[:, -1] * batch.is_prompted).mean()
        return loss

    def _compute_jaccard(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the (N, K) Jaccard index of each image and class.

        The mean of the styles is thresholded at 0.5. With several classes, one that an image lacks gets NaN.
        """
        logits = resize_batch(logits[:, : self.recipe.mask_output_count], batch.targets.shape[-1])
        probabilities = convert_to_binary_logits(logits, self.recipe).sigmoid()
        predicted = probabilities.unflatten(1, (self.recipe.class_count, -1)).mean(dim=2) > 0.5
        expected = batch.targets > 0.5
        if batch.weights is not None:
            predicted &= batch.weights > 0.5
        intersection = (predicted & expected).sum(dim=SPATIAL_DIMS)
        union = (predicted | expected).sum(dim=SPATIAL_DIMS)
        if self.recipe.class_count > 1:
            return torch.where(expected.sum(dim=SPATIAL_DIMS) > 0, intersection / union, math.nan)
        return torch.where(union > 0, intersection / union, 1.0)
