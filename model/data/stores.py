"""One or more stores as one dataset, with splits, patient groups and duplicates consistent across them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from dermprep.model.data.leakage import find_duplicate_links, get_decoded_samples, identify_images
from dermprep.model.data.samples import Sample, create_samples
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import StrPath, resolve_location
from dermprep.pipeline.grouping import assign_group_folds, find_connected_components
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.masks.spec import MaskClasses
from dermprep.pipeline.outputs.preprocess import Preprocessing
from dermprep.pipeline.outputs.registry import PAPER_CHANNELS
from dermprep.pipeline.progress import logger
from dermprep.pipeline.store.reader import Store, open_store

DEFAULT_STORE = "cache/isic.zarr"
_SPLIT_RANKS = {"train": 0, "validation": 1, "test": 2}  # a later split takes precedence for a patient in several


class StoreCollection:
    """Stores that are used together. A group is a patient, a lesion, or an image with its duplicates.

    With `keep_patients`, equal patient ids in different stores denote different people.
    """

    def __init__(self, members: Sequence[Store], keep_patients: bool = False) -> None:
        self.members = list(members)
        self.keep_patients = keep_patients
        self.first = self.members[0]

    @classmethod
    def from_paths(cls, paths: StrPath | Sequence[StrPath], keep_patients: bool = False) -> StoreCollection:
        """Open each distinct store in `paths`."""
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        if not paths:
            raise DermprepError("The list of stores is empty. Pass at least one store.")
        return cls([open_store(path) for path in dict.fromkeys(map(resolve_location, paths))], keep_patients)

    def __str__(self) -> str:
        return " + ".join(map(str, self.members))

    def resolve_channels(self, channels: str | Sequence[str] | None) -> tuple[str, ...]:
        """Return the names in `channels`, which every store must compute identically. None means ``all``."""
        if channels is None and (missing := [name for name in PAPER_CHANNELS if name not in self.first.outputs]):
            available = ",".join(name for name in PAPER_CHANNELS if name not in missing)
            raise DermprepError(
                f"The default is all ten channels. Pass `channels={available!r}` to use those that the store has. "
                f"{self.first.format_missing_outputs(missing)}"
            )
        names = self.first.choose_channels("all" if channels is None else channels)
        for store in self.members[1:]:
            require_same_channels(names, self.first.preprocessing, str(self.first), store)
        return names

    @cached_property
    def mask_classes(self) -> MaskClasses:
        """The classes of the masks. Raises unless all stores have the same."""
        for store in self.members[1:]:
            require_same_classes(self.first.parameters.target_classes, str(self.first), store)
        return self.first.parameters.target_classes

    def select_samples(self, split: str, channels: Sequence[str], masked: bool = True) -> list[Sample]:
        """Return `split` of every store, without samples whose group is in a later split of another store.

        A sample must have `channels`, and with `masked` also a mask.
        """
        samples = []
        for store in self.members:
            samples += create_samples(store, store.select(split, masked=masked, needs=channels))
        if split == "all" or len(self.members) == 1:
            return samples
        return [sample for sample in samples if sample not in self._cross_store_leaks]

    def warn_of_failures(self, channels: Sequence[str]) -> None:
        """Log a warning for each store in which images failed to build."""
        for store in self.members:
            store.warn_of_failures(channels)

    def partition_into_groups(self, samples: Iterable[Sample]) -> list[list[Sample]]:
        """Return the groups of `samples`, each of which must stay in one split or fold."""
        requested = set(samples)
        groups = ([sample for sample in group if sample in requested] for group in self._groups)
        return [group for group in groups if group]

    def find_leaks(self, samples: Iterable[Sample]) -> set[Sample]:
        """Return the `samples` whose group has an image in a later split, in any store."""
        leaks: set[Sample] = set()
        for group in self._groups:
            max_rank = max(map(_get_split_rank, group))
            leaks.update(sample for sample in group if _get_split_rank(sample) < max_rank)
        return leaks.intersection(samples)

    def split_into_folds(self, samples: Sequence[Sample], count: int) -> list[list[Sample]]:
        """Split `samples` by group into `count` even folds. The first store's seed gives all runs the same folds."""
        seed = self.first.parameters.seed
        groups = self.partition_into_groups(samples)
        shuffle_keys = [compute_value_digest(seed, group[0].record.id) for group in groups]
        fold_by_sample = assign_group_folds(groups, count, shuffle_keys)
        return [[sample for sample in samples if fold_by_sample[sample] == fold] for fold in range(count)]

    @cached_property
    def _groups(self) -> list[list[Sample]]:
        samples = [Sample(store, row) for store in self.members for row in range(len(store))]
        links = [create_samples(store, rows) for store in self.members for rows in store.manifest.get_linked_rows()]
        return find_connected_components(samples, links + self._find_cross_store_links())

    def _find_cross_store_links(self) -> list[list[Sample]]:
        """Return lists of samples from several stores that are duplicates or have the same group key."""
        if len(self.members) == 1:
            return []
        samples = [sample for store in self.members for sample in get_decoded_samples(store)]
        duplicates = [[samples[index] for index in link] for link in find_duplicate_links(identify_images(samples))]
        samples_by_key = defaultdict(list)
        if not self.keep_patients:
            for sample in samples:
                for key in sample.record.group_keys:
                    samples_by_key[key].append(sample)
        return [link for link in (*duplicates, *samples_by_key.values()) if len({sample.store for sample in link}) > 1]

    @cached_property
    def _cross_store_leaks(self) -> set[Sample]:
        """The samples whose group is in a later split of another store. They are excluded, and never reassigned."""
        leaks = []
        for group in self._groups:
            max_ranks: dict[Store, int] = defaultdict(int)
            for sample in group:
                max_ranks[sample.store] = max(max_ranks[sample.store], _get_split_rank(sample))
            for sample in group:
                other_ranks = (rank for store, rank in max_ranks.items() if store is not sample.store)
                if max(other_ranks, default=0) > _get_split_rank(sample):
                    leaks.append(sample)
        if leaks:
            ids = format_truncated_list([sample.record.id for sample in leaks], 3)
            remedy = "" if self.keep_patients else " If equal ids denote different people, pass `keep_patients=True`."
            logger.info(
                f"{len(leaks)} images are excluded, because another store has them or their patients in a later "
                f"split: {ids}.{remedy}"
            )
        return set(leaks)


