"""Terminal output: messages, with Python keywords spelled as options, and progress on standard error."""

import ast
import logging
import re
import shlex
import sys
import time
from contextlib import nullcontext, suppress
from typing import Any, ClassVar

import click

from dermprep.pipeline.progress import Progress, logger

PROGRESS_LOG_INTERVAL_SECONDS = 10
_PROGRESS_FORMAT = "{n_fmt}/{total_fmt}{unit}, {rate_noinv_fmt}, {remaining} left"
_KEYWORD_ARGUMENT_PATTERN = re.compile(r"`([a-z][a-z_]*)=([^`]*)`")


def format_as_options(message: str) -> str:
    """Spell the keyword arguments that a library message puts in backticks as command-line options.

    >>> format_as_options("Pass `lesion='dark'`, `overwrite=True` or another `group_by=`.")
    'Pass --lesion dark, --overwrite or another --group-by.'
    """
    if "`" not in message:
        return message
    context = click.get_current_context(silent=True)
    parameters = context.command.params if context else ()
    spellings = {option.name: option.opts[0] for option in parameters if isinstance(option, click.Option)}

    def format_option(match: re.Match[str]) -> str:
        name, value = match.groups()
        option = spellings.get(name, f"--{name.replace('_', '-')}")
        if value in ("", "True", "False"):
            return option.replace("--", "--no-", 1) if value == "False" else option
        with suppress(ValueError, SyntaxError):
            value = str(ast.literal_eval(value))
        return f"{option} {shlex.quote(value)}"

    return _KEYWORD_ARGUMENT_PATTERN.sub(format_option, message)


def print_line(message: str = "", err: bool = False) -> None:
    click.echo(format_as_options(message), err=err)


def create_progress() -> Progress:
    """Return a progress bar if standard error is a terminal, and otherwise periodic log lines."""
    progress = _ProgressBar() if sys.stderr.isatty() else _ProgressLog()
    click.get_current_context().call_on_close(progress.finish)
    return progress


class ConsoleHandler(logging.Handler):
    """Writes log records to standard error, above the progress bar if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        bar = _ProgressBar.active_bar
        with nullcontext() if bar is None else bar.external_write_mode(sys.stderr):
            print_line(prefix + record.getMessage(), err=True)


# Both classes import tqdm only when there is progress to show, because the import would slow down short commands.
class _ProgressLog(Progress):
    def start(self, title: str, total: int, unit: str = "images") -> None:
        self.title = title
        self.total = total
        self.unit_options = _get_unit_options(unit)
        self.completed_count = 0
        self.start_time = self.last_log_time = time.monotonic()

    def advance(self, count: int = 1) -> None:
        self.completed_count += count
        now = time.monotonic()
        has_finished = count and self.completed_count == self.total
        if self.completed_count and (has_finished or now - self.last_log_time > PROGRESS_LOG_INTERVAL_SECONDS):
            from tqdm import tqdm

            meter = tqdm.format_meter(
                self.completed_count,
                self.total,
                now - self.start_time,
                bar_format=_PROGRESS_FORMAT,
                **self.unit_options,
            )
            logger.info("%s: %s", self.title, meter)
            self.last_log_time = now


class _ProgressBar(Progress):
    active_bar: ClassVar[Any] = None  # a terminal shows one bar at a time

    def start(self, title: str, total: int, unit: str = "images") -> None:
        from tqdm import tqdm

        self.finish()
        _ProgressBar.active_bar = tqdm(
            desc=title, total=total or None, bar_format="{desc} {bar:24} " + _PROGRESS_FORMAT, **_get_unit_options(unit)
        )

    def advance(self, count: int = 1) -> None:
        _ProgressBar.active_bar.update(count)

    def finish(self) -> None:
        if _ProgressBar.active_bar is not None:
            _ProgressBar.active_bar.close()
            _ProgressBar.active_bar = None


def _get_unit_options(unit: str) -> dict[str, Any]:
    """Return tqdm's keyword arguments for counting in `unit`."""
    return {"unit": "B", "unit_scale": True} if unit == "bytes" else {"unit": f" {unit}"}
