"""The `classify` command."""

from typing import Any

import click

from dermprep.cli.command import NetworkCommand, is_on_command_line
from dermprep.cli.console import create_progress
from dermprep.cli.formatting import exit_if_failed, print_json
from dermprep.cli.model_formatting import (
    print_classification,
    print_classifier_scores,
)
from dermprep.cli.options import (
    declare_option,
    encoder_options,
    json_option,
    measurement_options,
    overwrite_option,
    segmenter_option,
    store_option,
)

# The parameters of `classify` that apply with --model. The others only affect fitting.
SAVED_CLASSIFIER_PARAMETERS = frozenset(
    {"model", "photographs", "table", "store", "out", "overwrite", "masks", "source", "workers", "scheduler", "device"}
)


@click.command("classify", cls=NetworkCommand)
@click.argument("photographs", metavar="[PATH]", required=False)
@store_option
@declare_option("--out", metavar="PATH", help="A new directory; with --model, a CSV.  [default: runs/STORE-classifier]")
@declare_option("--model", metavar="DIR", help="Score PATH or --store with this classifier, instead of fitting one.")
@declare_option("--table", metavar="FILE", help="With --model, a CSV or Excel table with the covariates of PATH.")
@click.option("--multiclass", is_flag=True, help="One class for each label, with probabilities that sum to 1.")
@click.option("--exclude", multiple=True, metavar="LABEL", help="With --multiclass, a label to omit. Repeatable.")
@click.option("--covariates", multiple=True, metavar="LIST", help="Table columns to use as inputs, such as age,sex.")
@click.option("--by", multiple=True, metavar="COLUMN", help="Also score each subgroup of this column. Repeatable.")
@segmenter_option
@declare_option(
    "--features",
    metavar="NAME",
    help="intuitive, low-level, combined, embedding or all.  "
    "[default: embedding with --multiclass or no masks; all with --segmenter or --encoder; else combined]",
)
@click.option("--compare-features", is_flag=True, help="Also cross-validate the sets that need no further inputs.")
@click.option(
    "--lesions/--no-lesions",
    default=None,
    help="Embed the masked lesion, or the whole image.  [default: whole with --multiclass or no masks]",
)
@click.option(
    "--correction/--no-correction", default=None, help="Correct the illumination for low-level features.  [default: on]"
)
@click.option("--positive", multiple=True, metavar="LABEL", help="A positive label. Repeatable.  [default: melanoma]")
@click.option("--negative", multiple=True, metavar="LABEL", help="A negative label. Repeatable.  [default: the others]")
@declare_option("--sensitivity", type=float, help="The target sensitivity.  [default: equal to the specificity]")
@declare_option(
    "--split", metavar="NAME", help="Fit on the training split and score this one, with no cross-validation."
)
@declare_option("--hold-out", metavar="COLUMN", help="Leave out one value of this column at a time, such as a site.")
@declare_option("--folds", type=int, help="The number of cross-validation folds.  [default: 5]")
@declare_option(
    "--repeats",
    type=int,
    help="The number of cross-validation repeats.  [default: 10; 1 with --multiclass or --fine-tune]",
)
@declare_option("--seed", type=int, help="The seed of the folds, and of fine-tuning.  [default: 0]")
@encoder_options
@click.option(
    "--fine-tune", is_flag=True, help="Train the encoder too, on whole images: once for each fold, and once more."
)
@declare_option("--epochs", type=int, help="With --fine-tune.  [default: from the device and the image count]")
@declare_option("--batch-size", type=int, help="With --fine-tune.  [default: 32 on CUDA, else 16]")
@declare_option("--learning-rate", type=float, help="With --fine-tune, the head's peak rate.  [default: 0.001]")
@declare_option(
    "--input-size", type=int, help="With --fine-tune, a multiple of 32.  [default: from the device and store]"
)
@click.option("--resume", is_flag=True, help="Continue the interrupted --fine-tune of --out.")
@measurement_options
@overwrite_option
@json_option
def classify_lesions(as_json: bool = False, **options: Any) -> None:
    """Fit and evaluate a classifier, or score images with one. It is a research tool, and gives no diagnosis."""
    (_run_saved_classifier if "model" in options else _fit_new_classifier)(options, as_json)


def _fit_new_classifier(options: dict[str, Any], as_json: bool) -> None:
    if options.keys() & {"photographs", "table", "overwrite"}:
        raise click.UsageError(
            "PATH, --table and --overwrite require --model. To fit a classifier, pass --store and a new --out. "
            "A table is joined to a store with prep build --table."
        )
    from dermprep.model.classification.fit import classify

    result = classify(**options, progress=create_progress())
    (print_json if as_json else print_classification)(result)
    exit_if_failed(result["failed"])


def _run_saved_classifier(options: dict[str, Any], as_json: bool) -> None:
    if not options.get("out"):
        raise click.UsageError("With --model, pass --out FILE.csv for the scores.")
    for parameter in click.get_current_context().command.params:
        if parameter.name in options.keys() - SAVED_CLASSIFIER_PARAMETERS:
            spelling = "/".join([*parameter.opts, *parameter.secondary_opts])
            raise click.UsageError(f"{spelling} only applies when a classifier is fitted. Omit it with --model.")
    if options.get("photographs") and not is_on_command_line("store"):
        del options["store"]
    from dermprep.model.classification.apply import apply_classifier

    result = apply_classifier(**options, progress=create_progress())
    (print_json if as_json else print_classifier_scores)(result)
    exit_if_failed(result["failed"])
