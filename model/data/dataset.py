"""A torch `Dataset` over stores, for custom training loops."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from dermprep.model.data.samples import Sample, categorize_values, create_samples, read_column
from dermprep.model.data.scaling import Scaling, find_rgb_slice, get_channel_names, read_channels, read_targets
from dermprep.model.data.stores import StoreCollection
from dermprep.model.data.transforms import apply_transform, is_v2_imported
from dermprep.pipeline.datasets.names import SPLIT_ALIASES, is_unknown_label
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.outputs.registry import MASK
from dermprep.pipeline.progress import logger
from dermprep.pipeline.store.index import convert_column

LABEL = "label"
VALID = "valid"
MASK_TARGETS = (MASK, VALID)
TRANSFORM_CHUNK_SIZE = 4  # images that are read together and then transformed, while still in the CPU cache


class StoreDataset(Dataset):
    """The images of a split that have all the `targets`.

    Each item is a tuple of the image and its targets. The image is a float32 (C, S, S) tensor of stored values, with
    RGB over 255. The dataset holds no open file, so `DataLoader` workers may be forked or spawned.

    Parameters
    ----------
    path : path or sequence of paths
        One or more stores, combined as by `train`.
    split : {"train", "validation", "test", "all"}, optional
        The default is ``"train"``, or with `ids` ``"all"``. An image is excluded if a later split has its patient or a
        duplicate, except in a public dataset's official splits.
    channels : str or sequence of str, optional
        Such as ``"rgb,gray"``. The default is ``"all"``, for which C is 10.
    transform : callable, optional
        Takes and returns the elements of an item. It may be, or call, a torchvision v2 transform. An albumentations
        transform gets RGB as its uint8 image; the other channels and the masks get only its geometry.
    targets : str or sequence of str
        ``"mask"`` is a float32 (K, S, S) tensor with a channel for each of `mask_classes`. ``"valid"`` has that shape,
        and is 0 on ignore pixels and padding, which should stay out of a loss. ``"label"`` is an int64 index into
        `classes`. Any other name is a table column: float32 if it is numeric, and else an index into `categories`.
    keep_patients : bool
        Keep the images of a patient who is also in a later split, and treat equal patient ids in different stores as
        different people.
    ids : sequence of str, optional
        Serve exactly these images, in this order. It is an error if one lacks a target or is not in `split`.
    fold, folds : int, optional
        Cross-validate with `folds` patient-level folds of the training split, as `train` does. ``"validation"`` is then
        the fold with the number `fold`, from 1, and ``"train"`` is the others.

    Attributes
    ----------
    ids : list of str
        The image id of each item.
    classes : list of str
        The sorted labels of all splits.
    mask_classes : list of str
        The K mask classes. Binary masks have the one class ``lesion``.
    categories : dict of str to list of str
        For each column in `targets` that is not numeric, its sorted values in all splits.
    scaling : Scaling
        The normalization that `train` applies. Call it on an image or a batch.

    Examples
    --------
    >>> data = StoreDataset("cache/isic.zarr", "train", channels="rgb,gray", targets=("mask", "label"))
    >>> image, mask, label = data[0]
    >>> image.shape, mask.shape, label.shape
    (torch.Size([4, 128, 128]), torch.Size([1, 128, 128]), torch.Size([]))
    """

    def __init__(
        self,
        path: StrPath | Sequence[StrPath],
        split: str | None = None,
        channels: str | Sequence[str] | None = None,
        transform: Callable[..., Any] | None = None,
        targets: str | Sequence[str] = (MASK,),
        keep_patients: bool = False,
        *,
        ids: Sequence[str] | None = None,
        fold: int | None = None,
        folds: int = 5,
    ) -> None:
        split = split or ("train" if ids is None else "all")
        self.targets = (targets,) if isinstance(targets, str) else tuple(targets)
        self.stores = StoreCollection.from_paths(path, keep_patients)
        self.transform = transform
        self.channels = self.stores.resolve_channels(channels)
        self._is_mask = [target in MASK_TARGETS for target in self.targets]
        self.mask_classes = list(self.stores.mask_classes.names) if any(self._is_mask) else []
        self.categories: dict[str, list[str]] = {}
        self._values = {target: self._encode_column(target) for target in self.targets if target not in MASK_TARGETS}
        self.samples = self._select_split(split) if fold is None else self._select_fold(split, fold, folds)
        if split != "all" and not keep_patients:
            self._exclude_leaks()
        for target, values in self._values.items():
            self._exclude_missing(target, values)
        if ids is not None:
            self._select_ids([ids] if isinstance(ids, str) else ids, split)
        if not self.samples:
            requirement = f" with a {' and a '.join(self.targets)}" if self.targets else ""
            raise DermprepError(f"{self.stores} has no image{requirement} in the split {split}. See `prep status`.")
        self.stores.warn_of_failures(self.channels)
        self.ids = [sample.record.id for sample in self.samples]

    @cached_property
    def classes(self) -> list[str]:
        """The sorted labels of all splits, so that an index means the same in each. Case is ignored."""
        labels = {row.label for store in self.stores.members for row in store.rows if not row.removed}
        spellings = {label.lower(): label for label in sorted(labels) if label and not is_unknown_label(label)}
        return [spellings[key] for key in sorted(spellings)]

    @cached_property
    def scaling(self) -> Scaling:
        """The normalization that `train` applies. It is fitted on the training split, whatever `split` is."""
        samples = self._select_split("train")
        if not samples:
            raise DermprepError(f"{self.stores} has no training images. Use the scaling of the store you trained on.")
        return Scaling.from_samples(samples, self.channels)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self._load_items([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Read a batch at once. A `DataLoader` prefers this method, so it must honor a subclass's `__getitem__`."""
        if type(self).__getitem__ is not StoreDataset.__getitem__:
            return [self[index] for index in indices]
        if not self.transform:
            return self._load_items(indices)
        chunks = batched(indices, TRANSFORM_CHUNK_SIZE, strict=False)
        return [item for chunk in chunks for item in self._load_items(chunk)]

    def get_columns(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """Return the values of `samples` for each of `targets` that is not a mask."""
        return {name: torch.tensor([values[sample] for sample in samples]) for name, values in self._values.items()}

    @cached_property
    def _rgb_slice(self) -> slice | None:
        return find_rgb_slice(get_channel_names(self.stores.first, self.channels))

    def _encode_column(self, name: str) -> dict[Sample, float]:
        """Return the number or the category index of each sample, in any split, that has a value for `name`."""
        texts: dict[Sample, str] = {}
        for store in self.stores.members:
            rows = [index for index, row in enumerate(store.rows) if not row.removed]
            column = [store.rows[row].label for row in rows] if name == LABEL else read_column(store, rows, name)
            texts.update(zip(create_samples(store, rows), column, strict=True))
        if name == LABEL:
            categories = self.classes
        elif (numbers := convert_column(list(texts.values()))).dtype == float:
            return {sample: value for sample, value in zip(texts, numbers.tolist(), strict=True) if not np.isnan(value)}
        else:
            categories = self.categories[name] = categorize_values(list(texts.values()))[1][:-1]
        indices = {category.casefold(): index for index, category in enumerate(categories)}
        return {sample: indices[text.casefold()] for sample, text in texts.items() if text.casefold() in indices}

    def _select_split(self, split: str) -> list[Sample]:
        return self.stores.select_samples(split, self.channels, masked=any(self._is_mask))

    def _select_fold(self, split: str, fold: int, fold_count: int) -> list[Sample]:
        if not 1 <= fold <= fold_count or fold_count < 2:
            raise DermprepError(f"`fold={fold}` must be from 1 to `folds={fold_count}`, which must be 2 or more.")
        if SPLIT_ALIASES.get(split) not in ("train", "validation"):
            raise DermprepError(f"With `fold={fold}`, `split={split!r}` must be train or validation.")
        samples = self._select_split("train")
        held_out = set(self.stores.split_into_folds(samples, fold_count)[fold - 1])
        return [sample for sample in samples if (sample in held_out) == (SPLIT_ALIASES[split] == "validation")]

    def _select_ids(self, ids: Sequence[str], split: str) -> None:
        samples_by_id = defaultdict(list)
        for sample in self.samples:
            samples_by_id[sample.record.id].append(sample)
        if invalid_ids := [str(image_id) for image_id in ids if len(samples_by_id[image_id]) != 1]:
            raise DermprepError(
                f"Each of `ids=` must be one image of the split {split} of {self.stores} that has all `targets=`. "
                f"These are not: {format_truncated_list(invalid_ids)}."
            )
        self.samples = [samples_by_id[image_id][0] for image_id in ids]

    def _exclude_leaks(self) -> None:
        """A source's predefined splits may share patients. `evaluate` excludes those, but a custom loop would not.

        A public dataset's official split is served as published, as `train` and `evaluate` use it.
        """
        leaks = self.stores.find_leaks(sample for sample in self.samples if sample.store.parameters.dataset == "folder")
        if leaks:
            ids = format_truncated_list(sorted(sample.record.id for sample in leaks), 3)
            logger.warning(
                f"{len(leaks)} images are excluded, because a later split has their patient or a duplicate: {ids}. "
                "`keep_patients=True` includes them."
            )
            self.samples = [sample for sample in self.samples if sample not in leaks]

    def _exclude_missing(self, target: str, values: Container[Sample]) -> None:
        remaining = [sample for sample in self.samples if sample in values]
        if len(remaining) < len(self.samples):
            logger.info("%d images have no %s, and are excluded.", len(self.samples) - len(remaining), target)
        self.samples = remaining

    def _load_items(self, indices: Sequence[int]) -> list[Any]:
        items = zip(*self._read_batch([self.samples[index] for index in indices]), strict=True)
        if not self.transform:
            return list(items)
        was_v2_imported = is_v2_imported()
        results = [apply_transform(self.transform, item, self._is_mask, self._rgb_slice) for item in items]
        # A transform that imports torchvision when it is called got an untyped mask the first time.
        return results if is_v2_imported() == was_v2_imported else self._load_items(indices)

    def _read_batch(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Return the (N, C, S, S) images, followed by a tensor for each target."""
        tensors = self.get_columns(samples)
        if any(self._is_mask):
            masks = zip(MASK_TARGETS, read_targets(samples), strict=True)
            tensors |= {target: mask.float() for target, mask in masks if target in self.targets}
        return [read_channels(samples, self.channels), *(tensors[target] for target in self.targets)]