def require_same_channels(
    channels: Sequence[str], expected: Preprocessing, expected_source: str, store: Store, ignore: Sequence[str] = ()
) -> None:
    """Raise unless `store` computes `channels` as `expected` does.

    `expected_source` names the run or store that `expected` is from. The parameters in `ignore` may differ.
    """
    store.require_outputs(channels)
    if differences := expected.list_differences(store.preprocessing, channels, ignore):
        raise DermprepError(
            f"The channels of {store} are not computed as those of {expected_source}: {'; '.join(differences)}. "
            "Build a store with the same parameters and channel code."
        )


def are_classes_compatible(first: MaskClasses, second: MaskClasses) -> bool:
    """Return whether one network serves both. The name of a single class may differ."""
    return first == second or len(first.names) == len(second.names) == 1


def require_same_classes(expected: MaskClasses, expected_source: str, store: Store) -> None:
    """Raise unless the masks of `store` have classes that are compatible with `expected`."""
    actual = store.parameters.target_classes
    if not are_classes_compatible(actual, expected):
        raise DermprepError(
            f"The mask classes of {store} are {','.join(actual.names)}, and those of {expected_source} are "
            f"{','.join(expected.names)}. Build both with the same `classes=`, in the same order."
        )


def _get_split_rank(sample: Sample) -> int:
    return _SPLIT_RANKS.get(sample.record.split, 0)
