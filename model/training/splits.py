"""Selecting the samples that a run trains on, validates on and holds out, with patient-level separation."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from dermprep.model.calibration import MIN_VALIDATION_GROUP_COUNT
from dermprep.model.data.leakage import ImageIdentity, find_matching_samples, find_samples_sharing_group
from dermprep.model.data.samples import Sample
from dermprep.model.data.stores import StoreCollection
from dermprep.model.runs.records import Fold
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.progress import logger

VALIDATION_FOLD_COUNT = 10  # without a validation split, one of this many folds of the training split is used


class DataSplit(NamedTuple):
    """The samples of one run. `held_out` is the run's cross-validation fold, if it has one."""

    train: list[Sample]
    validation: list[Sample]
    held_out: list[Sample]
    validation_groups: list[list[Sample]]  # the patients, lesions or duplicates of `validation` that are not trained on

    @property
    def can_tune(self) -> bool:
        """Whether there are enough `validation_groups` to choose the epoch and the post-processing."""
        return len(self.validation_groups) >= MIN_VALIDATION_GROUP_COUNT

    @property
    def independent_validation(self) -> list[Sample]:
        """The samples of `validation_groups`, or all of `validation` if there are none."""
        return [sample for group in self.validation_groups for sample in group] or self.validation


def create_data_split(
    stores: StoreCollection, channels: Sequence[str], fold: Fold | None, inherited: Sequence[ImageIdentity]
) -> DataSplit:
    """Select the samples of a run.

    Parameters
    ----------
    fold
        The fold to hold out. Folds partition the training split, so a fold's score has no part in model selection.
    inherited
        The training set of the `init` run, which is excluded from validation.
    """
    for store in stores.members:
        if not store.select("train", masked=True, needs=channels):
            raise DermprepError(f"{store} has no training image with a mask. `prep status` shows what each split has.")
    train = stores.select_samples("train", channels)
    validation = _exclude_inherited(stores.select_samples("validation", channels), inherited)
    inherited_samples = find_matching_samples(train, inherited)
    if not validation:
        validation = stores.split_into_folds(_exclude_samples(train, inherited_samples), VALIDATION_FOLD_COUNT)[0]
        train = _exclude_samples(train, validation)
        logger.info("There are no validation images, so %d training images are used for validation.", len(validation))
    if not train or not validation:
        raise DermprepError(f"{stores} has too few independent images for both training and validation. Add images.")
    validation_groups = _find_independent_groups(stores, validation, train, inherited)
    if fold is None:
        return DataSplit(train, validation, [], validation_groups)

    fold_number, fold_count = fold
    folds = stores.split_into_folds(train, fold_count)
    if not all(folds):
        raise DermprepError(f"{stores} has too few independent training images for `folds={fold_count}`. Use fewer.")
    if any(inherited_samples.issuperset(samples) for samples in folds):
        raise DermprepError(
            f"The `init=` run was trained on {len(inherited_samples)} of these {len(train)} images, which leaves a "
            "fold with none to score. Omit `init=` or `folds=`."
        )
    related_samples = inherited_samples | _find_inherited_patients(stores, train, inherited)
    if any(related_samples.issuperset(samples) for samples in folds):
        raise DermprepError(
            f"The `init=` run was trained on the patients of {len(related_samples)} of these {len(train)} images, "
            "which leaves a fold with none to score. Omit `init=` or `folds=`, or add `keep_patients=True` if equal "
            "ids denote different people."
        )
    held_out = folds[fold_number - 1]
    return DataSplit(_exclude_samples(train, held_out), validation, held_out, validation_groups)


def _find_independent_groups(
    stores: StoreCollection, validation: list[Sample], train: list[Sample], inherited: Sequence[ImageIdentity]
) -> list[list[Sample]]:
    """Partition `validation` into groups, and drop those that this run or the `init` run trains on."""
    excluded = {*train, *_find_inherited_patients(stores, validation, inherited)}
    return [group for group in stores.partition_into_groups([*validation, *train]) if excluded.isdisjoint(group)]


def _find_inherited_patients(
    stores: StoreCollection, samples: list[Sample], inherited: Sequence[ImageIdentity]
) -> set[Sample]:
    return find_samples_sharing_group(samples, inherited) if inherited and not stores.keep_patients else set()


def _exclude_inherited(validation: list[Sample], inherited: Sequence[ImageIdentity]) -> list[Sample]:
    related_samples = find_samples_sharing_group(validation, inherited)
    if len(related_samples) == len(validation):  # more likely another clinic with the same patient numbering
        related_samples = set()
    excluded = find_matching_samples(validation, inherited) | related_samples
    if excluded:
        logger.info(
            f"{len(excluded)} validation images are excluded, because the `init=` run was trained on them or their "
            "patients."
        )
    return _exclude_samples(validation, excluded)


def _exclude_samples(samples: list[Sample], excluded: Collection[Sample]) -> list[Sample]:
    excluded = set(excluded)
    return [sample for sample in samples if sample not in excluded]
