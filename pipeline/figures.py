"""The figures of a store: `preview`, a grid of images by channels, and `explain`, one lesion's intuitive features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import hsv_to_rgb

from dermprep.pipeline.building.extend import (
    MeasurementOptions,
    find_source_images,
    get_measurement_entry,
    list_store_source,
)
from dermprep.pipeline.datasets.pairing import IMAGE_ROLE
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.feature_tables import PREDICT_MASKS_HINT, match_predictions
from dermprep.pipeline.features.intuitive import HUE_BIN_COUNT, Lesion
from dermprep.pipeline.features.low_level import extract_lesion
from dermprep.pipeline.features.names import INTUITIVE_NAMES
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.images.decode import DecodedImage
from dermprep.pipeline.images.resize import fit_size
from dermprep.pipeline.masks.spec import IGNORE_INDEX
from dermprep.pipeline.outputs.registry import BUILT_IN, MASK, NATIVE_MASK, get_scale, get_title
from dermprep.pipeline.outputs.source_image import SourceImage, format_changed_file_error
from dermprep.pipeline.plotting import create_figure, encode_figure, show_image
from dermprep.pipeline.predicted_masks import add_user_log, load_prediction_index
from dermprep.pipeline.progress import logger
from dermprep.pipeline.provenance.outputs import check_output_file, write_output
from dermprep.pipeline.store.reader import Store, open_store

MAX_PREVIEW_IMAGE_COUNT = 40
ORIGINAL_SIZE = 256  # pixels
PINK = "#ff2fb3"
GREEN = "#00c853"
BLUE = "#1e6bff"
_BLANK_IMAGE = np.full((1, 1), np.nan)


def write_preview(
    store: StrPath,
    out: StrPath,
    ids: Sequence[str] = (),
    count: int = 6,
    seed: int = 0,
    overwrite: bool = False,
    source: StrPath | None = None,
) -> None:
    """Plot images by channels above the histogram of angles, as in Figures 2 and 5 of Abhishek et al. (2020).

    Parameters
    ----------
    out
        A .png, .pdf or .svg file.
    ids
        The images to show. By default, `count` images are sampled with `seed`.
    overwrite
        Replace `out` even if it is not an unmodified preview.
    source
        The store's source, if it has moved. A store with steps or another aspect shows the originals from there.
    """
    check_output_file(out, "preview", overwrite)
    reader = open_store(store)
    ready_rows = {row.id: index for index, row in enumerate(reader.rows) if reader.ready[index]}
    if missing_ids := [image_id for image_id in ids if image_id not in ready_rows]:
        raise DermprepError(
            f"{reader} has no ready image {format_truncated_list(missing_ids)}. "
            f"Its ids are like {format_truncated_list(reader.ids[:3])}."
        )
    if not ready_rows:
        raise DermprepError(f"No image in {reader} is ready. Run `prep build`.")
    if not 0 < (len(ids) or count) <= MAX_PREVIEW_IMAGE_COUNT:
        argument = f"{len(ids)} ids" if ids else f"`count={count}`"
        raise DermprepError(f"A preview shows 1 to {MAX_PREVIEW_IMAGE_COUNT} images, not {argument}.")
    all_rows = list(ready_rows.values())
    rows = [ready_rows[image_id] for image_id in ids] or sorted(
        np.random.default_rng(seed).permutation(all_rows)[:count]
    )
    originals = _read_originals(reader, rows, source) if reader.parameters.transforms_image else {}
    content = encode_figure(_draw_preview(reader, rows, all_rows, originals), out)
    write_output(out, content, "preview", overwrite=overwrite, input_digest=reader.compute_input_digest(rows))


def write_explanation(
    store: StrPath, image_id: str, out: StrPath, options: MeasurementOptions, overwrite: bool = False
) -> None:
    """Plot the intermediate results behind the intuitive features of one image.

    Parameters
    ----------
    out
        A .png, .pdf or .svg file.
    options
        The location of the source, and of predicted masks for an image without ground truth.
    overwrite
        Replace `out` even if it is not an unmodified explanation.
    """
    check_output_file(out, "explain", overwrite)
    reader = open_store(store)
    index = reader.get_row_index(image_id)
    row = reader.rows[index]
    prediction = None
    if options.masks and not row.has_mask:
        prediction = match_predictions(reader, [index], options.masks)[index]
    elif options.masks:
        logger.warning("`masks=` is not used: %s has a mask in the store, on which features are measured.", image_id)
    listing = list_store_source(reader.manifest, options.source)
    source_entry = next((entry for entry in listing.entries if entry.id == image_id), None)
    entry = get_measurement_entry(row, source_entry, prediction)
    if entry is None:
        raise DermprepError(f"The image {image_id} is not in the source. Restore it, or pass another `source=`.")
    prediction_index = load_prediction_index(add_user_log(listing.provenance_logs))
    image = SourceImage(entry.get_files(), reader.parameters, BUILT_IN, prediction_index)
    image.values[NATIVE_MASK] = reader.read(NATIVE_MASK, index)
    if compute_digest(image.read_content(IMAGE_ROLE)) != row.file_digest:
        raise DermprepError(format_changed_file_error(entry.image.name))
    rgb, mask, _ = image.get_feature_inputs(use_prediction=prediction is not None)
    if mask is None:
        raise DermprepError(f"{image_id} has no mask. {PREDICT_MASKS_HINT}")
    lesion = extract_lesion(rgb, mask)
    if lesion is None:
        raise DermprepError(f"The mask of {image_id} is empty or tiny.")
    content = encode_figure(_draw_explanation(lesion, image_id), out)
    model_id = prediction.record.model_id if prediction else ""
    write_output(out, content, "explain", overwrite=overwrite, model_id=model_id, input_digest=row.file_digest)


def _read_originals(store: Store, rows: Sequence[int], source: StrPath | None) -> dict[int, np.ndarray]:
    """Return a thumbnail of the source image of each of `rows` whose file is present and unchanged."""
    files = find_source_images(store.manifest, source)
    originals = {}
    for row in rows:
        record = store.rows[row]
        if record.id in files and compute_digest(content := files[record.id].read_bytes()) == record.file_digest:
            image = DecodedImage(content, record.id, ORIGINAL_SIZE)
            originals[row] = image.to_resized_array(*fit_size(image.height, image.width, ORIGINAL_SIZE))
    if len(originals) < len(set(rows)):
        logger.warning("Originals that are missing or have changed are not shown. Pass their `source=`.")
    return originals


def _draw_preview(
    store: Store, rows: Sequence[int], summary_rows: Sequence[int], originals: Mapping[int, np.ndarray]
) -> Any:
    """Return a figure with a grid of `rows` by channels, and each `Output.plot_summary` of `summary_rows`."""
    panels = [_create_panels(store, row, originals) for row in rows]
    summaries = {name: plot for name in store.outputs if name in BUILT_IN and (plot := BUILT_IN[name].plot_summary)}
    heights = [1.5 * len(rows) + 0.2] + [2.2] * len(summaries)
    figure = create_figure(1.5 * len(panels[0]), sum(heights))
    grid, *subfigures = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
    all_axes = grid.subplots(len(rows), len(panels[0]), squeeze=False)
    for axes_row, row, row_panels in zip(all_axes, rows, panels, strict=True):
        for axes, (title, image, aspect) in zip(axes_row, row_panels, strict=True):
            subplot_spec = axes.get_subplotspec()
            label = store.ids[row] if subplot_spec.is_first_col() else ""
            show_image(axes, image, title if subplot_spec.is_first_row() else "", label, vmin=0, vmax=1, aspect=aspect)
        if row in originals:
            top, left, bottom, right = np.array(store.get_frame(row).scale_crop(*originals[row].shape[:2])) - 0.5
            axes_row[0].plot([left, right, right, left, left], [top, top, bottom, bottom, top], GREEN, lw=1)
    for subfigure, (name, plot) in zip(subfigures, summaries.items(), strict=True):
        plot(subfigure.subplots(), store.read_rows(name, summary_rows))
    return figure


def _create_panels(store: Store, row: int, originals: Mapping[int, np.ndarray]) -> list[tuple[str, np.ndarray, float]]:
    """Return the title, the image and the pixel aspect ratio of each column. Ignore pixels are gray in a mask."""
    frame = store.get_frame(row)
    aspect = np.divide(*frame.crop.shape) / np.divide(*frame.content.shape)
    panels = [("Original", originals.get(row, _BLANK_IMAGE), 1.0)] if originals else []
    panels += [(get_title(name), _read_display_image(store, name, row), aspect) for name in store.channels]
    titles = store.parameters.target_classes.names if store.parameters.classes else [get_title(MASK)]
    for title, mask in zip(titles, store.read_class_masks([row])[0], strict=True):
        image = np.where(mask == IGNORE_INDEX, 0.5, mask) if store.rows[row].has_mask else _BLANK_IMAGE
        panels.append((title, image, aspect))
    return panels


def _read_display_image(store: Store, name: str, row: int) -> np.ndarray:
    """Return a channel in 0..1, or NaN if it is missing. One with no fixed range is scaled by percentiles 1 and 99."""
    if name not in store.rows[row].outputs:
        return _BLANK_IMAGE
    frame = store.get_frame(row)
    values = frame.remove_padding(store.read(name, row)).astype(np.float32) / get_scale(name).divisor
    if not (name in BUILT_IN and BUILT_IN[name].has_unit_range):
        low, high = np.percentile(values, [1, 99])
        values = (values - low) / (high - low or 1)
    values = frame.add_padding(values)
    if values.ndim == 3:
        values = np.moveaxis(values, 0, 2) if len(values) == 3 else np.hstack(list(values))
    return values.clip(0, 1)


def _draw_explanation(lesion: Lesion, title: str) -> Any:
    features = dict(zip(INTUITIVE_NAMES, lesion.compute_intuitive_features(), strict=True))
    figure = create_figure(13, 9.5)
    figure.suptitle(title, parse_math=False)
    color_panels, structure_panels, border_panels = figure.subplots(3, 4)
    _plot_color_asymmetry(color_panels, lesion, features)
    _plot_structural_asymmetry(structure_panels, lesion, features)
    _plot_border_features(border_panels, lesion, features)
    return figure


def _plot_color_asymmetry(panels: Any, lesion: Lesion, features: dict[str, float]) -> None:
    angle, histograms, smoothed = lesion.hue_split
    _show_lesion(panels[0], lesion, f"Colour asymmetry {features['colour_asymmetry']:.3f}", (lesion.contour, "white"))
    _plot_axis(panels[0], lesion, angle, "white")
    hues = (np.arange(HUE_BIN_COUNT) - HUE_BIN_COUNT // 2) * 360 / HUE_BIN_COUNT  # centered on red, the hue of skin
    visible_bins = np.flatnonzero(np.fft.fftshift(smoothed.max(axis=0)) > smoothed.max() / 200)
    bar_colors = hsv_to_rgb(np.stack([hues / 360 % 1, np.full(HUE_BIN_COUNT, 0.7), np.ones(HUE_BIN_COUNT)], axis=1))
    for half, label in enumerate("AB"):
        point = lesion.centroid + (0.5 - half) * 1j * np.exp(1j * angle) * lesion.radius
        panels[0].text(point.real, point.imag, label, color="white", size=14, weight="bold", ha="center", va="center")
        panels[half + 1].bar(hues, np.fft.fftshift(histograms[half]), 360 / HUE_BIN_COUNT, color=bar_colors)
        panels[half + 1].plot(hues, np.fft.fftshift(smoothed[half]), color="black", linewidth=1)
    panels[3].fill_between(hues, np.fft.fftshift(np.abs(smoothed[0] - smoothed[1])), color="gray")
    hue_limits = hues[visible_bins[0]] - 5, hues[visible_bins[-1]] + 5
    titles = ("Hues on side A", "Hues on side B", "Difference of the smoothed two")
    for axes, title in zip(panels[1:], titles, strict=True):
        axes.set(xlabel="Hue (degrees)", xlim=hue_limits, ylim=(0, 1.05 * histograms.max()))
        axes.set_title(title, fontsize=10)


def _plot_structural_asymmetry(panels: Any, lesion: Lesion, features: dict[str, float]) -> None:
    curves = (lesion.reconstruct_contour(1), PINK), (lesion.reconstruct_contour(2), GREEN)
    _show_lesion(panels[0], lesion, f"Structural asymmetry {features['structural_asymmetry']:.3f}", *curves)
    first_order, second_order = lesion.low_order_masks
    overlay = 1 - np.dstack([0.6 * second_order, 0.6 * first_order, 0.4 * second_order])
    show_image(panels[1], overlay, "Best ellipse (pink), five components (green)")
    show_image(panels[2], ~(first_order ^ second_order), "Their difference", vmin=0, vmax=1)
    show_image(panels[3], ~(first_order | second_order), "Their union", vmin=0, vmax=1)


def _plot_border_features(panels: Any, lesion: Lesion, features: dict[str, float]) -> None:
    for axes, axis_name, angle_offset in ((panels[0], "major", 0), (panels[1], "minor", np.pi / 2)):
        title = f"Area asymmetry {features[f'{axis_name}_axis_asymmetry']:.3f}\nabout the {axis_name} axis"
        _show_lesion(axes, lesion, title, (lesion.contour, "white"))
        _plot_axis(axes, lesion, lesion.major_axis_angle + angle_offset, BLUE)
    overlay = np.where(lesion.mask[..., None], 0.75, np.ones(3))
    for mask, color in zip(lesion.top_hat_masks, ((0.1, 0.4, 1), (0.9, 0.1, 0.1)), strict=True):
        overlay[mask] = color
    title = f"Fine irregularity {features['fine_border_irregularity']:.3f}\nnotches (blue) and spurs (red)"
    show_image(panels[2], overlay, title)
    title = f"Coarse irregularity {features['coarse_border_irregularity']:.3f}\nnine components (green)"
    _show_lesion(panels[3], lesion, title, (lesion.contour, "white"), (lesion.reconstruct_contour(4), GREEN))


def _show_lesion(axes: Any, lesion: Lesion, title: str, *curves: tuple[np.ndarray, str]) -> None:
    """Draw the lesion's crop, and each (complex points, color) of `curves` over it."""
    show_image(axes, lesion.rgb, title)
    axes.autoscale(False)
    for curve, color in curves:
        axes.plot(curve.real, curve.imag, color=color, linewidth=1.3)


def _plot_axis(axes: Any, lesion: Lesion, angle: float, color: str) -> None:
    """Draw a line through the lesion's centroid at `angle` radians."""
    endpoints = lesion.centroid + np.array([-1, 1]) * np.exp(1j * angle) * sum(lesion.mask.shape)
    axes.plot(endpoints.real, endpoints.imag, color=color, linewidth=1.5)
