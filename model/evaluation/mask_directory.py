"""Scoring a directory of any tool's masks. Imports no torch."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dermprep.model.data.samples import Sample, select_scorable_samples
from dermprep.model.evaluation.exclusions import exclude_leaks, find_possible_leaks
from dermprep.model.evaluation.mask_files import LoadedMask, MaskDirectory
from dermprep.model.evaluation.results import (
    Evaluation,
    EvaluationBuilder,
    ImageMetrics,
    compute_overlap_metrics,
    get_column,
)
from dermprep.model.evaluation.run_scoring import ScoringOptions
from dermprep.model.inference.training_sets import decode_training_sets
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.predicted_masks import (
    require_one_model,
)
from dermprep.pipeline.progress import Progress
from dermprep.pipeline.provenance.masks import is_distinctive
from dermprep.pipeline.resources import get_thread_count
from dermprep.pipeline.store.reader import Store


def score_mask_directory(path: StrPath, store: Store, split: str, options: ScoringOptions) -> Evaluation:
    """Score the masks in `path` on `split` of `store`. A missing or unreadable mask is scored as empty.

    Masks from `predict` are scored on the same images as the run that predicted them.
    """
    requested_samples = select_scorable_samples(store, split)
    store.warn_of_failures()
    directory = MaskDirectory(path, store, options.lesion)
    if not any(sample.row in directory.files for sample in requested_samples):
        raise DermprepError(_format_no_masks_error(path, directory, split))
    masks = _read_masks(directory, requested_samples, options.progress)
    model_id = require_one_model(path, {mask.name: mask.model_id for mask in masks.values() if _is_attributable(mask)})
    if training_sets := decode_training_sets(directory.read_training_set(model_id)):
        samples, overlapping, notes = exclude_leaks(training_sets, requested_samples, split, options.keep_patients)
    else:
        samples, overlapping, notes = find_possible_leaks(requested_samples, model_id)
    builder = EvaluationBuilder(
        model_paths=[str(path)],
        requested_samples=requested_samples,
        split=split,
        native=options.native is not False,
        class_names=store.parameters.target_classes.names if store.parameters.classes else (),
        model_id=model_id,
        overlapping=overlapping,
    )
    inverted_jaccards = []
    options.progress.start("Scoring", len(samples))
    for sample in samples:
        options.progress.advance()
        mask = masks[sample]
        truth = sample.read_segmentation()
        predicted = mask.segmentation
        if model_id and builder.exclude_if_self_labeled(sample, truth.foreground, predicted.foreground):
            continue
        if not builder.native:
            truth, predicted = sample.resize_to_store(truth), sample.resize_to_store(predicted)
        builder.add_sample(sample, truth, predicted)["problem"] = mask.error
        if not mask.error:
            inverted_jaccards.append(
                compute_overlap_metrics(truth.foreground, predicted.foreground.to_inverted())["jaccard"]
            )
    options.progress.finish()
    if builder.samples:
        _check_masks_usable(path, builder.table, inverted_jaccards, options.lesion)
    builder.notes = [*_describe_masks({sample: masks[sample] for sample in builder.samples}, directory), *notes]
    return builder.build_evaluation()


def _read_masks(directory: MaskDirectory, samples: Sequence[Sample], progress: Progress) -> dict[Sample, LoadedMask]:
    masks = {}
    progress.start("Reading masks", len(samples))
    with ThreadPoolExecutor(thread_count := get_thread_count(None)) as pool:
        results = pool.map(directory.load_mask, [sample.row for sample in samples], buffersize=4 * thread_count)
        for sample, mask in zip(samples, results, strict=True):
            masks[sample] = mask
            progress.advance()
    progress.finish()
    return masks


def _is_attributable(mask: LoadedMask) -> bool:
    """An unusable mask, or a simple one with no provenance, is no evidence of a second model."""
    return bool(mask.model_id) or is_distinctive(mask.segmentation.foreground)


def _format_no_masks_error(path: StrPath, directory: MaskDirectory, split: str) -> str:
    store = directory.store
    if directory.files:
        splits = format_truncated_list(sorted({store.rows[row].split for row in directory.files}))
        return f"{path} has no mask for `split={split!r}` of {store}. Its images are in {splits}; pass that `split=`."
    if directory.unmatched_names:
        return (
            f"No mask in {path} is named after an image of {store}. Its files include "
            f"{format_truncated_list(directory.unmatched_names, 2)}, "
            f"and the store's ids include {format_truncated_list(store.ids, 2)}."
        )
    return f"{path} is not a run, and contains no masks. Pass a directory that `train` wrote, or one of masks."


def _check_masks_usable(
    path: StrPath, table: Sequence[ImageMetrics], inverted_jaccards: list[float], lesion: str | None
) -> None:
    """Raise if every mask has an error, or if `lesion` is None and the inverted masks match the ground truth."""
    usable_rows = [row for row in table if not row["problem"]]
    if not usable_rows:
        errors = [row["problem"] for row in table]
        raise DermprepError(f"No mask in {path} can be used: {max(errors, key=len)}")
    if lesion is None and np.mean(inverted_jaccards) > max(0.5, get_column(usable_rows, "jaccard").mean()):
        raise DermprepError(f"The masks in {path} seem to be inverted. Pass `lesion='dark'`, or `lesion='bright'`.")


def _describe_masks(masks: Mapping[Sample, LoadedMask], directory: MaskDirectory) -> list[str]:
    by_id = {sample.record.id: mask for sample, mask in masks.items()}
    errors = [f"{image_id} ({mask.error})" for image_id, mask in by_id.items() if mask.error]
    names_by_note = {
        "Scored as empty, because their masks are missing or cannot be used": errors,
        "Masks that were resized to their images": [image_id for image_id, mask in by_id.items() if mask.was_resized],
        "Masks that were edited after `predict`": [image_id for image_id, mask in by_id.items() if mask.was_edited],
        "Masks that had a box prompt": [image_id for image_id, mask in by_id.items() if mask.was_prompted],
        "Files that are named after no image of the store": directory.unmatched_names,
    }
    return [
        f"{note} ({len(names)}): {format_truncated_list(names, 3)}." for note, names in names_by_note.items() if names
    ]
