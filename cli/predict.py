"""The `predict` command."""

import sys
from typing import Any

import click

from dermprep.cli.command import NetworkCommand
from dermprep.cli.console import create_progress
from dermprep.cli.formatting import print_batch_result
from dermprep.cli.options import (
    channel_option,
    declare_option,
    device_option,
    flips_option,
    network_option,
    outline_option,
    preprocess_option,
    second_pass_option,
    weights_option,
    workers_option,
)


@click.command("predict", cls=NetworkCommand)
@click.argument("runs", metavar="[RUN... | FILE.onnx]", nargs=-1)
@click.argument("path")
@declare_option("--out", required=True, metavar="DIR", help="The directory for the masks.")
@declare_option("--boxes", metavar="FILE.csv", help="Box prompts, with columns id,x_min,y_min,x_max,y_max in pixels.")
@outline_option
@declare_option("--format", metavar="png|labelme|coco", help="PNG masks, or polygons for editing.  [default: png]")
@click.option("--overlays", is_flag=True, help="Also draw each contour on its image, as <id>_overlay.png.")
@click.option(
    "--overwrite", is_flag=True, help="Delete the outputs of another model or image, and earlier box prompts."
)
@flips_option
@second_pass_option
@channel_option
@preprocess_option
@weights_option
@network_option
@workers_option
@device_option
def predict_masks(runs: tuple[str, ...] = (), **options: Any) -> None:
    """Segment an image, or a directory or zip of images, and rank the masks by confidence.

    With no run, the packaged model is used.
    """
    from dermprep.model.inference.batch import predict

    result = predict(runs or None, **options, progress=create_progress())
    hint = f"The least confident come first in {result.out / 'review.html'}." if result.written else ""
    print_batch_result(result, "masks", hint)
    sys.exit(bool(result.failed))
