"""Fitting a run's post-processing to ground-truth masks: on validation after training, and in `calibrate`.

Both compare candidates with `score_candidates` and `select_candidate`. The statistical unit is a group: the images of
one patient or lesion, or the duplicates of one image.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from dermprep.model.data.leakage import find_matching_samples, identify_images
from dermprep.model.data.samples import Sample
from dermprep.model.data.stores import DEFAULT_STORE
from dermprep.model.devices import choose_device
from dermprep.model.evaluation.results import compute_overlap_metrics
from dermprep.model.evaluation.run_scoring import ScoringOptions, predict_store_samples, select_run_samples
from dermprep.model.inference.prediction import Prediction
from dermprep.model.inference.segmenter import Segmenter, predict_maps
from dermprep.model.inference.torch_backend import EnsembleMember, TorchBackend, create_segmenter, require_network_used
from dermprep.model.networks import NetworkLike
from dermprep.model.networks.registry import resolve_network_factory
from dermprep.model.runs.layout import WEIGHTS_FILENAME
from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.model.runs.records import Configuration
from dermprep.model.runs.run import Run, open_runs
from dermprep.model.statistics import compute_mean_intervals, get_group_ids
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, check_empty_directory, find_free_path, write_atomically
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.images.frame import Frame
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.provenance.outputs import OutputDirectory, stage_directory
from dermprep.pipeline.store.reader import open_store

CALIBRATION_STYLES = (-1.0, -0.5, 0.0, 0.5, 1.0)
CALIBRATION_THRESHOLDS = (0.03, 0.07, 0.15, 0.25, 0.35, 0.5, 0.65, 0.75, 0.85, 0.93, 0.97)
MIN_CALIBRATION_GROUP_COUNT = 3
MAX_EXTRA_MASK_COUNT = 40  # masks beyond `count` on which `calibrate` measures the gain

TUNING_THRESHOLDS = np.arange(1, 20) / 20
MIN_VALIDATION_GROUP_COUNT = 20  # with fewer, the best epoch on validation is worse than the last on average
MAX_TUNING_IMAGE_COUNT = 1000
MIN_JACCARD_GAIN = 0.01  # another threshold, or convex hulls, suit these masks at the cost of other clinics'
MIN_PEAK_PROBABILITY = 0.98


class Calibration(TypedDict):
    """The result of `calibrate`, which ``dermprep calibrate --json`` prints.

    Attributes
    ----------
    run : str
        The directory of the new run.
    used : list of str
        The ids of the images that it was fitted to.
    style : float
        From -1 for the tightest masks to 1 for the loosest.
    threshold : float
        The probability above which a pixel is lesion.
    held_out : int
        The number of masks on which the gain is measured. Each is scored with settings fitted without its patient.
    before, after : float
        Their mean Jaccard index (IoU), without and with calibration.
    gain, low, high : float
        The difference, and the bounds of its 95% confidence interval.

    Examples
    --------
    >>> calibration = calibrate("runs/isic-default", "cache/waterloo.zarr", out="runs/five-masks", count=5)
    >>> calibration["run"], len(calibration["used"])
    ('runs/five-masks', 5)
    """

    run: str
    used: list[str]
    style: float
    threshold: float
    held_out: int
    before: float
    after: float
    gain: float
    low: float
    high: float


def calibrate(
    run: StrPath,
    store: StrPath = DEFAULT_STORE,
    split: str = "train",
    out: StrPath | None = None,
    *,
    count: int = 10,
    seed: int = 0,
    second_pass: bool | None = None,
    source: StrPath | None = None,
    weights: StrPath | None = None,
    network: NetworkLike = None,
    device: str | None = None,
    progress: Progress = SILENT,
) -> Calibration:
    """Fit a run's mask style and threshold to a few masks, and write the result as a new run with the same weights.

    Parameters
    ----------
    run : path
        A finished run, one fold, or ``"pretrained"``.
    store : path
        The store whose masks the predictions should match.
    split : str
        The split from which masks are drawn. Images that `run` was trained on are excluded.
    out : path, optional
        A new or empty directory. The default is ``runs/<run>-<store>``.
    count : int
        The number of masks to fit to, at least 3. Later evaluations exclude them.
    seed : int
        Selects the masks.
    second_pass : bool, optional
        Whether to segment a small lesion again, on a crop of the original image. By default, the run's setting.
    source : path, optional
        The store's source, if it has moved. It is read for a second pass, or if the run's preprocessing differs.
    weights : path, optional
        The encoder's safetensors file, for the packaged model or a shared run. By default it is downloaded once.
    network : callable or str, optional
        The factory of the run's custom network, as for `train`.
    device : str, optional
        As for `train`.
    progress : Progress
        Receives progress updates.

    Returns
    -------
    Calibration

    Examples
    --------
    >>> calibration = calibrate("runs/isic-default", "cache/waterloo.zarr", out="runs/for-waterloo")
    >>> len(calibration["used"]), -1 <= calibration["style"] <= 1
    (10, True)
    """
    if count < MIN_CALIBRATION_GROUP_COUNT:
        raise DermprepError(f"`count={count}` must be {MIN_CALIBRATION_GROUP_COUNT} or more.")
    original, *other_folds = open_runs(run, weights)
    if other_folds:
        raise DermprepError(f"calibrate takes one run. Pass one of the folds in {run}.")
    if original.configuration.recipe.class_count > 1:
        raise DermprepError(f"calibrate fits the contour of one lesion, and {run} has several mask classes.")
    require_network_used([original], network)
    directory = Path(out) if out else find_free_path(f"runs/{original.directory.resolve().name}-{Path(store).stem}")
    check_empty_directory(directory, "empty")
    samples = _exclude_training_images(original, select_run_samples([original], open_store(store), split))
    samples = _shuffle_by_group(samples, seed)[: count + MAX_EXTRA_MASK_COUNT]
    group_ids = get_group_ids(samples) if samples else np.empty(0)
    if len(np.unique(group_ids[:count])) < MIN_CALIBRATION_GROUP_COUNT:
        raise DermprepError(
            f"`split={split!r}` of {store} needs masks of {MIN_CALIBRATION_GROUP_COUNT} patients or more, on images "
            "that the run was not trained on. Pass another `split=`."
        )

    segmenter = create_segmenter([original], choose_device(device), factory=resolve_network_factory(network))
    segmenter = Segmenter(segmenter.spec.select_second_pass(second_pass), segmenter.backend)
    current = replace(original.post_processing, second_pass=segmenter.post_processing.second_pass)
    candidates = create_calibration_candidates(current, segmenter.spec.has_styles)
    predictions = predict_store_samples(
        segmenter, [original], samples, ScoringOptions(source=source, progress=progress)
    )
    progress.start("Calibrating", len(samples))
    jaccards = np.empty((len(samples), len(candidates)))
    for index, (sample, prediction) in enumerate(zip(samples, predictions, strict=True)):
        min_peak = prediction.post_processing.min_peak  # it does not apply to a second pass
        variants = [replace(candidate, min_peak=min_peak) for candidate in candidates]
        truth = sample.read_segmentation(native=False)
        jaccards[index] = score_candidates(prediction.maps, prediction.frame, truth, variants)
    progress.finish()

    fitted_samples = samples[:count]
    selected = candidates[select_candidate(jaccards[:count])]
    before = jaccards[:, 0]
    after = _cross_validate_selection(jaccards, group_ids, count)
    low, high = compute_mean_intervals((after - before)[:, None], group_ids)[0].tolist()
    input_digest = samples[0].store.compute_input_digest(sample.row for sample in fitted_samples)
    with stage_directory(OutputDirectory(directory, "calibrate", segmenter.spec.model_id, input_digest)) as path:
        _write_calibrated_run(original, path, selected, fitted_samples)
    return Calibration(
        run=str(directory),
        used=[sample.record.id for sample in fitted_samples],
        style=selected.style,
        threshold=selected.threshold,
        held_out=len(samples),
        before=float(before.mean()),
        after=float(after.mean()),
        gain=float((after - before).mean()),
        low=low,
        high=high,
    )


def create_calibration_candidates(current: PostProcessing, has_styles: bool) -> list[PostProcessing]:
    """Return `current`, followed by its variants for each calibration style and threshold."""
    styles = CALIBRATION_STYLES if has_styles else (0.0,)
    variants = (replace(current, style=style, threshold=value) for style in styles for value in CALIBRATION_THRESHOLDS)
    return [current, *variants]


def score_candidates(
    maps: np.ndarray, frame: Frame, truth: Segmentation, candidates: Sequence[PostProcessing]
) -> list[float]:
    """Return the Jaccard index of each candidate, for one image's (styles, S, S) probability `maps`."""
    masks = (Prediction(maps, x, frame).compute_segmentation(*truth.shape).foreground for x in candidates)
    return [compute_overlap_metrics(truth.foreground, mask, truth.ignored_foreground)["jaccard"] for mask in masks]


