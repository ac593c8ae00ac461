"""The base classes of all commands: process settings, the options that are passed on, and one-line errors."""

import atexit
import gc
import logging
import os
import signal
import sys
import warnings
from typing import Any

import click
from click.core import ParameterSource

from dermprep.cli.console import ConsoleHandler, format_as_options
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.progress import logger

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
_TRAINING_MODULE_NAMES = ("huggingface_hub", "onnx", "onnxscript", "safetensors", "timm", "torch", "usearch")


class Command(click.Command):
    """A command whose function receives no keyword for an omitted option, so that the API's default applies.

    The exception is an option with a click ``default``, which is for parameters that the API requires.
    """

    def invoke(self, ctx: click.Context) -> Any:
        _configure_process()
        # click represents an omitted option as None, False or ().
        ctx.params = {name: value for name, value in ctx.params.items() if value or is_on_command_line(name)}
        try:
            return super().invoke(ctx)
        except DermprepError as error:
            raise click.ClickException(format_as_options(str(error))) from None
        except ModuleNotFoundError as error:
            if error.name not in _TRAINING_MODULE_NAMES:
                raise
            raise click.ClickException(
                f"This needs {error.name}, which a light install lacks. Install dermprep again without --no-deps."
            ) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            description = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else error
            raise click.ClickException(f"{description}. Fix this, then run the command again.") from None
        except KeyboardInterrupt:
            hint = " with --resume" if self.name == "train" else ""
            click.echo(f"\nInterrupted. Run the same command{hint} to continue.", err=True)
            ctx.exit(130)


class NetworkCommand(Command):
    """A command that runs a neural network, and therefore also tunes the memory allocator."""

    def invoke(self, ctx: click.Context) -> Any:
        from dermprep.model.allocator import keep_freed_memory

        keep_freed_memory()
        return super().invoke(ctx)


class Group(click.Group):
    command_class = Command


def is_on_command_line(parameter_name: str) -> bool:
    """Return whether the user gave this parameter of the current command."""
    return click.get_current_context().get_parameter_source(parameter_name) is ParameterSource.COMMANDLINE


def _configure_process() -> None:
    """Change process-wide settings. A command owns its process, whereas the Python API must leave it unchanged."""
    logger.handlers = [ConsoleHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # it would log each retry of a download
    logging.getLogger("timm").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="PIL")  # malformed EXIF data
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(50_000)  # at the default threshold, collections add a second to the import of torch
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    """Collecting Dask's objects only delays the exit. torch's must be collected, or it reports them as leaks."""
    if "torch" not in sys.modules:
        gc.freeze()
