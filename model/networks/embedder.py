"""Pooled features of images from any timm encoder. A process loads each encoder once."""

import inspect
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor

from dermprep.model.devices import choose_device, disable_tf32
from dermprep.model.networks.encoder_spec import (
    TRANSFORMER_INPUT_SIZE,
    EncoderSpec,
    create_timm_model,
    get_pretrained_config,
    is_transformer,
    select_block_indices,
)
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.hashing import compute_digest

_LOAD_LOCK = threading.Lock()


class EmbeddingNetwork:
    """A pretrained encoder on a device, in evaluation mode. `input_size` is its default image size."""

    def __init__(self, encoder: EncoderSpec, device: torch.device) -> None:
        self.device = device
        self.model = _load_model(encoder).eval().to(device)
        self.is_transformer = is_transformer(encoder.name)
        config = self.model.pretrained_cfg
        size = config["input_size"][-1]
        self.input_size = min(size, TRANSFORMER_INPUT_SIZE) if self.is_transformer else size
        self.mean = torch.tensor(config["mean"], device=device)[:, None, None]
        self.std = torch.tensor(config["std"], device=device)[:, None, None]

    def round_input_size(self, size: int) -> int:
        """Return the image size nearest to `size` that the encoder accepts."""
        if not self.is_transformer:
            return self.input_size if self.model.pretrained_cfg.get("fixed_input_size") else size
        patch_size = self.model.patch_embed.patch_size[0]
        return round(size / patch_size) * patch_size

    @torch.inference_mode()
    def extract_pooled_features(
        self, images: np.ndarray, weights: np.ndarray, early_levels_only: bool = False
    ) -> list[np.ndarray]:
        """Pool the feature maps of several levels of the encoder.

        Parameters
        ----------
        images
            (N, S, S, 3) uint8 RGB.
        weights
            (N, S, S) spatial weights for the pooling.
        early_levels_only
            Stop halfway through the encoder.

        Returns
        -------
        list of ndarray
            For each level, from early to late, an (N, 3, D) array: the class token or unweighted mean, the weighted
            mean, and the weighted standard deviation of its D features.
        """
        pixels = torch.tensor(images, device=self.device).permute(0, 3, 1, 2)
        spatial_weights = torch.tensor(weights, dtype=torch.float32, device=self.device)[:, None]
        with disable_tf32(self.device):
            levels = self._extract_levels((pixels / 255 - self.mean) / self.std, early_levels_only)
        return [_pool_features(features, summary, spatial_weights).cpu().numpy() for features, summary in levels]

    def _extract_levels(self, inputs: Tensor, early_levels_only: bool) -> list[tuple[Tensor, Tensor]]:
        """Return each level's (N, D, H, W) features with its (N, D) class token, or else their spatial mean."""
        model = self.model
        if not hasattr(model, "forward_intermediates"):
            return _pair_with_means([_to_feature_map(model.forward_features(inputs), model)])
        level_count = len(model.feature_info)
        options: dict[str, Any] = {"norm": True, "intermediates_only": True, "stop_early": True}
        if "return_prefix_tokens" not in inspect.signature(model.forward_intermediates).parameters:
            stages = list(range(level_count))[-4:]
            indices = stages[:2] if early_levels_only else stages[-3:]
            return _pair_with_means(model.forward_intermediates(inputs, indices, **options))
        indices = select_block_indices(level_count, 2 if early_levels_only else 4)
        if not model.num_prefix_tokens:
            return _pair_with_means(model.forward_intermediates(inputs, indices, **options))
        levels = model.forward_intermediates(inputs, indices, return_prefix_tokens=True, **options)
        return [(features, tokens[:, 0]) for features, tokens in levels]


def get_embedding_network(encoder: EncoderSpec, device: str | None) -> EmbeddingNetwork:
    """Return the cached network for `encoder` on `device`, loading it if needed. This is thread-safe."""
    with _LOAD_LOCK:
        return _load_network(encoder, device)


def check_weights_complete(network: EmbeddingNetwork, encoder: EncoderSpec) -> None:
    """Raise if the file of `encoder` lacks any tensor of `network`.

    Without a classifier, timm leaves missing tensors randomly initialized. Loading with another seed reveals them.
    """
    reloaded = _load_model(encoder, seed=1).state_dict()
    missing = [key for key, value in network.model.state_dict().items() if not torch.equal(value.cpu(), reloaded[key])]
    if missing:
        raise DermprepError(
            f"{encoder.weights} does not hold the weights of {encoder.name}: {format_truncated_list(missing, 3)}."
        )


@lru_cache(2)
def _load_network(encoder: EncoderSpec, device: str | None) -> EmbeddingNetwork:
    return EmbeddingNetwork(encoder, choose_device(device))


def _load_model(encoder: EncoderSpec, seed: int = 0) -> Any:
    if compute_digest(Path(encoder.weights).read_bytes()) != encoder.digest:
        raise DermprepError(f"{encoder.weights} is damaged, or has been replaced. Restore it.")
    if not timm.is_model(encoder.name):
        raise DermprepError(f"`encoder={encoder.name!r}` is not one of timm's models.")
    transformer_size = min(get_pretrained_config(encoder.name).input_size[-1], TRANSFORMER_INPUT_SIZE)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return create_timm_model(encoder.name, encoder.weights, transformer_size, num_classes=0)


def _pair_with_means(levels: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(features, features.mean(dim=(2, 3))) for features in levels]


def _to_feature_map(features: Tensor, model: Any) -> Tensor:
    """Convert the result of `forward_features` to (N, D, H, W). Tokens have no known layout, so they are pooled."""
    if features.ndim == 4:
        return features if features.shape[1] == model.num_features else features.permute(0, 3, 1, 2)
    return model.forward_head(features, pre_logits=True)[:, :, None, None]


def _pool_features(features: Tensor, summary: Tensor, spatial_weights: Tensor) -> Tensor:
    weights = torch.nn.functional.adaptive_avg_pool2d(spatial_weights, (features.shape[2], features.shape[3])) + 1e-4
    weights = weights / weights.sum(dim=(2, 3), keepdim=True)
    mean = (features * weights).sum(dim=(2, 3), keepdim=True)
    variance = ((features - mean) ** 2 * weights).sum(dim=(2, 3))
    return torch.stack([summary, mean[:, :, 0, 0], variance.sqrt()], dim=1)
