"""Outlier detection: the images, masks and labels that need review, checked at the store's size."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from dermprep.model.auditing.duplicates import COMPONENT_COUNT, MAX_FIT_IMAGE_COUNT, IndexPair, group_by_store
from dermprep.model.auditing.fingerprints import READ_BATCH_SIZE, FingerprintReader
from dermprep.model.classification.cases import create_group_folds
from dermprep.model.data.samples import Sample
from dermprep.model.statistics import get_group_ids
from dermprep.pipeline.datasets.names import is_unknown_label
from dermprep.pipeline.errors import format_truncated_list
from dermprep.pipeline.grouping import find_connected_components
from dermprep.pipeline.images.resize import resize_nearest
from dermprep.pipeline.masks.morphology import find_regions
from dermprep.pipeline.outputs.registry import MASK, NATIVE_MASK, RGB
from dermprep.pipeline.progress import Progress
from dermprep.pipeline.provenance.masks import is_distinctive

# The values of the column `kind` in suspects.csv.
BLANK_ISSUE = "blank"
BLUR_ISSUE = "blurred"
NOT_SKIN_ISSUE = "not skin"
MASK_ISSUE = "mask"
LABEL_ISSUE = "label"

MAX_VIGNETTE_LEVEL = 40  # a pixel with no brighter channel belongs to a dermatoscope's frame
MIN_LIT_FRACTION = 0.02
MIN_GRAY_STD = 1.5
MIN_SHARPNESS = 0.22
MIN_SKIN_FRACTION = 0.15  # of the lit pixels
MAX_OUTLIER_SCORE = 5.0  # relative to the store's median

MIN_IMAGE_COUNT = 10  # to fit an outlier model
MAX_FIT_DISTANCE = 5  # relative to the median. A few such images in the fit would hide the others like them

MAX_REGION_COUNT = 5
MAX_LESION_FRACTION = 0.995
MIN_PIGMENT_CORRELATION = -0.4  # a mask below it may be inverted; pale lesions reach -0.3
MIN_CORRELATION_GAIN = 0.35  # by which a rotated or flipped mask must fit better
MIN_TRANSFORMED_CORRELATION = 0.5  # and how well it must then fit

MIN_LABEL_COUNT = 20  # images of a label, to train on it
FOLD_COUNT = 4
MAX_TRAINING_IMAGE_COUNT = 20_000
MAX_GIVEN_LABEL_PROBABILITY = 0.02
MIN_PREDICTED_LABEL_PROBABILITY = 0.8


class Suspect(TypedDict):
    """A row of ``suspects.csv``."""

    id: str
    kind: str  # blank, blurred, not skin, mask or label
    reason: str
    split: str
    label: str
    store: str


class Finding(NamedTuple):
    """An issue of one of the audit's samples."""

    sample_index: int
    issue_type: str
    reason: str

    def to_suspect(self, samples: Sequence[Sample]) -> Suspect:
        sample = samples[self.sample_index]
        row = sample.record
        return Suspect(
            id=row.id,
            kind=self.issue_type,
            reason=self.reason,
            split=row.split,
            label=row.label,
            store=str(sample.store),
        )


def inspect_samples(
    samples: Sequence[Sample], outlier_scores: np.ndarray, is_representative: np.ndarray, progress: Progress
) -> Iterator[Finding]:
    """Yield the issues of each image and of its mask. `outlier_scores` are normalized by each store's median."""
    progress.start("Inspecting", len(samples))
    for indices in group_by_store(samples, range(len(samples))):
        median_score = max(float(np.median(outlier_scores[indices][is_representative[indices]])), 1e-9)
        for index in indices:
            sample = samples[index]
            rgb = _stretch_content(sample.store.read_image(sample.row), sample)
            if issue := find_image_issue(rgb, outlier_scores[index] / median_score):
                yield Finding(index, *issue)
            mask = _stretch_content(sample.read_output(MASK), sample) > 0
            if sample.record.has_mask and (reason := find_mask_issue(mask, rgb)):
                yield Finding(index, MASK_ISSUE, reason)
            progress.advance()
    progress.finish()


def _stretch_content(pixels: np.ndarray, sample: Sample) -> np.ndarray:
    """Return the stored (S, S, ...) `pixels` of `sample` with any padding removed, as (S, S, ...)."""
    content = pixels[sample.frame.content.slices]
    return pixels if content.shape == pixels.shape else resize_nearest(content, *pixels.shape[:2])


