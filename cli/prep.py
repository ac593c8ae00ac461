"""The `prep` commands, which build, inspect and export stores."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from dermprep import __version__
from dermprep.cli.command import CONTEXT_SETTINGS, Group
from dermprep.cli.console import create_progress, format_as_options, print_line
from dermprep.cli.formatting import (
    exit_if_failed,
    print_batch_result,
    print_build_report,
    print_json,
    print_plan,
    print_statuses,
)
from dermprep.cli.options import (
    channel_option,
    declare_option,
    json_option,
    masks_option,
    measurement_options,
    overwrite_option,
    scheduler_option,
    source_option,
    store_option,
    workers_option,
)
from dermprep.pipeline.errors import DermprepError, format_truncated_list

prep = Group("prep", context_settings=CONTEXT_SETTINGS, help="Build, inspect and repair stores of preprocessed images.")
click.version_option(__version__)(prep)


@prep.command("build")
@declare_option(
    "--dataset", required=True, metavar="NAME", help="folder, or a public dataset such as isic2017, ham10000 or ph2."
)
@declare_option(
    "--source",
    metavar="PATH",
    help="A directory, zip, CSV image list or URL.  [default: as recorded, else data/DATASET]",
)
@declare_option(
    "--store", metavar="PATH", help="The store.  [default: cache/isic.zarr for isic2017, else cache/DATASET.zarr]"
)
@workers_option
@scheduler_option
@declare_option("--size", type=int, help="The height and width of the stored images.  [default: 128]")
@declare_option(
    "--resample", metavar="area|nearest", help="The resize filter; the paper uses nearest.  [default: area]"
)
@declare_option(
    "--preprocess",
    metavar="LIST",
    help="Steps before resizing, in order: crop-border, remove-hair, color-constancy or MODULE:FUNCTION.",
)
@declare_option("--aspect", metavar="stretch|pad|crop", help="How an image becomes square.  [default: stretch]")
@declare_option("--angle", type=float, metavar="DEGREES", help="A fixed invariant angle, for a calibrated camera.")
@declare_option("--seed", type=int, help="The seed of the splits that dermprep assigns.  [default: 0]")
@declare_option("--group-by", metavar="folder|name|REGEX", help="The part of an image's path that is its patient id.")
@declare_option(
    "--lesion",
    metavar="VALUES",
    help="The foreground of a mask: dark, bright, values such as 1,2 or red, or class names.  [default: auto]",
)
@declare_option(
    "--classes", metavar="LIST|all", help="Keep these mask classes apart: names, indices, colors or NAME=VALUE."
)
@declare_option("--annotator", metavar="NAME|majority|union", help="The mask to use where an image has several.")
@declare_option(
    "--table", metavar="FILE", help="A CSV or Excel table to join by id, or none.  [default: those in the source]"
)
@declare_option("--columns", metavar="image=A,label=B,group=C", help="The roles of table columns.  [default: detected]")
@declare_option(
    "--blank-groups",
    metavar="previous|ungrouped",
    help="Whether a blank patient or lesion id repeats the previous row's, or means no id.  [default: auto]",
)
@declare_option(
    "--unannotated",
    metavar="skip|empty",
    help="Whether an image that is annotated with no shape gets no mask or an empty one.  [default: skip]",
)
@declare_option("--pairs", metavar="FILE", help="An audit's pairs.csv, to keep each pair in one split; or none.")
@declare_option(
    "--review", metavar="FILE.csv", help="The decisions of review.html, whose accepted masks are ground truth; or none."
)
@declare_option(
    "--mask-orientation",
    metavar="upright|stored",
    help="Whether masks were drawn after or before the EXIF orientation was applied.  [default: auto]",
)
@declare_option("--outputs", metavar="LIST", help="Store only these, such as rgb,gray, and the masks.  [default: all]")
@channel_option
@click.option("--features", is_flag=True, help="Also compute the lesion features.")
@click.option("--accept-changes", is_flag=True, help="Continue even if most of the source is missing or has changed.")
@click.option("--dry-run", is_flag=True, help="Print each image's mask, split, label and group, and write nothing.")
def build_store(dataset: str, **options: Any) -> None:
    """Create a store, or update it from its source."""
    from dermprep.pipeline.building.execute import build
    from dermprep.pipeline.building.planner import MissingSourceError
    from dermprep.pipeline.datasets.download import download_dataset, is_downloadable

    is_dry_run = "dry_run" in options
    try:
        report = build(dataset, **options, progress=create_progress())
    except MissingSourceError as error:
        can_prompt = is_downloadable(dataset) and not is_dry_run and sys.stdin.isatty() and sys.stderr.isatty()
        if not can_prompt or not click.confirm(f"{format_as_options(str(error))}\nDownload it now?", err=True):
            raise
        download_dataset(dataset, progress=create_progress())
        report = build(dataset, **options, progress=create_progress())
    if is_dry_run:
        print_plan(report.plan)
    else:
        print_build_report(report)
    sys.exit(bool(report.failed))


@prep.command("status")
@declare_option("--store", metavar="PATH", help="The store.  [default: every store in cache/]")
@source_option
@click.option("--verify", is_flag=True, help="Check every stored value, and mark damaged images for repair.")
@json_option
def show_status(store: str | None = None, as_json: bool = False, **options: Any) -> None:
    """Show which images are ready, missing, stale or failed, and why."""
    from dermprep.pipeline.building.status import find_stores, store_status

    statuses = []
    errors = {}
    for path in [store] if store else find_stores(Path("cache")):
        try:
            statuses.append(store_status(path, **options, progress=create_progress()))
        except DermprepError as error:
            if store:
                raise
            errors[path] = str(error)
            print_line(f"Error: {error}", err=True)
    if as_json:
        print_json(statuses[0] if store else {"stores": statuses, "unreadable": errors})
    elif not statuses and not errors:
        print_line("There is no store in cache/. Pass --store, or create one with `prep build`.")
    else:
        print_statuses(statuses)
    sys.exit(bool(errors) or any(status.get("damaged") for status in statuses))


@prep.command("download")
@click.argument("dataset")
@declare_option("--out", metavar="DIR", help="The destination.  [default: data/DATASET]")
@declare_option("--url", metavar="URL", help="A mirror that serves YEAR/FILE.")
def download_source(dataset: str, **options: Any) -> None:
    """Download ham10000, or an ISIC challenge dataset such as isic2017."""
    from dermprep.pipeline.datasets.download import download_dataset

    directory = download_dataset(dataset, **options, progress=create_progress())
    source_argument = f" --source {shlex.quote(str(directory))}" if options.get("out") else ""
    print_line(f"{directory} is complete.\nNext: prep build --dataset {dataset}{source_argument}")


@prep.command("preview")
@store_option
@declare_option("--out", required=True, metavar="FILE", help="A .png, .pdf or .svg file.")
@click.option(
    "--id", "ids", multiple=True, metavar="ID", help="An image to show. Repeatable.  [default: random images]"
)
@declare_option("--count", type=int, help="The number of random images.  [default: 6]")
@declare_option("--seed", type=click.IntRange(0), metavar="INTEGER", help="The seed that selects them.  [default: 0]")
@source_option
@overwrite_option
def preview_store(**options: Any) -> None:
    """Plot some images before and after preprocessing, their channels, and the histogram of invariant angles."""
    from dermprep.pipeline.figures import write_preview

    if "ids" in options and options.keys() & {"count", "seed"}:
        raise click.UsageError("--count and --seed have no effect with --id.")
    write_preview(**options)
    print_line(f"Wrote {options['out']}.")


@prep.command("export")
@store_option
@declare_option("--format", required=True, metavar="folder|coco|nnunet", help="The layout to write.")
@declare_option("--out", required=True, metavar="DIR", help="A new or empty directory.")
@declare_option("--channels", metavar="LIST", help="The channels to write, such as rgb,gray or all.  [default: rgb]")
@workers_option
def export_store(**options: Any) -> None:
    """Export a store's images, masks, splits and channels for another tool."""
    from dermprep.pipeline.store_export import export

    result = export(**options, progress=create_progress())
    if excluded_ids := result.left_out:
        print_line(
            f"{len(excluded_ids)} images have no mask, and are excluded: {format_truncated_list(excluded_ids, 3)}"
        )
    print_line(f"Wrote {result.images} images to {result.out}.")
    exit_if_failed(result.failed)


