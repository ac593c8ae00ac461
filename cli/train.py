"""The `train` command, which is also an entry point for ``torchrun -m``."""

from typing import Any

import click

from dermprep.cli.command import CONTEXT_SETTINGS, NetworkCommand
from dermprep.cli.console import create_progress
from dermprep.cli.model_formatting import print_training
from dermprep.cli.options import DEFAULT_STORE, declare_option, training_options


@click.command("train", cls=NetworkCommand, context_settings=CONTEXT_SETTINGS)
@click.option("--store", multiple=True, metavar="PATH", help=f"A store. Repeatable.  [default: {DEFAULT_STORE}]")
@declare_option("--out", metavar="DIR", help="The run directory.  [default: a new runs/STORE-RECIPE]")
@declare_option("--config", metavar="FILE.toml", help="Read options from this file. The command line overrides it.")
@declare_option(
    "--recipe",
    metavar="NAME",
    help="default, general (learns boxes), fast (a small network), scratch (no download) or paper.",
)
@declare_option("--channels", metavar="LIST", help="The inputs, such as rgb,gray or all,corrected_v.  [default: all]")
@declare_option("--seed", type=int, help="The random seed.  [default: 0]")
@click.option("--resume", is_flag=True, help="Continue the run in --out, or else the latest interrupted run.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@declare_option("--init", metavar="RUN", help="Fine-tune this run.")
@declare_option("--folds", type=int, metavar="K", help="Run K-fold cross-validation on the training split.")
@click.option("--keep-patients", is_flag=True, help="Treat equal patient ids in different stores as different people.")
@click.option("--stream", is_flag=True, help="Stream from the store even if it would fit in memory.")
@training_options
def train_model(**options: Any) -> None:
    """Train a U-Net on one or more stores."""
    from dermprep.model.training.session import train

    print_training(train(**options, progress=create_progress()))


if __name__ == "__main__":
    train_model()
