"""Saving evaluations: CSV tables, and a run's self-contained HTML report with curves, metrics and example images."""

import base64
import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import msgspec

from dermprep.model.evaluation.results import METRIC_NAMES, Evaluation, Summary, get_column
from dermprep.model.gallery import create_class_thumbnail, create_thumbnail
from dermprep.model.inference.segmenter import DEFAULT_OUTLINE
from dermprep.pipeline.csv_io import encode_csv, write_csv
from dermprep.pipeline.filesystem import write_atomically
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.outputs.spec import format_parameter
from dermprep.pipeline.plotting import create_figure, describe_class_colors, encode_figure

if TYPE_CHECKING:
    from dermprep.model.runs.run import Run

EVALUATIONS_DIRECTORY_NAME = "evaluations"
REPORT_FILE_NAME = "report.html"
MAX_EXAMPLE_COUNT = 4  # of each of the best, median and worst images


def encode_table(evaluation: Evaluation, metadata: bool = True) -> bytes:
    """Return a CSV file with a row per image. `metadata` adds the store's other columns, which may name patients."""
    header = list(evaluation.table[0])
    rows = [list(row.values()) for row in evaluation.table]
    if metadata:
        return evaluation.samples[0].store.encode_table([sample.row for sample in evaluation.samples], header, rows)
    return encode_csv(header, rows)


def write_folds(directory: Path, summaries: Sequence[Summary]) -> None:
    """Write ``folds.csv`` in `directory`, with a row for each fold's summary."""
    keys = ["images", *METRIC_NAMES]
    columns = [get_column(summaries, key).tolist() for key in keys]
    rows = list(zip(range(1, len(summaries) + 1), *columns, strict=True))
    write_csv(directory / "folds.csv", ["fold", *keys], rows)


def save_in_run(evaluation: Evaluation, metadata: bool = True) -> None:
    """Write the table and summary in the first run's directory, update its report, and add both paths to the summary.

    `metadata` is as for `encode_table`.
    """
    first_run, *other_runs = evaluation.runs
    summary = evaluation.summary
    other_paths = [str(run.directory.resolve()) for run in other_runs]
    digest = compute_value_digest(summary["store"], summary["scored_at"], other_paths)
    suffix = "-ensemble" if other_runs else ""
    if summary["outline"] != DEFAULT_OUTLINE:
        suffix += f"-{summary['outline']}"
    if summary["second_pass"] != all(run.post_processing.second_pass for run in evaluation.runs):
        suffix += "-second-pass" if summary["second_pass"] else "-no-second-pass"
    file_name = f"{_format_store_names(summary['store'], '+')}-{summary['split']}{suffix}-{digest[:4]}.csv"
    path = first_run.directory / EVALUATIONS_DIRECTORY_NAME / file_name
    write_atomically(path, encode_table(evaluation, metadata))
    summary["table"] = str(path)
    datasets = [store.parameters.dataset for store in dict.fromkeys(sample.store for sample in evaluation.samples)]
    fields = {**summary, "datasets": datasets, "cases": _select_examples(evaluation)}
    write_atomically(path.with_suffix(".json"), msgspec.json.encode(fields))
    summary["report"] = str(_write_report(first_run))


def read_saved_summaries(run: Run) -> list[dict[str, Any]]:
    """Return what `save_in_run` has saved in `run`, newest first."""
    paths = (run.directory / EVALUATIONS_DIRECTORY_NAME).glob("*.json")
    return [msgspec.json.decode(path.read_bytes()) for path in sorted(paths, key=lambda path: -path.stat().st_mtime_ns)]


def _format_store_names(locations: str, separator: str = " + ") -> str:
    """Return the stems of the store `locations`, which are joined by " + "."""
    return separator.join(Path(location).stem for location in locations.split(" + "))


