"""`StoreLoader`: epochs of batches on a device, for `train` and for custom training loops."""

from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Self

import torch
from torch import Tensor

from dermprep.model.data.dataset import MASK_TARGETS, VALID, StoreDataset
from dermprep.model.data.scaling import Scaling, get_channel_names
from dermprep.model.devices import choose_device
from dermprep.model.training.augmentation import AUGMENTATIONS, Augmenter
from dermprep.model.training.batches import Batch, BatchSource, FlipParameters
from dermprep.model.training.distributed import ProcessGroup
from dermprep.model.training.sampling import BatchSampler
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.outputs.registry import MASK

FLIPS_AND_GAIN = "flips_and_gain"
# The other keys of `AUGMENTATIONS` remove or add lesions, which would make a label wrong.
PUBLIC_AUGMENTATIONS = (FLIPS_AND_GAIN, "flips_and_rotations", "strong")


class StoreLoader:
    """Batches of a split on a device, without worker processes. Each iteration over the loader is one epoch.

    A batch is a tuple of the float32 (N, C, S, S) inputs and a tensor for each of `targets`. The images stay on the
    device in 8 or 16 bits if they fit in 40% of its free memory. Otherwise threads prefetch them from the store.

    Parameters
    ----------
    store : path, sequence of paths or StoreDataset
        Pass a `StoreDataset` to select by its `ids`, `fold` or `keep_patients`. It then also sets `split`, `channels`
        and `targets`.
    split : {"train", "validation", "test", "all"}, optional
        The default is ``"train"``.
    batch_size : int
        N, in each process.
    shuffle : bool
        Use a new random order in each epoch.
    augment : bool or {"flips_and_gain", "flips_and_rotations", "strong"}
        True means ``"flips_and_gain"``, which costs little: random flips, and the inputs times 0.9 to 1.1. The others
        resample the images. ``"strong"`` has flips, rotation, zoom, color jitter and channel dropout.
    device : str or torch.device, optional
        The default is CUDA if it works, then MPS, then the CPU.
    channels : str or sequence of str, optional
        Such as ``"rgb,gray"``. The default is ``"all"``, for which C is 10.
    targets : str or sequence of str, optional
        As for `StoreDataset`: ``"mask"``, which is the default, ``"valid"``, ``"label"``, or a table column.
    normalize : bool or Scaling
        True applies ``dataset.scaling``, as `train` does. False gives the stored values, with RGB over 255. For a store
        without training images, pass the `scaling` of the loader that you trained with.
    input_size : int, optional
        S. The default is the store's size.
    drop_last : bool
        Omit an incomplete last batch.
    shard : bool
        If `torch.distributed` is initialized, give each rank its own images, in an equal number of batches.
    seed : int
        For the order and the augmentation. It must be the same in all ranks.
    stream : bool
        Read batches from the store even if it fits in the device's memory.

    Attributes
    ----------
    dataset : StoreDataset
        It has the `ids`, `classes`, `mask_classes` and `categories`.
    scaling : Scaling or None
        The normalization of the inputs.

    Examples
    --------
    >>> loader = StoreLoader("cache/isic.zarr", "train", batch_size=4, shuffle=True, augment=True, device="cpu")
    >>> inputs, masks = next(iter(loader))
    >>> inputs.shape, masks.shape
    (torch.Size([4, 10, 128, 128]), torch.Size([4, 1, 128, 128]))
    """

    batch_sampler = None  # Lightning reads this attribute of any validation loader that has a `sampler`

    def __init__(
        self,
        store: StrPath | Sequence[StrPath] | StoreDataset,
        split: str | None = None,
        *,
        batch_size: int = 32,
        shuffle: bool = False,
        augment: bool | str = False,
        device: str | torch.device | None = None,
        channels: str | Sequence[str] | None = None,
        targets: str | Sequence[str] | None = None,
        normalize: bool | Scaling = True,
        input_size: int | None = None,
        drop_last: bool = False,
        shard: bool = True,
        seed: int = 0,
        stream: bool = False,
    ) -> None:
        for name, value in (("batch_size", batch_size), ("input_size", 1 if input_size is None else input_size)):
            if not isinstance(value, Integral) or value < 1:
                raise DermprepError(f"`{name}={value!r}` must be an integer above 0.")
        if augment not in (None, False, True, *PUBLIC_AUGMENTATIONS):
            raise DermprepError(f"`augment={augment!r}` must be a bool or one of {', '.join(PUBLIC_AUGMENTATIONS)}.")
        torch_device = choose_device(None if device is None else str(device))
        self.dataset = dataset = _open_dataset(store, split, channels, targets)
        self.scaling = _choose_scaling(dataset, normalize)
        self._augmentation = augment if isinstance(augment, str) else FLIPS_AND_GAIN if augment else None
        self._input_size = input_size
        self._columns = {name: values.to(torch_device) for name, values in dataset.get_columns(dataset.samples).items()}
        self.sampler = BatchSampler(
            sample_count=len(dataset),
            batch_size=int(batch_size),
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            group=None if shard else ProcessGroup(),
        )
        self.source = BatchSource(
            dataset.samples,
            dataset.channels,
            self.scaling,
            torch_device,
            size=input_size,
            stream=stream,
            labels=None if dataset.mask_classes else torch.empty(len(dataset), 0),
        )

    @classmethod
    def from_source(cls, source: BatchSource, sampler: BatchSampler) -> Self:
        """Return a loader of samples that `train` has selected, for `iterate_batches`."""
        loader = cls.__new__(cls)
        loader.source = source
        loader.sampler = sampler
        return loader

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        is_resampled = self._input_size is not None or self._augmentation in AUGMENTATIONS
        for batch in self.iterate_batches(self._augmentation, self._input_size):
            yield batch.inputs, *(self._get_target(batch, name, is_resampled) for name in self.dataset.targets)

    def set_epoch(self, epoch: int) -> None:
        """Set the index of the next epoch, from 0, to resume training. Otherwise each iteration increments it."""
        self.sampler.set_epoch(epoch)

    def iterate_batches(self, augmentation: str | None = None, size: int | None = None) -> Iterator[Batch]:
        """Yield the next epoch as `train` uses it. An `augmentation` that resamples gives images of `size` pixels."""
        source, sampler = self.source, self.sampler
        batch_indices = sampler.create_batches()
        seed = sampler.derive_seed("augmentation", sampler.get_group().rank)
        generator = torch.Generator(source.device).manual_seed(seed)
        sampler.epoch += 1
        if augmentation is None:
            yield from source.iterate_batches(batch_indices)
        elif augmentation == FLIPS_AND_GAIN:
            yield from source.iterate_batches(
                batch_indices, partial(FlipParameters.from_generator, generator=generator)
            )
        else:
            augmenter = Augmenter(AUGMENTATIONS[augmentation], source.statistics, source.device)
            for batch in source.iterate_batches(batch_indices):
                parameters = augmenter.sample_parameters(len(batch.inputs), generator)
                yield augmenter.transform_batch(batch, parameters, size or source.size)

    def _get_target(self, batch: Batch, name: str, is_resampled: bool) -> Tensor:
        if name not in MASK_TARGETS:
            return self._columns[name][batch.indices]
        mask = batch.weights if name == VALID else batch.targets
        if mask is None:
            return torch.ones_like(batch.targets)
        return (mask > 0.5).float() if is_resampled else mask


