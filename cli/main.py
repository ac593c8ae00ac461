"""The `dermprep` group: `prep`, `train`, and the commands that apply and evaluate models."""

from typing import Any

import click

from dermprep import __version__
from dermprep.cli.classify import classify_lesions
from dermprep.cli.command import CONTEXT_SETTINGS, Group, NetworkCommand
from dermprep.cli.console import create_progress, print_line
from dermprep.cli.formatting import exit_if_failed, print_json, print_notes
from dermprep.cli.model_formatting import (
    print_ablation_table,
    print_audit,
    print_calibration,
    print_comparison,
    print_evaluation,
)
from dermprep.cli.options import (
    DEFAULT_STORE,
    declare_option,
    device_option,
    encoder_options,
    flips_option,
    json_option,
    keep_patients_option,
    network_option,
    outline_option,
    overwrite_option,
    scheduler_option,
    scoring_options,
    second_pass_option,
    segmenter_option,
    source_option,
    store_option,
    training_options,
    weights_option,
    workers_option,
)
from dermprep.cli.predict import predict_masks
from dermprep.cli.prep import prep
from dermprep.cli.train import train_model

dermprep = Group(
    "dermprep",
    commands=[prep, train_model, predict_masks, classify_lesions],
    context_settings=CONTEXT_SETTINGS,
    help="Cache the illumination channels of skin lesion images, and train and evaluate models on them.",
)
click.version_option(__version__)(dermprep)


@dermprep.command("evaluate", cls=NetworkCommand)
@click.argument("runs", metavar="RUN... | MASKS", nargs=-1, required=True)
@scoring_options
@click.option("--by", multiple=True, metavar="COLUMN", help="Also score each subgroup of this column. Repeatable.")
@declare_option("--out", metavar="FILE.csv", help="Write the per-image scores here, and leave the run unchanged.")
@overwrite_option
def evaluate_model(as_json: bool = False, **options: Any) -> None:
    """Score a run, or a directory of masks from any tool. Several runs form an ensemble."""
    from dermprep.model.evaluation.scoring import evaluate

    summary = evaluate(**options, progress=create_progress()).summary
    (print_json if as_json else print_evaluation)(summary)


@dermprep.command("compare", cls=NetworkCommand)
@click.argument("a")
@click.argument("b")
@scoring_options
@declare_option("--out", metavar="DIR", help="Write a table, and a page of the images on which they differ most.")
def compare_models(as_json: bool = False, **options: Any) -> None:
    """Compare two runs or directories of masks with paired statistics."""
    from dermprep.model.evaluation.comparison import compare

    comparison = compare(**options, progress=create_progress())
    (print_json if as_json else print_comparison)(comparison)


@dermprep.command("calibrate", cls=NetworkCommand)
@click.argument("run")
@store_option
@declare_option("--split", metavar="NAME", help="The split from which masks are drawn.  [default: train]")
@declare_option("--count", type=int, help="The number of masks, which later scores exclude.  [default: 10]")
@declare_option("--seed", type=int, help="The seed that selects those masks.  [default: 0]")
@declare_option("--out", metavar="DIR", help="A new run directory.  [default: runs/RUN-STORE]")
@second_pass_option
@source_option
@weights_option
@network_option
@device_option
@json_option
def calibrate_run(as_json: bool = False, **options: Any) -> None:
    """Fit a run's mask style and threshold to a few masks, without training."""
    from dermprep.model.calibration import calibrate

    calibration = calibrate(**options, progress=create_progress())
    (print_json if as_json else print_calibration)(calibration)


@dermprep.command("export")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@declare_option("--out", required=True, metavar="FILE.onnx", help="The file to write.")
@outline_option
@flips_option
@second_pass_option
@weights_option
@network_option
@overwrite_option
def export_run(**options: Any) -> None:
    """Export a run or a fine-tuned classifier as one ONNX file, which predicts without torch."""
    from dermprep.model.exporting import export

    path = export(**options)
    print_line(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB).")


