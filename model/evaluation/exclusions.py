"""Leakage prevention: excluding a model's training images and patients from its evaluation. Imports no torch."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from dermprep.model.data.leakage import (
    NO_GROUPS_NOTE,
    ImageIdentity,
    compute_group_digests,
    compute_public_id_digest,
    find_matching_samples,
    find_samples_sharing_group,
    get_decoded_samples,
)
from dermprep.model.data.samples import Sample, create_samples
from dermprep.model.data.stores import StoreCollection
from dermprep.model.inference.training_sets import TrainingSet, anonymize_id
from dermprep.pipeline.datasets.names import SPLIT_ALIASES
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import is_url
from dermprep.pipeline.outputs.registry import RGB
from dermprep.pipeline.store.reader import Store, open_store

KEEP_PATIENTS_HINT = "If these ids name other people, or the whole split must be scored, pass `keep_patients=True`."
UNKNOWN_TRAINING_SET_NOTE = "These masks do not record their model's training set, so no image is excluded."
ANONYMIZED_IMAGES_NOTE = (
    "The record of this model's private training images was anonymized by `dermprep share`. A resized or re-encoded "
    "copy of one is not excluded, nor is its patient unless the store has the image itself."
)


class Selection(NamedTuple):
    """The samples to score, those among them that overlap the training set, and notes for the report."""

    samples: list[Sample]
    overlapping: set[Sample]
    notes: list[str]


@dataclass
class Overlap:
    """The samples that overlap the training sets of runs, by type of overlap."""

    trained: set[Sample] = field(default_factory=set)
    related: set[Sample] = field(default_factory=set)  # of a patient or lesion that was trained on
    calibrated: set[Sample] = field(default_factory=set)
    validated: set[Sample] = field(default_factory=set)
    kept_trained: set[Sample] = field(default_factory=set)  # these two are scored, because the whole split must be
    kept_validated: set[Sample] = field(default_factory=set)

    def add_training_set(self, training_set: TrainingSet, samples: Sequence[Sample], split: str) -> None:
        """Add the `samples` that overlap `training_set`.

        In a store that the run was trained on, the whole `split` is kept if it is published, "train" or "all".
        """
        for store in dict.fromkeys(sample.store for sample in samples):
            store_samples = [sample for sample in samples if sample.store is store]
            store_indices = _find_store_indices(training_set, store)
            is_training_store = bool(store_indices)
            is_published = is_training_store and store.parameters.dataset != "folder"
            store_images = [image for image in training_set.train if image.store_index in store_indices]
            other_images = [image for image in training_set.train if image.store_index not in store_indices]
            patient_images = store_images if is_training_store and training_set.keep_patients else training_set.train
            if is_training_store and split in ("train", "all"):
                self.kept_trained |= find_matching_samples(store_samples, training_set.train)
                patient_images = []
            elif is_published:
                self.kept_trained |= find_matching_samples(store_samples, store_images)
                self.trained |= find_matching_samples(store_samples, other_images)
            else:
                self.trained |= find_matching_samples(store_samples, training_set.train)
            self.trained |= find_matching_samples(store_samples, training_set.inherited)
            self.calibrated |= find_matching_samples(store_samples, training_set.calibrated)
            patient_images = _add_current_groups(patient_images, training_set.store_paths)
            patient_images += [*training_set.inherited, *training_set.calibrated]
            self.related |= find_samples_sharing_group(store_samples, patient_images)
            keeps_validated = split == "validation" or is_published or (is_training_store and split != "test")
            validated = self.kept_validated if keeps_validated else self.validated
            validated.update(find_matching_samples(store_samples, training_set.validation))


def exclude_leaks(
    training_sets: Sequence[TrainingSet], samples: Sequence[Sample], split: str, keep_patients: bool
) -> Selection:
    """Exclude the `samples` that overlap any of `training_sets`, except where `split` must be scored whole."""
    split = SPLIT_ALIASES.get(split, split)
    overlap = Overlap()
    for training_set in training_sets:
        overlap.add_training_set(training_set, samples, split)
    trained = overlap.trained
    calibrated = overlap.calibrated - trained
    validated = overlap.validated - trained - calibrated
    leaked = trained | calibrated | validated
    related = overlap.related - leaked
    excluded = leaked if keep_patients else leaked | related
    if len(excluded) == len(samples):
        cause = f"these images or their patients. {KEEP_PATIENTS_HINT}" if excluded - leaked else "these images."
        verb = "trained" + " or calibrated" * bool(overlap.calibrated) + " or validated" * bool(validated)
        raise DermprepError(f"The run was {verb} on all {len(samples)} of {cause} Score it on other images.")
    hint = f" {KEEP_PATIENTS_HINT}"
    categories = (
        (trained, "Excluded, because the run was trained on them", ""),
        (calibrated, "Excluded, because the run was calibrated on them", ""),
        (validated, "Excluded, because the run was validated on them", ""),
        (related & excluded, "Excluded, because the run was trained on their patient or lesion", hint),
        (related - excluded, "Overlap: images of a patient or lesion that was trained on, which inflate the score", ""),
        (overlap.kept_trained - excluded, "Overlap: training images or their duplicates, which inflate the score", ""),
        (
            overlap.kept_validated - excluded,
            "Overlap: images used for model selection, which inflate the score",
            "",
        ),
    )
    overlapping = related | overlap.kept_trained | (set() if split == "validation" else overlap.kept_validated)
    notes = _format_notes(categories, samples)
    if any(training_set.has_private_images for training_set in training_sets):
        notes.append(ANONYMIZED_IMAGES_NOTE)
    return Selection([sample for sample in samples if sample not in excluded], overlapping - excluded, notes)


def find_possible_leaks(samples: Sequence[Sample], model_id: str) -> Selection:
    """Select all `samples` of one store, for a model with an unknown training set. `model_id` is "" for another tool.

    The overlap is with the store's training split, on which such a model has most likely been trained.
    """
    store = samples[0].store
    training_samples = set(create_samples(store, store.select("train")))
    groups = StoreCollection([store]).partition_into_groups([*samples, *training_samples])
    overlapping = {sample for group in groups if not training_samples.isdisjoint(group) for sample in group}
    category = overlapping, "Overlap: images in the store's training split, or of a patient or duplicate there", ""
    remedy = " Run `dermprep predict` with the run again to record it." if model_id else ""
    return Selection(
        list(samples), overlapping, [UNKNOWN_TRAINING_SET_NOTE + remedy, *_format_notes([category], samples)]
    )


def _format_notes(categories: Iterable[tuple[set[Sample], str, str]], samples: Sequence[Sample]) -> list[str]:
    """Each of `categories` has its samples, a description and a remedy."""
    notes = []
    for members, description, remedy in categories:
        if image_ids := [sample.record.id for sample in samples if sample in members]:
            notes.append(f"{description} ({len(image_ids)}): {format_truncated_list(image_ids, 3)}.{remedy}")
    if not any(row.group for store in {sample.store for sample in samples} for row in store.rows):
        notes.append(NO_GROUPS_NOTE)
    return notes


def _find_store_indices(training_set: TrainingSet, store: Store) -> set[int]:
    """Return the indices of the stores in `training_set` that are `store`, or a rebuild of it."""
    images = [*training_set.train, *training_set.validation]
    return {
        index
        for index, dataset in enumerate(training_set.datasets)
        if dataset == store.parameters.dataset
        and _has_images(store, [image for image in images if image.store_index == index])
    }


def _has_images(store: Store, images: Sequence[ImageIdentity]) -> bool:
    """Return whether `store` has all `images`, in the same splits. A rebuild may have changed pixels slightly."""
    rows = {}
    for index in store.select():
        row = store.rows[index]
        for key in filter(None, (anonymize_id(row.id), compute_public_id_digest(row.id), row.file_digest)):
            rows[key, row.split] = index
    keys = [(image.id or image.public_id_digest or image.file_digest, image.split) for image in images]
    if not images or not all(key in rows for key in keys):
        return False
    changed_samples = []
    for image, row_key in zip(images, keys, strict=True):
        sample = Sample(store, rows[row_key])
        if sample.record.get_digest(RGB) != image.pixel_digest:
            changed_samples.append(sample)
    return (
        len(changed_samples) <= len(images) / 2
        or len(find_matching_samples(changed_samples, images)) > len(changed_samples) / 2
    )


def _add_current_groups(images: list[ImageIdentity], store_paths: Sequence[str]) -> list[ImageIdentity]:
    """Add the groups that `images` have now in the run's stores, since patients may be identified after training."""
    groups = {}
    for index, path in enumerate(store_paths):
        if images and path and not is_url(path):
            with suppress(DermprepError, OSError):
                for sample in get_decoded_samples(open_store(path)):
                    if sample.record.group_keys:
                        groups[index, sample.record.get_digest(RGB)] = compute_group_digests(sample.record)
    return [
        replace(image, groups=image.groups + groups.get((image.store_index, image.pixel_digest), ()))
        for image in images
    ]