def _select_examples(evaluation: Evaluation) -> dict[str, list[dict[str, Any]]]:
    """Return the rows, each with a thumbnail, of the images with the best, median and worst Jaccard index."""

    def create_example(index: int) -> dict[str, Any]:
        sample = evaluation.samples[index]
        if len(evaluation.summary["by_class"]) > 1:
            jpeg = create_class_thumbnail(sample, [sample.read_segmentation(), evaluation.segmentations[index]])
        else:
            jpeg = create_thumbnail(sample, sample.read_native_mask(), evaluation.masks[index])
        return {**evaluation.table[index], "jpeg": jpeg}

    order = sorted(range(len(evaluation.table)), key=lambda i: -evaluation.table[i]["jaccard"])
    count = min(MAX_EXAMPLE_COUNT, math.ceil(len(order) / 3))
    middle = (len(order) - count) // 2
    indices_by_heading = {"Best": order[:count], "Median": order[middle : middle + count], "Worst": order[-count:]}
    return {heading: list(map(create_example, indices)) for heading, indices in indices_by_heading.items()}


def _write_report(run: Run) -> Path:
    """Write the report of all saved evaluations of `run`, newest first, and return its path."""
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    document = template.render(
        name=run.directory.resolve().name,
        run_details=describe_run(run),
        curves=base64.b64encode(_plot_training_curves(run)).decode(),
        summaries=read_saved_summaries(run),
        metric_labels=METRIC_NAMES,
        describe_class_colors=describe_class_colors,
        format_store_names=_format_store_names,
    )
    write_atomically(run.directory / REPORT_FILE_NAME, document.encode())
    return run.directory / REPORT_FILE_NAME


def describe_run(run: Run) -> dict[str, str]:
    """Return the text of each heading at the top of the report. The report omits those that are empty."""
    configuration = run.configuration
    recipe = configuration.recipe
    parameters = configuration.parameters
    post_processing = run.post_processing
    stores = ", ".join(f"{_format_store_names(x.path)} ({x.dataset})".lstrip() for x in run.provenance.stores)
    minutes = sum(epoch.seconds for epoch in run.results.history) / 60
    style = f" style {post_processing.style}," if recipe.style_count > 1 else ""
    return {
        "Recipe": f"{recipe.name}: {recipe.network_description} at {recipe.input_size} px, batch {recipe.batch_size}, "
        f"learning rate {recipe.learning_rate}, seed {configuration.seed}",
        "Channels": ", ".join(configuration.channels),
        "Store": f"{stores}, size {parameters.size}, {parameters.resample} resampling, "
        f"fingerprint {run.provenance.data_digest}",
        "Preprocessing": f"steps {format_parameter(parameters.preprocess)}; aspect {parameters.aspect}"
        if parameters.transforms_image
        else "",
        "Initialized from": _format_store_names(configuration.init),
        "Training": f"The weights are those of epoch {run.results.best_epoch} of {recipe.epochs}; "
        f"{minutes:.1f} minutes on {run.provenance.device}",
        "Masks": f"Threshold {post_processing.threshold},{style} {'with' if post_processing.flips else 'no'} "
        f"test-time augmentation, {'with' if post_processing.second_pass else 'no'} second pass, "
        f"cleanup: {post_processing.cleanup}",
        "Versions": ", ".join(f"{library} {version}" for library, version in run.provenance.versions.items()),
    }


def _plot_training_curves(run: Run) -> bytes:
    """Return a PNG of the training loss and the validation Jaccard index by epoch."""
    history = run.results.history
    curves = {
        "Training loss": [epoch.loss for epoch in history],
        "Validation Jaccard, at the network's size": [epoch.validation_jaccard for epoch in history],
    }
    figure = create_figure(10, 2.8)
    for axes, (title, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot([epoch.epoch for epoch in history], values, marker=".")
        axes.axvline(run.results.best_epoch, color="gray", linestyle=":", label="selected epoch")
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False)
    return encode_figure(figure)