@prep.command("correct")
@click.argument("path")
@declare_option("--out", required=True, metavar="DIR", help="The directory for the corrected images.")
@click.option("--stages", is_flag=True, help="Also plot the six stages, as <id>_stages.png.")
@click.option("--overwrite", is_flag=True, help="Delete the outputs of another image with the same id.")
@workers_option
def correct_lighting(**options: Any) -> None:
    """Correct the illumination of an image, or of a directory or zip of images."""
    from dermprep.pipeline.lighting_correction import correct

    result = correct(**options, progress=create_progress())
    print_batch_result(result, "corrected images")
    sys.exit(bool(result.failed))


@prep.command("features")
@store_option
@declare_option("--out", required=True, metavar="FILE.csv", help="The table to write.")
@click.option("--low-level", is_flag=True, help="Add color and texture statistics, with and without correction.")
@measurement_options
@overwrite_option
def write_features(out: str, low_level: bool = False, overwrite: bool = False, **options: Any) -> None:
    """Write the intuitive features as CSV, with one row per image."""
    from dermprep.pipeline.feature_tables import feature_table
    from dermprep.pipeline.provenance.outputs import check_output_file

    check_output_file(out, "features", overwrite)
    table = feature_table(**options, progress=create_progress())
    table.write(out, low_level, overwrite)
    print_line(f"Wrote {len(table.rows)} rows to {out}; {(~table.measured).sum()} could not be measured.")
    exit_if_failed(table.store.get_failures() | table.failed)


@prep.command("explain")
@click.argument("image_id", metavar="ID")
@store_option
@declare_option("--out", required=True, metavar="FILE", help="A .png, .pdf or .svg file.")
@masks_option
@source_option
@overwrite_option
def explain_features(image_id: str, store: str, out: str, overwrite: bool = False, **options: Any) -> None:
    """Plot how each intuitive feature of an image is measured."""
    from dermprep.pipeline.building.extend import MeasurementOptions
    from dermprep.pipeline.figures import write_explanation

    write_explanation(store, image_id, out, MeasurementOptions(**options), overwrite)
    print_line(f"Wrote {out}.")
