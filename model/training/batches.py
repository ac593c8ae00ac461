"""Reading batches: from a cache on the device if it fits, and otherwise from the store with prefetch."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dermprep.model.data.samples import Sample, read_values
from dermprep.model.data.scaling import Scaling, get_channel_names, read_channels, read_targets, resize_batch
from dermprep.model.devices import get_free_memory
from dermprep.model.runs.records import Configuration
from dermprep.pipeline.masks.morphology import compute_convex_hull, find_regions
from dermprep.pipeline.outputs.registry import MASK, RGB

MAX_CACHE_FRACTION = 0.4  # of the device's free memory
PREFETCH_BATCH_COUNT = 4
CACHE_LOAD_BATCH_SIZE = 16
MAX_GAIN_OFFSET = 0.1
_FLIP_DIMS = (-2, -1)


class Batch(NamedTuple):
    """The tensors of one training step."""

    inputs: Tensor  # (N, C, size, size), normalized
    targets: Tensor  # (N, K, size, size): the fraction of each pixel that has each class; or (N, K) labels
    styles: Tensor | None = None  # (N,): the index of the output channel that each mask trains
    weights: Tensor | None = None  # like `targets`: the fraction that is neither ignored nor padding. None means all
    is_prompted: Tensor | None = None  # (N,): whether augmentation has cropped the image as a box prompt
    indices: Tensor | None = None  # (N,): of the samples

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Return a batch with `function` applied to each tensor."""
        return self._replace(**{name: function(value) for name, value in self._asdict().items() if value is not None})


class FlipParameters(NamedTuple):
    """The random parameters of an augmentation that is applied while a batch is copied."""

    is_flipped: Tensor  # (N, 2): vertically and horizontally
    gains: Tensor  # (N, 1, 1, 1): they multiply the inputs

    @classmethod
    def from_generator(cls, batch_size: int, generator: torch.Generator) -> FlipParameters:
        random_values = torch.rand(batch_size, 3, generator=generator, device=generator.device) * 2 - 1
        return cls(random_values[:, :2] < 0, 1 + MAX_GAIN_OFFSET * random_values[:, 2, None, None, None])


class BatchSource:
    """Serves `samples` in float32. Until then they are float16, or uint8 if they are RGB or masks at the store's size.

    Parameters
    ----------
    scaling
        None serves the stored values, with RGB over 255.
    size
        If set, all images are resized to it, and kept in float16.
    stream
        Never cache the samples.
    labels
        (samples, K) targets that replace the masks.
    styles
        (samples,) values of `Batch.styles`.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        channels: Sequence[str],
        scaling: Scaling | None,
        device: torch.device,
        *,
        size: int | None = None,
        stream: bool = False,
        labels: Tensor | None = None,
        styles: Tensor | None = None,
    ) -> None:
        self.samples = samples
        self.channels = tuple(channels)
        self.device = device
        self.size = size or samples[0].store.parameters.size
        names = get_channel_names(samples[0].store, channels)
        self.statistics = scaling or Scaling(names, (0.0,) * len(names), (1.0,) * len(names))  # of the served values
        self._scaling = scaling
        self._is_resized = size is not None
        self._labels = labels
        self._styles = styles
        self._has_weights = any(store.parameters.has_ignore_pixels for store in {sample.store for sample in samples})
        mean, std = torch.tensor([self.statistics.mean, self.statistics.std])[..., None, None]
        self._byte_scale, self._byte_offset = (1 / (255 * std)).to(device), (-mean / std).to(device)
        self.cache = None if stream else self._load_cache()

    def __len__(self) -> int:
        return len(self.samples)

    def iterate_batches(
        self, batch_indices: Sequence[Tensor], sample_flips: Callable[[int], FlipParameters] | None = None
    ) -> Iterator[Batch]:
        """Yield a batch on the device for each of `batch_indices`. `sample_flips` takes the batch's size."""
        if not batch_indices:
            return
        if self.cache is None:
            sources = self._stream_batches(batch_indices)
            rows = [torch.arange(len(indices), device=self.device) for indices in batch_indices]
        else:
            sources = repeat(self.cache, len(batch_indices))
            # One transfer for the epoch, so that no step synchronizes with the host.
            rows = list(torch.cat(list(batch_indices)).to(self.device).split(list(map(len, batch_indices))))
        for source, indices in zip(sources, rows, strict=True):
            yield self._expand_rows(source, indices, sample_flips(len(indices)) if sample_flips else None)

    def _expand_rows(self, source: Batch, indices: Tensor, flips: FlipParameters | None) -> Batch:
        copy_images = copy_images_by_row if self.device.type == "cpu" else copy_images_at_once
        is_flipped, gains = flips or (None, None)

        def copy_rows(tensor: Tensor) -> Tensor:
            if tensor.ndim < 4:
                return tensor.index_select(0, indices)
            return copy_images(tensor, indices, is_flipped, gains if tensor is source.inputs else None)

        batch = source.map_tensors(copy_rows)
        if source.inputs.dtype == torch.uint8:
            batch.inputs.mul_(self._byte_scale).add_(self._byte_offset * (1 if gains is None else gains))
        return batch

    def _load_cache(self) -> Batch | None:
        """Return all samples as one compact batch on the device, or None if they do not fit."""
        first = self._read_batch(torch.arange(1))
        if len(self) * sum(x.nbytes for x in first.tensors) >= MAX_CACHE_FRACTION * get_free_memory(self.device):
            return None
        cache = first.map_tensors(lambda x: _allocate_tensor((len(self), *x.shape[1:]), x.dtype, self.device))
        for index, batch in enumerate(self._stream_batches(torch.arange(len(self)).split(CACHE_LOAD_BATCH_SIZE))):
            for destination, source in zip(cache.tensors, batch.tensors, strict=True):
                destination[index * CACHE_LOAD_BATCH_SIZE : (index + 1) * CACHE_LOAD_BATCH_SIZE] = source
        return cache

    def _stream_batches(self, batch_indices: Sequence[Tensor]) -> Iterator[Batch]:
        is_pinned = self.device.type == "cuda"  # MPS would keep reading unpinned memory after it has been freed
        with ThreadPoolExecutor(2) as pool:
            for batch in pool.map(self._read_batch, batch_indices, buffersize=PREFETCH_BATCH_COUNT):
                yield batch.map_tensors(lambda tensor: tensor.to(self.device, non_blocking=is_pinned))

    def _read_batch(self, indices: Tensor) -> Batch:
        """Return the samples at `indices` in their compact dtypes, in host memory."""
        samples = [self.samples[index] for index in indices.tolist()]
        weights = None
        if self._labels is None:
            masks, is_valid = read_targets(samples)
            targets = self._compact_masks(masks)
            weights = self._compact_masks(is_valid) if self._has_weights else None
        else:
            targets = self._labels[indices]
        styles = None if self._styles is None else self._styles[indices]
        batch = Batch(self._read_inputs(samples), targets, styles, weights, indices=indices.contiguous())
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # a new thread would otherwise create a context on the first GPU
            return batch.map_tensors(Tensor.pin_memory)

    def _read_inputs(self, samples: Sequence[Sample]) -> Tensor:
        if self.channels == (RGB,) and not self._is_resized:
            return torch.from_numpy(read_values(samples, RGB))
        inputs = read_channels(samples, self.channels)
        return resize_batch(self._scaling(inputs) if self._scaling else inputs, self.size).half()

    def _compact_masks(self, masks: Tensor) -> Tensor:
        return resize_batch(masks.float(), self.size).half() if self._is_resized else masks.view(torch.uint8)


