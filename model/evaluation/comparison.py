"""`compare`: a paired comparison of two runs or mask directories."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from dermprep.model.data.samples import Sample
from dermprep.model.evaluation.results import METRIC_NAMES, Evaluation, find_non_overlapping, get_column
from dermprep.model.evaluation.run_scoring import ScoringOptions
from dermprep.model.evaluation.scoring import DEFAULT_SPLIT, check_options_apply, check_paths_exist, score_paths
from dermprep.model.gallery import Card, Section, create_thumbnail, render_gallery
from dermprep.model.inference.segmenter import DEFAULT_OUTLINE
from dermprep.model.networks import NetworkLike
from dermprep.model.statistics import compute_mean_intervals, get_group_ids, run_permutation_test
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, check_output_directory
from dermprep.pipeline.outputs.custom import ChannelLike
from dermprep.pipeline.outputs.step_registry import StepsLike
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.provenance.outputs import OutputDirectory, check_replaceable, was_written
from dermprep.pipeline.store.reader import open_store

TABLE_FILE_NAME = "comparison.csv"
GALLERY_FILE_NAME = "comparison.html"
MOST_DIFFERENT_COUNT = 10
MAX_CARD_COUNT = 100


class MetricDifference(TypedDict):
    """The paired difference in one metric.

    Attributes
    ----------
    a, b : float
        The mean of each model.
    difference : float
        ``a - b``.
    low, high : float
        The bounds of the 95% bootstrap interval of `difference`, from resampling groups.
    p : float
        The two-sided p-value of a permutation test that flips the sign of each group's difference.
    """

    a: float
    b: float
    difference: float
    low: float
    high: float
    p: float


class ImageDifference(TypedDict):
    """The difference in the Jaccard index of one image.

    Attributes
    ----------
    id : str
        The image id.
    a, b : float
        The Jaccard index of each model.
    difference : float
        ``a - b``.
    """

    id: str
    a: float
    b: float
    difference: float


class Comparison(MetricDifference):
    """The result of `compare`: the `MetricDifference` of the Jaccard index, and these keys.

    Attributes
    ----------
    names : list of str
        The paths `a` and `b`.
    store : str
        The store's location.
    split : str
        The requested split.
    images : int
        The number of images on which both models were scored.
    patients : int
        The number of groups among them. An image without a patient or lesion id is its own group.
    left_out : int
        The number of images that were excluded for either model, to prevent leakage.
    missing : list of int
        For each model, the number of masks that are absent or unusable.
    metrics : dict of str to MetricDifference
        The difference in each metric.
    by_class : dict of str to MetricDifference
        The difference in the Jaccard index of each mask class that both models predict, on the images that have it.
    most_different : list of ImageDifference
        The 10 images with the largest absolute difference in the Jaccard index.
    notes : list of str
        The notes of both evaluations. One that concerns a single model starts with "A: " or "B: ".
    without_overlap : MetricDifference, optional
        The difference in the Jaccard index without the images that overlap either training set. Only if some, but not
        all, do.
    table, page : str, optional
        The paths of the CSV file and the HTML gallery. Only with `out`.

    Examples
    --------
    >>> comparison = compare("runs/isic-default", "runs/isic-default", "cache/isic.zarr")
    >>> comparison["metrics"]["dice"]["difference"]
    0.0
    """

    names: list[str]
    store: str
    split: str
    images: int
    patients: int
    left_out: int
    missing: list[int]
    metrics: dict[str, MetricDifference]
    by_class: dict[str, MetricDifference]
    most_different: list[ImageDifference]
    notes: list[str]
    without_overlap: NotRequired[MetricDifference]
    table: NotRequired[str]
    page: NotRequired[str]


def compare(
    a: StrPath,
    b: StrPath,
    store: StrPath,
    split: str = DEFAULT_SPLIT,
    *,
    out: StrPath | None = None,
    native: bool | None = None,
    outline: str = DEFAULT_OUTLINE,
    second_pass: bool | None = None,
    lesion: str | None = None,
    keep_patients: bool = False,
    source: StrPath | None = None,
    channels: Iterable[ChannelLike] = (),
    preprocess: StepsLike | None = None,
    weights: StrPath | None = None,
    network: NetworkLike = None,
    device: str | None = None,
    progress: Progress = SILENT,
) -> Comparison:
    """Compare two models on the images that `evaluate` excludes for neither.

    Parameters
    ----------
    a, b : path
        Each is a run directory, ``"pretrained"``, or a directory or zip archive of any tool's masks.
    store : path
        The store's path or fsspec URL.
    split : {"train", "validation", "test", "all"}
        The split to score.
    out : path, optional
        A directory for ``comparison.csv``, with a row for each image, and ``comparison.html``, which shows the
        images with the largest differences.
    native : bool, optional
        Whether to score at each image's native size, as opposed to the store's size. By default true for every recipe.
    outline : {"tight", "typical", "loose"}
        The mask style of a run.
    second_pass : bool, optional
        Whether to segment a small lesion again, on a crop of the original image. By default, the run's setting.
    lesion : str, optional
        Which pixels of a mask directory are lesion: ``bright`` (the default), ``dark``, or a list of values or colors.
    keep_patients : bool
        Also score images whose patient or lesion id occurs in a training set.
    source : path, optional
        The store's source, if it has moved. It is read for a second pass, or if a run's preprocessing differs.
    channels, preprocess : optional
        The run's custom channels and steps, as `predict` takes them. They are needed only in that case.
    weights : path, optional
        The encoder's safetensors file, for the packaged model or a shared run. By default it is downloaded once.
    network : callable or str, optional
        The factory of a custom network, or its ``module:function`` name.
    device : str, optional
        ``cpu``, ``cuda``, ``cuda:N`` or ``mps``. By default, the fastest available.
    progress : Progress
        Receives progress updates.

    Returns
    -------
    Comparison
        The paired difference ``a - b`` in each metric, with its 95% interval and p-value.

    Examples
    --------
    >>> comparison = compare("runs/isic-default", "runs/isic-default", "cache/isic.zarr")
    >>> comparison["difference"], comparison["p"]
    (0.0, 1.0)
    """
    options = ScoringOptions(
        native=native is not False,  # the same size for both models, whatever their recipes
        outline=outline,
        second_pass=second_pass,
        lesion=lesion,
        keep_patients=keep_patients,
        source=source,
        channels=tuple(channels),
        preprocess=preprocess,
        weights=weights,
        network=network,
        device=device,
        progress=progress,
    )
    check_paths_exist([a, b])
    check_options_apply(options, [a, b])
    opened_store = open_store(store)
    if out:
        _check_output_paths(out)
    first, second = (score_paths([path], opened_store, split, options) for path in (a, b))
    common_samples = set(first.samples).intersection(second.samples)
    if not common_samples:
        raise DermprepError(f"Each of these images was trained on by {a} or by {b}. Compare them on other images.")
    first, second = (_filter_evaluation(evaluation, common_samples) for evaluation in (first, second))
    group_ids = get_group_ids(first.samples)
    metrics = {
        name: _compute_difference(get_column(first.table, name), get_column(second.table, name), group_ids)
        for name in METRIC_NAMES
    }
    image_differences = [
        ImageDifference(id=x["id"], a=x["jaccard"], b=y["jaccard"], difference=x["jaccard"] - y["jaccard"])
        for x, y in zip(first.table, second.table, strict=True)
    ]
    order = sorted(range(len(image_differences)), key=lambda i: -abs(image_differences[i]["difference"]))
    comparison: Comparison = {
        **metrics["jaccard"],
        "names": [str(a), str(b)],
        "store": str(opened_store),
        "split": split,
        "images": len(common_samples),
        "patients": len(np.unique(group_ids)),
        "left_out": first.summary["images"] + first.summary["left_out"] - len(common_samples),
        "missing": [first.summary["missing"], second.summary["missing"]],
        "metrics": metrics,
        "by_class": _compare_classes(first, second, group_ids),
        "most_different": [image_differences[i] for i in order[:MOST_DIFFERENT_COUNT]],
        "notes": _merge_notes(first.summary["notes"], second.summary["notes"]),
    }
    if indices := find_non_overlapping(first.samples, first.overlapping | second.overlapping):
        jaccards_a, jaccards_b = (get_column(evaluation.table, "jaccard")[indices] for evaluation in (first, second))
        comparison["without_overlap"] = _compute_difference(jaccards_a, jaccards_b, group_ids[indices])
    if out:
        _check_output_paths(out)
        directory = OutputDirectory(out, "compare", f"{first.model_id},{second.model_id}", first.input_digest)
        directory.write_file(directory.create_record(TABLE_FILE_NAME), _encode_table(first, second, order))
        document = _render_comparison(comparison, first, second, order[:MAX_CARD_COUNT])
        directory.write_file(directory.create_record(GALLERY_FILE_NAME), document)
        comparison["table"] = str(Path(out, TABLE_FILE_NAME))
        comparison["page"] = str(Path(out, GALLERY_FILE_NAME))
    return comparison


def _check_output_paths(out: StrPath) -> None:
    check_output_directory(out)
    paths = [Path(out, TABLE_FILE_NAME), Path(out, GALLERY_FILE_NAME)]
    check_replaceable(paths, lambda path: was_written(path, "compare"))


def _filter_evaluation(evaluation: Evaluation, samples: set[Sample]) -> Evaluation:
    """Keep only the rows of `samples`. The summary is not recomputed."""
    indices = [index for index, sample in enumerate(evaluation.samples) if sample in samples]
    return replace(
        evaluation,
        samples=[evaluation.samples[i] for i in indices],
        segmentations=[evaluation.segmentations[i] for i in indices],
        table=[evaluation.table[i] for i in indices],
    )


def _compute_difference(a: np.ndarray, b: np.ndarray, group_ids: np.ndarray) -> MetricDifference:
    differences = a - b
    low, high = compute_mean_intervals(differences[:, None], group_ids)[0].tolist()
    return MetricDifference(
        a=float(a.mean()),
        b=float(b.mean()),
        difference=float(differences.mean()),
        low=low,
        high=high,
        p=run_permutation_test(differences, group_ids),
    )


def _compare_classes(first: Evaluation, second: Evaluation, group_ids: np.ndarray) -> dict[str, MetricDifference]:
    differences = {}
    for name in filter(second.summary["by_class"].__contains__, first.summary["by_class"]):
        a, b = (get_column(evaluation.table, f"jaccard_{name}") for evaluation in (first, second))
        if (is_present := ~np.isnan(a)).any():
            differences[name] = _compute_difference(a[is_present], b[is_present], group_ids[is_present])
    return differences


def _merge_notes(notes_a: list[str], notes_b: list[str]) -> list[str]:
    notes = [note if note in notes_b else f"A: {note}" for note in notes_a]
    return notes + [f"B: {note}" for note in notes_b if note not in notes_a]


def _encode_table(first: Evaluation, second: Evaluation, order: Sequence[int]) -> bytes:
    header = ["id", *(f"{name}_{suffix}" for name in METRIC_NAMES for suffix in "ab")]
    values = np.column_stack(
        [get_column(evaluation.table, name) for name in METRIC_NAMES for evaluation in (first, second)]
    )
    rows = [[first.table[i]["id"], *values[i].tolist()] for i in order]
    return first.samples[0].store.encode_table([first.samples[i].row for i in order], header, rows)


def _render_comparison(comparison: Comparison, first: Evaluation, second: Evaluation, indices: Sequence[int]) -> bytes:
    cards = []
    for index in indices:
        sample = first.samples[index]
        thumbnails = [
            create_thumbnail(sample, sample.read_native_mask(), evaluation.masks[index])
            for evaluation in (first, second)
        ]
        caption = f"Jaccard {first.table[index]['jaccard']:.3f} and {second.table[index]['jaccard']:.3f}"
        cards.append(Card(thumbnails, sample.record.id, [caption]))
    notes = [
        "A, on the left, is {}. B is {}.".format(*comparison["names"]),
        "Jaccard, A minus B: {difference:+.4f} ({low:+.4f} to {high:+.4f}) on {images} images.".format_map(comparison),
        "Ground truth contours are green, and predicted contours are blue.",
        *comparison["notes"],
    ]
    return render_gallery("Largest differences", notes, [Section("Images", cards)])
