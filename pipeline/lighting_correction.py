"""`correct`: writing illumination-corrected images at their native size."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from dermprep.pipeline.channels.bands import compute_hsv_value
from dermprep.pipeline.channels.illumination import IlluminationModel, fit_illumination
from dermprep.pipeline.datasets.pairing import Entry
from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.image_batch import BatchResult, list_images, prepare_outputs
from dermprep.pipeline.images.decode import DecodedImage, encode_png
from dermprep.pipeline.images.resize import fit_size, resize_area
from dermprep.pipeline.plotting import create_figure, encode_figure, show_image
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.provenance.outputs import OutputDirectory, lock_directory
from dermprep.pipeline.resources import get_thread_count

PANEL_SIZE = 480  # pixels; the larger dimension of each image in the figure of stages
_MATPLOTLIB_LOCK = threading.Lock()


def correct(
    path: StrPath,
    out: StrPath,
    *,
    stages: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress = SILENT,
) -> BatchResult:
    """Correct the illumination of each image, and write it as ``<id>.png`` at its native size.

    Parameters
    ----------
    path : str or path-like
        An image file, or a directory or zip file of images.
    out : str or path-like
        The local output directory.
    stages : bool
        Also write ``<id>_stages.png``, a figure of the six stages of the correction.
    overwrite : bool
        Delete outputs in `out` that are from another image with the same id. By default they raise an error. Inputs
        and modified files are never replaced.
    workers : int, optional
        The maximum number of threads. The default is one for each core, up to 8.
    progress : Progress
        Receives progress events.

    Returns
    -------
    BatchResult
        `written` lists the ids of the corrected images, `failed` maps the other ids to error messages, and `ignored`
        maps each reason to the names of files that are not inputs.

    References
    ----------
    .. [1] Amelard, Glaister, Wong and Clausi, "Melanoma Decision Support Using Lighting-Corrected Intuitive Feature
           Models", 2014.

    Examples
    --------
    >>> correct("demo/data/images/lesion_0000.jpg", "corrected").written
    ['lesion_0000']
    """
    entries, result = list_images(path, out)
    directory = OutputDirectory(out, "correct")

    def get_output_names(entry: Entry) -> list[str]:
        return [f"{entry.id}.png", *([f"{entry.id}_stages.png"] if stages else [])]

    def write_images(entry: Entry) -> None:
        with result.record_failure(entry.id):
            content = _read_image(entry)
            rgb = DecodedImage(content, entry.image.name).to_array()
            model = fit_illumination(rgb)
            images = [model.correct_image(rgb), *([_draw_stages(rgb, model)] if stages else [])]
            for name, image in zip(get_output_names(entry), images, strict=True):
                directory.write_file(
                    directory.create_record(name, entry.id, compute_digest(content)), encode_png(image, {})
                )

    with lock_directory(directory.path), ThreadPoolExecutor(thread_count := get_thread_count(workers)) as pool:
        prepare_outputs(directory, entries, get_output_names, overwrite=overwrite)
        progress.start("Correcting", len(entries))
        for _ in pool.map(write_images, entries, buffersize=8 * thread_count):
            progress.advance()
    result.written = [entry.id for entry in entries if entry.id not in result.failed]
    progress.finish()
    return result


def _read_image(entry: Entry) -> bytes:
    try:
        return entry.image.read_bytes()
    except OSError as error:
        raise InvalidImageError(str(error)) from error


def _draw_stages(rgb: np.ndarray, model: IlluminationModel) -> np.ndarray:
    """Return an RGB image of the six stages of the correction, as in Figure 3 of Amelard et al."""
    height, width = fit_size(rgb.shape[0], rgb.shape[1], PANEL_SIZE)
    resized_rgb = resize_area(rgb, height, width)
    unit_range = {"vmin": 0, "vmax": 1}
    region_shades = np.random.default_rng(0).uniform(0.05, 0.3, model.region_labels.size)[model.region_labels]
    note = "" if model.coefficients[:5].any() else " (too little uniform skin: unchanged)"
    panels: tuple[tuple[str, np.ndarray, dict[str, Any]], ...] = (
        ("a. Input image", resized_rgb, {}),
        ("b. V", compute_hsv_value(resized_rgb) / 255, unit_range),
        ("c. Monte Carlo estimate", model.initial_estimate, unit_range),
        ("d. Merged regions, with skin in white", np.where(model.skin_mask, 1, region_shades), unit_range),
        ("e. Quadratic surface", model.mean_illumination / model.compute_gain(height, width), unit_range),
        (f"f. Corrected{note}", model.correct_image(resized_rgb), {}),
    )
    with _MATPLOTLIB_LOCK:
        figure = create_figure(12, min(8 * height / width, 12) + 0.7)
        for axes, (title, image, options) in zip(figure.subplots(2, 3).flat, panels, strict=True):
            show_image(axes, image, title, extent=(0, width, height, 0), **options)
        return np.asarray(Image.open(io.BytesIO(encode_figure(figure))).convert("RGB"))