def copy_images_at_once(images: Tensor, indices: Tensor, is_flipped: Tensor | None, gains: Tensor | None) -> Tensor:
    """Return the `images` at `indices` in float32, with the optional fields of `FlipParameters` applied."""
    images = images.index_select(0, indices)
    if is_flipped is not None:
        for dim, flags in zip(_FLIP_DIMS, is_flipped.T, strict=True):
            images = torch.where(flags[:, None, None, None], images.flip(dim), images)
    return images.float() if gains is None else images * gains


def copy_images_by_row(images: Tensor, indices: Tensor, is_flipped: Tensor | None, gains: Tensor | None) -> Tensor:
    """`copy_images_at_once` for a CPU: each image stays in its cache, so main memory is read and written once."""
    outputs = _allocate_tensor((len(indices), *images.shape[1:]), torch.float32, images.device)
    integers = images.view(torch.int16) if images.dtype == torch.float16 else images  # torch flips them 3x as fast
    flags = [(False, False)] * len(indices) if is_flipped is None else is_flipped.tolist()
    for row, (output, index) in enumerate(zip(outputs, indices.tolist(), strict=True)):
        dims = list(compress(_FLIP_DIMS, flags[row]))
        output.copy_(integers[index].flip(dims).view(images.dtype) if dims else images[index])
        if gains is not None:
            output.mul_(gains[row])
    return outputs


def _allocate_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike torch, NumPy requests huge pages, so a large tensor costs a few page faults instead of thousands."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, torch.empty(0, dtype=dtype).numpy().dtype))


def create_mask_source(
    samples: Sequence[Sample], configuration: Configuration, device: torch.device, stream: bool
) -> BatchSource:
    """Return the source of a segmentation run: at its input size, or at the store's for a recipe that crops."""
    recipe = configuration.recipe
    size = configuration.parameters.size if recipe.trains_on_crops else recipe.input_size
    styles = torch.from_numpy(assign_mask_styles(samples, recipe.style_count, recipe.balances_stores))
    return BatchSource(
        samples, configuration.channels, configuration.scaling, device, size=size, stream=stream, styles=styles
    )


def oversample_small_stores(samples: Sequence[Sample]) -> list[Sample]:
    """Repeat `samples`, so that each store's count is about proportional to the square root of its size."""
    counts = Counter(sample.store for sample in samples)
    repeats = {store: round((max(counts.values()) / count) ** 0.5) for store, count in counts.items()}
    return [sample for sample in samples for _ in range(repeats[sample.store])]


def assign_mask_styles(samples: Sequence[Sample], style_count: int, within_stores: bool = False) -> np.ndarray:
    """Return each sample's style: its quantile by mask solidity, from 0 (tightest) to `style_count` - 1 (loosest).

    Some annotators trace the pigment, which gives a concave contour, and others draw a loose polygon. With
    `within_stores`, the quantiles are each store's own, so that every output learns every store's type of image.
    """
    if style_count == 1:
        return np.zeros(len(samples), np.int64)
    solidities = np.array([compute_solidity(sample.read_output(MASK) > 0) for sample in samples])
    keys = np.array([str(sample.store) if within_stores else "" for sample in samples])
    styles = np.empty(len(samples), np.int64)
    for key in set(keys):
        ranks = np.argsort(np.argsort(solidities[keys == key], kind="stable"))
        styles[keys == key] = ranks * style_count // len(ranks)
    return styles


def compute_solidity(mask: np.ndarray) -> float:
    """Return the area of the largest region of the (H, W) `mask` over that of its convex hull, or 1 if it is empty."""
    regions = find_regions(mask, np.inf)
    return float(regions[0].sum() / compute_convex_hull(regions[0]).sum()) if regions else 1.0
