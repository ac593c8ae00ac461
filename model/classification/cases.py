"""A classifier's dataset: its classes, each image's targets, and the cross-validation folds."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dermprep.model.classification.covariates import check_covariates, read_covariates
from dermprep.model.classification.inputs import Inputs
from dermprep.model.data.samples import MISSING_CATEGORY, Sample, categorize_values, create_samples, read_column
from dermprep.model.statistics import get_group_ids
from dermprep.pipeline.datasets.names import (
    SPLIT_ALIASES,
    has_melanoma_term,
    is_explicit_melanoma,
    is_melanoma,
    is_not_melanoma,
    is_unknown_label,
    normalize_label,
)
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.grouping import assign_group_folds
from dermprep.pipeline.store.reader import Store

INNER_FOLD_COUNT = 4  # for selecting hyperparameters
MAX_SITE_COUNT = 50
MAX_LISTED_LABEL_COUNT = 12  # in a message

type Fold = tuple[np.ndarray, np.ndarray]  # boolean masks of the training and the test images


@dataclass(frozen=True)
class Classes:
    """The lowercase labels of the positive and the negative class. An image with any other label is excluded.

    If each label is a class, `name` and `positive` are empty, and `negative` has the labels.
    """

    name: str
    positive: frozenset[str]
    negative: frozenset[str]
    spellings: dict[str, str] = field(default_factory=dict)  # of the labels that results do not give in lowercase


@dataclass(frozen=True, kw_only=True)
class Cases:
    """Labeled images. Each target is a set of labels against the rest.

    If `is_multiclass`, each image has exactly one target. Otherwise the first is the positive class, and any others are
    single labels.
    """

    samples: list[Sample]
    inputs: Inputs
    targets: np.ndarray  # (samples, targets) bool
    group_ids: np.ndarray  # (samples,) int
    target_names: tuple[str, ...] = ()
    is_multiclass: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, selection: np.ndarray) -> Cases:
        return replace(
            self,
            samples=[self.samples[i] for i in np.arange(len(self))[selection]],
            inputs=self.inputs[selection],
            targets=self.targets[selection],
            group_ids=self.group_ids[selection],
        )

    @property
    def strata(self) -> np.ndarray:
        """An integer for each image, by which folds are stratified. It is highest for the first or rarest target."""
        if not self.is_multiclass:
            return self.targets @ np.arange(self.targets.shape[1], 0, -1)
        # A patient with several labels is stratified by the rarest one.
        rarity_ranks = np.argsort(np.argsort(np.negative(self.minority_group_counts), kind="stable"))
        group_ranks = np.zeros(self.group_ids.max() + 1, int)
        np.maximum.at(group_ranks, self.group_ids, self.targets @ rarity_ranks)
        return group_ranks[self.group_ids]

    @property
    def minority_group_counts(self) -> list[int]:
        """For each target, the number of groups that have it or, if not `is_multiclass`, are in its smaller class."""
        if self.is_multiclass:
            return [len(set(self.group_ids[target])) for target in self.targets.T]
        return [min(len(set(self.group_ids[target])), len(set(self.group_ids[~target]))) for target in self.targets.T]

    def format_rare_targets(self, min_count: int) -> str:
        """Return the names and group counts of the targets with under `min_count` groups, or "" if there are none."""
        counts = zip(self.target_names, self.minority_group_counts, strict=False)
        texts = [f"{name} ({count})" for name, count in counts if count < min_count]
        return format_truncated_list(texts, MAX_LISTED_LABEL_COUNT)


def choose_classes(
    labels: Collection[str], positive: str | Sequence[str] | None, negative: str | Sequence[str] | None, store: str
) -> Classes:
    """Divide the `labels` of `store` into classes. An ambiguous label raises an error, unless `negative` is given."""
    present_labels = _get_present_labels(labels, store)
    requested_positives = _list_labels(positive)
    requested_negatives = _list_labels(negative)
    requested_labels = requested_positives + requested_negatives
    choices = format_truncated_list(sorted(present_labels), MAX_LISTED_LABEL_COUNT)
    _check_labels_exist(set(requested_labels) - {"melanoma"}, present_labels, store)
    if conflicts := set(requested_positives) & set(requested_negatives):
        raise DermprepError(f"{format_truncated_list(sorted(conflicts))} cannot be both `positive=` and `negative=`.")
    known_labels = {label for label in present_labels if not is_unknown_label(label)}
    positives = present_labels.intersection(requested_positives)
    if not requested_positives or "melanoma" in requested_positives:
        positives |= set(filter(is_explicit_melanoma, known_labels)) or set(filter(is_melanoma, known_labels))
    positives -= set(requested_negatives)
    if not (positives or requested_labels) and len(known_labels) > 2:
        return Classes("", frozenset(), frozenset(known_labels))
    if not positives:
        raise DermprepError(f"Pass the label of {store} to detect as `positive=`: {choices}.")
    negatives = set(requested_negatives) or known_labels - positives
    name = " or ".join(requested_positives)
    ambiguous_labels = sorted(label for label in negatives if _is_ambiguous(label, requested_positives))
    if ambiguous_labels and not requested_negatives:
        raise DermprepError(
            f"It is not clear whether these labels of {store} count as {name or 'melanoma'}: "
            f"{format_truncated_list(ambiguous_labels, MAX_LISTED_LABEL_COUNT)}. Pass each positive label as "
            "`positive=`, and each negative one as `negative=`. Other labels are then excluded."
        )
    name = name or ("melanoma" if any(map(is_explicit_melanoma, positives)) else min(positives))
    return Classes(name, frozenset(positives), frozenset(negatives))


def choose_multiclass_classes(labels: Sequence[str], exclude: str | Sequence[str] | None, store: str) -> Classes:
    """Make a class of each of the `labels` of `store`, in its most common spelling, except for unknown diagnoses."""
    present_labels = _get_present_labels(labels, store)
    _check_labels_exist(_list_labels(exclude), present_labels, store)
    class_labels = {label for label in present_labels if not is_unknown_label(label)} - set(_list_labels(exclude))
    if len(class_labels) < 2:
        names = format_truncated_list(class_labels) or "none"
        raise DermprepError(f"`multiclass=True` needs two or more labels, and {store} has {names}.")
    spellings = {label.lower(): label for label, _ in reversed(Counter(labels).most_common())}
    return Classes("", frozenset(), frozenset(class_labels), spellings)


def create_cases(store: Store, classes: Classes, covariate_names: Sequence[str] = ()) -> Cases:
    """Return the ready images of `store` that are in one of `classes`. Their only inputs are the covariates."""
    rows = [row for row in store.select() if store.rows[row].label.lower() in classes.positive | classes.negative]
    samples = create_samples(store, rows)
    labels = np.array([sample.record.label.lower() for sample in samples])
    present_labels = sorted(set(labels.tolist()))
    targets = [(classes.name, classes.positive)] if classes.name else []
    if len(present_labels) > 2 or not classes.name:
        targets += [(classes.spellings.get(x, x), frozenset([x])) for x in present_labels if {x} != classes.positive]
    empty_array = np.empty((len(rows), 0), np.float32)
    cases = Cases(
        samples=samples,
        inputs=Inputs(empty_array, empty_array, read_covariates(store, rows, covariate_names)),
        targets=np.array([np.isin(labels, list(target)) for _, target in targets], bool).T,
        group_ids=get_group_ids(samples),
        target_names=tuple(name for name, _ in targets),
        is_multiclass=not classes.name,
    )
    check_covariates(cases.inputs.covariates, [labels, *cases.targets.T[: bool(classes.name)]], cases.group_ids)
    return cases


def drop_rare_targets(cases: Cases, min_count: int) -> tuple[Cases, list[str]]:
    """Return `cases` without the targets that have under `min_count` groups, and a note that names them.

    In a binary classification, their images remain negatives of the other targets. Otherwise they are excluded.
    """
    keep_flags = np.array(cases.minority_group_counts) >= min_count
    rare_targets = cases.format_rare_targets(min_count)
    if not (keep_flags.sum() > 1 if cases.is_multiclass else keep_flags[0]):
        name = "each of two labels" if cases.is_multiclass else f"{cases.target_names[0]}, and as many others"
        raise DermprepError(
            f"The store needs at least {min_count} measurable patients or lesions of {name}. Too few: {rare_targets}."
        )
    if not rare_targets:
        return cases, []
    names = tuple(name for name, is_kept in zip(cases.target_names, keep_flags, strict=True) if is_kept)
    cases = replace(cases, targets=cases.targets[:, keep_flags], target_names=names)
    consequence = "are excluded" if cases.is_multiclass else "get no score of their own"
    note = f"Labels with under {min_count} patients or lesions, which {consequence}: {rare_targets}."
    return cases[cases.targets.any(axis=1)] if cases.is_multiclass else cases, [note]


def create_group_folds(strata: np.ndarray, group_ids: np.ndarray, fold_count: int, seed: int) -> list[Fold]:
    """Return stratified group folds. `strata` and `group_ids` have an integer for each image."""
    unique_ids, group_indices = np.unique(group_ids, return_inverse=True)
    group_count = len(unique_ids)
    group_strata = np.bincount(group_indices, strata) / np.bincount(group_indices)
    shuffle_keys = np.random.default_rng(seed).random(group_count)
    # Each group is one item, so that every fold gets a group of a rare label, whatever the sizes of the groups.
    groups = [(index,) for index in range(group_count)]
    group_folds = assign_group_folds(groups, fold_count, shuffle_keys.tolist(), group_strata.tolist())
    image_folds = np.array([group_folds[index] for index in range(group_count)])[group_indices]
    return [(image_folds != fold_index, image_folds == fold_index) for fold_index in range(fold_count)]


def create_inner_folds(cases: Cases, seed: int) -> list[Fold]:
    """Return the folds on which hyperparameters are selected. There are fewer if a class has too few groups."""
    fold_count = max(min(INNER_FOLD_COUNT, *cases.minority_group_counts), 2)
    return create_group_folds(cases.strata, cases.group_ids, fold_count, seed)


def create_site_folds(cases: Cases, column_name: str) -> dict[str, Fold]:
    """Return a fold that holds out each value of the column `column_name`, and one for the missing values."""
    store = cases.samples[0].store
    values, order = categorize_values(read_column(store, [sample.row for sample in cases.samples], column_name))
    sites = [site for site in order if site in values]
    if not 2 <= len(set(sites) - {MISSING_CATEGORY}) <= MAX_SITE_COUNT:
        raise DermprepError(
            f"`hold_out={column_name!r}` needs 2 to {MAX_SITE_COUNT} values, and has {len(sites)}: "
            f"{format_truncated_list(sites)}."
        )
    return {site: create_fold(cases, np.array(values) != site, np.array(values) == site) for site in sites}


def create_fold(cases: Cases, train_mask: np.ndarray, test_mask: np.ndarray) -> Fold:
    """Return the fold of two boolean masks, without the training images whose group has a test image."""
    return train_mask & ~np.isin(cases.group_ids, cases.group_ids[test_mask]), test_mask


def get_split_mask(cases: Cases, split: str) -> np.ndarray:
    """Return a boolean mask of the `cases` in `split`."""
    return np.array([sample.record.split == SPLIT_ALIASES[split] for sample in cases.samples])


def merge_test_masks(folds: Sequence[Fold]) -> np.ndarray:
    """Return a boolean mask of the images that are tested in any of `folds`."""
    return np.logical_or.reduce([test_mask for _, test_mask in folds])


def _get_present_labels(labels: Iterable[str], store: str) -> set[str]:
    if present_labels := {label.lower() for label in labels if label}:
        return present_labels
    raise DermprepError(f"{store} has no labels. Add them with a table, or score it with a fitted classifier.")


def _check_labels_exist(labels: Iterable[str], present_labels: set[str], store: str) -> None:
    if missing_labels := sorted(set(labels) - present_labels):
        choices = format_truncated_list(sorted(present_labels), MAX_LISTED_LABEL_COUNT)
        raise DermprepError(f"{store} has no label {format_truncated_list(missing_labels)}. It has {choices}.")


def _list_labels(labels: str | Sequence[str] | None) -> list[str]:
    return [label.lower() for label in ([labels] if isinstance(labels, str) else labels or ())]


def _is_ambiguous(label: str, positives: list[str]) -> bool:
    """Return whether `label` may be a subtype of one of `positives`. Without any, it must be a known non-melanoma."""
    if not positives:
        return not is_not_melanoma(label)
    if "melanoma" in positives:
        return (has_melanoma_term(label) or is_melanoma(label)) and not is_not_melanoma(label)
    text = f" {normalize_label(label)} "
    is_negated = text.startswith((" not ", " non ", " no "))
    return any(f" {normalize_label(name)} " in text for name in positives) and not is_negated
