"""`predict`: write masks for image files, with a table and a gallery for reviewing them."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from dermprep.model.gallery import Card
from dermprep.model.inference.loading import limit_torch_threads, load
from dermprep.model.inference.prediction import Prediction
from dermprep.model.inference.prompts import Prompts, select_prompts
from dermprep.model.inference.review import (
    GALLERY_FILE_NAME,
    TABLE_FILE_NAME,
    PreviewFormat,
    ReviewRow,
    ReviewWriter,
    create_card,
    create_row,
)
from dermprep.model.inference.segmenter import DEFAULT_OUTLINE, Segmenter
from dermprep.model.inference.training_sets import register_training_sets
from dermprep.model.inference.writers import MASK_FORMATS, MaskFormat, encode_overlay
from dermprep.model.networks import NetworkLike
from dermprep.model.runs.layout import is_packaged_run_name, is_run
from dermprep.pipeline.datasets.pairing import IMAGE_ROLE, Entry
from dermprep.pipeline.datasets.tables.boxes import clip_boxes, read_box_rows
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.image_batch import BatchResult, list_images, prepare_outputs
from dermprep.pipeline.outputs.custom import ChannelLike
from dermprep.pipeline.outputs.source_image import SourceImage
from dermprep.pipeline.outputs.step_registry import StepsLike
from dermprep.pipeline.progress import SILENT, Progress, logger
from dermprep.pipeline.provenance.outputs import OutputDirectory, lock_directory
from dermprep.pipeline.provenance.records import PREDICT_COMMAND
from dermprep.pipeline.resources import get_thread_count

OVERLAY_SUFFIX = "_overlay.png"
MAX_BATCH_SIZE = 4  # the images that one thread reads, segments and writes at a time

type RunPaths = StrPath | Sequence[StrPath]


def predict(
    runs: RunPaths | None = None,
    path: StrPath | None = None,
    out: StrPath | None = None,
    *,
    boxes: StrPath | None = None,
    format: str = "png",
    overlays: bool = False,
    overwrite: bool = False,
    outline: str = DEFAULT_OUTLINE,
    flips: bool | None = None,
    second_pass: bool | None = None,
    channels: Iterable[ChannelLike] = (),
    preprocess: StepsLike | None = None,
    weights: StrPath | None = None,
    network: NetworkLike = None,
    device: str | None = None,
    workers: int | None = None,
    progress: Progress = SILENT,
) -> BatchResult:
    """Write a mask at native size for each image at `path`, with the preprocessing that the run was trained on.

    ``predictions.csv`` has each mask's confidence and area, and ``review.html`` shows the least confident first.
    Existing results of the same model in `out` are merged with the new ones.

    Parameters
    ----------
    runs : path or sequence of paths, optional
        A run directory, or an ONNX file from `export`. Several run directories, or a directory of folds, form an
        ensemble. By default the packaged model, ``pretrained``: call ``predict(path, out=out)``.
    path : path
        An image file, a directory or a zip archive.
    out : path
        The output directory.
    boxes : path, optional
        A table of box prompts, such as the file that ``review.html`` saves. Its columns are ``id``, ``x_min``,
        ``y_min``, ``x_max`` and ``y_max``, in pixels of the EXIF-transposed image. An image without a box keeps its
        mask in `out`, or else is segmented without a prompt. Later calls reuse a mask's boxes.
    format : {"png", "labelme", "coco"}
        ``png`` writes ``<id>_segmentation.png``, with values 0 and 255, or with several classes their indices. For
        overlapping classes it writes ``<id>_attribute_<class>.png``. The other formats write polygons.
    overlays : bool
        Also write ``<id>_overlay.png``, the image with the mask's contour.
    overwrite : bool
        Delete results in `out` of another model, or of another image with the same id. Otherwise they raise an error.
        Also discard the box prompts of earlier calls.
    outline : {"tight", "typical", "loose"}
        The mask style.
    flips : bool, optional
        Whether to use test-time augmentation. By default, each run's setting from validation.
    second_pass : bool, optional
        Whether to segment a small lesion again, on a crop of the original image. By default, the run's setting.
    channels : iterable of callable or str
        The custom channels that the run was trained on, as `build` takes them.
    preprocess : callable, str or sequence of them, optional
        The custom preprocessing steps that the run records, as `build` takes them. Built-in ones need not be given.
    weights : path, optional
        The encoder's safetensors file, for the packaged model or a shared run. By default it is downloaded once.
    network : callable or str, optional
        The factory of a custom network, or its ``module:function`` name.
    device : str, optional
        ``cpu``, ``cuda``, ``cuda:N`` or ``mps``. By default, the fastest available.
    workers : int, optional
        The maximum number of threads. By default, one for each core.
    progress : Progress
        Receives progress updates.

    Returns
    -------
    BatchResult
        The ids that were `written`, the reason for each id that `failed`, and the files that were `ignored`.

    Examples
    --------
    >>> predict("runs/isic-default", "demo/data/images/lesion_0000.jpg", "outlines").written
    ['lesion_0000']
    """
    if format not in MASK_FORMATS:
        raise DermprepError(f"`format={format!r}` must be one of {', '.join(MASK_FORMATS)}.")
    runs, path = _resolve_paths(runs, path)
    if out is None:
        raise DermprepError("`out=` is required: pass the output directory by keyword.")
    start_time = time.time()
    entries, result = list_images(path, out)
    requested = None if boxes is None else _load_prompts(boxes, entries, result, workers, progress)
    thread_count = choose_thread_count(entries, workers)
    segmenter = load(
        runs,
        outline=outline,
        flips=flips,
        second_pass=second_pass,
        channels=channels,
        preprocess=preprocess,
        weights=weights,
        network=network,
        device=device,
        threads=get_thread_count(workers) // thread_count,
    )
    directory = OutputDirectory(out, PREDICT_COMMAND, segmenter.spec.model_id)
    mask_format = MASK_FORMATS[format](directory, segmenter.classes)
    review = ReviewWriter(directory, segmenter.classes.names)
    with lock_directory(directory.path), limit_torch_threads(segmenter, thread_count):
        shared_names = [TABLE_FILE_NAME, GALLERY_FILE_NAME, *mask_format.shared_names]
        listed_ids = review.select_listed_ids(entry.id for entry in entries)
        prompts = select_prompts(entries, requested, mask_format, listed_ids, overwrite)
        kept_count = sum(entry.id not in prompts for entry in entries)
        entries = [entry for entry in entries if entry.id in prompts]
        prepare_outputs(directory, entries, partial(_get_output_names, mask_format, overlays), shared_names, overwrite)
        if requested is not None:
            _log_prompt_counts([bool(prompts[entry.id]) for entry in entries], kept_count)
        preview_format = review.choose_preview_format(prompts)
        predictor = BatchPredictor(segmenter, mask_format, prompts, preview_format, result, overlays, start_time)
        register_training_sets(directory.model_id, segmenter.runs, directory.path)
        progress.start("Predicting", len(entries))
        for row, card in map_batches(predictor.predict_batch, entries, thread_count, progress):
            result.written.append(row.id)
            review.add_row(row, card)
        mask_format.write_shared_files()
        review.write_files(result.failed)
    progress.finish()
    return result


def choose_thread_count(entries: Sequence[Entry], workers: int | None) -> int:
    """Return the number of threads for `entries`: at most `workers`, and at most one for each entry."""
    return min(get_thread_count(workers), len(entries)) or 1


def map_batches[Item, Result](
    function: Callable[[Sequence[Item]], list[Result]], entries: Sequence[Item], thread_count: int, progress: Progress
) -> Iterator[Result]:
    """Call `function` on batches of `entries` in a thread pool, and yield the items of its results in order."""
    batch_size = min(len(entries) // thread_count, MAX_BATCH_SIZE) or 1
    batches = [entries[start : start + batch_size] for start in range(0, len(entries), batch_size)]
    with ThreadPoolExecutor(thread_count) as pool:
        for batch, results in zip(batches, pool.map(function, batches, buffersize=4 * thread_count), strict=True):
            yield from results
            progress.advance(len(batch))


@dataclass(frozen=True)
class BatchPredictor:
    """Reads images, predicts their masks and writes them. It is thread-safe."""

    segmenter: Segmenter
    mask_format: MaskFormat
    prompts: Prompts
    preview_format: PreviewFormat
    result: BatchResult
    overlays: bool
    start_time: float

    def predict_batch(self, entries: Sequence[Entry]) -> list[tuple[ReviewRow, Card]]:
        """Return an item for each mask that was written. The other `entries` are recorded in ``result.failed``."""
        images = []
        for entry in entries:
            with self.result.record_failure(entry.id):
                image = self.segmenter.preprocessor.open_image(entry.image)
                self.segmenter.preprocess_source(image)  # so that an error fails only this image
                images.append((entry, image))
        if not images:
            return []
        boxes = [self.prompts[entry.id] for entry, _ in images]
        predictions = self.segmenter.predict_sources([image for _, image in images], boxes)
        items = []
        for (entry, image), prediction in zip(images, predictions, strict=True):
            with self.result.record_failure(entry.id):
                items.append(self._write_files(entry, image, prediction))
        return items

    def _write_files(self, entry: Entry, image: SourceImage, prediction: Prediction) -> tuple[ReviewRow, Card]:
        directory = self.mask_format.directory
        boxes = tuple(self.prompts[entry.id])
        record = directory.create_record(image_id=entry.id, input_digest=compute_digest(image.read_content(IMAGE_ROLE)))
        mask_record = replace(record, boxes=boxes, timestamp=self.start_time)
        mask = self.mask_format.write_mask(entry, prediction.segmentation, mask_record)
        overlay_name = entry.id + OVERLAY_SUFFIX
        # An existing overlay may show the mask of other boxes.
        if self.overlays or (overlay_name in directory.history and directory.verify_file(overlay_name)):
            directory.write_file(replace(record, name=overlay_name), encode_overlay(entry.image, prediction))
        row = create_row(entry.id, prediction, boxes)
        return row, create_card(row, mask_record, mask, image, self.preview_format)


def _resolve_paths(runs: RunPaths | None, path: StrPath | None) -> tuple[RunPaths | None, StrPath]:
    """Return the runs and the path of the images. As on the command line, a single path is that of the images."""
    model_paths, image_path = (None, runs) if path is None else (runs, path)
    if not isinstance(image_path, str | os.PathLike):
        raise DermprepError("`path=` is required: pass an image, a directory or a zip archive.")
    local_path = Path(image_path)
    is_packaged_run = not local_path.exists() and is_packaged_run_name(image_path)
    if is_packaged_run or is_run(local_path) or local_path.suffix.lower() == ".onnx":
        raise DermprepError(
            f"{image_path} is a model. After it, pass the path of an image, a directory or a zip archive."
        )
    return model_paths, image_path


def _load_prompts(
    path: StrPath, entries: Sequence[Entry], result: BatchResult, workers: int | None, progress: Progress
) -> Prompts:
    """Return the boxes in the table at `path`. All are checked against their images before any mask is written."""
    rows = read_box_rows(path, entries, result.failed)
    entries = [entry for entry in entries if entry.id in rows]
    progress.start("Checking boxes", len(entries))
    prompts = dict(
        map_batches(
            lambda batch: [(entry.id, clip_boxes(entry, rows[entry.id])) for entry in batch],
            entries,
            choose_thread_count(entries, workers),
            progress,
        )
    )
    progress.finish()
    return prompts


def _get_output_names(mask_format: MaskFormat, overlays: bool, entry: Entry) -> list[str]:
    """Return the names of the files that `predict` must be able to create or replace for `entry`."""
    return [*mask_format.get_output_names(entry), *([entry.id + OVERLAY_SUFFIX] if overlays else [])]


def _log_prompt_counts(are_prompted: Sequence[bool], kept_count: int) -> None:
    prompted_count = sum(are_prompted)
    logger.info(
        "%d images have a box. Of the others, %d keep their masks, and %d are segmented without a prompt.",
        prompted_count,
        kept_count,
        len(are_prompted) - prompted_count,
    )
