"""Option decorators that several commands share.

Defaults are defined in the API's signatures. A help text only repeats one, as ``[default: VALUE]``, because importing
the API would make --help slow.
"""

from collections.abc import Callable
from typing import Any

import click

DEFAULT_STORE = "cache/isic.zarr"

type Decorator = Callable[[Any], Any]


def declare_option(*declarations: str, default: str | None = None, **attributes: Any) -> Decorator:
    """Declare an option that takes one value, and refuses to be repeated with different values.

    A plain `click.option` would silently keep the last value.
    """
    if default is not None:
        attributes |= {"default": [default], "show_default": True}
    return click.option(*declarations, multiple=True, callback=_get_single_value, **attributes)


def _get_single_value(context: click.Context, parameter: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(set(values)) > 1:
        raise click.UsageError(f"{parameter.opts[0]} takes one value, and was given {' and '.join(map(str, values))}.")
    return values[0] if values else None


def _combine_decorators(*decorators: Decorator) -> Decorator:
    def decorate_command(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate_command


store_option = declare_option("--store", default=DEFAULT_STORE, metavar="PATH", help="The store's path or fsspec URL.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace --out even if this command did not write it."
)
device_option = declare_option("--device", metavar="NAME", help="cpu, cuda, cuda:N or mps.  [default: best available]")
workers_option = declare_option("--workers", type=int, help="The maximum number of workers.  [default: one per core]")
scheduler_option = declare_option(
    "--scheduler", metavar="ADDRESS", help="Use this Dask cluster instead of a local one."
)
source_option = declare_option("--source", metavar="PATH", help="The source, if it has moved.  [default: as recorded]")
masks_option = declare_option("--masks", metavar="DIR", help="Measure on these masks, written by dermprep predict.")
segmenter_option = declare_option("--segmenter", metavar="RUN", help="Segment the lesions with this run or ONNX file.")
network_option = declare_option(
    "--network", metavar="MODULE:FUNCTION", help="A function that returns a custom network."
)
channel_option = click.option(
    "--channel", "channels", multiple=True, metavar="MODULE:FUNCTION", help="A custom channel. Repeatable."
)
preprocess_option = declare_option(
    "--preprocess", metavar="MODULE:FUNCTION,...", help="The custom preprocessing steps that the run records."
)
keep_patients_option = click.option(
    "--keep-patients", is_flag=True, help="Also score images whose patient or lesion id occurs in the training set."
)
outline_option = declare_option(
    "--outline", type=click.Choice(["tight", "typical", "loose"]), help="The mask style.  [default: typical]"
)
flips_option = click.option(
    "--flips/--no-flips", default=None, help="Test-time augmentation with flips.  [default: as chosen on validation]"
)
second_pass_option = click.option(
    "--second-pass/--no-second-pass",
    default=None,
    help="Segment a small lesion again, on a crop of the original.  [default: as chosen on validation]",
)
weights_option = declare_option("--weights", metavar="FILE", help="The encoder's .safetensors file, for offline use.")

measurement_options = _combine_decorators(masks_option, source_option, workers_option, scheduler_option)
encoder_options = _combine_decorators(
    declare_option(
        "--encoder",
        metavar="NAME",
        help="A timm model.  [default: DINOv2 ViT-S; for audit, or --fine-tune without CUDA, ConvNeXt-Atto]",
    ),
    weights_option,
    device_option,
)
scoring_options = _combine_decorators(
    store_option,
    declare_option("--split", metavar="NAME", help="train, validation, test or all.  [default: test]"),
    click.option("--native/--store-size", default=None, help="The resolution of scoring.  [default: native]"),
    outline_option,
    second_pass_option,
    declare_option(
        "--lesion",
        metavar="VALUES",
        help="The foreground in a directory of masks: dark, gray levels or colors.  [default: bright]",
    ),
    keep_patients_option,
    source_option,
    channel_option,
    preprocess_option,
    weights_option,
    network_option,
    device_option,
    json_option,
)
training_options = _combine_decorators(
    declare_option("--epochs", type=int, help="The number of epochs.  [default: from the device and the image count]"),
    declare_option("--batch-size", type=int, help="Images per step, summed over all processes."),
    declare_option("--learning-rate", type=float, help="The peak learning rate."),
    declare_option("--input-size", type=int, help="The network's input size in pixels, a multiple of 32."),
    declare_option("--width", type=int, help="The number of filters in the first level of the plain U-Net."),
    declare_option("--encoder", metavar="NAME", help="A timm model to use instead of the recipe's encoder."),
    weights_option,
    network_option,
    device_option,
)
