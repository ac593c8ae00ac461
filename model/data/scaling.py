"""Stacking stored channels into one tensor, and normalizing and resizing it for a network.

A stored channel such as ``rgb`` or ``sa`` occupies several tensor channels. C counts tensor channels.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from msgspec import Struct, field
from torch import Tensor

from dermprep.model.data.samples import Sample, read_class_masks, read_values
from dermprep.pipeline.masks.spec import IGNORE_INDEX
from dermprep.pipeline.outputs.registry import RGB, get_scale
from dermprep.pipeline.outputs.spec import PAD
from dermprep.pipeline.store.reader import Store

MeanAndStd = tuple[Sequence[float], Sequence[float]]  # of each tensor channel

IMAGENET_MEAN_AND_STD: MeanAndStd = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_FIT_IMAGE_COUNT = 256
STRETCH_TAIL_FRACTION = 0.02


class Scaling(Struct, frozen=True):
    """Normalization of stored values. Call it on a (C, S, S) or (N, C, S, S) tensor to get a network's input.

    ``gray`` and the logarithm of ``intrinsic`` have no fixed range, so each image's 2nd and 98th percentiles are first
    mapped to 0 and 1. Then every channel is standardized.

    Attributes
    ----------
    channel_names : tuple of str
        For each of the C tensor channels, the stored channel that it belongs to.
    mean, std : tuple of float
        For each tensor channel. RGB has the encoder's pretraining statistics, or else ImageNet's. The other channels
        have those of the training images.
    is_padded : bool
        Whether the images are padded. Values of exactly 0, which padding has, are then left out of the percentiles.
    """

    channel_names: tuple[str, ...] = field(name="planes")
    mean: tuple[float, ...]
    std: tuple[float, ...] = field(name="deviation")
    is_padded: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        mean = images.new_tensor(self.mean)[:, None, None]
        std = images.new_tensor(self.std)[:, None, None]
        return _stretch_contrast(images, self.channel_names, self.is_padded).sub_(mean).div_(std)

    @classmethod
    def from_samples(
        cls, samples: Sequence[Sample], channels: Sequence[str], rgb_mean_and_std: MeanAndStd = IMAGENET_MEAN_AND_STD
    ) -> Scaling:
        """Estimate the statistics of `channels` from at most `MAX_FIT_IMAGE_COUNT` of `samples`."""
        channel_names: list[str] = []
        means: list[float] = []
        stds: list[float] = []
        for name in channels:
            repeated_name = get_channel_names(samples[0].store, [name])
            mean, std = rgb_mean_and_std if name == RGB else _estimate_mean_and_std(samples, repeated_name)
            channel_names += repeated_name
            means += mean
            stds += std
        return cls(tuple(channel_names), tuple(means), tuple(stds), samples[0].store.parameters.aspect == PAD)


def get_channel_names(store: Store, channels: Sequence[str]) -> tuple[str, ...]:
    """Return the name of the stored channel for each tensor channel of `channels`."""
    return tuple(name for name in channels for _ in range(store.outputs[name].channel_count))


def stack_channels(arrays: Mapping[str, np.ndarray]) -> Tensor:
    """Concatenate batches of stored values, by channel name, into a float32 (N, C, S, S) tensor with RGB over 255."""
    sources = [torch.from_numpy(array).reshape(len(array), -1, *array.shape[-2:]) for array in arrays.values()]
    channel_counts = [source.shape[1] for source in sources]
    # Unlike torch, NumPy requests huge pages, so a batch costs a few page faults instead of thousands.
    stacked = torch.from_numpy(np.empty((len(sources[0]), sum(channel_counts), *sources[0].shape[2:]), np.float32))
    for name, source, destination in zip(arrays, sources, stacked.split(channel_counts, dim=1), strict=True):
        destination.copy_(source)
        if (divisor := get_scale(name).divisor) != 1:
            destination.div_(divisor)
    return stacked


def read_channels(samples: Sequence[Sample], channels: Sequence[str]) -> Tensor:
    """Read `channels` of `samples` as a float32 (N, C, S, S) tensor with RGB over 255."""
    return stack_channels({name: read_values(samples, name) for name in channels})


def read_targets(samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """Return the boolean (N, K, S, S) masks of `samples`, and where they are valid: neither ignored nor padding."""
    values = read_class_masks(samples)
    return torch.from_numpy(values == 1), torch.from_numpy(values != IGNORE_INDEX)


def find_rgb_slice(channel_names: Sequence[str]) -> slice | None:
    """Return the indices of R, G and B among the tensor channels, or None if there is no ``rgb``."""
    if RGB not in channel_names:
        return None
    start = channel_names.index(RGB)
    return slice(start, start + 3)


def resize_batch(images: Tensor, size: int) -> Tensor:
    """Resize (N, C, S, S) `images` bilinearly to (N, C, size, size), with antialiasing when downscaling."""
    if images.shape[-1] == size:
        return images
    return torch.nn.functional.interpolate(images, (size, size), mode="bilinear", antialias=images.shape[-1] > size)


def _estimate_mean_and_std(samples: Sequence[Sample], channel_names: tuple[str, ...]) -> MeanAndStd:
    """`channel_names` repeats the name of one stored channel for each of its tensor channels."""
    stride = max(samples[0].store.parameters.size // 64, 1)
    subset = samples[:: math.ceil(len(samples) / MAX_FIT_IMAGE_COUNT)]
    images = (read_channels([sample], channel_names[:1])[..., *sample.frame.content.slices] for sample in subset)
    stretched = (_stretch_contrast(image[0, :, ::stride, ::stride], channel_names) for image in images)
    values = np.concatenate([image.flatten(1).numpy() for image in stretched], axis=1, dtype=float)
    return values.mean(axis=1).tolist(), [float(std) or 1.0 for std in values.std(axis=1)]


def _stretch_contrast(images: Tensor, channel_names: Sequence[str], is_padded: bool = False) -> Tensor:
    """Return a copy of `images` with the logarithm and percentile stretch that each channel declares."""
    channels = []
    for name, channel in zip(channel_names, images.unbind(-3), strict=True):
        scale = get_scale(name)
        is_padding = channel == 0 if is_padded and scale.stretch else None
        if scale.logarithm:
            channel = channel.clamp(min=1e-4).log()
        if scale.stretch:
            low, high = (_find_tail_value(channel, is_padding, largest) for largest in (False, True))
            channel = ((channel - low) / (high - low).clamp(min=1e-3)).clamp(-0.5, 1.5)
        channels.append(channel if is_padding is None else channel.masked_fill(is_padding, 0))
    return torch.stack(channels, dim=-3)


def _find_tail_value(channel: Tensor, is_padding: Tensor | None, largest: bool) -> Tensor:
    """Return the (..., 1, 1) percentile at `STRETCH_TAIL_FRACTION` from one end of the (..., S, S) `channel`."""
    pixels = channel[..., ::2, ::2].flatten(-2)
    tail_count = int(STRETCH_TAIL_FRACTION * pixels.shape[-1]) + 1
    if is_padding is None:
        tail = pixels.topk(tail_count, largest=largest, sorted=False).values
        return (tail.amin(-1) if largest else tail.amax(-1))[..., None, None]
    is_excluded = is_padding[..., ::2, ::2].flatten(-2)
    tail = pixels.masked_fill(is_excluded, -1e9 if largest else 1e9).topk(tail_count, largest=largest).values
    index = (STRETCH_TAIL_FRACTION * (~is_excluded).sum(-1, keepdim=True)).long().clamp(max=tail_count - 1)
    return tail.gather(-1, index)[..., None]