def select_candidate(jaccards: np.ndarray, standard_error_count: float = 1, min_gain: float = 0) -> int:
    """Return the index of the best column of (observations, candidates) `jaccards`. Column 0 is the default.

    A mean gain over the default counts only beyond `standard_error_count` standard errors, and beyond `min_gain`.
    Without that margin, ten masks would often make good settings worse.
    """
    if len(jaccards) < 2:
        return 0
    gains = jaccards - jaccards[:, :1]
    margins = np.maximum(standard_error_count * gains.std(axis=0, ddof=1) / np.sqrt(len(jaccards)), min_gain)
    margins[0] = 0
    return int((gains.mean(axis=0) - margins).argmax())


@dataclass
class TuningSet:
    """Ground-truth masks and a network's output for them, on which `PostProcessing` candidates are compared."""

    truths: Sequence[Segmentation]
    frames: Sequence[Frame]
    maps: Mapping[bool, Sequence[np.ndarray]]  # each image's (styles, S, S) probabilities, by `PostProcessing.flips`
    group_ids: np.ndarray  # consecutive, from 0

    @classmethod
    def from_network(
        cls, configuration: Configuration, network: nn.Module, device: torch.device, groups: Sequence[Sequence[Sample]]
    ) -> TuningSet:
        """Run `network` on at most `MAX_TUNING_IMAGE_COUNT` images, spread evenly over `groups`."""
        groups = groups[:: math.ceil(len(groups) / MAX_TUNING_IMAGE_COUNT)]
        groups = [group[: MAX_TUNING_IMAGE_COUNT // len(groups)] for group in groups]
        samples = [sample for group in groups for sample in group]
        maps = {}
        for flips in (False, True):
            networks = TorchBackend([EnsembleMember(configuration, network, flips)], device)
            maps[flips] = list(predict_maps(samples, networks, configuration.channels))
        group_ids = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        return cls(
            [sample.read_segmentation() for sample in samples], [sample.frame for sample in samples], maps, group_ids
        )

    def score_images(self, candidate: PostProcessing) -> np.ndarray:
        """Return each image's Jaccard index."""
        images = zip(self.maps[candidate.flips], self.frames, self.truths, strict=True)
        return np.array([score_candidates(maps, frame, truth, [candidate])[0] for maps, frame, truth in images])

    def score_groups(self, *candidates: PostProcessing) -> np.ndarray:
        """Return the mean Jaccard index of each group, as (groups, candidates)."""
        sums = [np.bincount(self.group_ids, self.score_images(candidate)) for candidate in candidates]
        return np.stack(sums, axis=1) / np.bincount(self.group_ids)[:, None]

    def keep_unless_worse(self, default: PostProcessing, alternative: PostProcessing) -> PostProcessing:
        """Return `default`, unless `alternative` is better by more than one standard error."""
        return alternative if select_candidate(self.score_groups(default, alternative)) else default

    def switch_if_significant(self, default: PostProcessing, alternative: PostProcessing) -> PostProcessing:
        """Return `default`, unless `alternative` is better by two standard errors and by `MIN_JACCARD_GAIN`."""
        jaccards = self.score_groups(default, alternative)
        return alternative if select_candidate(jaccards, standard_error_count=2, min_gain=MIN_JACCARD_GAIN) else default


def get_default_post_processing(tta_by_default: bool) -> PostProcessing:
    """Return what `tune_post_processing` chooses when the images give no evidence either way."""
    return PostProcessing(flips=tta_by_default, cleanup="largest")


def tune_post_processing(tuning_set: TuningSet, tta_by_default: bool = True) -> PostProcessing:
    """Choose test-time augmentation, the threshold, the cleanup and the minimum peak, in that order."""
    without_tta = PostProcessing(flips=False)
    with_tta = PostProcessing(flips=True)
    if tta_by_default:
        best = tuning_set.keep_unless_worse(with_tta, without_tta)
    else:
        best = tuning_set.switch_if_significant(without_tta, with_tta)
    curve = tuning_set.score_groups(*(replace(best, threshold=value) for value in TUNING_THRESHOLDS)).mean(axis=0)
    smoothed_curve = np.convolve(curve, np.ones(3), mode="valid")
    threshold = float(TUNING_THRESHOLDS[1 + smoothed_curve.argmax()])
    best = tuning_set.switch_if_significant(best, replace(best, threshold=threshold))
    best = tuning_set.keep_unless_worse(replace(best, cleanup="largest"), best)
    best = tuning_set.switch_if_significant(best, replace(best, cleanup="hull"))
    return PostProcessing(best.flips, best.threshold, best.cleanup, min_peak=_choose_min_peak(tuning_set, best))


def _choose_min_peak(tuning_set: TuningSet, post_processing: PostProcessing) -> float:
    """If every detected lesion peaks above `MIN_PEAK_PROBABILITY`, a lower peak means that there is no lesion."""
    jaccards = tuning_set.score_images(post_processing)
    detected = np.flatnonzero((jaccards > 0) & (jaccards < 1))
    if len(set(tuning_set.group_ids[detected])) < MIN_VALIDATION_GROUP_COUNT:
        return 0.0
    maps = tuning_set.maps[post_processing.flips]
    peaks = (
        Prediction(maps[index], post_processing, tuning_set.frames[index]).scores.max() for index in detected.tolist()
    )
    return MIN_PEAK_PROBABILITY if all(peak > MIN_PEAK_PROBABILITY for peak in peaks) else 0.0


def _exclude_training_images(run: Run, samples: Sequence[Sample]) -> list[Sample]:
    """A network has memorized its training masks, so they do not show its bias."""
    images = run.read_images()
    excluded = find_matching_samples(samples, [*images.train, *images.inherited])
    return [sample for sample in samples if sample not in excluded]


def _shuffle_by_group(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Shuffle `samples`, with one image of each group before a second of any."""
    shuffled = sorted(samples, key=lambda sample: compute_value_digest(seed, sample.record.id))
    first_indices = set(np.unique(get_group_ids(shuffled), return_index=True)[1].tolist()) if shuffled else set()
    return [shuffled[index] for index in sorted(range(len(shuffled)), key=lambda index: index not in first_indices)]


def _cross_validate_selection(jaccards: np.ndarray, group_ids: np.ndarray, count: int) -> np.ndarray:
    """Return each row's value for the candidate that the first `count` rows select without that row's group."""
    selected = [select_candidate(jaccards[:count][group_ids[:count] != group_id]) for group_id in group_ids]
    return jaccards[np.arange(len(jaccards)), selected]


def _write_calibrated_run(
    original: Run, directory: Path, post_processing: PostProcessing, fitted_samples: Sequence[Sample]
) -> None:
    results = replace(original.results, post_processing=post_processing)
    run = Run(directory, original.configuration, replace(original.provenance, is_shared=False), results)
    images = original.read_images()
    images.calibrated = [*images.calibrated, *identify_images(fitted_samples)]
    write_atomically(directory / WEIGHTS_FILENAME, (original.directory / WEIGHTS_FILENAME).read_bytes(), sync=True)
    run.save_images(images)
    run.save_records()  # last, because this file marks the directory as a run