def _open_dataset(
    store: StrPath | Sequence[StrPath] | StoreDataset,
    split: str | None,
    channels: str | Sequence[str] | None,
    targets: str | Sequence[str] | None,
) -> StoreDataset:
    if not isinstance(store, StoreDataset):
        return StoreDataset(store, split, channels, targets=MASK if targets is None else targets)
    if any(value is not None for value in (split, channels, targets)):
        raise DermprepError("`store=` is a StoreDataset, so pass `split=`, `channels=` and `targets=` to that.")
    if store.transform or type(store).__getitem__ is not StoreDataset.__getitem__:
        raise DermprepError(
            "StoreLoader reads whole batches, so it would skip the `transform=` or `__getitem__` of this dataset. "
            "Use `augment=`, or a DataLoader."
        )
    return store


def _choose_scaling(dataset: StoreDataset, normalize: bool | Scaling) -> Scaling | None:
    if not isinstance(normalize, Scaling):
        return dataset.scaling if normalize else None
    if normalize.channel_names != get_channel_names(dataset.stores.first, dataset.channels):
        raise DermprepError(
            f"`normalize=` is for the channels {','.join(dict.fromkeys(normalize.channel_names))}, and `channels=` "
            f"is {','.join(dataset.channels)}."
        )
    return normalize