def compare_samples(samples: Sequence[Sample], vectors: np.ndarray, pairs: Collection[IndexPair]) -> Iterator[Finding]:
    """Yield the masks that different images share, and the labels that the other images contradict.

    `vectors` are from `project_fingerprints`. The near-duplicate `pairs` may share a mask, and count as one group.
    """
    for index, reason in _find_shared_masks(samples, {index for pair in pairs for index in pair}):
        yield Finding(index, MASK_ISSUE, reason)
    group_ids = get_group_ids(samples)
    links = (group_ids[list(pair)].tolist() for pair in pairs)
    components = find_connected_components(np.unique(group_ids).tolist(), links)
    merged_ids = {group_id: component[0] for component in components for group_id in component}
    group_ids = np.array([merged_ids[group_id] for group_id in group_ids.tolist()])
    for indices in group_by_store(samples, range(len(samples))):  # each store has its own label names
        labels = [samples[index].record.label for index in indices]
        for store_index, reason in find_label_issues(labels, vectors[indices], group_ids[indices]):
            yield Finding(indices[store_index], LABEL_ISSUE, reason)


def compute_outlier_scores(read_fingerprints: FingerprintReader, is_representative: np.ndarray) -> np.ndarray:
    """Return each fingerprint's squared Mahalanobis distance. Each half is scored by a model of the other half.

    The models are fitted only where `is_representative` is true, so that duplicates count once.
    """
    scores = np.ones(len(is_representative))
    representatives = np.random.default_rng(0).permutation(np.flatnonzero(is_representative))
    if len(representatives) < MIN_IMAGE_COUNT:
        return scores
    first_half, second_half = np.array_split(representatives, 2)
    remainder = np.concatenate([second_half, np.flatnonzero(~is_representative)])
    for fit_indices, test_indices in ((first_half, remainder), (second_half, first_half)):
        model = _GaussianModel(read_fingerprints(np.sort(fit_indices[: MAX_FIT_IMAGE_COUNT // 2])))
        for indices in np.array_split(np.sort(test_indices), len(test_indices) // READ_BATCH_SIZE + 1):
            scores[indices] = model.compute_distances(read_fingerprints(indices))
    return scores


def find_image_issue(rgb: np.ndarray, outlier_score: float) -> tuple[str, str] | None:
    """Return the type and reason of an issue of the uint8 (S, S, 3) `rgb`. The median `outlier_score` is 1."""
    red, green, blue = np.moveaxis(rgb, 2, 0).astype(np.float32)
    gray = (red + green + blue) / 3
    is_lit = np.maximum(np.maximum(red, green), blue) > MAX_VIGNETTE_LEVEL
    if gray.std() < MIN_GRAY_STD or is_lit.mean() < MIN_LIT_FRACTION:
        return BLANK_ISSUE, f"gray level has mean {gray.mean():.0f} and standard deviation {gray.std():.1f}"
    if (sharpness := _measure_sharpness(gray)) < MIN_SHARPNESS:
        return BLUR_ISSUE, f"sharpness {sharpness:.2f} is below {MIN_SHARPNESS}"
    skin_fraction = ((red > green + 3) & is_lit).sum() / is_lit.sum()
    if outlier_score > (MAX_OUTLIER_SCORE / 2 if skin_fraction < MIN_SKIN_FRACTION else MAX_OUTLIER_SCORE):
        return NOT_SKIN_ISSUE, f"outlier score {outlier_score:.1f}x the store's median, and {skin_fraction:.0%} reddish"
    return None


def find_mask_issue(mask: np.ndarray, rgb: np.ndarray) -> str:
    """Return why the boolean (S, S) `mask` is implausible for the uint8 (S, S, 3) `rgb`, or ""."""
    if not mask.any():
        return "it is empty"
    if mask.mean() > MAX_LESION_FRACTION:
        return "it covers the whole image"
    if (region_count := len(find_regions(mask, 1))) > MAX_REGION_COUNT:
        return f"it has {region_count} connected components"
    is_lit = rgb.max(axis=2) > MAX_VIGNETTE_LEVEL
    pigment = np.where(is_lit | mask, -np.log(rgb[..., 1:].mean(axis=2) + 8), np.nan)
    variants = [np.rot90(variant, k) for variant in (mask, mask.T) for k in range(4)]
    correlation, *transformed_correlations = _compute_correlations(np.array(variants), pigment)
    best_correlation = max(transformed_correlations)
    if best_correlation - correlation > MIN_CORRELATION_GAIN and best_correlation > MIN_TRANSFORMED_CORRELATION:
        return "it would fit the image far better if it were rotated or flipped"
    return "it is much lighter than the rest, so it may be inverted" if correlation < MIN_PIGMENT_CORRELATION else ""


def find_label_issues(labels: Sequence[str], vectors: np.ndarray, group_ids: np.ndarray) -> Iterator[tuple[int, str]]:
    """Yield the index and reason of each label that a classifier on `vectors` contradicts in group cross-validation."""
    from sklearn.linear_model import LogisticRegression

    lowercase_labels = np.array([label.lower() for label in labels])
    label_counts = Counter(lowercase_labels.tolist())
    common_labels = [
        label for label, count in label_counts.items() if count >= MIN_LABEL_COUNT and not is_unknown_label(label)
    ]
    indices = np.flatnonzero(np.isin(lowercase_labels, common_labels))
    class_names, targets = np.unique(lowercase_labels[indices], return_inverse=True)
    if len(class_names) < 2:
        return
    for is_train, is_test in create_group_folds(targets, group_ids[indices], FOLD_COUNT, 0):
        train = np.random.default_rng(0).permutation(np.flatnonzero(is_train))[:MAX_TRAINING_IMAGE_COUNT]
        if len(set(targets[train])) < len(class_names) or not is_test.any():
            continue
        model = LogisticRegression(alpha=0.1, class_weight="balanced", max_iter=300)
        predictions = model.fit(vectors[indices[train]], targets[train]).predict_proba(vectors[indices[is_test]])
        for index, target, probabilities in zip(indices[is_test].tolist(), targets[is_test], predictions, strict=True):
            is_unlikely = probabilities[target] < MAX_GIVEN_LABEL_PROBABILITY
            if is_unlikely and probabilities.max() > MIN_PREDICTED_LABEL_PROBABILITY:
                yield (
                    index,
                    f"it is labelled {labels[index]}, and predicted to be {class_names[probabilities.argmax()]}",
                )


class _GaussianModel:
    """A low-rank Gaussian fit to the (N, length) `sample`. High-variance directions, such as hair, weigh little."""

    def __init__(self, sample: np.ndarray) -> None:
        from sklearn.utils.extmath import randomized_svd

        distances = (((sample - sample.mean(axis=0)) / np.maximum(sample.std(axis=0), 1e-6)) ** 2).mean(axis=1)
        sample = sample[distances <= MAX_FIT_DISTANCE * np.median(distances)]
        self.mean = sample.mean(axis=0)
        self.std = np.maximum(sample.std(axis=0), 1e-6)
        standardized = (sample - self.mean) / self.std
        rank = min(COMPONENT_COUNT, *sample.shape)
        _, singular_values, components = randomized_svd(standardized, rank, n_iter=2, random_state=0)
        variances = singular_values**2 / len(sample)
        self.weighted_components = components.T * np.sqrt(variances / (variances + 1))

    def compute_distances(self, fingerprints: np.ndarray) -> np.ndarray:
        standardized = (fingerprints - self.mean) / self.std
        return (standardized**2).sum(axis=1) - ((standardized @ self.weighted_components) ** 2).sum(axis=1)


def _measure_sharpness(gray: np.ndarray) -> float:
    """Return the ratio of the Laplacian at a 1-pixel step to that at 3 pixels. Contrast and brightness cancel."""

    def compute_peak_laplacian(step: int) -> float:
        center = gray[step:-step, step:-step]
        horizontal = gray[step:-step, 2 * step :] + gray[step:-step, : -2 * step]
        vertical = gray[2 * step :, step:-step] + gray[: -2 * step, step:-step]
        return float(np.percentile(np.abs(horizontal + vertical - 4 * center), 99))

    return compute_peak_laplacian(1) / max(compute_peak_laplacian(3), 1e-9)


def _compute_correlations(masks: np.ndarray, pigment: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation of each of the (N, S, S) `masks` with the (S, S) `pigment`, ignoring its NaNs."""
    is_valid = ~np.isnan(pigment)
    centered = pigment[is_valid] - pigment[is_valid].mean()
    mask_values = masks[:, is_valid].astype(np.float32)
    return mask_values @ centered / np.maximum(len(centered) * mask_values.std(axis=1) * centered.std(), 1e-9)


def _find_shared_masks(samples: Sequence[Sample], excluded_indices: set[int]) -> Iterator[tuple[int, str]]:
    """Yield the index and reason of each sample whose mask is identical to that of a different image."""
    indices_by_mask = defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.record.has_mask and index not in excluded_indices:
            indices_by_mask[sample.record.get_digest(NATIVE_MASK)].append(index)
    for indices in indices_by_mask.values():
        pixel_digests = {samples[index].record.get_digest(RGB) for index in indices}
        if len(pixel_digests) > 1 and is_distinctive(samples[indices[0]].read_native_mask()):
            ids = format_truncated_list([samples[index].record.id for index in indices], 3)
            yield from ((index, f"different images have an identical mask: {ids}") for index in indices)