@dermprep.command("share")
@click.argument("run")
@declare_option("--out", required=True, metavar="DIR", help="A new directory for the shared run.")
@declare_option("--card", metavar="FILE.md", help="Your own text for the model card.")
@weights_option
@network_option
def share_run(**options: Any) -> None:
    """Write a copy of a run to publish: with a model card, and no paths, ids or thumbnails."""
    from dermprep.model.sharing.shared_run import share

    path = share(**options)
    byte_count = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    print_line(f"Wrote {path} ({byte_count / 1e6:.1f} MB). Read {path / 'README.md'} before you publish it.")


@dermprep.command("ablate", cls=NetworkCommand)
@store_option
@click.option("--test-store", "test_stores", multiple=True, metavar="PATH", help="An external test set. Repeatable.")
@declare_option("--out", metavar="DIR", help="The output directory.  [default: runs/STORE-ablation-RECIPE]")
@declare_option("--recipe", metavar="NAME", help="default, general, fast, scratch or paper.  [default: default]")
@declare_option(
    "--models", metavar="LIST", help="Channel sets, such as rgb,no_sa,all+corrected_v.  [default: the paper's seven]"
)
@declare_option("--seeds", type=int, help="The number of runs of each model.  [default: 3]")
@declare_option("--split", metavar="NAME", help="The split of --store to score.  [default: test]")
@keep_patients_option
@training_options
def ablate_channels(**options: Any) -> None:
    """Run the paper's channel ablation, and write its tables and figures. Run it again to resume."""
    from dermprep.model.ablation import ablate

    ablation = ablate(**options, progress=create_progress())
    print_ablation_table("Table 1", ablation.table1)
    print_ablation_table("Table 2", ablation.table2)
    print_notes(ablation.notes)
    print_line(f"The tables, as CSV and LaTeX, and the figures are in {ablation.output_directory}.")


@dermprep.command("embed")
@store_option
@declare_option("--out", metavar="FILE", help="Also write the embeddings, with their ids, as .npz or .csv.")
@segmenter_option
@click.option("--lesions/--no-lesions", default=None, help="Also embed each lesion.  [default: if there are masks]")
@encoder_options
@source_option
@workers_option
@scheduler_option
@overwrite_option
def embed_images(store: str, **options: Any) -> None:
    """Add a pretrained encoder's image and lesion embeddings to a store."""
    from dermprep.model.embeddings.table import embed

    embeddings = embed(store, **options, progress=create_progress())
    image_count = len(set(embeddings.ids).difference(embeddings.failed))
    failure_note = f"; {len(embeddings.failed)} failed" if embeddings.failed else ""
    print_line(f"{store} has {' and '.join(embeddings.arrays)} for {image_count} images{failure_note}.")
    if options.get("out"):
        print_line(f"Wrote {options['out']}.")
    exit_if_failed(embeddings.failed)


@dermprep.command("audit")
@click.option(
    "--store",
    "stores",
    multiple=True,
    default=[DEFAULT_STORE],
    show_default=True,
    metavar="PATH",
    help="A store. Repeatable.",
)
@declare_option("--out", default="audit", metavar="DIR", help="The directory for the report.")
@declare_option("--least-score", type=float, help="The minimum pair score. Lower it for more recall.  [default: 0.18]")
@encoder_options
@workers_option
@scheduler_option
@json_option
def audit_stores(as_json: bool = False, **options: Any) -> None:
    """Find near-duplicates that leak across splits, and outlier images, masks and labels."""
    from dermprep.model.auditing.report import audit

    result = audit(**options, progress=create_progress())
    (print_json if as_json else print_audit)(result)


@dermprep.command("demo", cls=NetworkCommand)
@declare_option("--out", metavar="DIR", help="The output directory.  [default: demo]")
@declare_option("--images", type=click.IntRange(10), metavar="INTEGER", help="The number of images.  [default: 300]")
@declare_option("--epochs", type=int, help="The number of epochs.  [default: 10]")
def run_demo(**options: Any) -> None:
    """Build, train, evaluate and report on generated images, offline."""
    from dermprep.model.demo import run_demo

    evaluation = run_demo(**options, progress=create_progress())
    print_evaluation(evaluation.summary)
    print_line(f"Channels: {evaluation.runs[0].directory.with_name('preview.png')}")


if __name__ == "__main__":
    dermprep()
